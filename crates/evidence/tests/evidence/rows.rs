//! Owners, causes and origins of rows, and what a viewer is told of them.

use rbacd_evidence::{
    CallOutcome, Cause, Filter, Grouping, Origin, Record, Report, Selection, Sighting, Store, Verdict, decisions,
    decisions_by, retrace,
};
use rbacd_policy::{Decision, Name, Workload};
use serde_json::json;

use crate::{at, catalog, observed, on_paths, pod, policy, workload};

fn replica(name: &str) -> Workload {
    let mut object = pod(name, json!({"app": "orders", "pod-template-hash": "5d4f"}));
    object["metadata"]["ownerReferences"] =
        json!([{"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "orders-5d4f", "uid": "1", "controller": true}]);
    Workload::clone(catalog(&[object]).workload(&Name::new("shop", name)).unwrap())
}

fn refusal(rule: &str, host: &str) -> Report {
    let call = observed("front", "GET", b"/admin").call;
    let sighting = Sighting::bare(call, Verdict::RefusedBy(rule.to_owned()), Some(Cause::DenyRule));
    Report { origin: Origin::new(host.as_bytes(), Some([192, 0, 2, 7].into())), ..sighting.into() }
}

#[test]
fn the_pods_of_a_deployment_share_a_row_that_outlasts_the_replica() {
    let (mut store, rule) = (Store::new("a".to_owned(), at(0)), "ns[shop]-policy[admin]-rule[0]");
    store.record(&replica("orders-5d4f-a"), refusal(rule, "old.shop"), at(1));
    store.record(&replica("orders-5d4f-b"), refusal(rule, "new.shop"), at(2));
    store.record(&workload("cart"), refusal(rule, "cart.shop"), at(3));
    let record = Record::decode(&store.to_record(at(4)).encode().unwrap()).unwrap();
    let (grouping, orders) = (Grouping::Owner, Name::new("shop", "orders"));
    let selection = Selection { workload: Some(orders.clone()), grouping, limit: Some(1), ..Selection::default() };
    for evidence in [store.read(&selection, at(4)), record.read(&selection, at(4))] {
        assert_eq!(decisions(&evidence).len(), 2);
        let [row] = &decisions_by(&evidence, grouping, &selection.filter)[..] else { panic!("not one row") };
        assert_eq!((&row.owner, &*row.workload.name, row.tally.count), (&orders, "orders-5d4f-b", 2));
        assert_eq!((row.host.as_deref(), row.call.source_ip), (Some("new.shop"), Some([192, 0, 2, 7].into())));
        assert_eq!((row.cause, row.varies), (Some(Cause::DenyRule), true));
    }
}

#[test]
fn a_host_that_may_hold_a_password_is_not_kept() {
    assert_eq!(Origin::new(b"me:secret@shop", None).host, None);
}

#[test]
fn neither_a_filter_nor_an_explanation_gives_away_the_rule_of_another_namespace() {
    let mut mesh_wide = policy("hush", "DENY", on_paths(&["/admin"]));
    mesh_wide["metadata"]["namespace"] = "istio-system".into();
    let (now, mut store) = (catalog(&[mesh_wide]), Store::new("a".to_owned(), at(0)));
    let rule = "ns[istio-system]-policy[hush]-rule[0]";
    store.record(&workload("orders"), refusal(rule, "shop"), at(1));
    let rows = |filter: Filter| {
        let filter = Filter { rules_of: Some(["shop".to_owned()].into()), ..filter };
        let evidence = store.read(&Selection { filter: filter.clone(), ..Selection::default() }, at(2));
        decisions_by(&evidence, Grouping::Workload, &filter)
    };
    assert_eq!(rows(Filter { rule: Some(rule.to_owned()), ..Filter::default() }), []);
    assert_eq!(rows(Filter { search: Some("hush".to_owned()), ..Filter::default() }), []);
    assert_eq!(rows(Filter { policy: Some(Name::new("istio-system", "hush")), ..Filter::default() }), []);

    let mut row = rows(Filter::default()).remove(0);
    for (outcome, decision) in [(CallOutcome::Denied, Decision::Deny), (CallOutcome::Audited, Decision::Allow)] {
        row.outcome = outcome;
        let answer = retrace(&now, &workload("orders"), &row, &|namespace| namespace == "shop").unwrap();
        assert_eq!(answer.explanation.verdict.decision, decision);
        assert!(!json!([row, answer]).to_string().contains("hush"), "{answer:?}");
    }
}
