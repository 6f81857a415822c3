use std::collections::BTreeSet;

use rbacd_analysis::{Question, Veil, diff::Query, explain};
use rbacd_policy::Catalog;
use serde_json::json;

use crate::{
    pods::replica,
    support::{policy, read, resource},
};

const BUDGET: u64 = 1_000_000;
/// Each has a word that no answer may quote.
const ROOT_RULES: [(&str, &str); 7] = [
    ("AuthorizationPolicy", "action: DENY, rules: [{to: [{operation: {notPaths: [/quince]}}]}]"),
    ("AuthorizationPolicy", "rules: [{from: [{source: {namespaces: [quince]}}]}]"),
    ("AuthorizationPolicy", "rules: [{to: [{operation: {paths: [/quince]}}]}]"),
    ("AuthorizationPolicy", "selector: {matchLabels: {app: books, tier: quince}}, rules: [{}]"),
    ("AuthorizationPolicy", "action: CUSTOM, provider: {name: quince}, rules: [{}]"),
    ("RequestAuthentication", "jwtRules: [{issuer: quince, jwks: quince, quince: 1}]"),
    ("PeerAuthentication", "mtls: {mode: STRICT}"),
];

fn mesh(root: (&str, &str), own: &str, account: &str) -> Catalog {
    read(&[
        replica("lib/books", 1, "v1", account),
        replica("quince/ledger", 2, "v1", "quince"),
        resource(root.0, "name: quince, namespace: istio-system", root.1),
        policy("own", own),
    ])
    .catalog
}

fn veil(catalog: &Catalog) -> Veil {
    Veil::new(catalog, Some(&["lib"]))
}

#[test]
fn every_answer_is_true_and_quotes_no_root_rule() {
    let open = "rules: [{to: [{operation: {paths: [/a, /b]}}]}]";
    for root in ROOT_RULES {
        let (whole, wider) = (mesh(root, open, "books"), mesh(root, "rules: [{}]", "books"));
        let mut told = Vec::new();
        for path in ["/a", "/c"] {
            let question = json!({"workload": "lib/books-v1-1", "port": 80, "path": path});
            let question: Question = serde_json::from_value(question).unwrap();
            let answer = json!(veil(&whole).explain(&question).unwrap());
            assert_eq!(answer["decision"], json!(explain(&whole, &question).unwrap().verdict.decision), "{root:?}");
            told.push(answer);
        }
        let name = "lib/books".parse().unwrap();
        let [real, shown] =
            [Veil::new(&whole, None), veil(&whole)].map(|it| it.callers(&name, &Query::default(), BUDGET).unwrap());
        assert_eq!(real.callers.is_empty(), shown.callers.is_empty(), "{root:?}");
        let drains = |_: &_, _: &_| BTreeSet::new();
        let (real, _) = Veil::new(&whole, None).diff(&Veil::new(&wider, None), BUDGET, drains);
        let (diff, outcome) = veil(&whole).diff(&veil(&wider), BUDGET, drains);
        assert_eq!(json!(outcome), json!(real.outcome()), "{root:?}");
        assert_eq!(real.changes.is_empty(), diff.changes.is_empty() && diff.unknown.is_empty(), "{root:?}");
        let told = json!([told, shown, diff, veil(&whole).validate()]).to_string();
        assert!(!told.contains("quince"), "{root:?}: {told}");
    }
}

#[test]
fn a_new_identity_is_no_all_clear_for_the_namespaces_that_are_hidden() {
    let [old, new] = ["books", "admin"].map(|account| veil(&mesh(ROOT_RULES[6], "rules: [{}]", account)));
    let (diff, outcome) = old.diff(&new, BUDGET, |_, _| BTreeSet::new());
    assert!(outcome.unknown && diff.unknown.iter().any(|it| it.reason.contains("you may not read")), "{diff:?}");
}
