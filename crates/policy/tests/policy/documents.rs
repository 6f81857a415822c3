//! YAML as people write it, and as nobody should.

use rbacd_policy::{MeshConfig, parse_documents, parse_manifests};
use serde_json::json;

use crate::support::{Mesh, policy};

#[test]
fn a_syntax_error_names_its_line() {
    for (text, line) in [("a: 1\nb:\n  c: x\n\n\td: y\n", 5), ("a: 1\nb: 2\na: 3\n", 3), ("a: 1\nb: *c\n", 2)] {
        let fault = parse_documents(text).unwrap_err();
        assert_eq!((fault.code.as_str(), fault.line), ("syntax", Some(line)), "{text:?}: {fault}");
    }
}

#[test]
fn anchors_and_merge_keys_work() {
    let documents = parse_documents("base: &base {a: [1]}\nmore: {<<: *base, b: 2}\n---\n# nothing\n").unwrap();
    assert_eq!(documents.len(), 1);
    assert_eq!(documents[0].get("more").to_json(), json!({"a": [1], "b": 2}));
}

#[test]
fn a_merge_key_that_tools_read_differently_is_refused() {
    let anchors = "a: &a {app: common}\nb: &b {<<: *a, tier: web}\n";
    for merged in ["*a", "*b", "[*b]"] {
        let fault = parse_documents(&format!("{anchors}c:\n  app: orders\n  <<: {merged}\n")).unwrap_err();
        assert_eq!((fault.line, fault.message.contains("\"app\"")), (Some(5), true), "{fault}");
    }
    assert!(parse_manifests("kind: Pod\nlabels: {<<: {a: b}, app: orders, <<: {app: common}}\n").is_err());
    for (own, app) in [("{<<: *b, app: orders}", "orders"), ("{app: common, more: x, <<: *b}", "common")] {
        assert_eq!(parse_documents(&format!("{anchors}c: {own}")).unwrap()[0].get("c").get("app").text(), Some(app));
    }
}

#[test]
fn what_kubectl_would_take_gets_its_own_remedy() {
    for (text, remedy) in [
        ("version: 12e3456\n", "in quotes"),
        ("a: 1\n---\n\u{feff}b: 2\n", "byte order mark"),
        ("{\"a\": 1}\n{\"a\": 2}\n", "`---`"),
    ] {
        let fault = parse_documents(text).unwrap_err();
        assert!(fault.remedy.contains(remedy), "{fault}");
    }
}

#[test]
fn nesting_is_limited() {
    let nested = |depth: usize| "[".repeat(depth) + &"]".repeat(depth);
    assert!(parse_documents(&nested(60)).is_ok());
    for depth in [70, 100_000] {
        assert_eq!(parse_documents(&nested(depth)).unwrap_err().code.as_str(), "syntax");
    }
}

#[test]
fn aliases_cannot_build_what_the_limits_refuse() {
    let chain = |count: usize, link: fn(usize) -> String| -> String {
        ["a0: &a0 [x]\n".to_owned()]
            .into_iter()
            .chain((1..count).map(|n| format!("a{n}: &a{n} {}\n", link(n - 1))))
            .collect()
    };
    let wide = chain(12, |n| format!("[{}]", vec![format!("*a{n}"); 9].join(",")));
    let deep = chain(500, |n| format!("[*a{n}]"));
    let long = format!("a: &a {}\nb: [{}]", "x".repeat(1 << 20), ["*a"; 2000].join(","));
    for (name, text) in [("wide", wide), ("deep", deep), ("long", long)] {
        assert_eq!(parse_documents(&text).err().map(|fault| fault.code.as_str()), Some("syntax"), "{name}");
    }
}

#[test]
fn an_error_points_at_its_value() {
    let text = "apiVersion: security.istio.io/v1\nkind: AuthorizationPolicy\nmetadata: {name: p}\nspec:\n  rules:\n  \
                - to:\n    - operation:\n        ports: ['80', http]\n";
    let found = &Mesh::of(&[text.to_owned()]).diagnostics[0];
    assert_eq!((found.code.as_str(), found.line, found.column), ("invalid-port", Some(8), Some(23)));
}

#[test]
fn protobuf_spellings_are_read() {
    let mesh = Mesh::of(&[policy("{action: 1, rules: [{from: [{source: {not_ip_blocks: [10.0.0.1]}}]}]}")]);
    assert_eq!(mesh.errors(), [""; 0]);
    assert_eq!(mesh.profile().policies[0].rules[0].from[0][0].field, "notIpBlocks");
}

#[test]
fn a_mesh_configuration_is_read_bare_or_wrapped() {
    for text in [
        "trustDomain: a.test\nenableTracing: true",
        "{kind: ConfigMap, data: {mesh: 'trustDomain: a.test'}}",
        "{kind: IstioOperator, spec: {meshConfig: {trustDomain: a.test}}}",
        "{kind: IstioOperator, spec: {values: {meshConfig: {trustDomain: a.test}}}}",
        "{trust_domain: a.test, certificates: []}",
        "{pilot: {replicaCount: 2}, meshConfig: {trustDomain: a.test}}",
        "{trustDomain: a.test, rootNamespace: null, discoverySelectors: [{matchLabels: {trustDomain: b}}]}",
    ] {
        assert_eq!(MeshConfig::parse(text, None).0.unwrap().trust_domain, "a.test", "{text}");
    }
    assert_eq!(MeshConfig::parse("pathNormalization: {normalization: ALL}", None).0, None);
}

#[test]
fn only_a_mesh_configuration_that_says_so_stands_for_the_defaults() {
    for text in ["{}", "enableTracing: true", "meshConfig: {}", "{kind: IstioOperator, spec: {profile: demo}}"] {
        assert_eq!(MeshConfig::parse(text, None), (Some(MeshConfig::default()), vec![]), "{text}");
    }
    for text in [
        "",
        "# nothing\n---\n",
        "{kind: ConfigMap, data: {mesh: ''}}",
        "{kind: ConfigMap, data: {}}",
        "{kind: IstioOperator}",
        "{kind: IstioOperator, meshConfig: {rootNamespace: mesh}, spec: {profile: demo}}",
        "{kind: IstioOperator, spec: {meshconfig: {rootNamespace: mesh}}}",
        "{kind: IstioOperator, spec: {meshConfig: {trustDomain: a}, values: {meshConfig: {trustDomain: b}}}}",
        "{kind: IstioOperator, spec: {namespace: mesh}}",
        "{kind: MeshConfig, spec: {rootNamespace: mesh}}",
        "apiVersion: v1",
        "data: {mesh: 'rootNamespace: mesh'}",
        "mesh: 'rootNamespace: mesh'",
        "istiod: {meshConfig: {rootNamespace: mesh}}",
        "{global: {hub: a}, istiod: {meshConfig: {rootNamespace: mesh}}}",
        "{global: {hub: a}, rootNamespace: mesh}",
        "global: {trustDomain: a.test}",
    ] {
        let (config, found) = MeshConfig::parse(text, None);
        assert_eq!((config, found[0].code.as_str()), (None, "not-mesh-config"), "{text}");
    }
}

#[test]
fn the_layers_of_an_installation_are_merged() {
    let text = "{kind: IstioOperator, spec: {
        meshConfig: {trustDomain: top.test, defaultConfig: {concurrency: 2}},
        values: {global: {istioNamespace: mesh},
                 meshConfig: {defaultConfig: {gatewayTopology: {numTrustedProxies: '2'}}}}}}";
    let config = MeshConfig::parse(text, None).0.unwrap();
    assert_eq!((&*config.trust_domain, &*config.root_namespace, config.gateway_trusted_hops), ("top.test", "mesh", 2));
    let values = "{global: {istioNamespace: mesh}, meshConfig: {rootNamespace: policies}}";
    assert_eq!(MeshConfig::parse(values, None).0.unwrap().root_namespace, "policies");
}

#[test]
fn a_mesh_configuration_with_an_illegal_value_is_refused_at_its_line() {
    for (text, code) in [
        ("rootNamespace: Istio-System", "invalid-name"),
        ("rootNamespace: 'mesh '", "invalid-name"),
        ("rootNamespace: ''", "invalid-name"),
        ("rootnamespace: mesh", "unknown-field"),
        ("trust_domain_alias: [a.test]", "unknown-field"),
        ("trustDomain: ''", "invalid-trust-domain"),
        ("trustDomain: spiffe://a.test", "invalid-trust-domain"),
        ("trustDomain: a.test.", "invalid-trust-domain"),
        ("trustDomainAliases: [a.test, '*']", "invalid-trust-domain"),
        ("trustDomainAliases: ['a.test,b.test']", "invalid-trust-domain"),
        ("caCertificates: [{trustDomains: [a.test/ns]}]", "invalid-trust-domain"),
        ("defaultConfig: {gatewayTopology: {numTrustedProxies: -1}}", "invalid-trusted-hops"),
    ] {
        let (config, found) = MeshConfig::parse(&format!("enableTracing: true\n{text}"), None);
        assert_eq!((config, found[0].code.as_str(), found[0].line), (None, code, Some(2)), "{text}");
    }
}

fn annotated(annotations: &str) -> Mesh {
    let metadata = format!("name: books, namespace: lib, annotations: {annotations}");
    Mesh::of(&[format!("{{apiVersion: v1, kind: Pod, metadata: {{{metadata}}}}}")])
}

#[test]
fn a_proxy_configuration_is_read_or_trusts_nobody() {
    for (value, hops, is_valid) in [
        (r#"'gatewayTopology: {numTrustedProxies: "0"}'"#, Some(0), true),
        (r#"'{"gatewayTopology": {"numTrustedProxies": "2"}}'"#, Some(2), true),
        ("'gateway_topology: {num_trusted_proxies: 2}'", Some(2), true),
        ("'concurrency: 2'", None, true),
        ("''", None, true),
        ("'gatewayTopology: {numTrustedProxies: two}'", Some(0), false),
        ("'gatewayTopology: {numTrustedProxies: -1}'", Some(0), false),
        ("'gatewayTopology: 2'", Some(0), false),
        ("'gatewayTopology: {'", Some(0), false),
        ("{gatewayTopology: {numTrustedProxies: 2}}", Some(0), false),
    ] {
        let mesh = annotated(&format!("{{proxy.istio.io/config: {value}}}"));
        let errors = if is_valid { vec![] } else { vec!["invalid-trusted-hops"] };
        assert_eq!((mesh.profile().trusted_hops, mesh.errors()), (hops, errors), "{value}");
    }
    assert_eq!(annotated("[proxy.istio.io/config]").errors(), ["wrong-type"]);
}

#[test]
fn idle_timeouts_and_the_header_limit_are_read_or_reported() {
    let meta = |value: &str| format!("proxy.istio.io/config: 'proxyMetadata: {{ISTIO_META_IDLE_TIMEOUT: {value}}}'");
    let defaults = (Some(7), Some(7), 256);
    for (annotation, expected, is_valid) in [
        ("a: b".to_owned(), defaults, true),
        (meta("1h30m"), (Some(5400), Some(5400), 256), true),
        (meta("0s"), (Some(0), Some(0), 256), true),
        (
            "proxy.istio.io/config: 'connectionSettings: {httpIdleTimeout: 9s}'".to_owned(),
            (Some(7), Some(9), 256),
            true,
        ),
        ("rbacd.io/max-headers-kib: '1024'".to_owned(), (Some(7), Some(7), 1024), true),
        (meta("soon"), defaults, false),
        (meta("-1s"), defaults, false),
        (meta("3600"), defaults, false),
        ("rbacd.io/max-headers-kib: '1025'".to_owned(), defaults, false),
        ("rbacd.io/max-headers-kib: '0'".to_owned(), defaults, false),
        ("rbacd.io/max-headers-kib: 96Ki".to_owned(), defaults, false),
    ] {
        let mesh = annotated(&format!("{{{annotation}}}"))
            .configured("defaultConfig: {proxyMetadata: {ISTIO_META_IDLE_TIMEOUT: 7s, OTHER: 1}}");
        let read = mesh.profile().connections;
        let [tcp, http] = [read.tcp_idle_timeout, read.http_idle_timeout].map(|it| it.map(|it| it.as_secs()));
        assert_eq!((tcp, http, read.headers_kib()), expected, "{annotation}");
        let errors = if is_valid { vec![] } else { vec!["invalid-proxy-setting"] };
        assert_eq!((mesh.errors(), mesh.profile().trusted_hops), (errors, None), "{annotation}");
    }
}

#[test]
fn no_port_of_a_workload_is_dropped_in_silence() {
    for (value, ports, errors) in
        [("' 80, 81,'", &[80, 81][..], &[][..]), ("80", &[80], &["wrong-type"]), ("'80 81'", &[], &["invalid-port"])]
    {
        let mesh = annotated(&format!("{{traffic.sidecar.istio.io/excludeInboundPorts: {value}}}"));
        assert_eq!(mesh.catalog.workloads().next().unwrap().uncaptured_ports, ports, "{value}");
        assert_eq!(mesh.errors(), errors, "{value}");
    }
    let entry = "{apiVersion: networking.istio.io/v1, kind: WorkloadEntry, metadata: {name: vm, namespace: a},
                  spec: {ports: {http: '8080', db: many}}}";
    let mesh = Mesh::of(&[entry.to_owned()]);
    let ports = &mesh.catalog.workloads().next().unwrap().ports;
    assert_eq!((ports.len(), ports[0].number, mesh.diagnostics[0].code.as_str()), (1, 8080, "invalid-port"));
}
