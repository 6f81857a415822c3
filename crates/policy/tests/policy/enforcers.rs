use rbacd_policy::{
    Catalog, Decision, DryRun, Enforcer, Gap, MtlsMode, Name, Protocol, Request, Unprotected, Verdicts, Workload,
    evaluate,
};

use crate::support::{Mesh, get, resource};

const OURS: &str = r#"annotations: {sidecar.istio.io/status: '{"revision":"default","volumes":["rbacd-token"]}'}"#;
const ISTIOS: &str = r#"annotations: {sidecar.istio.io/status: '{"revision":"default","volumes":["istio-envoy"]}'}"#;
const CANARY: &str = r#"annotations: {sidecar.istio.io/status: '{"revision":"canary"}'}"#;
const OPTS_OUT: &str = "labels: {sidecar.istio.io/inject: 'false'}";
const ENABLED: &str = "uid: n1, labels: {istio-injection: enabled}";

fn pod(metadata: &str, spec: &str) -> String {
    format!("{{apiVersion: v1, kind: Pod, metadata: {{name: w, namespace: shop, {metadata}}}, spec: {{{spec}}}}}")
}

fn live_pod(metadata: &str) -> String {
    pod(&format!("uid: p1, {metadata}"), "")
}

fn namespace(metadata: &str) -> String {
    format!("{{apiVersion: v1, kind: Namespace, metadata: {{name: shop, {metadata}}}}}")
}

fn allow_nothing(namespace: &str, metadata: &str) -> String {
    resource("AuthorizationPolicy", &format!("name: p, namespace: {namespace}, {metadata}"), "{}")
}

fn scene(documents: &[String]) -> (Catalog, Workload) {
    let catalog = Mesh::of(documents).catalog;
    let workload = Workload::clone(catalog.workload(&Name::new("shop", "w")).unwrap());
    (catalog, workload)
}

fn decide(documents: &[String], request: &Request) -> Decision {
    let (catalog, workload) = scene(documents);
    evaluate(&catalog.effective_profile(&workload), request, DryRun::Ignore).decision
}

fn gap(documents: &[String]) -> Option<Unprotected> {
    let (catalog, workload) = scene(documents);
    catalog.unprotected_by_any(&workload)
}

#[test]
fn every_workload_has_one_enforcer() {
    let ambient = "uid: n1, labels: {istio.io/dataplane-mode: ambient}";
    let forged = format!("{OPTS_OUT}, {OURS}");
    let cases = [
        (vec![pod("", "")], Enforcer::Rbacd),
        (vec![pod("", ""), namespace("")], Enforcer::Rbacd),
        (vec![pod("", ""), namespace("uid: n1")], Enforcer::None(Gap::OutsideMesh)),
        (vec![pod("", ""), namespace("labels: {istio-injection: disabled}")], Enforcer::None(Gap::OptedOut)),
        (vec![pod("", ""), namespace("labels: {istio.io/rev: canary}")], Enforcer::Istio),
        (vec![pod(OPTS_OUT, ""), namespace(ENABLED)], Enforcer::None(Gap::OptedOut)),
        (vec![pod("annotations: {sidecar.istio.io/inject: 'false'}", "")], Enforcer::None(Gap::OptedOut)),
        (vec![pod("", "hostNetwork: true")], Enforcer::None(Gap::HostNetwork)),
        (vec![pod("labels: {istio: ingressgateway, sidecar.istio.io/inject: 'false'}", "")], Enforcer::Istio),
        (vec![pod("labels: {istio.io/dataplane-mode: none}", "")], Enforcer::None(Gap::OptedOut)),
        (vec![pod("labels: {istio.io/dataplane-mode: none}", ""), namespace(ENABLED)], Enforcer::Rbacd),
        (
            vec![pod("annotations: {ambient.istio.io/bypass-inbound-capture: 'true'}", "")],
            Enforcer::None(Gap::BypassesCapture),
        ),
        (vec![live_pod(OURS)], Enforcer::Rbacd),
        (vec![live_pod(&format!("labels: {{istio: ingressgateway}}, {OURS}"))], Enforcer::Rbacd),
        (vec![live_pod(ISTIOS)], Enforcer::Istio),
        (vec![live_pod(CANARY)], Enforcer::Istio),
        (vec![live_pod(&forged)], Enforcer::None(Gap::OptedOut)),
        (vec![live_pod("")], Enforcer::None(Gap::NotInjected)),
        (vec![live_pod(""), namespace(ENABLED)], Enforcer::None(Gap::OlderThanLabel)),
        (vec![live_pod(""), namespace("uid: n1")], Enforcer::None(Gap::OutsideMesh)),
        (vec![live_pod(""), namespace(ambient)], Enforcer::Ztunnel),
        (vec![live_pod(OURS), namespace(ambient)], Enforcer::Rbacd),
        (vec![live_pod("labels: {istio.io/dataplane-mode: none}"), namespace(ambient)], Enforcer::None(Gap::OptedOut)),
    ];
    for (documents, expected) in cases {
        let (catalog, workload) = scene(&documents);
        assert_eq!(catalog.enforcer(&workload), expected, "{documents:?}");
    }
}

#[test]
fn a_running_pods_containers_count_for_more_than_its_labels_and_annotations() {
    let gateway = "labels: {istio: api-gateway}";
    let with_proxy = |args: &str| format!("containers: [{{name: app}}, {{name: istio-proxy, args: [{args}]}}]");
    let without = "containers: [{name: app}]".to_owned();
    for (metadata, spec, enforcer, is_gateway) in [
        (ISTIOS, without.clone(), Enforcer::None(Gap::NotInjected), false),
        (gateway, without, Enforcer::None(Gap::NotInjected), false),
        (gateway, with_proxy("proxy, router"), Enforcer::Istio, true),
        (&format!("{gateway}, {ISTIOS}"), with_proxy("proxy, sidecar"), Enforcer::Istio, false),
        (ISTIOS, with_proxy("agent, --sidecar"), Enforcer::Rbacd, false),
        ("", with_proxy("agent, --sidecar"), Enforcer::Rbacd, false),
    ] {
        let (catalog, workload) = scene(&[pod(&format!("uid: p1, {metadata}"), &spec)]);
        let found = (catalog.enforcer(&workload), catalog.is_istio_gateway(&workload), workload.speaks_mtls);
        assert_eq!(found, (enforcer, is_gateway, enforcer == Enforcer::Rbacd), "{metadata} {spec}");
    }
}

#[test]
fn a_stream_shows_a_proxy_of_ours() {
    let (catalog, workload) = scene(&[live_pod("")]);
    assert_eq!(catalog.with_streams([workload.name.clone()]).enforcer(&workload), Enforcer::Rbacd);
}

#[test]
fn everything_passes_where_no_proxy_looks() {
    let excluded = pod("annotations: {traffic.sidecar.istio.io/excludeInboundPorts: '81'}", "");
    let closed = allow_nothing("shop", "");
    assert_eq!(decide(&[pod(OPTS_OUT, ""), closed.clone()], &get("/")), Decision::Allow);
    assert_eq!(decide(&[excluded.clone(), closed.clone()], &Request::to_port(81)), Decision::Allow);
    assert_eq!(decide(&[excluded, closed], &get("/")), Decision::Deny);
}

#[test]
fn only_istio_limits_its_capture_to_the_included_ports() {
    let only_81 = pod("annotations: {traffic.sidecar.istio.io/includeInboundPorts: '81'}", "");
    let (catalog, workload) = scene(&[only_81]);
    assert_eq!(catalog.enforcer_on(&workload, 80), Enforcer::Rbacd);
    let under_istio = catalog.with_verdicts(Some(Verdicts::Istio));
    assert_eq!(under_istio.enforcer_on(&workload, 80), Enforcer::None(Gap::ExcludedPort));
}

#[test]
fn istio_captures_an_included_port_even_if_it_is_excluded_too() {
    let both = "traffic.sidecar.istio.io/includeInboundPorts: '81', traffic.sidecar.istio.io/excludeInboundPorts: '81'";
    let (catalog, workload) = scene(&[pod(&format!("annotations: {{{both}}}"), "")]);
    assert_eq!(catalog.enforcer_on(&workload, 81), Enforcer::None(Gap::ExcludedPort));
    assert_eq!(catalog.with_verdicts(Some(Verdicts::Istio)).enforcer_on(&workload, 81), Enforcer::Rbacd);
}

#[test]
fn editing_the_annotation_of_a_running_pod_captures_no_other_port() {
    let annotations = "sidecar.istio.io/status: '{}', traffic.sidecar.istio.io/excludeInboundPorts: '82'";
    let capture = "initContainers: [{name: istio-init, args: [capture, --exclude-inbound-port=81]}]";
    let (catalog, workload) = scene(&[pod(&format!("uid: p1, annotations: {{{annotations}}}"), capture)]);
    assert_eq!(
        [81, 82].map(|it| catalog.enforcer_on(&workload, it)),
        [Enforcer::None(Gap::ExcludedPort), Enforcer::Rbacd]
    );
}

#[test]
fn of_istios_proxies_only_a_gateway_heeds_trusted_hops() {
    let hops = "proxy.istio.io/config: 'gatewayTopology: {numTrustedProxies: 2}'";
    for (labels, expected) in [("", Some(2)), ("istio.io/rev: canary", None), ("istio: ingressgateway", Some(2))] {
        let (catalog, workload) = scene(&[pod(&format!("labels: {{{labels}}}, annotations: {{{hops}}}"), "")]);
        assert_eq!(catalog.effective_profile(&workload).trusted_hops, expected, "{labels}");
    }
}

#[test]
fn a_sidecar_obeys_the_policies_of_its_own_revision() {
    let [for_canary, for_us] =
        ["canary", "default"].map(|it| allow_nothing("shop", &format!("labels: {{istio.io/rev: {it}}}")));
    assert_eq!(decide(&[live_pod(CANARY), for_canary.clone()], &get("/")), Decision::Deny);
    assert_eq!(decide(&[live_pod(OURS), for_canary], &get("/")), Decision::Allow);
    assert_eq!(decide(&[live_pod(CANARY), for_us], &get("/")), Decision::Allow);
}

#[test]
fn a_mesh_wide_policy_is_held_only_to_the_mesh() {
    let mesh_wide = allow_nothing("istio-system", "");
    assert_eq!(gap(&[live_pod(""), namespace("uid: n1"), mesh_wide.clone()]), None);
    assert_eq!(gap(&[live_pod(""), namespace(ENABLED), mesh_wide]).unwrap().gap, Gap::OlderThanLabel);
    assert_eq!(gap(&[live_pod(""), namespace("uid: n1"), allow_nothing("shop", "")]).unwrap().gap, Gap::OutsideMesh);
}

#[test]
fn a_policy_or_a_pod_can_accept_the_gap() {
    let accepts = "annotations: {rbacd.io/ignore: 'empty-rule, unprotected'}";
    assert_eq!(gap(&[live_pod(accepts), allow_nothing("shop", "")]), None);
    assert_eq!(gap(&[live_pod(""), allow_nothing("shop", accepts)]), None);
}

#[test]
fn an_excluded_port_counts_only_where_the_resource_has_a_say() {
    let excluded = pod("annotations: {traffic.sidecar.istio.io/excludeInboundPorts: '81,82'}", "");
    let ports = |kind, spec| {
        gap(&[excluded.clone(), resource(kind, "name: p, namespace: shop", spec)]).map(|found| found.ports)
    };
    assert_eq!(ports("AuthorizationPolicy", "{}"), Some(vec![81, 82]));
    assert_eq!(ports("AuthorizationPolicy", "{action: DENY, rules: [{to: [{operation: {ports: ['80']}}]}]}"), None);
    assert_eq!(ports("PeerAuthentication", "{mtls: {mode: STRICT}}"), Some(vec![81, 82]));
    assert_eq!(ports("PeerAuthentication", "{mtls: {mode: PERMISSIVE}}"), None);
}

#[test]
fn a_caller_without_a_proxy_has_no_identity() {
    for (caller, expected) in [(OURS, Some("cluster.local/ns/shop/sa/default")), ("", None)] {
        let (catalog, caller) = scene(&[live_pod(caller)]);
        let target = catalog.effective_profile(catalog.workload(&Name::new("lib", "books")).unwrap());
        assert_eq!(catalog.principal_of(&caller, &target, 80).as_deref(), expected);
    }
}

#[test]
fn an_istio_gateway_resource_decides_what_a_port_speaks() {
    let (catalog, workload) = scene(&[
        pod("labels: {app: edge}", ""),
        resource("PeerAuthentication", "name: p, namespace: shop", "{mtls: {mode: STRICT}}"),
        "{apiVersion: v1, kind: Service, metadata: {name: edge, namespace: shop}, spec: {selector: {app: edge},
          ports: [{name: https, port: 443, targetPort: 8443}, {name: https-b, port: 444}, {name: tls, port: 445}]}}"
            .to_owned(),
        "{apiVersion: networking.istio.io/v1, kind: Gateway, metadata: {name: g, namespace: other},
          spec: {selector: {app: edge}, servers: [{port: {number: 443, protocol: HTTPS}, tls: {mode: SIMPLE}},
                                                  {port: {number: 445, protocol: HTTPS}, tls: {mode: PASSTHROUGH}}]}}"
            .to_owned(),
    ]);
    let profile = catalog.effective_profile(&workload);
    let port = |number| (profile.protocol(number), profile.mtls_mode(Some(number)));
    assert_eq!(port(8443), (Protocol::Http, MtlsMode::Disable));
    assert_eq!(port(444), (Protocol::Sniffed, MtlsMode::Permissive));
    assert_eq!(port(445), (Protocol::Tcp, MtlsMode::Disable));
    assert_eq!(profile.verdicts, Verdicts::Istio);
}

#[test]
fn a_gateway_api_listener_that_ends_tls_is_http() {
    let (catalog, workload) = scene(&[
        pod("labels: {gateway.networking.k8s.io/gateway-name: g}", ""),
        "{apiVersion: gateway.networking.k8s.io/v1, kind: Gateway, metadata: {name: g, namespace: shop},
          spec: {gatewayClassName: istio, listeners: [{port: 443, protocol: HTTPS, tls: {mode: Terminate}}]}}"
            .to_owned(),
    ]);
    let profile = catalog.effective_profile(&workload);
    assert_eq!((profile.protocol(443), profile.mtls_mode(Some(443))), (Protocol::Http, MtlsMode::Disable));
}
