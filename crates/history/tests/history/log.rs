use jiff::Timestamp;
use rbacd_history::{Log, LogError, MAX_REVISIONS};
use serde_json::{Value, json};

use crate::{policy, resource, set};

const NOW: Timestamp = Timestamp::UNIX_EPOCH;

fn manifests(log: &Log, number: u64) -> Vec<Value> {
    let (_, set) = log.sets().find(|(own, _)| *own == number).unwrap();
    set.resources().map(|resource| resource.manifest("shop")).collect()
}

fn stored(log: Log) -> Log {
    Log::decode(&log.encode().unwrap()).unwrap()
}

#[test]
fn the_frozen_sample_of_format_1_opens_and_is_written_back_the_same() {
    let sample = include_str!("format-1.json");
    let log = Log::decode(sample).unwrap();
    let mut admin = policy("admin", "DENY", &["/admin"]);
    admin["metadata"]["labels"] = json!({"team": "shop"});
    let strict = resource("PeerAuthentication", "default", json!({"mtls": {"mode": "STRICT"}}));
    assert_eq!(manifests(&log, 9)[1]["kind"], "RequestAuthentication");
    assert_eq!(manifests(&log, 8), [admin.clone(), strict.clone()]);
    admin["metadata"]["annotations"] = json!({"istio.io/dry-run": "true"});
    assert_eq!(manifests(&log, 7), [admin, strict]);
    let parse = |text: &str| serde_json::from_str::<Value>(text).unwrap();
    assert_eq!(parse(&log.encode().unwrap()), parse(sample));
}

#[test]
fn another_format_and_damage_are_errors() {
    assert!(matches!(Log::decode(r#"{"format": 2, "revisions": {}}"#), Err(LogError::Format(2))));
    for text in ["", "[]", r#"{"format": 1}"#, &"[".repeat(10_000)] {
        assert!(matches!(Log::decode(text), Err(LogError::Damaged(_))), "{text}");
    }
}

#[test]
fn only_a_spec_or_the_dry_run_annotation_makes_a_revision() {
    let (mut log, mut admin) = (Log::default(), policy("admin", "DENY", &["/admin"]));
    assert!(log.record(set(&[admin.clone()]), NOW));
    admin["status"] = json!({"conditions": []});
    admin["metadata"]["annotations"] = json!({"note": "x"});
    assert!(!log.record(set(&[admin.clone()]), NOW));
    admin["metadata"]["annotations"] = json!({"istio.io/dry-run": "true"});
    assert!(log.record(set(&[admin]), NOW));
    assert!(log.record(set(&[policy("admin", "DENY", &["/admin"])]), NOW));
    assert_eq!(Vec::from_iter(log.revisions().iter().map(|it| it.same_as)), [None, None, Some(1)]);
}

/// Without its misspelt field, this policy would allow everyone.
#[test]
fn an_invalid_resource_is_kept_as_it_was_written() {
    let misspelt =
        resource("AuthorizationPolicy", "a", json!({"rules": [{"form": [{"source": {"namespaces": ["web"]}}]}]}));
    let mut log = Log::default();
    log.record(set(std::slice::from_ref(&misspelt)), NOW);
    assert_eq!(manifests(&stored(log), 1), [misspelt]);
}

#[test]
fn the_oldest_revisions_give_way_to_the_limits_of_count_and_size() {
    for (padding, kept) in [(0, MAX_REVISIONS), (300_000, 3)] {
        let version = |number: u64| policy("a", "DENY", &[&format!("/{number}{}", "x".repeat(padding))]);
        let (mut log, last) = (Log::default(), kept as u64 + 2);
        for number in 1..=last {
            log.record(set(&[version(number)]), NOW);
        }
        let log = stored(log);
        assert_eq!(Vec::from_iter(log.revisions().iter().map(|it| it.number)), Vec::from_iter(3..=last));
        assert!(manifests(&log, 3) == [version(3)]);
    }
    let mut log = Log::default();
    log.record(set(&[policy("a", "DENY", &[&"/x".repeat(500_000)])]), NOW);
    assert!(matches!(log.encode(), Err(LogError::TooLarge)));
}
