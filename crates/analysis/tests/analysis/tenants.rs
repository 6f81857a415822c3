use rbacd_analysis::{validate_resource, validate_resource_within};
use rbacd_policy::Change;

use crate::support::{WORKLOADS, policy, read, resource};

#[test]
fn a_tenant_is_warned_only_in_words_of_its_own_namespace() {
    let in_root = |kind, name, spec| resource(kind, &format!("name: {name}, namespace: istio-system"), spec);
    let live = read(&[
        WORKLOADS.to_owned(),
        "{apiVersion: v1, kind: Pod, metadata: {name: ledger, namespace: bank, labels: {tier: vault}}}".to_owned(),
        in_root("PeerAuthentication", "mode", "mtls: {mode: STRICT}"),
        in_root("AuthorizationPolicy", "embargo", "action: DENY, rules: [{to: [{operation: {ports: ['5432']}}]}]"),
    ]);
    let from = |source| format!("rules: [{{from: [{{source: {{{source}}}}}]}}]");
    for (spec, secret, expected) in [
        ("selector: {matchLabels: {tier: vault}}".to_owned(), "ledger", ""),
        ("selector: {matchLabels: {app: book}}".to_owned(), "", "selects-nothing"),
        ("rules: [{to: [{operation: {ports: ['5432']}}]}]".to_owned(), "embargo", ""),
        (from("serviceAccounts: [web/frant]"), "front", ""),
        (from("namespaces: [benk]"), "bank", ""),
        // The root's STRICT spares it `identity-without-mtls`.
        (from("notNamespaces: [lib]"), "", ""),
        (from("serviceAccounts: [lib/defualt]"), "", "unknown-account"),
    ] {
        let Change::Put(object) = &read(&[policy("p", &spec)]).changes[0] else { panic!("{spec}") };
        assert!(format!("{:?}", validate_resource(&live.catalog, object)).contains(secret), "{spec}");
        let found = validate_resource_within(&live.catalog, &["lib"], object);
        assert_eq!(Vec::from_iter(found.iter().map(|it| it.code.as_str())).join(" "), expected, "{spec}");
        assert!(secret.is_empty() || !format!("{found:?}").contains(secret), "{found:?}");
    }
}

#[test]
fn an_entry_that_is_not_trusted_is_pointed_out_to_those_who_may_read_it() {
    let live = read(&[
        WORKLOADS,
        "mesh: extensionProviders: [{name: gate, envoyExtAuthzGrpc: {service: gate.test, port: 1}}]",
        "{apiVersion: networking.istio.io/v1, kind: ServiceEntry, metadata: {name: gate, namespace: web},
          spec: {hosts: [gate.test], resolution: DNS}}",
    ]);
    let custom = policy("p", "action: CUSTOM, provider: {name: gate}, rules: [{to: [{operation: {ports: ['8080']}}]}]");
    let Change::Put(object) = &read(&[custom]).changes[0] else { panic!() };
    let found = validate_resource(&live.catalog, object);
    assert!(matches!(&found[..], [only] if only.remedy.ends_with("web/gate.test")), "{found:?}");
    assert_eq!(validate_resource_within(&live.catalog, &["lib"], object), []);
}
