use rbacd_policy::AuthorizerError;

use crate::support::{Mesh, resource};

fn entry(namespace: &str, spec: &str) -> String {
    format!(
        "{{apiVersion: networking.istio.io/v1beta1, kind: ServiceEntry, metadata: {{name: gate, namespace: {namespace}}},
          spec: {{hosts: [gate.test], {spec}}}}}"
    )
}

/// The entry that `lib/books` uses and whether it fails open, if `authors` have CUSTOM policies.
fn located(service: &str, authors: &[&str], entries: &[String]) -> Result<(Option<String>, bool), AuthorizerError> {
    let custom = |namespace: &&str| {
        let spec = "{action: CUSTOM, provider: {name: gate}, rules: [{}]}";
        resource("AuthorizationPolicy", &format!("name: ask, namespace: {namespace}"), spec)
    };
    let provider = format!("{{name: gate, envoyExtAuthzGrpc: {{service: {service}, port: 1, failOpen: true}}}}");
    let mesh = Mesh::of(&authors.iter().map(custom).chain(entries.iter().cloned()).collect::<Vec<_>>());
    assert_eq!(mesh.errors(), [""; 0]);
    let authorizer = mesh.configured(&format!("extensionProviders: [{provider}]")).profile().authorizer.unwrap()?;
    Ok((authorizer.entry.map(|name| name.namespace.to_string()), authorizer.fail_open))
}

#[test]
fn no_tenant_can_say_where_the_authorizer_of_another_namespace_is() {
    const ROOT: &str = "istio-system";
    for (service, authors, holders, expected) in [
        ("gate.test", &["lib"][..], &["lib", "other"][..], Some("lib")),
        ("gate.test", &["lib"], &["other"], None),
        ("gate.test", &["lib"], &["lib", ROOT], Some(ROOT)),
        ("gate.test", &[ROOT], &["lib"], None),
        ("gate.test", &[ROOT, "lib"], &["lib"], None),
        ("other/gate.test", &[ROOT], &["lib", "other", ROOT], Some("other")),
        ("other/gate.test", &["lib"], &["lib"], None),
    ] {
        let entries: Vec<_> = holders.iter().map(|it| entry(it, "endpoints: [{address: 127.0.0.1}]")).collect();
        let expected = Ok((expected.map(str::to_owned), expected.is_some()));
        assert_eq!(located(service, authors, &entries), expected, "{service} {authors:?} {holders:?}");
    }
}

#[test]
fn an_entry_that_leads_nowhere_does_not_fail_open() {
    for spec in ["resolution: NONE", "workloadSelector: {labels: {app: books, tier: 1}}", "endpoints: 7"] {
        assert_eq!(located("gate.test", &["lib"], &[entry("lib", spec)]), Ok((None, false)), "{spec}");
    }
    assert!(located("gate.test", &["lib"], &[entry("lib", "endpoints: [{address: 'unix:///gate'}]")]).is_err());
}
