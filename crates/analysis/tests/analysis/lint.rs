use rbacd_analysis::{lint, validate, validate_resource};
use rbacd_policy::{Change, Diagnostic, Verdicts};

use crate::support::{WORKLOADS, dry_run, issuer, peers, policy, read, resource};

/// Among the documents, it asks for Istio's verdicts.
const IN_ISTIO: &str = "# in Istio";

fn findings(documents: &[String]) -> Vec<Diagnostic> {
    let input = read(documents);
    assert!(!input.diagnostics.iter().any(Diagnostic::is_error), "{:?}", input.diagnostics);
    lint(&input.catalog.with_verdicts(documents.iter().any(|it| it == IN_ISTIO).then_some(Verdicts::Istio)))
}

/// `expected` is empty, or the one finding's code followed by words of its message or remedy.
#[track_caller]
fn check(documents: &[String], expected: &str) {
    let found = findings(documents);
    let (code, words) = expected.split_once(' ').unwrap_or((expected, ""));
    let codes: Vec<&str> = found.iter().map(|found| found.code.as_str()).collect();
    assert_eq!(codes.join(" "), code, "{documents:#?}\n{found:#?}");
    assert!(found.iter().all(|found| found.to_string().contains(words)), "no {words:?} in {}", found[0]);
}

/// With the workloads, which are STRICT unless `documents` replace `lib/peers`.
#[track_caller]
fn check_in_mesh(documents: &[String], expected: &str) {
    check(&[&[WORKLOADS.to_owned(), peers("mtls: {mode: STRICT}")], documents].concat(), expected);
}

fn rule(action: &str, rule: &str) -> String {
    policy("p", &format!("action: {action}, rules: [{{{rule}}}]"))
}

fn source(action: &str, fields: &str) -> String {
    rule(action, &format!("from: [{{source: {{{fields}}}}}], to: [{{operation: {{ports: ['8080']}}}}]"))
}

fn operation(action: &str, fields: &str) -> String {
    rule(action, &format!("to: [{{operation: {{{fields}}}}}]"))
}

fn when(key: &str, value: &str) -> String {
    rule("ALLOW", &format!("to: [{{operation: {{ports: ['8080']}}}}], when: [{{key: '{key}', values: ['{value}']}}]"))
}

#[test]
fn identities_on_ports_that_accept_plaintext() {
    let open_port = |port: u16| {
        peers(&format!(
            "selector: {{matchLabels: {{app: books}}}}, mtls: {{mode: STRICT}}, portLevelMtls: {{{port}: {{mode: DISABLE}}}}"
        ))
    };
    for (policy, peers, expected) in [
        (source("DENY", "namespaces: [web]"), peers(""), "identity-without-mtls port 8080: anyone escapes"),
        (source("ALLOW", "notNamespaces: [web]"), peers(""), "identity-without-mtls anyone gets past"),
        (source("ALLOW", "namespaces: [web]"), open_port(8080), "identity-without-mtls admits nobody"),
        (source("ALLOW", "namespaces: [web]"), peers(""), ""),
        (source("DENY", "notNamespaces: [web]"), peers(""), ""),
        (source("ALLOW", "namespaces: [web], notPrincipals: ['*/sa/batch']"), peers(""), ""),
        (source("ALLOW", "namespaces: [web]"), open_port(5432), ""),
        (source("DENY", "notPrincipals: ['*']"), peers(""), ""),
    ] {
        check_in_mesh(&[policy, peers], expected);
    }
    let deny_with = |allowed: &str| {
        [source("DENY", "namespaces: [web]"), peers(""), policy("q", &format!("rules: [{{{allowed}}}]"))]
    };
    check_in_mesh(&deny_with("from: [{source: {namespaces: [lib]}}]"), "");
    check_in_mesh(&deny_with("from: [{source: {ipBlocks: [10.0.0.0/8]}}]"), "identity-without-mtls anyone escapes");
}

#[test]
fn paths() {
    for (action, fields, expected) in [
        ("DENY", "paths: ['/*']", ""),
        ("DENY", "notPaths: [/a]", ""),
        ("ALLOW", "paths: [/a, '/b/*', '*.css', '/index.*', '/.well-known/*', '/u/{*}']", ""),
        ("ALLOW", "paths: ['/a?b=1']", "path-never-matches query"),
        ("ALLOW", "paths: ['api/*']", "path-never-matches starts with a slash"),
        ("ALLOW", "paths: ['/a/../b/*']", "path-never-matches write \"/b/*\""),
        ("ALLOW", "paths: ['/a/*/b']", "literal-star {*}"),
        ("ALLOW", "paths: ['/a/**']", "literal-star"),
        ("ALLOW", "paths: ['/a/*', '/a/**', '/a/*/b']", ""),
        ("ALLOW", "paths: ['*/a/*']", "literal-star only the first star"),
        ("ALLOW", "paths: ['/a/[0-9]+']", "regex-syntax"),
        ("ALLOW", "paths: ['/a/.*']", "regex-syntax"),
    ] {
        check(&[operation(action, fields), IN_ISTIO.to_owned()], expected);
    }
}

#[test]
fn loopholes_are_told_only_with_istios_verdicts() {
    let gate = "mesh: extensionProviders: [{name: gate, envoyExtAuthzHttp: {service: 10.0.0.1, port: 9}}]".to_owned();
    let custom = policy("p", "action: CUSTOM, provider: {name: gate}, rules: [{to: [{operation: {ports: ['7000']}}]}]");
    let on_http = |action, fields: &str| vec![operation(action, &format!("ports: ['8080'], {fields}"))];
    for (documents, expected) in [
        (on_http("DENY", "paths: [/a/b]"), "path-evasion //a/b, /a%2Fb, /a;x/b, /a/b;x"),
        (on_http("ALLOW", "notPaths: ['*.env']"), "path-evasion /x.env;x"),
        (on_http("DENY", "paths: ['/u/{*}']"), "path-evasion /u/[x]"),
        (on_http("DENY", "hosts: [a.test]"), "host-without-port gets past"),
        (vec![source("ALLOW", "remoteIpBlocks: [10.0.0.1]")], "forgeable-remote-ip"),
        (vec![gate, custom], "provider-skips-tcp port 7000"),
    ] {
        check_in_mesh(&documents, "");
        check_in_mesh(&[&documents[..], &[IN_ISTIO.to_owned()]].concat(), expected);
    }
}

#[test]
fn istio_with_decoding_still_misses_parameters() {
    let decoding = "mesh: pathNormalization: {normalization: DECODE_AND_MERGE_SLASHES}".to_owned();
    check(&[decoding.clone(), operation("DENY", "paths: ['/admin*']"), IN_ISTIO.to_owned()], "");
    check(&[decoding, operation("DENY", "paths: [/admin]"), IN_ISTIO.to_owned()], "path-evasion but not /admin;x");
}

#[test]
fn values() {
    for (policy, expected) in [
        (source("ALLOW", "principals: ['spiffe://cluster.local/ns/a/sa/b']"), "spiffe-prefix"),
        (source("ALLOW", "principals: [front]"), "malformed-principal"),
        (source("ALLOW", "principals: [cluster.local/ns/web]"), "malformed-principal"),
        (source("ALLOW", "principals: ['cluster.local/ns/*/sa/b']"), "literal-star"),
        (source("ALLOW", "principals: ['cluster.local/ns/web/*', '*/sa/b', partner.test/billing]"), ""),
        (source("ALLOW", "namespaces: ['*a']"), "broad-namespace every namespace"),
        (source("ALLOW", "namespaces: ['team-*s*']"), "broad-namespace starts with \"team-\""),
        (source("ALLOW", "namespaces: ['*-beta', 'data*', 'a*b', '*s', '*']"), ""),
        (operation("ALLOW", "methods: [get]"), "not-a-method write GET"),
        (operation("ALLOW", "methods: [/lib.Books/List]"), "not-a-method gRPC"),
        (operation("DENY", "methods: [POST, PUT]"), "method-blocklist PATCH and DELETE"),
        (operation("DENY", "methods: [TRACE]"), ""),
        (operation("DENY", "methods: [DELETE]"), ""),
        (operation("ALLOW", "hosts: [a.test]"), ""),
        (when("request.headers[x-user-groups]", "staff"), "header-list"),
        (when("request.auth.claims[exp]", "*"), "claim-never-matches number"),
        (when("request.auth.claims[admin]", "true"), "claim-never-matches boolean"),
        (when("request.auth.claims[realm.roles]", "a"), "claim-never-matches [realm][roles]"),
        (when("request.auth.claims[scope]", "a b"), "claim-never-matches split"),
        (when("request.auth.claims[rank]", "*"), ""),
        (when("request.auth.claims[banned]", "*").replace("ALLOW", "DENY"), "claim-presence"),
        (when("request.auth.claims[https://a.test/roles]", "auth0|1"), ""),
    ] {
        check(&[policy], expected);
    }
    let renamed = "mesh: trustDomain: new.test".to_owned();
    check(&[renamed, source("ALLOW", "principals: ['cluster.local/ns/web/*']")], "unaliased-principal new.test");
}

#[test]
fn what_ports_cannot_check() {
    for (policy, expected) in [
        (
            operation("ALLOW", "methods: [GET]"),
            "http-field-on-tcp port 5432 of lib/books, where this rule allows nothing",
        ),
        (operation("DENY", "methods: [TRACE]"), "http-field-on-tcp closes every connection ["),
        (operation("DENY", "methods: [TRACE], notPorts: ['5432']"), ""),
        (rule("DENY", "to: [{operation: {methods: [TRACE], ports: ['8080']}}, {operation: {ports: ['5432']}}]"), ""),
        (
            rule("ALLOW", "to: [{operation: {methods: [GET], ports: ['8080']}}, {operation: {ports: ['5432']}}]"),
            "http-field-on-tcp allows nothing",
        ),
        (operation("ALLOW", "ports: ['80']"), "service-port write 8080"),
        (source("ALLOW", "remoteIpBlocks: [10.0.0.1], namespaces: [web]"), ""),
        (operation("ALLOW", "hosts: ['books:*'], ports: ['8080']"), "host-as-selector"),
    ] {
        check_in_mesh(&[policy, IN_ISTIO.to_owned()], expected);
    }
    let for_books = |fields: &str| {
        let rules = format!("rules: [{{to: [{{operation: {{{fields}}}}}]}}]");
        policy("q", &format!("selector: {{matchLabels: {{app: books}}}}, {rules}"))
    };
    check_in_mesh(&[for_books("ports: ['8080'], hosts: ['*.a.test']")], "host-without-port x.a.test:8080");
    check_in_mesh(&[for_books("ports: ['8080'], hosts: [a.test, 'a.test:*', 'b.*']")], "");
    check_in_mesh(&[operation("ALLOW", "methods: [GET]"), for_books("ports: ['5432']")], "");
    let edge = "{apiVersion: v1, kind: Pod, metadata: {name: books, namespace: lib, \
                annotations: {rbacd.io/trusted-proxy-hops: '1'}}}";
    let by_address = source("ALLOW", "remoteIpBlocks: [10.0.0.1]");
    check_in_mesh(&[edge.to_owned(), by_address, IN_ISTIO.to_owned()], "forgeable-remote-ip");
}

#[test]
fn ranges_that_block_one_family_of_a_pod_with_both() {
    let dual_stack = "{apiVersion: v1, kind: Pod, metadata: {name: both, namespace: lib}, \
                      status: {podIPs: [{ip: 10.0.0.8}, {ip: 'fd00::8'}]}}";
    let twin = policy("twin", "action: DENY, rules: [{from: [{source: {ipBlocks: ['fd00:1::/64']}}]}]");
    let blocking = source("DENY", "ipBlocks: [10.1.0.0/16]");
    for (policies, expected) in [
        (vec![blocking.clone()], "ipv4-only lib/both"),
        (vec![source("ALLOW", "notIpBlocks: [10.1.0.0/16]")], "ipv4-only"),
        (vec![blocking.clone(), twin], ""),
        (vec![source("DENY", "ipBlocks: [10.1.0.0/16, 'fd00:1::/64']")], ""),
        (vec![source("ALLOW", "ipBlocks: [10.0.0.0/8], notIpBlocks: [10.1.0.0/16]")], ""),
        (vec![source("DENY", "notIpBlocks: [10.1.0.0/16]")], ""),
    ] {
        check_in_mesh(&[policies, vec![dual_stack.to_owned()]].concat(), expected);
    }
    check_in_mesh(&[blocking], "");
}

#[test]
fn names_that_nothing_has() {
    let selecting = |namespace: &str, labels: &str| {
        let spec = format!("selector: {{matchLabels: {{{labels}}}}}");
        resource("AuthorizationPolicy", &format!("name: p, namespace: {namespace}"), &spec)
    };
    for (policy, expected) in [
        (selecting("lib", "app: book"), "selects-nothing the nearest is lib/books, which has app=books"),
        (selecting("lib", "name: books"), "selects-nothing which has app=books"),
        (selecting("lib", "app: books, version: v2"), "selects-nothing no label version"),
        (selecting("web", "app: books"), "selects-nothing lib/books has these labels"),
        (selecting("lib", "app: books-api"), "selects-nothing which has app=books"),
        (resource("AuthorizationPolicy", "name: p, namespace: default", ""), "selects-nothing no workload in default"),
        (selecting("istio-system", "app: books"), ""),
        (resource("AuthorizationPolicy", "name: p, namespace: libs", ""), "selects-nothing namespace lib?"),
        (source("ALLOW", "namespaces: [wbe]"), "unknown-namespace did you mean web?"),
        (source("ALLOW", "serviceAccounts: [web/frnt]"), "unknown-account did you mean front?"),
        (source("ALLOW", "principals: [cluster.local/ns/web/sa/site]"), "unknown-account web/site runs as \"front\""),
        (source("ALLOW", "serviceAccounts: [web/front-sa]"), "unknown-account did you mean front?"),
        (source("ALLOW", "principals: [far.test/ns/web/sa/front]"), "unknown-trust-domain"),
        (source("ALLOW", "principals: ['cluster.local/ns/web/sa/*', cluster.local/ns/istio-system/sa/gateway]"), ""),
        (source("ALLOW", "requestPrincipals: ['*']"), "no-jwt-rule"),
    ] {
        check_in_mesh(std::slice::from_ref(&policy), expected);
        check(&[policy], "");
    }
}

#[test]
fn what_files_merely_lack_is_told_only_of_a_cluster() {
    let live = "{apiVersion: v1, kind: Pod, metadata: {name: a, namespace: observability, uid: u}}";
    let sibling = resource("AuthorizationPolicy", "name: p, namespace: observability-dev", "");
    check_in_mesh(&[sibling, live.replace(", uid: u", "")], "");
    let on_gateway = "targetRef: {group: gateway.networking.k8s.io, kind: Gateway, name: edge}";
    for (policy, expected) in [
        (policy("p", "selector: {matchLabels: {app: mail}}"), "selects-nothing no workload in lib has app=mail"),
        (resource("AuthorizationPolicy", "name: p, namespace: billing", ""), "selects-nothing"),
        (policy("p", on_gateway), "selects-nothing Gateway edge"),
        (source("ALLOW", "namespaces: [monitoring]"), "unknown-namespace"),
        (source("ALLOW", "namespaces: [web, web2]"), "unknown-namespace"),
        (source("ALLOW", "principals: [cluster.local/ns/web/sa/batch]"), "unknown-account"),
    ] {
        check_in_mesh(std::slice::from_ref(&policy), "");
        check_in_mesh(&[policy, live.to_owned()], expected);
    }
    let selecting = |name, app| policy(name, &format!("selector: {{matchLabels: {{app: {app}}}}}"));
    check_in_mesh(&[selecting("p", "books-admin"), selecting("q", "books")], "");
    check_in_mesh(&[selecting("p", "boosk"), selecting("q", "books")], "selects-nothing");
    let gateway = |metadata: &str| {
        format!("{{apiVersion: gateway.networking.k8s.io/v1, kind: Gateway, metadata: {{{metadata}}}, spec: {{}}}}")
    };
    check_in_mesh(&[policy("p", on_gateway), gateway("name: edge, namespace: lib")], "");
    check_in_mesh(&[policy("p", on_gateway), gateway("name: edge, namespace: in")], "selects-nothing Gateway in/edge");
}

#[test]
fn a_claim_whose_name_is_a_url_is_not_copied() {
    for (claim, expected) in [
        ("https://corp.test/tenant", "claim-not-copied never sets x-tenant"),
        ("org.tenant", ""),
        ("custom:tenant", ""),
    ] {
        let rules =
            format!("jwtRules: [{{issuer: a, outputClaimToHeaders: [{{header: x-tenant, claim: '{claim}'}}]}}]");
        check(&[resource("RequestAuthentication", "name: tokens, namespace: lib", &rules)], expected);
    }
}

#[test]
fn an_empty_rule_is_told_only_where_it_cancels_something() {
    const FOR_BOOKS: &str = "selector: {matchLabels: {app: books}}";
    const FROM: &str = "{from: [{source: {namespaces: [web]}}]}";
    let in_root = |spec| resource("AuthorizationPolicy", "name: all, namespace: istio-system", spec);
    let public = || policy("p", &format!("{FOR_BOOKS}, rules: [{{}}]"));
    for (documents, expected) in [
        (vec![public(), in_root("")], ""),
        (vec![public(), policy("q", &format!("rules: [{FROM}]"))], ""),
        (vec![policy("p", "rules: [{}]"), in_root("")], ""),
        (vec![public(), policy("q", &format!("{FOR_BOOKS}, rules: [{FROM}]"))], "empty-rule lib/q has no effect"),
        (vec![policy("p", "rules: [{}]"), policy("q", "")], "empty-rule lib/q has no effect"),
        (vec![policy("p", &format!("rules: [{FROM}, {{}}]"))], "empty-rule the other rules"),
        (vec![in_root("rules: [{}]")], "empty-rule any workload of the mesh"),
    ] {
        check_in_mesh(&documents, expected);
    }
}

#[test]
fn rules_that_are_meant_to_stand_apart_are_not_called_split() {
    for (action, second, expected) in [
        ("ALLOW", "to: [{operation: {paths: [/healthz, /actuator/prometheus]}}]", ""),
        ("ALLOW", "to: [{operation: {paths: [/healthz, '/api/*']}}]", "split-rule"),
        ("ALLOW", "when: [{key: 'request.headers[x-user]', notValues: ['*']}]", ""),
        ("ALLOW", "when: [{key: 'request.headers[x-user]', values: [ann]}]", "split-rule"),
        ("DENY", "to: [{operation: {paths: [/admin]}}]", ""),
    ] {
        let rules = format!("[{{from: [{{source: {{namespaces: [web]}}}}]}}, {{{second}}}]");
        check(&[policy("p", &format!("action: {action}, rules: {rules}"))], expected);
    }
}

#[test]
fn a_deny_without_ports_is_judged_by_the_ports_that_are_known() {
    for (workloads, expected) in [
        (WORKLOADS.to_owned(), &["http-field-on-tcp"][..]),
        (WORKLOADS.replace("name: tcp", "name: grpc"), &[]),
        (WORKLOADS.replace("name: tcp", "name: postgres"), &["deny-closes-tcp"]),
    ] {
        let input = read(&[workloads, operation("DENY", "methods: [TRACE]")]);
        let found = validate(&input.catalog, &input.changes, &input.diagnostics);
        assert_eq!(Vec::from_iter(found.iter().map(|it| it.code.as_str())), expected);
    }
}

#[test]
fn issuers() {
    for (configured, value, expected) in [
        ("https://id.test", "https://id.test/*", ""),
        ("https://id.test", "*/ann", ""),
        ("https://id.test/", "https://id.test/*", "unknown-issuer final slash"),
        ("https://id.test", "https://id.test/team/ann", "unknown-issuer last slash"),
        ("https://id.test", "https://other.test/*", "unknown-issuer accept \"https://id.test\""),
    ] {
        let from = format!("from: [{{source: {{requestPrincipals: ['{value}']}}}}]");
        let reading = rule("ALLOW", &format!("{from}, to: [{{operation: {{ports: ['8080'], methods: [GET]}}}}]"));
        let documents = [issuer(configured), reading];
        check_in_mesh(&documents, expected);
        check(&documents, expected);
    }
    let preflight = "from: [{source: {requestPrincipals: ['*']}}], to: [{operation: {methods: [GET, OPTIONS]}}]";
    check(&[rule("ALLOW", preflight)], "preflight-needs-token");
    check_in_mesh(&[issuer("a"), source("ALLOW", "requestPrincipals: ['*']")], "");
}

#[test]
fn providers() {
    let custom = |port: u16| {
        policy(
            "p",
            &format!(
                "action: CUSTOM, provider: {{name: gate}}, rules: [{{to: [{{operation: {{ports: ['{port}']}}}}]}}]"
            ),
        )
    };
    for (provider, port, expected) in [
        ("name: gate, envoyExtAuthzGrpc: {service: 10.0.0.1, port: 9, failOpen: true}", 5432, ""),
        ("name: gate, envoyExtAuthzHttp: {service: 10.0.0.1, port: 9}", 8080, ""),
        ("name: gate, envoyExtAuthzHttp: {service: 10.0.0.1, port: 9}", 5432, "provider-skips-tcp port 5432"),
        ("name: gates, envoyExtAuthzGrpc: {service: 10.0.0.1, port: 9}", 8080, "unknown-provider did you mean gates?"),
        ("name: gate, envoyExtAuthzGrpc: {service: a.b.svc.cluster.local, port: 9}", 8080, "unusable-provider b/a"),
        ("name: gate, envoyExtAuthzGrpc: {service: gate.test, port: 9, failOpen: true}", 8080, "fail-open-ignored"),
    ] {
        check_in_mesh(&[format!("mesh: extensionProviders: [{{{provider}}}]"), custom(port)], expected);
    }
    check(&[custom(8080)], "");
}

#[test]
fn rules_and_their_effect() {
    const FROM: &str = "{from: [{source: {namespaces: [web]}}]}";
    const TO: &str = "{to: [{operation: {ports: ['5432']}}]}";
    let gateway = "{apiVersion: v1, kind: Pod, metadata: {name: edge, namespace: in, labels: {istio: ingressgateway}}}";
    let mesh_default = || resource("AuthorizationPolicy", "name: none, namespace: istio-system", "");
    let deny = |rules: &str| policy("d", &format!("action: DENY, rules: [{rules}]"));
    for (documents, expected) in [
        (vec![policy("p", &format!("rules: [{FROM}, {TO}]"))], "split-rule remove the dash before `to`"),
        (vec![policy("p", &format!("rules: [{TO}, {FROM}]"))], ""),
        (vec![policy("p", "rules: [{}]"), policy("q", &format!("rules: [{FROM}]"))], "empty-rule lib/q has no effect"),
        (vec![deny("{}")], ""),
        (vec![deny(FROM), source("ALLOW", "namespaces: [web]")], "overruled-allow lib/d denies all"),
        (vec![deny(TO), operation("ALLOW", "ports: ['8080', '5432']")], "overruled-allow TCP port 5432"),
        (vec![deny(TO), operation("ALLOW", "ports: ['8080']")], ""),
        (vec![dry_run("p", "")], "refuses-everything once enforced"),
        (vec![dry_run("p", ""), policy("q", &format!("rules: [{FROM}]"))], ""),
        (vec![mesh_default(), gateway.to_owned()], "refuses-everything in/edge"),
        (vec![mesh_default()], ""),
        (vec![rule("AUDIT", "")], "audit-not-logged"),
        (vec![rule("AUDIT", ""), "mesh: accessLogFile: /dev/stdout".to_owned()], ""),
    ] {
        check_in_mesh(&documents, expected);
    }
}

#[test]
fn resources_that_no_proxy_enforces() {
    let peer = |metadata: &str, labels: &str| {
        resource("PeerAuthentication", metadata, &format!("selector: {{matchLabels: {{{labels}}}}}"))
    };
    check(&[policy("p", "targetRefs: [{kind: Service, name: books}]")], "needs-waypoint Service books");
    check(&[peer("name: a, namespace: istio-system", "app: books")], "ignored-peer-authentication root namespace");
    check(
        &[peers(""), resource("PeerAuthentication", "name: z, namespace: lib", "")],
        "ignored-peer-authentication lib/peers",
    );
    let overlapping = [peer("name: a, namespace: lib", "app: books"), peer("name: b, namespace: lib", "tier: back")];
    check(&overlapping, "");
    let pod = "{apiVersion: v1, kind: Pod, metadata: {name: both, namespace: lib, labels: {app: books, tier: back}}}";
    check(&[&overlapping[..], &[pod.to_owned()]].concat(), "ignored-peer-authentication on lib/both");
}

fn validated(metadata: &str, spec: &str) -> Vec<String> {
    let input = read(&[resource("AuthorizationPolicy", &format!("name: p, {metadata}"), spec)]);
    validate(&input.catalog, &input.changes, &input.diagnostics)
        .into_iter()
        .map(|found| found.code.to_string())
        .collect()
}

#[test]
fn an_annotation_silences_warnings_but_no_error() {
    let spec = "action: DENY, rules: [{to: [{operation: {paths: ['/a/*/b']}}]}]";
    let ignoring = |codes: &str| format!("annotations: {{rbacd.io/ignore: '{codes}'}}");
    assert_eq!(validated("", spec), ["deny-closes-tcp", "literal-star"]);
    assert_eq!(validated(&ignoring("literal-star"), spec), ["deny-closes-tcp"]);
    assert_eq!(validated(&ignoring("literal-star, deny-closes-tcp"), spec), [""; 0]);
    assert_eq!(validated(&ignoring("missing-rules"), "action: DENY"), ["missing-rules"]);
    assert_eq!(validated("labels: {istio.io/rev: canary}", ""), ["other-revision"]);
}

#[test]
fn one_new_resource_is_judged_against_the_catalog() {
    let live = read(&[WORKLOADS.to_owned(), operation("ALLOW", "ports: ['80']")]).catalog;
    for (new, expected) in [
        (policy("q", "selector: {matchLabels: {app: book}}"), &["selects-nothing"][..]),
        (source("DENY", "serviceAccounts: [web/front]"), &["identity-without-mtls"]),
        (resource("AuthorizationPolicy", "name: q, namespace: istio-system", "rules: [{}]"), &["empty-rule"]),
        (operation("ALLOW", "ports: [http]"), &["invalid-port"]),
        (operation("ALLOW", "ports: ['8080']"), &[]),
    ] {
        let Change::Put(object) = &read(&[&new]).changes[0] else { panic!("{new}") };
        let codes: Vec<String> =
            validate_resource(&live, object).into_iter().map(|found| found.code.to_string()).collect();
        assert_eq!(codes, expected, "{new}");
    }
}

#[test]
fn a_mistake_is_told_once_for_many_workloads() {
    let pod =
        |n| format!("{{apiVersion: v1, kind: Pod, metadata: {{name: p{n}, namespace: lib, labels: {{n: '{n}'}}}}}}");
    let documents: Vec<String> = (0..50).map(pod).chain([source("DENY", "namespaces: [lib]")]).collect();
    check(&documents, "identity-without-mtls lib/p0 (and 49 more)");
}
