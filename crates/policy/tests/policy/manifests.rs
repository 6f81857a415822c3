//! What else a repository holds refuses nothing, and no policy gets lost among it.

use rbacd_policy::{MeshConfig, Object, parse_manifests, read_document_in};

const POLICY: &str = "apiVersion: security.istio.io/v1
kind: AuthorizationPolicy
metadata:
  name: p
  labels:
    team: a
spec:
  action: DENY
  rules:
  - to:
    - operation: {ports: ['80']}
";
const ACCOUNT: &str = "apiVersion: v1\nkind: ServiceAccount\nmetadata:\n  name: a\n";

/// The objects, and the code and line of each error.
fn read_in(text: &str, namespace: Option<&str>) -> (Vec<Object>, Vec<String>) {
    let (mut objects, mut found) = (Vec::new(), Vec::new());
    for document in parse_manifests(text).map_err(|fault| found.push(*fault)).unwrap_or_default() {
        let reading = read_document_in(&document, None, namespace);
        objects.extend(reading.objects.into_iter().map(|(object, _)| object));
        found.extend(reading.diagnostics);
    }
    let errors = found.iter().filter(|found| found.is_error());
    (objects, errors.map(|found| format!("{} {}", found.code, found.line.unwrap())).collect())
}

fn errors(text: &str) -> Vec<String> {
    read_in(text, None).1
}

#[test]
fn what_is_unrelated_refuses_nothing_and_moves_no_line() {
    for other in [
        &format!("{ACCOUNT}  labels: {{a: b, a: c}}\n"),
        &format!("{ACCOUNT}  labels: {{a: 'b\n"),
        &format!("{ACCOUNT}{ACCOUNT}"),
        "{apiVersion: v1, kind: ConfigMap, data: {a: b, a: c}}\n",
        "{\"contentVersion\": \"1\", \"metadata\": {\"name\": \"x\"}, \"resources\": []}\n",
        "rules: {line-length: disable}\n",
        "rules: [{from: /old, to: /new}, {alert: Down}]\n",
        "rules: [{apiGroups: [''], verbs: [get]}]\n",
        "{apiVersion: v2, name: chart}\n",
        "{applySpecVersion: 1, spec: {policyController: {enabled: true}}}\n",
        "{replicas: 1, image: a, mtls: {mode: STRICT}}\n",
        "{action: opened, number: 1}\n",
        "[one, two]\n",
        "{\"rating\": 5}\n{\"rating\": 4}\n",
        "name: {{ name }} x\n",
    ] {
        let (objects, errors) = read_in(&format!("{other}---\n{POLICY}"), None);
        assert_eq!((objects.len(), errors), (1, vec![]), "{other}");
        let line = objects[0].meta().unwrap().position.unwrap().line;
        assert_eq!(line as usize, other.lines().count() + 2, "{other}");
    }
}

#[test]
fn a_policy_without_its_head_is_an_error() {
    for text in [
        &*POLICY.replace("kind: AuthorizationPolicy\n", ""),
        &POLICY.replace("apiVersion", "ApiVersion").replace("kind", "Kind"),
        POLICY.split_once("Policy\n").unwrap().1,
        "{Kind: PeerAuthentication, metadata: {name: p}}",
        "{metadata: {name: allow-nothing}, spec: {}}",
        "spec: {rules: [{from: [{source: {namespaces: [a]}}]}]}",
        "{metadata: {name: p}, spec: {action: deny}}",
        "{metadata: {name: p, namespace: shop}, spec: {rule: []}}",
        "spec: {mtls: {mode: STRICT}}",
        "{apiVersion: apps/v1, metadata: {name: a}, spec: {template: {spec: {containers: [{name: a}]}}}}",
        "action: DENY",
        "rules: [{}]",
        "selector: {matchLabels: {app: a}}",
        "jwtRules: [{issuer: a}]",
        "- when: [{key: source.ip, values: [10.0.0.1]}]",
        "apiVersion: secur",
        "apiVers",
    ] {
        assert!(matches!(&errors(text)[..], [only] if only.starts_with("missing-kind")), "{text}");
    }
}

#[test]
fn a_fault_that_may_hide_a_policy_is_an_error_at_its_line() {
    let repeated_label = format!("{ACCOUNT}  labels: {{a: b, a: c}}\n---\n");
    for (text, line) in [
        (format!("{POLICY}  action: ALLOW\n"), 12),
        (format!("{POLICY}    to:\n    - operation: {{ports: ['81']}}\n"), 12),
        (format!("{repeated_label}{POLICY}spec: {{}}\n"), 18),
        (format!("{POLICY}{ACCOUNT}"), 12),
        (format!("{ACCOUNT}{POLICY}"), 5),
        (POLICY.replace("team: a", "istio.io/rev: a\n    istio.io/rev: b"), 7),
        (POLICY.replace("name: p", "name: p\n  name: q"), 5),
        (
            "kind: List\nitems:\n- {apiVersion: security.istio.io/v1, kind: PeerAuthentication, spec: {a: 1, a: 2}}"
                .into(),
            3,
        ),
        ("kind: PolicyTest\napiVersion: rbacd.io/v1\ntests: []\ntests: []\n".into(), 4),
        ("{\"apiVersion\": \"secur".into(), 1),
        ("{".into(), 1),
    ] {
        assert_eq!(errors(&text), [format!("syntax {line}")], "{text}");
    }
}

#[test]
fn of_a_repeated_label_the_last_counts_as_in_kubectl() {
    let pod = "{apiVersion: v1, kind: Pod, metadata: {name: a, labels: {app: old, app: new}}}";
    let (objects, errors) =
        read_in(&format!("{pod}\n---\n{}", POLICY.replace("team: a", "team: a\n    team: b")), None);
    let [Object::Workload(pod), Object::AuthorizationPolicy(policy)] = &objects[..] else { panic!("{errors:?}") };
    assert_eq!((&*pod.labels["app"], &*policy.meta.labels["team"], errors), ("new", "b", vec![]));
}

#[test]
fn a_namespace_is_given_to_those_that_can_have_one_and_name_none() {
    let text = format!(
        "{POLICY}---
{{kind: List, items: [{{apiVersion: v1, kind: Service, metadata: {{name: a, namespace: ''}}}}]}}
---
{{apiVersion: v1, kind: Pod, metadata: {{name: a, namespace: own}}}}
---
{{apiVersion: v1, kind: Namespace, metadata: {{name: own}}}}"
    );
    let names: Vec<_> = read_in(&text, Some("shop")).0.iter().map(|object| object.key().name.to_string()).collect();
    assert_eq!(names, ["shop/p", "shop/a", "own/a", "own/own"]);
}

#[test]
fn a_rendered_installation_is_a_mesh_configuration() {
    let config_map = |name: &str, domain: &str| {
        format!(
            "---\napiVersion: v1\nkind: ConfigMap\nmetadata: {{name: {name}}}\ndata:\n  mesh: |\n    trustDomain: {domain}\n"
        )
    };
    let (own, operator) = (config_map("istio", "a.test"), "---\n{kind: IstioOperator, spec: {profile: demo}}\n");
    for text in [
        format!("{ACCOUNT}{own}{operator}{}", config_map("dashboard", "b.test")),
        format!("{ACCOUNT}  labels: {{a: b, a: c}}\n{own}"),
        format!("{own}{}", config_map("istio-canary", "a.test")),
        "{kind: List, items: [{kind: Pod}, {kind: ConfigMap, data: {mesh: 'trustDomain: a.test'}}]}".to_owned(),
    ] {
        let (config, found) = MeshConfig::parse(&text, None);
        assert_eq!((config.map(|config| config.trust_domain), found), (Some("a.test".to_owned()), vec![]), "{text}");
    }
    for (text, code, line) in [
        (format!("{ACCOUNT}---\n{POLICY}"), "not-mesh-config", None),
        (format!("{own}{}", config_map("istio-canary", "b.test")), "not-mesh-config", Some(9)),
        (format!("{ACCOUNT}{}", config_map("istio", "a/b")), "invalid-trust-domain", Some(10)),
        ("trustDomain: a.test\n---\nrootNamespace: mesh".to_owned(), "not-mesh-config", Some(3)),
        ("trustDomain: a.test\ntrustDomain: b.test".to_owned(), "syntax", Some(2)),
    ] {
        let (config, found) = MeshConfig::parse(&text, None);
        assert_eq!((config, found[0].code.as_str(), found[0].line), (None, code, line), "{text}");
    }
}

#[test]
fn no_list_loses_its_members() {
    let policy = "{apiVersion: security.istio.io/v1, kind: AuthorizationPolicy, metadata: {name: p}}";
    let typed = "apiVersion: security.istio.io/v1, kind: AuthorizationPolicyList";
    for (text, count) in [
        (format!("{{apiVersion: v1, kind: list, items: [{policy}]}}"), 1),
        (format!("{{items: [{policy}]}}"), 1),
        (format!("{{apiVersion: v1, kind: List, items: {policy}}}"), 1),
        (format!("{{{typed}, items: [{{metadata: {{name: p}}}}]}}"), 1),
        (format!("{{{typed}, items: []}}"), 0),
        ("{apiVersion: v1, kind: NamespaceList, items: [{metadata: {name: a}}, {metadata: {name: b}}]}".to_owned(), 2),
    ] {
        let (objects, errors) = read_in(&text, None);
        assert_eq!((objects.len(), errors), (count, vec![]), "{text}");
    }
}

#[test]
fn a_workload_without_a_proper_name_does_not_vanish() {
    let job = |metadata: &str| {
        format!(
            "{{apiVersion: batch/v1, kind: Job, metadata: {{{metadata}}}, spec: {{template: {{spec: {{containers: []}}}}}}}}"
        )
    };
    let [first, again, second] = [("pre", 1), ("pre", 2), ("post", 1)].map(|(phase, chart)| {
        let hook =
            job(&format!("generateName: hook-, labels: {{chart: v{chart}}}, annotations: {{helm.sh/hook: {phase}}}"));
        read_in(&hook, None).0[0].key().name.to_string()
    });
    assert!(first.starts_with("default/hook-") && first == again && first != second, "{first} {second}");
    for metadata in ["name: RELEASE-NAME-hook", "name: hook, namespace: '${NAMESPACE}'"] {
        assert_eq!(errors(&job(metadata)), ["invalid-name 1"]);
    }
}
