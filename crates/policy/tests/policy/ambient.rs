//! Bindings, the guard, and what ztunnel makes of policies.

use std::net::IpAddr;

use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use rbacd_policy::{
    Binding, Catalog, Change, ConnectionMatch, ConnectionRule, Decision, Destination, DryRun, Enforcer, Gap, Lists,
    Name, Narrowed, Pattern, Reach, Refusal, Request, Verdicts, Workload, evaluate, parse_documents, read_document,
};
use serde_json::json;

use crate::support::{Mesh, policy, resource, rule};

const FRONT: &str = "cluster.local/ns/web/sa/front";
const WAYPOINT: &str = "cluster.local/ns/lib/sa/gate";

fn namespace(labels: &str) -> String {
    let labels = format!("istio.io/dataplane-mode: ambient, {labels}");
    format!("{{apiVersion: v1, kind: Namespace, metadata: {{name: lib, labels: {{{labels}}}}}}}")
}

fn gateway(metadata: &str, routes: &str) -> String {
    format!(
        "{{apiVersion: gateway.networking.k8s.io/v1, kind: Gateway, metadata: {{name: gate, {metadata}}},
          spec: {{gatewayClassName: istio-waypoint, listeners: [{{port: 15008, protocol: HBONE, allowedRoutes: {{{routes}}}}}]}}}}"
    )
}

fn service(name: &str, labels: &str, spec: &str) -> String {
    format!(
        "{{apiVersion: v1, kind: Service, metadata: {{name: {name}, namespace: lib, labels: {{{labels}}}}},
          spec: {{selector: {{app: books}}, {spec}}}}}"
    )
}

fn mesh(owner: Verdicts, documents: &[String]) -> Catalog {
    Mesh::of(&[&[namespace("")], documents].concat()).catalog.with_ambient(owner)
}

fn books(catalog: &Catalog) -> &Workload {
    catalog.workload(&Name::new("lib", "books")).unwrap()
}

fn passes(catalog: &Catalog, from: Option<&str>, port: u16) -> bool {
    let request = Request { principal: from.map(str::to_owned), ..Request::to_port(port) };
    evaluate(&catalog.effective_profile(books(catalog)), &request, DryRun::Ignore).decision == Decision::Allow
}

fn put(catalog: &mut Catalog, text: &str) -> Reach {
    let (object, _) = read_document(&parse_documents(text).unwrap()[0], None).objects.remove(0);
    catalog.apply(Change::Put(object))
}

#[test]
fn where_istiod_is_open_rbacd_is_closed() {
    let tokens = |rule: &str| {
        let spec = format!("{{jwtRules: [{{issuer: i, jwksUri: 'https://keys.test/', {rule}}}]}}");
        resource("RequestAuthentication", "name: p, namespace: lib", &spec)
    };
    for document in [
        rule("DENY", "{to: [{operation: {methods: [DELETE]}}]}"),
        rule("DENY", "{when: [{key: 'request.headers[x]', values: [blue]}]}"),
        rule("DENY", "{when: [{key: source.serviceAccount, values: [web/front]}]}"),
        rule("DENY", "{from: [{source: {trustDomains: [cluster.local]}}]}"),
        rule("DENY", "{from: [{source: {namespaces: ['w*b']}}]}"),
        rule("ALLOW", "{from: [{source: {namespaces: [web], trustDomains: [far.example]}}]}"),
        policy("{action: CUSTOM, provider: {name: authz}, rules: [{}]}"),
        policy("{selector: {}}"),
        tokens("presence: REQUIRED"),
    ] {
        let documents = [document];
        assert!(passes(&mesh(Verdicts::Istio, &documents), Some(FRONT), 80), "{documents:?}");
        assert!(!passes(&mesh(Verdicts::Rbacd, &documents), Some(FRONT), 80), "{documents:?}");
    }
    for owner in [Verdicts::Istio, Verdicts::Rbacd] {
        let with_port = mesh(owner, &[rule("DENY", "{to: [{operation: {methods: [DELETE], ports: ['80']}}]}")]);
        assert!(!passes(&with_port, Some(FRONT), 80) && passes(&with_port, Some(FRONT), 81));
        assert!(!passes(&mesh(owner, &[rule("ALLOW", "{to: [{operation: {paths: ['*']}}]}")]), Some(FRONT), 80));
        assert!(passes(&mesh(owner, &[tokens("")]), Some(FRONT), 80));
        assert!(!passes(&mesh(owner, &[]), Some("far.example/ns/web/sa/front"), 80));
    }
}

#[test]
fn a_narrowing_says_which_way_it_errs() {
    for (action, text, in_istio, in_rbacd) in [
        ("DENY", "{to: [{operation: {methods: [PUT]}}]}", Narrowed::NeverFires, Narrowed::DeniesMore),
        ("DENY", "{to: [{operation: {methods: [PUT], ports: ['80']}}]}", Narrowed::DeniesMore, Narrowed::DeniesMore),
        (
            "DENY",
            "{to: [{operation: {paths: [/]}}, {operation: {ports: ['80']}}]}",
            Narrowed::FiresLess,
            Narrowed::DeniesMore,
        ),
        ("ALLOW", "{from: [{source: {remoteIpBlocks: [10.0.0.1]}}]}", Narrowed::AllowsNothing, Narrowed::AllowsNothing),
    ] {
        let catalog = mesh(Verdicts::Istio, &[rule(action, text)]);
        let effects =
            [Verdicts::Istio, Verdicts::Rbacd].map(|it| catalog.policies().next().unwrap().narrowings(it)[0].effect);
        assert_eq!(effects, [in_istio, in_rbacd], "{text}");
    }
}

#[test]
fn istiod_loses_some_port_exceptions() {
    let peers = |name: &str, spec: &str| resource("PeerAuthentication", name, spec);
    let own = |mode: &str, port: &str| {
        let spec = format!(
            "{{selector: {{matchLabels: {{app: books}}}}, mtls: {{mode: {mode}}}, portLevelMtls: {{'80': {{mode: {port}}}}}}}"
        );
        peers("name: own, namespace: lib", &spec)
    };
    let root = peers("name: all, namespace: istio-system", "{mtls: {mode: STRICT}}");
    let unset = peers("name: all, namespace: lib", "{}");
    // Whether plaintext passes on ports 80 and 81.
    for (documents, in_istio, in_rbacd) in [
        (vec![root.clone(), own("UNSET", "PERMISSIVE")], [true, false], [true, false]),
        (vec![root.clone(), own("UNSET", "DISABLE")], [false, false], [true, false]),
        (vec![root.clone(), own("PERMISSIVE", "STRICT")], [true, true], [false, true]),
        (vec![root, unset, own("UNSET", "PERMISSIVE")], [true, true], [true, false]),
    ] {
        for (owner, expected) in [(Verdicts::Istio, in_istio), (Verdicts::Rbacd, in_rbacd)] {
            let catalog = mesh(owner, &documents);
            assert_eq!([80, 81].map(|port| passes(&catalog, None, port)), expected, "{owner:?} {documents:?}");
            assert!(passes(&catalog, Some(FRONT), 80));
        }
    }
}

#[test]
fn a_binding_follows_labels_traffic_and_allowed_routes() {
    let (name, foreign) = (Name::new("lib", "gate"), Name::new("edge", "gate"));
    let (own, elsewhere) =
        ("istio.io/use-waypoint: gate", "istio.io/use-waypoint: gate, istio.io/use-waypoint-namespace: edge");
    let (near, far) = (gateway("namespace: lib", ""), |routes| gateway("namespace: edge", routes));
    let for_pods = gateway("namespace: lib, labels: {istio.io/waypoint-for: workload}", "");
    let chosen = "namespaces: {from: Selector, selector: {matchExpressions: [{key: team, operator: In, values: [a]}]}}";
    let labelled = |labels| service("books", labels, "");
    for (documents, expected) in [
        (vec![near.clone()], Err(Binding::None)),
        (vec![near.clone(), namespace(own)], Ok(&name)),
        (vec![near.clone(), namespace(own), labelled("istio.io/use-waypoint: none")], Err(Binding::None)),
        (vec![labelled(own)], Err(Binding::Missing(name.clone()))),
        (vec![for_pods.clone(), namespace(own)], Err(Binding::None)),
        (vec![for_pods, labelled(own)], Err(Binding::Refused(name.clone(), Refusal::Traffic))),
        (
            vec![near.clone(), service("books", own, "type: ExternalName")],
            Err(Binding::Refused(name.clone(), Refusal::ExternalName)),
        ),
        (vec![near, service("books", own, "clusterIP: None")], Err(Binding::Refused(name.clone(), Refusal::Headless))),
        (vec![far(""), labelled(elsewhere)], Err(Binding::Refused(foreign.clone(), Refusal::Namespace))),
        (vec![far("namespaces: {from: All}"), labelled(elsewhere)], Ok(&foreign)),
        (vec![far(chosen), labelled(elsewhere)], Err(Binding::Refused(foreign.clone(), Refusal::Namespace))),
        (vec![far(chosen), labelled(elsewhere), namespace("team: a")], Ok(&foreign)),
    ] {
        let catalog = mesh(Verdicts::Rbacd, &documents);
        let binding = catalog.binding(Destination::Service(catalog.service(&Name::new("lib", "books")).unwrap()));
        assert_eq!(binding.gateway().map(|it| &it.name).ok_or(binding.clone()), expected, "{documents:?}");
        let served = catalog.waypoints().flat_map(|gateway| catalog.behind(gateway));
        assert_eq!(served.filter(|it| matches!(it, Destination::Service(_))).count(), usize::from(expected.is_ok()));
    }
    let unready = [gateway("namespace: lib, uid: g", "")];
    assert!(mesh(Verdicts::Istio, &unready).waypoint(&name).is_none());
    assert!(mesh(Verdicts::Rbacd, &unready).waypoint(&name).is_some());
}

#[test]
fn under_rbacd_only_its_waypoint_reaches_a_workload() {
    let bound = [namespace("istio.io/use-waypoint: gate"), gateway("namespace: lib", "")];
    let who = |catalog: &Catalog, port| [Some(WAYPOINT), Some(FRONT), None].map(|from| passes(catalog, from, port));
    assert_eq!(who(&mesh(Verdicts::Istio, &bound), 80), [true; 3]);
    let guarded = mesh(Verdicts::Rbacd, &bound);
    assert_eq!([who(&guarded, 80), who(&guarded, 9090)], [[true, false, false]; 2]);
    assert_eq!(guarded.profile(books(&guarded)), guarded.profile(books(&guarded)));
    assert_eq!(guarded.profile(books(&guarded)).resources().count(), 0);
    assert_eq!(who(&mesh(Verdicts::Rbacd, &bound[..1]), 80), [false; 3]);
    let misspelt = [bound[0].clone(), gateway("namespace: lib, labels: {istio.io/waypoint-for: services}", "")];
    assert_eq!(who(&mesh(Verdicts::Rbacd, &misspelt), 80), [false; 3]);

    let apart = service("metrics", "istio.io/use-waypoint: none", "ports: [{port: 9090}, {port: 80}]");
    let partly = mesh(Verdicts::Rbacd, &[&bound[..], &[apart]].concat());
    assert_eq!([who(&partly, 80), who(&partly, 9090)], [[true, false, false], [true; 3]]);
    for spec in ["clusterIP: None, ports: [{port: 9090}]", "ports: [{port: 9090}]"] {
        let labelled = service("books", "istio.io/use-waypoint: gate", "ports: [{port: 80}]");
        let beside = mesh(Verdicts::Rbacd, &[bound[1].clone(), labelled, service("peers", "", spec)]);
        assert_eq!(who(&beside, 9090), [true, false, false], "{spec}");
    }
    let opted_out = [namespace("istio.io/use-waypoint: gate, rbacd.io/waypoint-bypass: allow"), bound[1].clone()];
    assert_eq!(who(&mesh(Verdicts::Rbacd, &opted_out), 80), [true; 3]);
}

#[test]
fn a_waypoint_takes_only_what_targets_it_and_what_may_have_been_meant_to() {
    let targeting = |name: &str, namespace: &str, target: &str| {
        let spec = format!("{{targetRefs: [{{{target}}}]}}");
        resource("AuthorizationPolicy", &format!("name: {name}, namespace: {namespace}"), &spec)
    };
    let api = "group: gateway.networking.k8s.io";
    let catalog = mesh(
        Verdicts::Rbacd,
        &[
            namespace("istio.io/use-waypoint: gate"),
            gateway("namespace: lib", ""),
            policy("{}"),
            targeting("service", "lib", "kind: Service, name: books"),
            targeting("other", "lib", "kind: Service, name: films"),
            targeting("typo", "lib", "kind: Servce, name: books"),
            targeting("gateway", "lib", &format!("{api}, kind: Gateway, name: gate")),
            targeting("class", "istio-system", &format!("{api}, kind: GatewayClass, name: istio-waypoint")),
            targeting("misplaced", "lib", &format!("{api}, kind: GatewayClass, name: istio-waypoint")),
        ],
    );
    let gateway = catalog.waypoints().next().unwrap();
    let profile = catalog.waypoint_profile(gateway, catalog.behind(gateway)[0]);
    let names = Vec::from_iter(profile.resources().map(|(_, meta)| &*meta.name.name));
    assert_eq!(names, ["class", "gateway", "service", "typo"]);
    assert_eq!(Vec::from_iter(catalog.waypoint_resources(gateway).iter().map(|(_, meta)| &*meta.name.name)), names);
}

#[test]
fn an_edit_reaches_the_namespaces_that_share_a_waypoint_and_no_others() {
    let mut catalog = mesh(Verdicts::Rbacd, &[]);
    let both = |first: &str, second: &str| Reach::Namespaces(vec![first.into(), second.into()]);
    let shared = service("books", "istio.io/use-waypoint: gate, istio.io/use-waypoint-namespace: edge", "");
    assert_eq!(put(&mut catalog, &shared), both("lib", "edge"));
    assert_eq!(put(&mut catalog, &gateway("namespace: edge", "namespaces: {from: All}")), both("edge", "lib"));
    assert_eq!(put(&mut catalog, &policy("{}")), both("lib", "edge"));
    assert!(catalog.within(&["lib"]).waypoint(&Name::new("edge", "gate")).is_some());
    assert_eq!(put(&mut catalog, &service("books", "", "")), both("lib", "edge"));
    assert_eq!(put(&mut catalog, &rule("DENY", "{}")), Reach::Namespace("lib".into()));
    assert!(catalog.within(&["lib"]).waypoint(&Name::new("edge", "gate")).is_none());
}

#[test]
fn ztunnel_is_taken_for_istios_unless_all_of_it_is_marked() {
    let ztunnel = |name: &str, namespace: &str, labels: &str| {
        format!(
            "{{apiVersion: v1, kind: Pod, metadata: {{name: {name}, namespace: {namespace}, labels: {{{labels}}}}},
              spec: {{containers: [{{name: istio-proxy, args: [proxy, ztunnel]}}]}}}}"
        )
    };
    let ours = |namespace| ztunnel("a", namespace, "rbacd.io/control-plane: rbacd");
    for (documents, expected) in [
        (vec![], Verdicts::Istio),
        (vec![ours("istio-system")], Verdicts::Rbacd),
        (vec![ours("lib")], Verdicts::Istio),
        (vec![ours("istio-system"), ztunnel("b", "istio-system", "")], Verdicts::Istio),
        (vec![ours("istio-system"), ztunnel("b", "lib", "")], Verdicts::Rbacd),
    ] {
        let catalog = Mesh::of(&documents).catalog;
        assert_eq!([catalog.ambient_owner(), catalog.within(&["lib"]).ambient_owner()], [expected; 2], "{documents:?}");
        assert_eq!(catalog.with_ambient(Verdicts::Istio).ambient_owner(), Verdicts::Istio);
    }
}

#[test]
fn a_pod_is_behind_rbacds_ztunnel_only_once_it_is_captured() {
    for (annotations, enforcer, speaks_hbone) in [
        ("", Enforcer::None(Gap::NotCaptured), false),
        ("ambient.istio.io/redirection: pending", Enforcer::Ztunnel, false),
        ("ambient.istio.io/redirection: enabled", Enforcer::Ztunnel, true),
        (
            "ambient.istio.io/redirection: enabled, ambient.istio.io/bypass-inbound-capture: 'true'",
            Enforcer::None(Gap::BypassesCapture),
            true,
        ),
    ] {
        let pod = format!(
            "{{apiVersion: v1, kind: Pod, metadata: {{name: books, namespace: lib, uid: p, annotations: {{{annotations}}}}},
              status: {{podIP: 10.0.0.1}}}}"
        );
        let catalog = mesh(Verdicts::Rbacd, &[pod]);
        let pod = books(&catalog);
        assert_eq!(
            (catalog.enforcer(pod), catalog.speaks_hbone(pod), catalog.is_ambient(pod)),
            (enforcer, speaks_hbone, true)
        );
    }
}

fn lists_hold<T>(lists: &Lists<T>, fits: impl Fn(&T) -> bool) -> bool {
    (lists.any_of.is_empty() || lists.any_of.iter().any(&fits)) && !lists.none_of.iter().any(&fits)
}

/// As ztunnel reads it.
fn rule_matches(rule: &ConnectionRule, request: &Request) -> bool {
    let principal = request.principal.as_deref();
    let part = |index| principal.and_then(|it| it.split('/').nth(index));
    let holds = |entry: &ConnectionMatch| {
        *entry != ConnectionMatch::default()
            && lists_hold(&entry.principals, |text| principal.is_some_and(|it| Pattern::of(text).matches(it)))
            && lists_hold(&entry.namespaces, |text| Pattern::of(text).matches(part(2).unwrap_or_default()))
            && lists_hold(&entry.service_accounts, |it| (part(2), part(4)) == (Some(&*it.namespace), Some(&*it.name)))
            && lists_hold(&entry.source_ips, |range| range.contains(&request.source_ip))
            && lists_hold(&entry.destination_ips, |range| range.contains(&request.destination_ip))
            && lists_hold(&entry.ports, |port| *port == request.port)
    };
    rule.clauses.iter().all(|clause| clause.iter().any(holds))
}

fn random_policy(random: &mut StdRng, index: usize) -> String {
    const SOURCE: [(&str, &str, &[&str]); 6] = [
        ("principals", "notPrincipals", &["*", FRONT, "old.example/ns/web/sa/*", "*/sa/back"]),
        ("namespaces", "notNamespaces", &["web", "we*", "*ps", "w*b", "*"]),
        ("trustDomains", "notTrustDomains", &["cluster.local", "old.example", "far.example", "*.local"]),
        ("ipBlocks", "notIpBlocks", &["10.0.0.9/8", "127.0.0.1"]),
        ("remoteIpBlocks", "notRemoteIpBlocks", &["10.0.0.0/8"]),
        ("requestPrincipals", "notRequestPrincipals", &["*"]),
    ];
    const OPERATION: [(&str, &str, &[&str]); 3] =
        [("ports", "notPorts", &["80", "5432"]), ("ports", "notPorts", &["81"]), ("methods", "notMethods", &["GET"])];
    const WHEN: [(&str, &str); 4] = [
        ("source.serviceAccount", "web/front"),
        ("destination.ip", "10.0.0.0/8"),
        ("destination.port", "80"),
        ("connection.sni", "a"),
    ];
    let entries = |random: &mut StdRng, part: &str, fields: &[(&str, &str, &[&str])]| {
        Vec::from_iter((0..random.random_range(0..3)).map(|_| {
            let mut entry = json!({});
            for _ in 0..random.random_range(1..3) {
                let (name, negated, values) = fields.choose(random).unwrap();
                entry[if random.random_ratio(1, 3) { *negated } else { *name }] = json!([values.choose(random)]);
            }
            json!({part: entry})
        }))
    };
    let rules = Vec::from_iter((0..random.random_range(1..3)).map(|_| {
        let (key, value) = WHEN.choose(random).unwrap();
        let list = if random.random() { "values" } else { "notValues" };
        let when = Vec::from_iter(random.random_ratio(1, 3).then(|| json!({"key": key, list: [value]})));
        json!({"from": entries(random, "source", &SOURCE), "to": entries(random, "operation", &OPERATION), "when": when})
    }));
    let spec = json!({"action": (["ALLOW", "ALLOW", "DENY"].choose(random)), "rules": rules});
    resource("AuthorizationPolicy", &format!("name: p{index}, namespace: lib"), &spec.to_string())
}

#[test]
fn the_connection_rules_decide_as_the_evaluator_does() {
    let mut allowed = 0;
    for seed in 0..200 {
        let random = &mut StdRng::seed_from_u64(seed);
        let mut documents = Vec::from_iter((0..random.random_range(1..3)).map(|index| random_policy(random, index)));
        let [all, one] = [(); 2].map(|()| *["STRICT", "PERMISSIVE", "DISABLE"].choose(random).unwrap());
        let modes = json!({"selector": {"matchLabels": {"app": "books"}}, "mtls": {"mode": all}, "portLevelMtls": {"81": {"mode": one}}});
        documents.push(resource("PeerAuthentication", "name: p, namespace: lib", &modes.to_string()));
        documents.push(namespace(""));
        let catalog = Mesh::of(&documents).configured("trustDomainAliases: [old.example]").catalog;
        let catalog = catalog.with_ambient(Verdicts::Rbacd);
        let profile = catalog.ztunnel_profile(books(&catalog));
        let rules = profile.connection_rules();
        let addresses: [IpAddr; 2] = [[127, 0, 0, 1].into(), [10, 1, 2, 3].into()];
        for principal in [None, Some(FRONT), Some("cluster.local/ns/web/sa/back"), Some("cluster.local/ns/ops/sa/x")] {
            for (port, address) in [80, 81, 5432].into_iter().flat_map(|port| addresses.map(|it| (port, it))) {
                let principal = principal.map(str::to_owned);
                let request =
                    Request { principal, source_ip: address, destination_ip: address, ..Request::to_port(port) };
                let any = |rules: &[ConnectionRule]| rules.iter().any(|rule| rule_matches(rule, &request));
                let is_allowed = !any(&rules.deny) && rules.allow.as_deref().is_none_or(any);
                let expected = evaluate(&profile, &request, DryRun::Ignore).decision == Decision::Allow;
                assert_eq!(is_allowed, expected, "seed {seed}: {request:?}\n{documents:#?}\n{rules:?}");
                allowed += usize::from(is_allowed);
            }
        }
    }
    assert!((500..4000).contains(&allowed), "{allowed} of 4800 were allowed");
}
