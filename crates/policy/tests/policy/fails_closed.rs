//! What cannot be understood never lets more through.

use rbacd_policy::{
    Decision::{Allow, BadRequest, Deny},
    DryRun, MtlsMode, Request, evaluate,
};

use crate::support::{Mesh, get, header, http, policy, resource, rule};

/// A faulty part of a rule for the path `/x`, and its error.
const FAULTS: [(&str, &str); 12] = [
    ("when: [{key: source.planet, values: [mars]}]", "unknown-key"),
    ("when: [{key: source.ip}]", "empty-entry"),
    ("when: [{key: destination.port, values: ['1', http]}]", "invalid-port"),
    ("when: [{key: destination.port, values: ['1'], notValues: ['70000']}]", "invalid-port"),
    ("from: [{source: {ipBlocks: [10.0.0.1, 10.0.0.256]}}]", "invalid-address"),
    ("from: [{source: {notIpBlocks: [127.0.0.1, 010.0.0.1]}}]", "invalid-address"),
    ("from: [{source: {principal: [a]}}]", "unknown-field"),
    ("from: [{source: {namespaces: web}}]", "wrong-type"),
    ("from: [{source: {namespaces: [web, '']}}]", "empty-value"),
    ("from: [{source: {serviceAccounts: ['web/*']}}]", "invalid-service-account"),
    ("from: [{source: {}}]", "empty-entry"),
    ("form: [{source: {namespaces: [web]}}]", "unknown-field"),
];

fn with_fault(action: &str, fault: &str) -> Mesh {
    Mesh::of(&[rule(action, &format!("{{to: [{{operation: {{paths: [/x]}}}}], {fault}}}"))])
}

#[test]
fn a_faulty_condition_of_a_deny_rule_counts_as_true() {
    for (fault, code) in FAULTS {
        let mesh = with_fault("DENY", fault);
        assert_eq!(mesh.errors(), [code], "{fault}");
        assert_eq!([mesh.decide(&get("/x")), mesh.decide(&get("/y"))], [Deny, Allow], "{fault}");
    }
}

#[test]
fn a_faulty_allow_rule_allows_nothing_and_keeps_default_deny() {
    for (fault, _) in FAULTS {
        let mesh = with_fault("ALLOW", fault);
        assert_eq!([mesh.decide(&get("/x")), mesh.decide(&get("/y"))], [Deny, Deny], "{fault}");
    }
}

#[test]
fn a_faulty_allow_rule_leaves_the_others_alone() {
    let mesh = Mesh::of(&[rule("ALLOW", "{to: [{operation: {ports: [x]}}]}, {to: [{operation: {paths: [/ok]}}]}")]);
    assert_eq!([mesh.decide(&get("/ok")), mesh.decide(&get("/y"))], [Allow, Deny]);
}

#[test]
fn a_faulty_custom_rule_asks_about_more() {
    let spec = "{action: CUSTOM, provider: {name: gate}, rules: [{when: [{key: source.planet, values: [mars]}]}]}";
    let providers = "extensionProviders: [{name: gate, envoyExtAuthzGrpc: {service: 127.0.0.1, port: 9}}]";
    assert_eq!(Mesh::of(&[policy(spec)]).configured(providers).decide(&get("/")), rbacd_policy::Decision::External);
    assert_eq!(Mesh::of(&[policy(spec)]).decide(&get("/")), Deny, "without its provider");
}

#[test]
fn an_unreadable_policy_denies_what_it_selects() {
    for (spec, expected) in [
        ("{action: PERMIT, rules: [{}]}", Deny),
        ("{action: 9, rules: [{}]}", Deny),
        ("{action: AUDIT, rule: [{}]}", Deny),
        ("{rules: everything}", Deny),
        ("[a]", Deny),
        ("{selector: {matchLabels: {app: books}}, rules: [{}], priority: 1}", Deny),
        ("{selector: {matchLabels: {app: other}}, rules: [{}], priority: 1}", Allow),
        ("{selector: {matchLabel: {app: other}}, rules: [{}]}", Deny),
        ("{selector: {matchLabels: {app: 'oth*'}}, rules: [{}]}", Deny),
        ("{selector: {matchLabels: {app: other}}, targetRef: {kind: Service, name: a}, rules: [{}]}", Deny),
    ] {
        let mesh = Mesh::of(&[policy(spec)]);
        assert!(!mesh.errors().is_empty(), "{spec}");
        assert!(mesh.diagnostics.iter().any(|found| found.code.as_str() == "fails-closed"), "{spec}");
        assert_eq!([mesh.decide(&get("/")), mesh.decide(&Request::to_port(5432))], [expected; 2], "{spec}");
    }
}

#[test]
fn a_target_with_an_error_selects_all_that_may_have_been_meant() {
    let edge = "{group: gateway.networking.k8s.io, kind: Gateway, name: edge}";
    for targets in [
        "{kind: Gateway, name: edge}",
        "{group: gateway.networking.k8s.io, kind: Gateway}",
        "{group: gateway.networking.k8s.io, kind: Gateway, name: edge, namespace: other}",
        "{group: apps, kind: Deployment, name: books}",
        &format!("{edge}, {{}}"),
        &[edge; 17].join(", "),
    ] {
        let deny = policy(&format!("{{targetRefs: [{targets}], action: DENY, rules: [{{}}]}}"));
        let allow = policy(&format!("{{targetRefs: [{targets}], rules: [{{}}]}}"));
        let spec = format!("{{targetRefs: [{targets}], jwtRules: [{{issuer: 'https://a.test'}}]}}");
        for document in [deny, allow, resource("RequestAuthentication", "name: r, namespace: lib", &spec)] {
            let mesh = Mesh::of(std::slice::from_ref(&document));
            assert!(mesh.diagnostics.iter().any(|found| found.code.as_str() == "fails-closed"), "{document}");
            assert_eq!(mesh.decide(&get("/")), Deny, "{document}");
        }
    }
}

#[test]
fn an_unreadable_dry_run_policy_stays_in_shadow() {
    let annotated = |value: &str| {
        let metadata = format!("name: p, namespace: lib, annotations: {{istio.io/dry-run: {value}}}");
        Mesh::of(&[resource("AuthorizationPolicy", &metadata, "{action: REFUSE}")])
    };
    assert_eq!(annotated("'true'").decide(&get("/")), Allow);
    assert_eq!(evaluate(&annotated("'true'").profile(), &get("/"), DryRun::Enforce).decision, Deny);
    assert_eq!(annotated("maybe").decide(&get("/")), Deny);
}

#[test]
fn a_template_that_aborts_envoy_is_an_error_and_is_not_kept() {
    for template in ["a/{*}", "//{*}", "/a//{*}", "/{**}/{*}", "/a{*}", "/{name}", "/*/{*}"] {
        let mesh = Mesh::of(&[rule("DENY", &format!("{{to: [{{operation: {{paths: ['{template}']}}}}]}}"))]);
        assert_eq!(mesh.errors(), ["invalid-template"], "{template}");
        assert_eq!(mesh.profile().policies[0].rules[0].conditions().count(), 0, "{template}");
        assert_eq!(mesh.decide(&get("/elsewhere")), Deny, "{template}");
    }
}

#[test]
fn a_method_with_lower_case_letters_is_a_bad_request() {
    assert_eq!(Mesh::of(&[]).decide(&http(|http| http.method = "Delete".to_owned())), BadRequest);
}

#[test]
fn the_host_header_has_no_case_under_any_name() {
    for name in [":authority", "host", "Host"] {
        let mesh =
            Mesh::of(&[rule("DENY", &format!("{{when: [{{key: 'request.headers[{name}]', values: [a.test]}}]}}"))]);
        assert_eq!(mesh.decide(&http(|http| http.host = "A.Test".to_owned())), Deny, "{name}");
        assert_eq!(mesh.decide(&header("x-host", "a.test")), Allow, "{name}");
    }
}

#[test]
fn an_unreadable_peer_authentication_is_strict() {
    let lenient = resource("PeerAuthentication", "name: a, namespace: lib", "{mtls: {mode: DISABLE}}");
    for spec in
        ["{mtls: {mode: strict}}", "{mtls: {mode: DISABLE}, since: today}", "{portLevelMtls: {80: {mode: DISABLE}}}"]
    {
        let mesh = Mesh::of(&[lenient.clone(), resource("PeerAuthentication", "name: b, namespace: lib", spec)]);
        assert_eq!(mesh.profile().mtls_mode(Some(80)), MtlsMode::Strict, "{spec}");
    }
}

#[test]
fn an_unreadable_request_authentication_denies_http() {
    for rule in ["{issuer: a, audience: [b]}", "{issuer: a, jwks: nonsense}", "{issuer: a, jwksUri: 'ftp://k'}"] {
        let spec = format!("{{jwtRules: [{rule}]}}");
        let mesh = Mesh::of(&[resource("RequestAuthentication", "name: r, namespace: lib", &spec)]);
        assert_eq!(mesh.decide(&get("/")), Deny, "{rule}");
    }
}

#[test]
fn what_resembles_a_policy_is_never_skipped_in_silence() {
    for (head, errors) in [
        ("apiVersion: security.istio.io/v1, kind: AuthorisationPolicy", &["unknown-kind"][..]),
        ("apiVersion: security.istio.io/v1, kind: NewKind", &["unknown-kind"]),
        ("apiVersion: security.istio.io/v2, kind: AuthorizationPolicy", &["unknown-api-version"]),
        ("kind: AuthorizationPolicy", &["unknown-api-version"]),
        ("apiVersion: security.istio.io/v1", &["missing-kind"]),
        ("apiVersion: policy.linkerd.io/v1alpha1, kind: AuthorizationPolicy", &[]),
        ("apiVersion: v1, kind: ConfigMap", &[]),
    ] {
        assert_eq!(Mesh::of(&[format!("{{{head}, metadata: {{name: p}}, spec: {{}}}}")]).errors(), errors, "{head}");
    }
}
