//! What a dry run rests on outlasts the floods of others.

use rbacd_evidence::{CallOutcome, Evidence, Kind, Record, Selection, Sighting, Store, Verdict, decisions};
use rbacd_policy::{Catalog, Name, Workload};
use serde_json::json;

use crate::{at, catalog, dry_run, everything, get, judged, observed, on_paths, pod, policy, send, workload};

/// It holds the oldest row of all: one request that `shop/legacy` would deny.
fn tried() -> (Catalog, Store) {
    let now = catalog(&[dry_run(policy("legacy", "DENY", on_paths(&["/v1/*"]))), pod("orders", json!({}))]);
    let mut store = Store::new("a".to_owned(), at(0));
    send(&mut store, &now, "orders", &get("/v1/a"), 1);
    (now, store)
}

fn denial(caller: usize) -> Sighting {
    Sighting { verdict: Verdict::NoAllowRule, ..observed(&caller.to_string(), "GET", b"/") }
}

fn foreign(number: usize, labels: usize) -> Workload {
    let labels = (0..labels).map(|label| (format!("label-{number}-{label}"), "x".repeat(60)));
    Workload::described(Name::new("noisy", &format!("job-{number}")), labels.collect())
}

fn shop() -> Selection {
    Selection { namespaces: Some(["shop".to_owned()].into()), ..everything() }
}

/// From memory and from the record.
fn read(store: &Store) -> [Evidence; 2] {
    let record = Record::decode(&store.to_record(at(9)).encode().unwrap()).unwrap();
    [store.read(&shop(), at(9)), record.read(&shop(), at(9))]
}

#[test]
fn denials_cost_a_dry_run_neither_its_row_nor_its_verdict() {
    for (workloads, callers) in [(1, 3_000), (60, 900), (21_000, 1)] {
        let (now, mut store) = tried();
        for number in 0..workloads {
            let flooded = workload(&if number == 0 { "orders".to_owned() } else { format!("job-{number}") });
            (0..callers).for_each(|caller| store.record(&flooded, denial(caller), at(2)));
        }
        for evidence in read(&store) {
            let impact = judged(&now, &["legacy"], &evidence, 1);
            assert_eq!((impact.changes.len(), impact.enough), (1, true), "{workloads}: {:?}", impact.doubts);
            assert!(evidence.coverage().dropped > 0);
        }
    }
}

#[test]
fn another_namespace_loses_only_its_own_rows() {
    for (workloads, callers, labels) in [(600, 90, 0), (21_000, 1, 0), (20, 1, 1_000)] {
        let (_, mut store) = tried();
        for caller in 0..200 {
            store.record(&workload(&format!("web-{}", caller / 2)), denial(caller), at(1));
            store.record(&workload("cart"), denial(caller), at(1));
        }
        for noisy in (0..workloads).map(|number| foreign(number, labels)) {
            (0..callers).for_each(|it| store.record(&noisy, observed(&it.to_string(), "GET", b"/"), at(2)));
        }
        for evidence in read(&store) {
            let rows = decisions(&evidence).into_iter().filter(|row| row.outcome != CallOutcome::Allowed);
            assert_eq!((rows.count(), evidence.coverage().dropped), (401, 0), "{workloads}");
        }
    }
}

#[test]
fn a_second_has_room_for_other_kinds_and_namespaces() {
    let (_, mut store) = tried();
    let taken: usize = (0..100).map(|number| store.admit(&foreign(number, 0), Kind::Tried, 5_000, at(2))).sum();
    let orders = workload("orders");
    assert_eq!((taken, store.admit(&orders, Kind::Other, 9_000, at(2))), (25_000, 5_000));
    assert_eq!(store.admit(&orders, Kind::Tried, 5_000, at(2)), 5_000);
}

#[test]
fn a_follower_misses_nothing_for_the_flood_of_another_namespace() {
    let (now, mut store) = tried();
    let after = Some(store.read(&shop(), at(1)).cursor);
    send(&mut store, &now, "orders", &get("/v1/b"), 2);
    (0..30_000).for_each(|_| store.record(&foreign(0, 0), denial(0), at(3)));
    let news = store.read(&Selection { after, ..shop() }, at(3));
    assert_eq!((decisions(&news).len(), news.coverage().dropped), (1, 0));
}
