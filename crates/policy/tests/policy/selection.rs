//! Which resources, modes and protocols apply to a workload.

use rbacd_policy::{
    Catalog, Change,
    Decision::{Allow, Deny},
    Key, Kind,
    MtlsMode::{Disable, Permissive, Strict},
    Name,
    Protocol::{Http, Sniffed, Tcp},
};

use crate::support::{Mesh, from, get, resource};

#[test]
fn policies_come_from_the_own_and_the_root_namespace() {
    let gateway = "{group: gateway.networking.k8s.io, kind: Gateway, name: edge}";
    let on_gateway = format!("{{targetRefs: [{gateway}]}}");
    for (metadata, spec, applies) in [
        ("namespace: lib", "{}", true),
        ("namespace: istio-system", "{}", true),
        ("namespace: other", "{}", false),
        ("namespace: lib", "{selector: {matchLabels: {app: books, tier: back}}}", true),
        ("namespace: lib", "{selector: {matchLabels: {app: books, tier: front}}}", false),
        ("namespace: istio-system", "{selector: {matchLabels: {app: books}}}", true),
        ("namespace: lib", "{targetRef: {kind: Service, name: books}}", false),
        ("namespace: lib", &on_gateway, false),
        ("namespace: lib, labels: {istio.io/rev: default}", "{}", true),
        ("namespace: lib, labels: {istio.io/rev: canary}", "{}", false),
    ] {
        let mesh = Mesh::of(&[resource("AuthorizationPolicy", &format!("name: p, {metadata}"), spec)]);
        assert_eq!(mesh.errors(), [""; 0], "{metadata} {spec}");
        assert_eq!(mesh.profile().policies.len(), usize::from(applies), "{metadata} {spec}");
    }
}

#[test]
fn a_policy_follows_its_last_selector_and_all_come_in_the_order_of_their_names() {
    let selecting = |(name, labels): (&str, &str)| {
        let spec = format!("{{selector: {{matchLabels: {{{labels}}}}}}}");
        resource("AuthorizationPolicy", &format!("name: {name}, namespace: lib"), &spec)
    };
    let first =
        [("a", "tier: back"), ("b", "app: books"), ("c", "app: other"), ("d", "app: books"), ("e", "tier: back")];
    let edits = [("b", "app: other"), ("c", "app: books, tier: back")];
    let mut mesh = Mesh::of(&Vec::from_iter(first.into_iter().chain(edits).map(selecting)));
    let names = |catalog: &Catalog| {
        let profile = catalog.profile(catalog.workloads().next().unwrap());
        String::from_iter(profile.policies.iter().map(|policy| &*policy.meta.name.name))
    };
    let snapshot = mesh.catalog.clone();
    mesh.catalog.apply(Change::Remove(Key { kind: Kind::AuthorizationPolicy, name: Name::new("lib", "a") }));
    assert_eq!([names(&snapshot), names(&mesh.catalog)], ["acde", "cde"]);
}

#[test]
fn a_gateway_target_selects_its_pods_in_the_same_namespace() {
    let pod = "{apiVersion: v1, kind: Pod, metadata: {name: books, namespace: lib, \
               labels: {gateway.networking.k8s.io/gateway-name: edge}}}";
    for (namespace, name, applies) in [("lib", "edge", true), ("lib", "inner", false), ("istio-system", "edge", false)]
    {
        let spec = format!("{{targetRef: {{group: gateway.networking.k8s.io, kind: Gateway, name: {name}}}}}");
        let policy = resource("AuthorizationPolicy", &format!("name: p, namespace: {namespace}"), &spec);
        assert_eq!(Mesh::of(&[pod.to_owned(), policy]).profile().policies.len(), usize::from(applies));
    }
}

#[test]
fn the_root_namespace_is_configurable() {
    let policy = resource("AuthorizationPolicy", "name: p, namespace: istio-system", "{}");
    assert_eq!(Mesh::of(&[policy]).configured("rootNamespace: mesh").decide(&get("/")), Allow);
}

fn peer(metadata: &str, spec: &str) -> String {
    resource("PeerAuthentication", metadata, &format!("{{{spec}}}"))
}

#[test]
fn the_most_specific_mode_that_is_set_wins() {
    const BOOKS: &str = "selector: {matchLabels: {app: books}}";
    let mesh_wide = || peer("name: m, namespace: istio-system", "mtls: {mode: STRICT}");
    let in_lib = |name: &str, spec: &str| peer(&format!("name: {name}, namespace: lib"), spec);
    let dated = |name: &str, year: u16, mode: &str| {
        let metadata = format!("name: {name}, namespace: lib, creationTimestamp: '{year}-01-01T00:00:00Z'");
        peer(&metadata, &format!("mtls: {{mode: {mode}}}"))
    };
    let cases = [
        (vec![], [Permissive, Permissive]),
        (vec![mesh_wide()], [Strict, Strict]),
        (vec![mesh_wide(), in_lib("n", "mtls: {mode: DISABLE}")], [Disable, Disable]),
        (vec![mesh_wide(), in_lib("n", "mtls: {mode: UNSET}")], [Strict, Strict]),
        (
            vec![mesh_wide(), in_lib("w", &format!("{BOOKS}, portLevelMtls: {{80: {{mode: DISABLE}}}}"))],
            [Disable, Strict],
        ),
        (
            vec![in_lib("n", "mtls: {mode: DISABLE}"), in_lib("w", &format!("{BOOKS}, mtls: {{mode: STRICT}}"))],
            [Strict; 2],
        ),
        (vec![peer("name: w, namespace: istio-system", &format!("{BOOKS}, mtls: {{mode: STRICT}}"))], [Permissive; 2]),
        (vec![dated("a", 2024, "STRICT"), dated("b", 2020, "DISABLE")], [Disable, Disable]),
        (vec![dated("b", 2020, "STRICT"), dated("a", 2020, "DISABLE")], [Disable, Disable]),
        (vec![dated("a", 2020, "UNSET"), dated("b", 2024, "STRICT")], [Permissive, Permissive]),
    ];
    for (documents, expected) in cases {
        let profile = Mesh::of(&documents).profile();
        assert_eq!([80, 81].map(|port| profile.mtls_mode(Some(port))), expected, "{documents:#?}");
    }
}

#[test]
fn the_mode_decides_who_can_connect() {
    let callers = [get("/"), from("cluster.local/ns/web/sa/front"), from("foreign.test/ns/web/sa/front")];
    for (mode, expected) in
        [("STRICT", [Deny, Allow, Deny]), ("PERMISSIVE", [Allow, Allow, Deny]), ("DISABLE", [Allow, Deny, Deny])]
    {
        let mesh = Mesh::of(&[peer("name: n, namespace: lib", &format!("mtls: {{mode: {mode}}}"))]);
        assert_eq!(callers.each_ref().map(|request| mesh.decide(request)), expected, "{mode}");
    }
}

#[test]
fn a_service_port_gives_the_protocol_of_its_target() {
    for (port, expected) in [
        ("name: http-web, port: 1", Http),
        ("name: GRPC, port: 1", Http),
        ("name: grpc-web-ui, port: 1", Http),
        ("name: https, port: 1", Tcp),
        ("name: redis-cache, port: 1", Tcp),
        ("name: web, port: 1", Sniffed),
        ("name: httpd, port: 1", Sniffed),
        ("name: db, port: 3306", Tcp),
        ("name: tcp, appProtocol: kubernetes.io/h2c, port: 1", Http),
        ("name: http, appProtocol: custom, port: 1", Sniffed),
        ("name: http, protocol: UDP, port: 1", Sniffed),
    ] {
        let service = format!(
            "{{apiVersion: v1, kind: Service, metadata: {{name: more, namespace: lib}}, \
             spec: {{selector: {{tier: back}}, ports: [{{{port}, targetPort: 7000}}]}}}}"
        );
        let profile = Mesh::of(&[service]).profile();
        assert_eq!([profile.protocol(7000), profile.protocol(1)], [expected, Sniffed], "{port}");
    }
}

#[test]
fn only_a_tcp_port_that_is_named_or_numbered_so_stops_waiting_for_a_silent_caller() {
    for (port, target, seconds) in [
        ("name: mysql, port: 1", 7000, 1),
        ("name: tcp-SMTP-in, port: 1", 7000, 1),
        ("name: nats, appProtocol: tcp, port: 1", 7000, 1),
        ("name: db, port: 3306", 7000, 1),
        ("name: tcp, port: 1", 25, 1),
        ("name: tcp, port: 1", 7000, 0),
        ("name: smtp, port: 1", 7000, 0),
        ("name: http-mysql, port: 3306", 7000, 0),
    ] {
        let service = format!(
            "{{apiVersion: v1, kind: Service, metadata: {{name: more, namespace: lib}}, \
             spec: {{selector: {{tier: back}}, ports: [{{{port}, targetPort: {target}}}]}}}}"
        );
        let mesh = Mesh::of(&[service]);
        assert_eq!(mesh.profile().detection_timeout(target).as_secs(), seconds, "{port}");
        assert_eq!(mesh.configured("protocolDetectionTimeout: 5s").profile().detection_timeout(target).as_secs(), 5);
    }
}
