use rbacd_evidence::{Decided, Evidence, Kind, Report, Selection, Store, decisions};

use crate::{at, observed, workload};

fn store() -> Store {
    Store::new("a".to_owned(), at(0))
}

fn total(evidence: &Evidence) -> u64 {
    decisions(evidence).iter().map(|row| row.tally.count).sum()
}

fn path(row: &Decided) -> (&str, bool) {
    (row.call.path.as_deref().unwrap(), row.call.path_is_prefix)
}

#[test]
fn only_the_plain_start_of_a_path_is_kept() {
    let kept = |target: &[u8]| {
        let call = observed("front", "GET", target).call;
        (call.path.unwrap(), call.path_is_prefix)
    };
    assert_eq!(kept(b"/a?token=1"), ("/a".to_owned(), false));
    assert_eq!(kept(b"/a#token"), ("/a".to_owned(), false));
    assert_eq!(kept(b"/a;session=1/b"), ("/a;".to_owned(), true));
    assert_eq!(kept(b"/a\xff\x1b[2J"), ("/a".to_owned(), true));
    assert_eq!(kept("/a".repeat(500).as_bytes()), ("/a".repeat(128), true));
}

#[test]
fn many_paths_merge_into_their_start_and_a_rare_one_stays() {
    let (mut store, orders) = (store(), workload("orders"));
    store.record(&orders, observed("front", "GET", b"/health"), at(1));
    for id in 0..5_000 {
        store.record(&orders, observed("front", "GET", format!("/orders/{id}/card").as_bytes()), at(2));
    }
    let evidence = store.read(&Selection::default(), at(3));
    let rows = decisions(&evidence);
    assert_eq!((total(&evidence), evidence.coverage().dropped), (5_001, 0));
    assert!(rows.len() <= 1_000);
    for wanted in [("/orders/", true), ("/health", false)] {
        assert!(rows.iter().any(|row| path(row) == wanted), "{wanted:?}");
    }
}

#[test]
fn noisy_workloads_lose_rows_and_every_lost_request_is_counted() {
    let (mut store, quiet) = (store(), workload("quiet"));
    store.record(&quiet, observed("front", "GET", b"/"), at(1));
    for noisy in (0..70).map(|number| workload(&format!("noisy-{number}"))) {
        for caller in 0..1_100 {
            store.record(&noisy, observed(&caller.to_string(), "GET", b"/"), at(2));
        }
    }
    let evidence = store.read(&Selection::default(), at(3));
    assert!(total(&evidence) <= 50_000);
    assert_eq!(total(&evidence) + evidence.coverage().dropped, 1 + 70 * 1_100);
    assert_eq!(store.dropped(), evidence.coverage().dropped);
    let own = store.read(&Selection { workload: Some(quiet.name), ..Selection::default() }, at(3));
    assert_eq!((total(&own), own.coverage().dropped), (1, 0));
}

#[test]
fn too_many_workloads_push_out_those_heard_from_longest_ago() {
    let (mut store, sighting) = (store(), observed("front", "GET", b"/"));
    for number in 0..21_000 {
        store.record(&workload(&format!("job-{number}")), sighting.clone(), at(number / 1_000));
    }
    let evidence = store.read(&Selection::default(), at(30));
    assert_eq!((total(&evidence), evidence.coverage().dropped), (19_000, 2_000));
    assert!(!decisions(&evidence).iter().any(|row| &*row.workload.name == "job-0"));
    let of_others = Selection { namespaces: Some(["web".to_owned()].into()), ..Selection::default() };
    assert_eq!(store.read(&of_others, at(30)).coverage().dropped, 0);
}

#[test]
fn a_flood_is_cut_off_for_its_own_workload_and_second() {
    let (mut store, noisy) = (store(), workload("noisy"));
    let admitted = [(&noisy, 1), (&noisy, 1), (&workload("quiet"), 1), (&noisy, 2)]
        .map(|(workload, second)| store.admit(workload, Kind::Other, 3_000, at(second)));
    assert_eq!(admitted, [3_000, 2_000, 3_000, 3_000]);
    assert_eq!(store.read(&Selection::default(), at(2)).coverage().dropped, 1_000);
}

#[test]
fn rows_age_out() {
    let mut store = store();
    store.record(&workload("orders"), observed("front", "GET", b"/old"), at(0));
    store.record(&workload("orders"), observed("front", "GET", b"/new"), at(600));
    let count = |since_seconds, now| total(&store.read(&Selection { since_seconds, ..Selection::default() }, at(now)));
    assert_eq!([count(None, 610), count(Some(60), 610), count(None, 86_500), count(None, 90_000)], [2, 1, 1, 0]);
}

#[test]
fn a_cursor_gives_each_request_once_or_counts_it_as_missed() {
    let (mut first, mut second) = (store(), Store::new("b".to_owned(), at(0)));
    let (orders, sighting) = (workload("orders"), observed("front", "GET", b"/"));
    first.record(&orders, sighting.clone(), at(1));
    let selection = Selection { after: Some(first.read(&Selection::default(), at(1)).cursor), ..Selection::default() };
    for store in [&mut first, &mut second] {
        store.record(&orders, sighting.clone(), at(2));
        store.record(&orders, Report { is_repeat: true, ..sighting.clone().into() }, at(2));
    }
    let mut merged = first.read(&selection, at(2));
    merged.merge(second.read(&selection, at(2)));
    assert_eq!((decisions(&merged).len(), total(&merged)), (1, 2));

    let selection = Selection { after: Some(merged.cursor), ..Selection::default() };
    (0..10_999).for_each(|_| first.record(&orders, sighting.clone(), at(3)));
    let late = first.read(&selection, at(3));
    assert_eq!((total(&late), late.coverage().dropped, total(&second.read(&selection, at(3)))), (10_000, 999, 0));
}

#[test]
fn routine_reports_take_no_room_from_others_and_are_no_loss() {
    let (mut store, busy) = (store(), workload("busy"));
    assert_eq!(
        (store.admit(&busy, Kind::Routine, 100_000, at(1)), store.admit(&busy, Kind::Tried, 5_000, at(1))),
        (1_000, 5_000)
    );
    assert_eq!(store.read(&Selection::default(), at(2)).coverage().dropped, 0);
}

#[test]
fn an_open_connection_counts_once_wherever_it_is_reported() {
    let (mut first, mut second) = (store(), Store::new("b".to_owned(), at(0)));
    let (orders, sighting) = (workload("orders"), observed("front", "GET", b"/"));
    first.record(&orders, sighting.clone(), at(1));
    second.record(&orders, Report { is_repeat: true, ..sighting.into() }, at(6));
    let mut merged = second.read(&Selection::default(), at(7));
    assert_eq!(total(&merged), 1, "its first report is not known");
    merged.merge(first.read(&Selection::default(), at(7)));
    assert_eq!(total(&merged), 1);
}
