use rbacd_evidence::{End, Evidence, LossCause, Record, RecordError, Selection, Store, decisions};
use serde_json::json;

use crate::{at, catalog, dry_run, everything, judged, observed, on_paths, pod, policy, workload};

const FORMAT_1: &str = include_str!("format-1.json");

fn lines(evidence: &Evidence) -> Vec<String> {
    let line = |row: rbacd_evidence::Decided| {
        let call = row.call;
        let parts =
            [call.caller, call.source_ip.map(|ip| ip.to_string()), call.method, call.path, row.rule, row.audit_rule];
        let parts = Vec::from_iter(parts.into_iter().flatten()).join(" ");
        format!("{} {} {}:{} {parts}", row.tally.count, row.outcome, row.workload, call.port)
    };
    decisions(evidence).into_iter().map(line).collect()
}

#[test]
fn format_1_is_read_whole() {
    let record = Record::decode(FORMAT_1).unwrap();
    let rewritten = Record::decode(&record.ended(record.end.unwrap()).encode().unwrap()).unwrap();
    for record in [record, rewritten] {
        let evidence = record.read(&Selection::default(), at(200));
        let expected = [
            "2 would-deny shop/orders:8080 cluster.local/ns/web/sa/front GET /v1/a ns[shop]-policy[legacy]-rule[0]",
            "1 denied shop/orders:8080 192.0.2.7 GET /admin; ns[shop]-policy[admin]-rule[0] ns[shop]-policy[watch]-rule[0]",
            "1 unauthenticated shop/orders:8080 cluster.local/ns/web/sa/front GET /v1/a",
            "5 would-allow web/front:9000 cluster.local/ns/web/sa/front ns[web]-policy[batch]-rule[0]",
            "6 allowed web/front:9001 cluster.local/ns/web/sa/front",
        ];
        assert_eq!(lines(&evidence), expected);
        let (coverage, crash) = (evidence.coverage(), record.loss(at(200)).unwrap());
        assert_eq!(
            (coverage.collected_since, coverage.dropped, coverage.losses[0].cause),
            (at(0), 7, LossCause::Evicted)
        );
        assert_eq!((crash.since, crash.until), (at(100), at(120)));

        // The stamp still means the same policy.
        let now = catalog(&[dry_run(policy("legacy", "DENY", on_paths(&["/v1/*"]))), pod("orders", json!({}))]);
        let shop = Selection { namespaces: Some(["shop".to_owned()].into()), ..everything() };
        let impact = judged(&now, &["legacy"], &record.read(&shop, at(200)), 10);
        assert_eq!(
            (impact.judged.count, impact.judged.seconds(), impact.changes.len(), impact.enough),
            (42, 89, 1, true)
        );
    }
}

#[test]
fn what_cannot_be_read_is_told_apart() {
    assert!(matches!(Record::decode(r#"{"format": 2, "rows": "other"}"#), Err(RecordError::Newer(2))));
    assert!(matches!(Record::decode(&FORMAT_1[..100]), Err(RecordError::Json(_))));
    assert!(matches!(Record::decode(&FORMAT_1.replace("[2, 8]", "[2, 80]")), Err(RecordError::Dangling)));
}

#[test]
fn a_full_store_fits_a_config_map_and_counts_what_it_leaves_out() {
    for (workloads, callers) in [(50, 900), (19_000, 1)] {
        let mut store = Store::new("a".to_owned(), at(0));
        for number in 0..workloads {
            let noisy = workload(&format!("noisy-{number}"));
            for caller in 0..callers {
                store.record(&noisy, observed(&format!("{number}-{caller}"), "GET", b"/"), at(1));
            }
        }
        store.record(&workload("quiet"), observed("front", "GET", b"/"), at(2));
        let text = store.to_record(at(3)).ended(End::Stopped).encode().unwrap();
        assert!((500_000..=900_000).contains(&text.len()), "{}", text.len());
        let record = Record::decode(&text).unwrap();
        let (evidence, rows) = (record.read(&everything(), at(4)), decisions(&record.read(&everything(), at(4))));
        assert_eq!(rows.len() as u64 + evidence.coverage().dropped, workloads * callers + 1);
        assert_eq!((&*rows[0].workload.name, record.loss(at(4))), ("quiet", None));
    }
}

#[test]
fn each_row_of_a_waypoint_keeps_its_destination() {
    let dialled = [None, Some("service/shop/a"), Some("workload/shop/b.v2")];
    let mut store = Store::new("replica".to_owned(), at(0));
    for (second, destination) in (0..).zip(dialled) {
        let mut sighting = observed("front", "GET", b"/");
        sighting.call.destination = destination.map(|text| Box::new(text.parse().unwrap()));
        store.record(&workload("waypoint"), sighting, at(second));
    }
    let record = Record::decode(&store.to_record(at(10)).encode().unwrap()).unwrap();
    let rows = decisions(&record.read(&everything(), at(10)));
    let kept = Vec::from_iter(rows.iter().rev().map(|row| row.call.destination.as_ref().map(ToString::to_string)));
    assert_eq!(kept, dialled.map(|it| it.map(str::to_owned)));
}
