use rbacd_policy::{Catalog, Change, Name, Node, read_document};
use serde_json::{Value, from_value, json};

use crate::{
    Asset, Cluster, Means, OwnersNeeded, Subject, check_policies, check_wildcards, check_writers, writers, writers_as,
};

const RBAC: &str = "rbac.authorization.k8s.io";

fn rule(verbs: &str, group: &str, resource: &str, names: &[&str]) -> Value {
    json!({"verbs": [verbs], "apiGroups": [group], "resources": [resource], "resourceNames": names})
}

/// Binds `subject` to a new ClusterRole called `name`, in a namespace or with "" everywhere.
fn grant(cluster: &mut Cluster, name: &str, subject: Value, namespace: &str, rules: &[Value]) {
    cluster.cluster_roles.push(from_value(json!({"metadata": {"name": name}, "rules": rules})).unwrap());
    let role = json!({"apiGroup": RBAC, "kind": "ClusterRole", "name": name});
    let mut binding = json!({"metadata": {"name": name}, "roleRef": role, "subjects": [subject]});
    if namespace.is_empty() {
        return cluster.cluster_role_bindings.push(from_value(binding).unwrap());
    }
    binding["metadata"]["namespace"] = namespace.into();
    cluster.role_bindings.push(from_value(binding).unwrap());
}

/// Where `ann` can write and how, with these rules, when `ci/deployer` can write in `shop`.
fn reach(grants: &[(&str, Value)]) -> Vec<(String, Vec<Means>)> {
    reach_of(Asset::Policies, grants)
}

/// That account can also read Secrets and patch ConfigMaps in `mesh`.
fn reach_of(asset: Asset<'_>, grants: &[(&str, Value)]) -> Vec<(String, Vec<Means>)> {
    let mut cluster = Cluster { accounts: [Name::new("ci", "deployer")].into(), ..Cluster::default() };
    let deployer = json!({"kind": "ServiceAccount", "namespace": "ci", "name": "deployer"});
    let server = [rule("get", "", "secrets", &[]), rule("patch", "", "configmaps", &[])];
    grant(&mut cluster, "server", deployer.clone(), "mesh", &server);
    grant(&mut cluster, "author", deployer, "shop", &[rule("*", "security.istio.io", "*", &[])]);
    for (index, (namespace, rule)) in grants.iter().enumerate() {
        let ann = json!({"kind": "User", "name": "ann"});
        grant(&mut cluster, &format!("role-{index}"), ann, namespace, std::slice::from_ref(rule));
    }
    let found = writers_as(&cluster, asset, &Subject::user("ann"), &[]).into_iter().map(|writer| writer.access);
    found.map(|it| (it.namespace.unwrap_or_default(), it.steps.iter().map(|step| step.means).collect())).collect()
}

#[track_caller]
fn reaches(grants: &[(&str, Value)], namespace: &str, means: &[Means]) {
    assert_eq!(reach(grants), [(namespace.to_owned(), means.to_vec())]);
}

#[test]
fn binding_needs_both_rights_in_one_namespace_and_a_role_that_writes() {
    let (bind, create) =
        (|names| rule("bind", RBAC, "clusterroles", names), || rule("create", RBAC, "rolebindings", &[]));
    reaches(&[("", bind(&["author"])), ("a", create())], "a", &[Means::Bind]);
    reaches(&[("a", bind(&[])), ("", create())], "a", &[Means::Bind]);
    assert_eq!(reach(&[("a", bind(&[])), ("b", create())]), []);
    assert_eq!(reach(&[("a", bind(&["role-1"])), ("a", create())]), []);
    assert_eq!(reach(&[("", create())]), []);
    let onward = reach(&[("ci", bind(&[])), ("ci", create())]);
    assert_eq!(onward[1], ("shop".to_owned(), vec![Means::Bind, Means::Impersonate]));
}

#[test]
fn escalating_needs_the_right_to_write_the_role() {
    let right = |verb, resource| rule(verb, RBAC, resource, &[]);
    reaches(&[("a", right("escalate", "roles")), ("a", right("patch", "roles"))], "a", &[Means::Escalate]);
    reaches(&[("", right("*", "clusterroles"))], "", &[Means::Escalate]);
    assert_eq!(reach(&[("a", right("*", "clusterroles"))]), []);
    assert_eq!(reach(&[("a", right("escalate", "roles"))]), []);
}

#[test]
fn an_account_is_reached_only_in_its_namespace_and_by_its_name() {
    let token = |names| rule("create", "", "serviceaccounts/token", names);
    reaches(&[("ci", token(&["deployer"]))], "shop", &[Means::Token]);
    reaches(&[("ci", rule("create", "", "*/token", &[]))], "shop", &[Means::Token]);
    reaches(&[("ci", rule("*", "", "secrets", &[]))], "shop", &[Means::Token]);
    reaches(&[("", rule("patch", "batch", "cronjobs", &[]))], "shop", &[Means::Pod]);
    assert_eq!(reach(&[("ci", token(&["other"])), ("shop", rule("create", "", "pods", &[]))]), []);
    assert_eq!(reach(&[("ci", rule("create", "", "secrets", &[]))]), []);
}

#[test]
fn impersonating_a_group_needs_a_user_and_a_cluster_wide_grant() {
    let (groups, user) = (|| rule("impersonate", "", "groups", &[]), || rule("impersonate", "", "users", &["ann"]));
    reaches(&[("", groups()), ("", user())], "", &[Means::Impersonate]);
    assert_eq!(reach(&[("", groups())]), []);
    assert_eq!(reach(&[("a", groups()), ("", user())]), []);
}

#[test]
fn every_way_to_the_ca_is_found() {
    let ca = Asset::Ca { namespace: "mesh", secrets: &["cacerts", "rbacd-ca"] };
    for (namespace, verb, group, resource, names, expected) in [
        ("mesh", "get", "", "secrets", &["cacerts"][..], Some(&[][..])),
        ("mesh", "list", "", "secrets", &[], Some(&[])),
        ("", "watch", "", "secrets", &["rbacd-ca"], Some(&[])),
        ("mesh", "patch", "", "secrets", &[], Some(&[])),
        ("mesh", "create", "", "secrets", &[], Some(&[])),
        ("mesh", "create", "", "pods", &[], Some(&[Means::Pod])),
        ("mesh", "patch", "apps", "deployments", &[], Some(&[Means::Pod])),
        ("ci", "create", "", "pods/exec", &[], Some(&[Means::Pod])),
        ("", "get", "", "nodes/proxy", &[], Some(&[Means::Pod])),
        ("ci", "create", "", "serviceaccounts/token", &["deployer"], Some(&[Means::Token])),
        ("ci", "impersonate", "", "serviceaccounts", &[], Some(&[Means::Impersonate])),
        ("ci", "get", "", "nodes/proxy", &[], None),
        ("mesh", "create", "", "secrets", &["cacerts"], None),
        ("mesh", "get", "", "secrets", &["other"], None),
        ("shop", "*", "*", "*", &[], None),
    ] {
        let found = reach_of(ca, &[(namespace, rule(verb, group, resource, names))]);
        assert_eq!(found.first().map(|(_, means)| &means[..]), expected, "{verb} {resource} {names:?} in {namespace}");
    }
}

#[test]
fn only_a_write_to_that_config_map_edits_the_mesh() {
    let map = Name::new("mesh", "istio");
    let means = |namespace, rule| reach_of(Asset::MeshConfig(&map), &[(namespace, rule)]).pop().map(|(_, means)| means);
    assert_eq!(means("mesh", rule("update", "", "configmaps", &["istio"])), Some(vec![]));
    assert_eq!(means("ci", rule("create", "batch", "jobs", &[])), Some(vec![Means::Pod]));
    assert_eq!(means("mesh", rule("*", "", "configmaps", &["other"])), None);
    assert_eq!(means("mesh", rule("get", "", "configmaps", &[])), None);
    assert_eq!(means("shop", rule("*", "", "configmaps", &[])), None);
}

#[test]
fn what_everyone_can_write_is_listed_once_and_is_a_finding() {
    let mut cluster = Cluster::default();
    let everyone = json!({"kind": "Group", "name": "system:authenticated"});
    grant(&mut cluster, "open", everyone, "shop", &[rule("delete", "*", "*", &[])]);
    grant(&mut cluster, "idle", json!({"kind": "User", "name": "ann"}), "", &[rule("get", "*", "*", &[])]);
    let mut found = writers(&cluster, Asset::Policies);
    assert_eq!(check_writers(&found, Asset::Policies).len(), 1);
    found.retain(|writer| writer.subject != Subject::masters());
    assert_eq!(Vec::from_iter(found.iter().map(|it| it.subject.to_string())), ["Group system:authenticated"]);
}

fn catalog(namespace: &str, annotations: Value, rule: Value) -> Catalog {
    let metadata = json!({"namespace": namespace, "name": "p", "annotations": annotations});
    let document = json!({"apiVersion": "security.istio.io/v1", "kind": "AuthorizationPolicy", "metadata": metadata,
        "spec": {"rules": [rule]}});
    let mut catalog = Catalog::new("");
    catalog.apply(Change::Put(read_document(&Node::from(document), None).objects.remove(0).0));
    catalog
}

fn codes(namespace: &str, annotations: Value, source: Value) -> Vec<&'static str> {
    let catalog = catalog(namespace, annotations, json!({"from": [{"source": source}]}));
    let (accounts, namespaces) = ([Name::new("shop", "web")].into(), ["shop".to_owned()].into());
    let cluster = Cluster { accounts, namespaces, ..Cluster::default() };
    let findings = check_policies(
        &catalog,
        Some(&cluster),
        OwnersNeeded::InRootNamespace,
        "2030-06-15T12:00:00Z".parse().unwrap(),
    );
    findings.iter().map(|finding| finding.code).collect()
}

#[test]
fn owners_and_expiry_dates_are_checked() {
    let annotated =
        |namespace, key: &str, value| codes(namespace, json!({key: value}), json!({"namespaces": ["shop"]}));
    assert_eq!(annotated("istio-system", "rbacd.io/owner", " "), ["no-owner"]);
    assert_eq!(annotated("istio-system", "rbacd.io/owner", "platform"), [""; 0]);
    for (date, expected) in [
        ("2030-06-15", None),
        ("2030-06-14", Some("expired")),
        ("2030-06-15T13:00:00+02:00", Some("expired")),
        ("2030-06-15T11:00:00", Some("invalid-expiry")),
        ("next week", Some("invalid-expiry")),
    ] {
        assert_eq!(annotated("shop", "rbacd.io/expires", date).pop(), expected, "{date}");
    }
}

#[test]
fn a_wildcard_counts_if_nothing_binds_it_to_a_namespace() {
    let count = |annotations, rule| check_wildcards(&catalog("shop", annotations, rule)).len();
    for (source, expected) in [
        (json!({"principals": ["*"]}), 1),
        (json!({"principals": ["cluster.local/ns/shop/sa/web", "cluster.local/*"]}), 1),
        (json!({"principals": ["*/sa/web"]}), 1),
        (json!({"principals": ["cluster.local/ns/shop*"]}), 1),
        (json!({"principals": ["cluster.local/ns/bank/sa/*"]}), 1),
        (json!({"namespaces": ["team-*"]}), 1),
        (json!({"notNamespaces": ["bank"]}), 1),
        (json!({"principals": ["cluster.local/ns/shop/*", "*/ns/bank/sa/web"]}), 0),
        (json!({"principals": ["*"], "namespaces": ["bank"]}), 0),
        (json!({"requestPrincipals": ["*"]}), 0),
    ] {
        assert_eq!(count(json!({}), json!({"from": [{"source": source}]})), expected, "{source}");
    }
    let when = |value| json!([{"key": "source.namespace", "values": [value]}]);
    assert_eq!(count(json!({}), json!({"when": when("*")})), 1);
    assert_eq!(count(json!({}), json!({"from": [{"source": {"principals": ["*"]}}], "when": when("shop")})), 0);
    assert_eq!(count(json!({"rbacd.io/ignore": "cross-namespace-wildcard"}), json!({"when": when("*")})), 0);
}

#[test]
fn only_exact_names_of_this_mesh_can_be_missing() {
    for (field, value, expected) in [
        ("serviceAccounts", "web", None),
        ("notServiceAccounts", "shop/gone", Some("missing-account")),
        ("principals", "cluster.local/ns/shop/sa/gone", Some("missing-account")),
        ("principals", "*/ns/shop/sa/gone", Some("missing-account")),
        ("principals", "cluster.local/ns/gone/sa/*", Some("missing-namespace")),
        ("principals", "partner.example/ns/shop/sa/gone", None),
        ("namespaces", "gone", Some("missing-namespace")),
        ("namespaces", "gone-*", None),
    ] {
        assert_eq!(codes("shop", json!({}), json!({field: [value]})).pop(), expected, "{value}");
    }
}
