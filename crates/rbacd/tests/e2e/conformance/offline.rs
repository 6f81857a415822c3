//! `explain` and `validate`.

use rbacd_analysis::{Question, explain, validate};
use rbacd_policy::{Catalog, Change, Decision, Node, Verdicts, read_document};
use rbacd_testkit::JwtIssuer;
use serde_json::{Value, json};

use super::{cases, expected, is_right_for_rbacd, read};
use crate::differential::{catalog_of, changes_for};

/// An external authorizer's answer cannot be known offline.
fn check_answers(verdicts: Verdicts, is_right: fn(&Value, Decision) -> bool) {
    let cases = cases(&JwtIssuer::new("unused").jwks());
    for case in cases.iter().filter(|case| case.mesh["extensionProviders"].is_null()) {
        let catalog = catalog_of(&changes_for(&case.mesh(), &case.objects("127.0.0.2"), false));
        let catalog = catalog.with_verdicts(Some(verdicts));
        for request in &case.requests {
            let mut question = json!({"workload": "shop/orders", "port": 8080});
            let given = request.as_object().unwrap().iter().filter(|(key, _)| *key != "expect");
            given.for_each(|(key, value)| question[key] = value.clone());
            let question: Question = serde_json::from_value(question).unwrap();
            let answer = explain(&catalog, &question).unwrap().verdict.decision;
            assert!(is_right(request, answer), "{}: {answer} for {request}", case.name);
        }
    }
}

#[test]
fn explain_gives_istios_answers_exactly() {
    check_answers(Verdicts::Istio, |request, answer| answer == expected(request));
}

#[test]
fn explain_is_stricter_only_with_suspect_requests() {
    check_answers(Verdicts::Rbacd, is_right_for_rbacd);
}

#[test]
fn validate_has_istios_errors_and_keeps_its_warnings() {
    let samples: Vec<Value> = serde_saphyr::from_str(&read("validation.yaml")).unwrap();
    assert!(samples.len() >= 68);
    for sample in samples {
        let reading = read_document(&Node::from(sample["resource"].clone()), None);
        let changes: Vec<Change> = reading.objects.into_iter().map(|(object, _)| Change::Put(object)).collect();
        let catalog: Catalog = catalog_of(&changes);
        let found = validate(&catalog, &changes, &reading.diagnostics);
        assert_eq!(found.iter().any(|it| it.is_error()), sample["verdict"] == "error", "{}", sample["about"]);
        assert!(sample["verdict"] != "warning" || !found.is_empty(), "{}", sample["about"]);
    }
}
