use jiff::{SignedDuration, Timestamp};
use rbacd_counts::{Change, Hit, Ledger, RecordError, Use, Window};
use rbacd_policy::{AuthorizationPolicy, Object, parse_documents, read_document};
use serde_json::{Value, json};

/// Never regenerated.
const FORMAT_1: &str = include_str!("format-1.json");

fn at(seconds: i64) -> Timestamp {
    Timestamp::UNIX_EPOCH + SignedDuration::from_secs(1_800_000_000 + seconds)
}

fn with_spec(spec: Value) -> AuthorizationPolicy {
    let metadata = json!({"name": "web", "namespace": "shop"});
    let document = json!({"apiVersion": "security.istio.io/v1", "kind": "AuthorizationPolicy", "metadata": metadata, "spec": spec});
    match &read_document(&parse_documents(&document.to_string()).unwrap()[0], None).objects[0].0 {
        Object::AuthorizationPolicy(policy) => (**policy).clone(),
        _ => unreachable!(),
    }
}

fn policy(app: &str, paths: &[&str]) -> AuthorizationPolicy {
    let rules =
        Vec::from_iter(paths.iter().map(|path| json!({"to": [{"operation": {"paths": [path], "methods": ["GET"]}}]})));
    with_spec(json!({"selector": {"matchLabels": {"app": app}}, "rules": rules}))
}

fn loaded(policy: &AuthorizationPolicy) -> Ledger {
    let mut ledger = Ledger::default();
    ledger.load(policy);
    ledger.begin("web", at(0));
    ledger
}

fn edit(ledger: &mut Ledger, policy: Option<&AuthorizationPolicy>, time: i64) {
    ledger.edit(&"web".into(), policy, at(time));
}

fn window(start: i64) -> Window {
    Window { start: at(start), received: at(start + 10), is_late: false, is_behind: false }
}

fn hit(ledger: &mut Ledger, policy: &AuthorizationPolicy, index: usize, window: Window) -> Option<Change> {
    ledger.record(
        policy,
        &Hit { policy: policy.meta.name.clone(), index, digest: None, used: Use::Admitted(1) },
        window,
    )
}

/// Each rule's requests, with `?` if it is in doubt.
fn summary(ledger: &Ledger, policy: &AuthorizationPolicy) -> String {
    let counts = ledger.counts(policy).into_iter();
    Vec::from_iter(counts.map(|it| format!("{}{}", it.requests + it.unsaved, it.doubt.map_or("", |_| "?")))).join(" ")
}

#[test]
fn a_record_of_format_1_is_read() {
    let (stored, policy) = (Ledger::decode(FORMAT_1).unwrap(), policy("orders", &["/a", "/b", "/a"]));
    assert_eq!(summary(&stored, &policy), "7 0? 0");
    let counts = stored.counts(&policy);
    assert_eq!(counts[0].last_used, Some(at(60)));
    assert_eq!(Vec::from_iter(counts.iter().map(|it| it.since())), [0, 30, 20].map(|time| Some(at(time))));
    assert_eq!(Ledger::decode(&stored.encode().unwrap()).unwrap(), stored);
    assert!(matches!(Ledger::decode(r#"{"format": 2, "policies": 1}"#), Err(RecordError::Newer(2))));
    assert!(matches!(Ledger::decode(&FORMAT_1[..90]), Err(RecordError::Damaged(_))));
}

#[test]
fn a_report_that_may_predate_an_edit_counts_for_nobody() {
    let (old, new) = (policy("orders", &["/a", "/b"]), policy("orders", &["/new", "/b", "/a", "/last"]));
    for (index, window, expected) in [
        (0, window(95), "0? 0 0? 0"),
        (0, Window { is_behind: true, ..window(200) }, "0? 0 0? 0"),
        (0, Window { is_late: true, ..window(200) }, "0? 0 0? 0"),
        (0, window(200), "1 0 0 0"),
        (1, window(95), "0 1 0 0"),
        (3, window(95), "0 0 0 1"),
    ] {
        let mut ledger = loaded(&old);
        edit(&mut ledger, Some(&new), 100);
        hit(&mut ledger, &new, index, window);
        assert_eq!(summary(&ledger, &new), expected);
    }
}

#[test]
fn a_policy_that_is_made_anew_or_selects_others_starts_afresh() {
    let first = policy("orders", &["/a"]);
    let mut ledger = loaded(&first);
    hit(&mut ledger, &first, 0, window(0));
    let stored = Ledger::decode(&ledger.encode().unwrap()).unwrap();
    assert_eq!(summary(&ledger, &policy("payments", &["/a"])), "0");

    let other = policy("orders", &["/b"]);
    edit(&mut ledger, None, 100);
    edit(&mut ledger, Some(&other), 101);
    hit(&mut ledger, &other, 0, window(95));
    assert_eq!(summary(&ledger, &other), "0?");

    edit(&mut ledger, Some(&first), 200);
    ledger.merge(&stored);
    assert_eq!(ledger.counts(&first)[0].since(), Some(at(200)));
    edit(&mut ledger, None, 300);
    assert!(!ledger.prune(at(1_000)) && ledger == Ledger::default());
}

#[test]
fn an_open_connection_counts_for_the_text_that_admitted_it() {
    let (old, new) = (policy("orders", &["/a", "/b"]), policy("orders", &["/new", "/a"]));
    let mut ledger = loaded(&old);
    edit(&mut ledger, Some(&new), 100);
    let mut report = |index: usize| {
        let (policy, digest) = (old.meta.name.clone(), Some(old.rules[index].digest));
        ledger.record(&new, &Hit { policy, index, digest, used: Use::Admitted(1) }, window(95))
    };
    assert_eq!([report(0), report(1)], [Some(Change::News), None]);
    assert_eq!(summary(&ledger, &new), "0 1");
}

#[test]
fn replicas_that_save_in_turn_count_each_request_once() {
    let policy = policy("orders", &["/a"]);
    let (mut replicas, mut stored) = ([loaded(&policy), loaded(&policy)], Ledger::default());
    for (round, replica) in [0, 1, 1, 0, 1].into_iter().enumerate() {
        let ledger = &mut replicas[replica];
        hit(ledger, &policy, 0, window(0));
        ledger.merge(&stored);
        let copy = ledger.clone();
        hit(ledger, &policy, 0, window(0));
        stored = Ledger::decode(&copy.encode().unwrap()).unwrap();
        ledger.mark_saved(&copy);

        let mut all = stored.clone();
        replicas.iter().for_each(|replica| all.merge(replica));
        assert_eq!(summary(&all, &policy), (2 * round + 2).to_string());
    }
}
