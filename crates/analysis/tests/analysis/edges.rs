use rbacd_analysis::{
    diff::DEFAULT_BUDGET,
    edges::{Callers, Edge, Origin},
};
use rbacd_policy::Name;

use crate::support::{WORKLOADS, policy, read, resource};

/// The edges to `lib/books` that include port 8080.
fn edges(policies: &[String], may_read_root: bool) -> Vec<Edge> {
    let catalog = read(&[&[WORKLOADS.to_owned()], policies].concat()).catalog;
    let books = &**catalog.workload(&Name::new("lib", "books")).unwrap();
    let mut edges = Callers::new(&catalog, [books], may_read_root).edges(&[books], DEFAULT_BUDGET).unwrap();
    edges.retain(|edge| edge.ports.contains(&Some(8080)));
    edges
}

fn origins(source: &str) -> Vec<Origin> {
    let allow = policy("in", &format!("rules: [{{from: [{{source: {source}}}]}}]"));
    edges(&[allow], true).into_iter().map(|edge| edge.admission.from).collect()
}

#[test]
fn a_caller_has_the_name_that_the_rule_gives_it() {
    for (source, origin) in [
        ("{principals: ['*']}", Origin::AnyIdentity),
        ("{namespaces: [partner]}", Origin::Namespace("partner".to_owned())),
        ("{namespaces: [web]}", Origin::Namespace("web".to_owned())),
        ("{principals: [cluster.local/ns/web/sa/*]}", Origin::Namespace("web".to_owned())),
        ("{principals: [cluster.local/ns/web/sa/front]}", Origin::Workload(Name::new("web", "site"))),
        ("{serviceAccounts: [web/other]}", Origin::Account(Name::new("web", "other"))),
        ("{principals: ['*/sa/scraper']}", Origin::Pattern("*/sa/scraper".to_owned())),
        ("{notPrincipals: ['*']}", Origin::Plaintext),
    ] {
        assert_eq!(origins(source), [origin], "{source}");
    }
}

#[test]
fn a_wide_edge_names_whom_it_includes_and_whom_not() {
    let deny = policy("out", "action: DENY, rules: [{from: [{source: {serviceAccounts: [web/front]}}]}]");
    let [edge] = &edges(&[deny], true)[..] else { panic!("one edge") };
    assert_eq!(edge.admission.from, Origin::Anyone);
    assert_eq!(edge.admission.members, [Name::new("lib", "books")]);
    assert_eq!(edge.admission.except, [Origin::Workload(Name::new("web", "site"))]);
}

#[test]
fn a_hidden_policy_counts_and_is_not_quoted() {
    let rules = "rules: [{from: [{source: {namespaces: [quince]}}], to: [{operation: {paths: [/quince]}}]},
        {from: [{source: {serviceAccounts: [web/front]}}], to: [{operation: {ports: ['8080', '4711']}}]}]";
    let root = [resource("AuthorizationPolicy", "name: quince, namespace: istio-system", rules)];
    let (open, hidden) = (edges(&root, true), edges(&root, false));
    assert!(["quince", "4711"].iter().all(|secret| format!("{open:?}").contains(secret)), "{open:?}");
    let shown = Vec::from_iter(hidden.iter().map(|it| (&it.admission, &it.ports, &it.rules, &it.example)));
    assert!(!["quince", "4711"].iter().any(|secret| format!("{shown:?}").contains(secret)), "{shown:?}");
    let origins = Vec::from_iter(hidden.iter().map(|edge| edge.admission.from.clone()));
    assert_eq!(origins, [Origin::Workload(Name::new("web", "site")), Origin::Hidden]);
}
