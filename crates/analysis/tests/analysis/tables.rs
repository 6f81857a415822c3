use rbacd_analysis::{TestReport, read_tables, run_tables};
use rbacd_policy::DryRun;

use crate::support::{WORKLOADS, dry_run, policy, read};

/// The first test is on line 5.
fn table(tests: &str) -> String {
    format!(
        "apiVersion: rbacd.io/v1\nkind: PolicyTest\ndefaults: {{workload: lib/books, port: 8080, from: web/site}}\ntests:\n{tests}"
    )
}

fn run(tests: &str, mode: DryRun) -> TestReport {
    let documents = [
        WORKLOADS.to_owned(),
        policy("allow", "rules: [{from: [{source: {namespaces: [web]}}]}, {to: [{operation: {paths: [/closed]}}]}]"),
        policy("deny", "action: DENY, rules: [{to: [{operation: {paths: [/closed]}}]}]"),
        dry_run("soon", "action: DENY, rules: [{to: [{operation: {paths: [/old]}}]}]"),
        table(tests),
    ];
    let input = read(&documents);
    assert!(!input.diagnostics.iter().any(|found| found.is_error()), "a table among policies is no fault");
    let (tables, faults) = read_tables(&table(tests), &"t.yaml".into());
    assert_eq!(faults, []);
    run_tables(&input.catalog, &tables, mode)
}

#[test]
fn only_failures_are_explained() {
    let report =
        run("- {expect: allow}\n- {from: null, expect: deny}\n- {path: /closed, expect: allow}", DryRun::Ignore);
    let outcomes: Vec<_> =
        report.tests.iter().map(|test| (test.line, test.passed, test.explanation.is_some())).collect();
    assert_eq!(outcomes, [(Some(5), true, false), (Some(6), true, false), (Some(7), false, true)]);
    assert_eq!(report.tests[2].name, "/closed from web/site to lib/books:8080");
    assert_eq!(report.tests[2].explanation.as_ref().unwrap().verdict.rule.as_ref().unwrap().policy, "lib/deny");
}

#[test]
fn a_rule_is_covered_by_a_request_that_reaches_and_matches_it() {
    for (tests, uncovered) in [
        ("- {expect: allow}", &["lib/allow 1", "lib/deny 0", "lib/soon 0"][..]),
        ("- {path: /closed, expect: deny}", &["lib/allow 0", "lib/allow 1", "lib/soon 0"]),
        ("- {path: /old, expect: allow}", &["lib/allow 1", "lib/deny 0"]),
    ] {
        let report = run(tests, DryRun::Ignore);
        let names: Vec<String> =
            report.uncovered.iter().map(|rule| format!("{} {}", rule.policy, rule.index)).collect();
        assert_eq!((report.rules, names), (4, uncovered.iter().map(ToString::to_string).collect()), "{tests}");
    }
}

#[test]
fn dry_run_policies_can_be_enforced() {
    let passed = |mode| run("- {path: /old, expect: deny}", mode).tests[0].passed;
    assert_eq!([DryRun::Ignore, DryRun::Enforce].map(passed), [false, true]);
}

#[test]
fn a_test_that_cannot_run_is_an_error() {
    let report = run(
        "- {workload: lib/gone, expect: deny}\n- {port: 7000, jwt: {iss: a}, expect: deny}\n- {port: 80, expect: deny}",
        DryRun::Ignore,
    );
    assert_eq!(report.diagnostics.iter().map(|found| found.line).collect::<Vec<_>>(), [Some(5), Some(6), Some(7)]);
    assert!(report.tests.is_empty());
}

#[test]
fn a_fault_in_a_table_has_its_line() {
    for (text, line, words) in [
        (table("- expect: allow\n  mehtod: GET"), 6, "did you mean `method`?"),
        (table("- path: /\n  expect: denied"), 6, "`allow`"),
        (table("- expect: allow\n  port: '80'"), 6, "without quotes"),
        (table("- expect: allow\n  headers: {x-n: 1}"), 6, "in quotes"),
        (table("- expect: allow\n  sourceIp: 10.0.0"), 6, "sourceIp"),
        (table("- expect: allow\n  jwt: stale"), 6, "`expired`"),
        (table("- {path: /}"), 5, "no `expect`"),
        (table("- GET /"), 5, "not a mapping"),
        (table(""), 4, "no list of tests"),
        (table("- {expect: allow}\ndefault: {}"), 6, "did you mean `defaults`?"),
        (table("- {expect: allow}").replace("/v1", "/v2"), 1, "rbacd.io/v1"),
        (table("- {expect: allow}").replace("PolicyTest", "PolicyTests"), 2, "kind"),
        ("tests:\n- {expect: allow}".to_owned(), 1, "apiVersion"),
    ] {
        let (_, faults) = read_tables(&text, &"t.yaml".into());
        assert!(
            matches!(&faults[..], [only] if only.line == Some(line) && only.to_string().contains(words)),
            "{text}\n{faults:?}"
        );
    }
}
