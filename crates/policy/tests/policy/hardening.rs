//! Where rbacd is stricter than Istio, and where it must not be.

use rbacd_policy::{
    Decision::{self, Allow, Deny, External},
    DryRun, Request, evaluate,
};

use crate::support::{Mesh, get, header, http, policy, resource, rule};

/// rbacd's decision, and Istio's.
fn both(mesh: &Mesh, request: &Request) -> [Decision; 2] {
    [mesh.profile(), mesh.profile().under_istio()].map(|profile| evaluate(&profile, request, DryRun::Ignore).decision)
}

fn operation(action: &str, fields: &str) -> Mesh {
    Mesh::of(&[rule(action, &format!("{{to: [{{operation: {{{fields}}}}}]}}"))])
}

#[test]
fn a_blocked_path_is_blocked_in_its_other_spellings() {
    for (blocked, respelt, others) in [
        ("/a/b", "//a/b /a//b /a%2Fb /a%2fb /a%5Cb /a;x/b /a/b;x /;x/a/;y//b;z /a;x%2Fb", "/a/b/ /A/b /a/bc /c;x%2Fb"),
        ("/a/*", "//a/x /a%2Fx /a;x/ /%2Fa%5c", "/a /a;x /ab%2F /b//a/x"),
        ("*.env", "/x/.env;x /a.env;", "/a.env/ /a.env;x/b"),
        ("*/b", "/a%2Fb /a/b;x /a/;x%2Fb", "/a;x%2Fc /a%2Fbc"),
        ("/a/{*}/c", "/a/[b]/c //a/b/c /a/b%2Fc /a/b/c;x", "/a/b/d /a/b%2Fd/e /a//c"),
        ("/a/{**}", "/a/[b] /a%2Fb", "/a /a;x"),
        ("/a%2Fb", "/a%2fb //a%2Fb", "/a/b /a%5Cb"),
    ] {
        for mesh in [
            operation("DENY", &format!("paths: ['{blocked}']")),
            operation("ALLOW", &format!("notPaths: ['{blocked}']")),
        ] {
            for path in respelt.split(' ') {
                assert_eq!(both(&mesh, &get(path)), [Deny, Allow], "{path} under {blocked}");
            }
            for path in others.split(' ') {
                assert_eq!(both(&mesh, &get(path)), [Allow, Allow], "{path} under {blocked}");
            }
        }
    }
}

#[test]
fn a_path_that_permits_has_one_spelling() {
    for mesh in [operation("ALLOW", "paths: ['/a/*']"), operation("DENY", "notPaths: ['/a/*']")] {
        assert_eq!(both(&mesh, &get("//a/b")), [Deny, Deny]);
        assert_eq!(both(&mesh, &get("/a/b%2Fc;d")), [Allow, Allow]);
    }
}

#[test]
fn hidden_dot_segments_are_refused_where_a_rule_looks_at_paths() {
    let mesh = operation("ALLOW", "paths: ['/a/*']");
    for path in ["/a/..%2Fb", "/a/x%2F..%2F..%2Fb", "/a/%2e%2e;x/b", "/a/x%5c.", "/a/.%2fb"] {
        assert_eq!(both(&mesh, &get(path)), [Deny, Allow], "{path}");
    }
    for path in ["/a/...%2Fb", "/a/x..%2Fb", "/a/x;..", "/a/b?q=%2F..%2F"] {
        assert_eq!(both(&mesh, &get(path)), [Allow, Allow], "{path}");
    }
}

#[test]
fn hidden_dot_segments_pass_where_no_enforced_rule_looks_at_paths() {
    let spec = "{action: DENY, rules: [{to: [{operation: {paths: [/b]}}]}]}";
    let draft =
        resource("AuthorizationPolicy", "name: p, namespace: lib, annotations: {istio.io/dry-run: 'true'}", spec);
    let elsewhere = "{to: [{operation: {ports: ['81'], paths: [/b]}}, {operation: {ports: ['80'], methods: [PUT]}}]}";
    for document in [draft, policy(&spec.replace("DENY", "AUDIT")), rule("DENY", elsewhere)] {
        assert_eq!(Mesh::of(std::slice::from_ref(&document)).decide(&get("/a/..%2Fc")), Allow, "{document}");
    }
}

#[test]
fn a_blocked_host_is_blocked_with_a_port_or_a_final_dot() {
    for (blocked, respelt, others) in [
        ("a.test", "a.test:80 A.TEST. a.test.:80 a.test:", "a.test.b ba.test:80"),
        ("*.test", "a.test:80 a.test. a.test.:1", "a.test.b:80"),
        ("a.test:80", "a.test.:80", "a.test a.test:81"),
        ("[::1]", "[::1]:80", "[::2]:80"),
    ] {
        let mesh = operation("DENY", &format!("hosts: ['{blocked}']"));
        let to = |host: &str| http(|http| http.host = host.to_owned());
        respelt.split(' ').for_each(|host| assert_eq!(both(&mesh, &to(host)), [Deny, Allow], "{host}"));
        others.split(' ').for_each(|host| assert_eq!(both(&mesh, &to(host)), [Allow, Allow], "{host}"));
    }
}

fn forwarded(named: &str, peer: &str) -> Request {
    Request { source_ip: peer.parse().unwrap(), ..header("x-forwarded-for", named) }
}

#[test]
fn a_plaintext_caller_must_be_allowed_from_both_addresses() {
    let ranges =
        ["192.0.2.0/24", "10.0.0.1"].map(|range| format!("{{from: [{{source: {{remoteIpBlocks: [{range}]}}}}]}}"));
    let mesh = Mesh::of(&[rule("ALLOW", &ranges.join(", "))]);
    assert_eq!(both(&mesh, &forwarded("192.0.2.7", "10.0.0.2")), [Deny, Allow]);
    assert_eq!(both(&mesh, &forwarded("192.0.2.7", "10.0.0.1")), [Allow, Allow]);
    assert_eq!(both(&mesh, &forwarded("198.51.100.7", "10.0.0.1")), [Deny, Deny]);
    let gateway = Some("cluster.local/ns/edge/sa/gateway".to_owned());
    assert_eq!(both(&mesh, &Request { principal: gateway, ..forwarded("192.0.2.7", "10.0.0.2") }), [Allow, Allow]);
}

#[test]
fn a_plaintext_caller_is_denied_for_either_address() {
    let mesh = Mesh::of(&[rule("DENY", "{when: [{key: remote.ip, values: [10.0.0.1]}]}")]);
    assert_eq!(both(&mesh, &forwarded("192.0.2.7", "10.0.0.1")), [Deny, Allow]);
    assert_eq!(both(&mesh, &forwarded("10.0.0.1", "10.0.0.2")), [Deny, Deny]);
    assert_eq!(both(&mesh, &forwarded("192.0.2.7", "10.0.0.2")), [Allow, Allow]);
}

#[test]
fn only_http_passes_a_sniffed_port_that_relies_on_tokens() {
    let tokens = |more: &str| {
        let spec = format!("{{jwtRules: [{{issuer: a, jwksUri: 'https://a.test/', {more}}}]}}");
        Mesh::of(&[resource("RequestAuthentication", "name: t, namespace: lib", &spec)])
    };
    for more in
        ["presence: REQUIRED", "outputPayloadToHeader: x-a", "outputClaimToHeaders: [{header: x-a, claim: sub}]"]
    {
        assert_eq!(both(&tokens(more), &Request::to_port(7000)), [Deny, Allow], "{more}");
        assert_eq!(both(&tokens(more), &Request::to_port(5432)), [Allow, Allow], "{more}");
    }
    assert_eq!(tokens("").decide(&Request::to_port(7000)), Allow);
}

#[test]
fn only_http_passes_a_sniffed_port_that_has_an_http_authorizer() {
    let asking = |kind: &str| {
        let spec = "{action: CUSTOM, provider: {name: gate}, rules: [{to: [{operation: {ports: ['7000', '5432']}}]}]}";
        let provider = format!("extensionProviders: [{{name: gate, {kind}: {{service: 10.0.0.1, port: 9}}}}]");
        Mesh::of(&[policy(spec)]).configured(&provider)
    };
    let mesh = asking("envoyExtAuthzHttp");
    assert_eq!(both(&mesh, &Request::to_port(7000)), [Deny, Allow]);
    assert_eq!([7001, 5432].map(|port| mesh.decide(&Request::to_port(port))), [Allow, Allow]);
    assert_eq!(asking("envoyExtAuthzGrpc").decide(&Request::to_port(7000)), External);
}
