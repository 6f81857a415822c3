//! `--verdicts`, on a DENY that Istio lets another spelling past.

use super::{BOOKS, assert_says, folder_with, rbacd, run_on};

const RESPELT: &str = "--workload lib/books --port 80 --path //admin";

fn denying(field: &str) -> String {
    BOOKS
        .replace("spec:\n", "spec:\n  action: DENY\n")
        .replace("methods: [GET]", &format!("ports: ['80']\n            {field}"))
}

#[tokio::test]
async fn explain_gives_either_answer_and_tells_of_istios_unasked() {
    let folder = folder_with(&denying("paths: [/admin]"));
    let ask =
        async |flag: &str| run_on(&folder, &format!("explain {RESPELT} -o json{flag}")).await.expect_success().json();
    assert_eq!(ask(" --verdicts istio").await["decision"], "allow");
    let (stated, unstated) = (ask(" --verdicts rbacd").await, ask("").await);
    assert_eq!([&stated["decision"], &unstated["decision"]], ["deny", "deny"]);
    assert_says(&unstated["notes"].to_string(), &["an Istio sidecar's decision would be allow"]);
    assert!(!stated["notes"].to_string().contains("Istio"));
}

#[tokio::test]
async fn who_can_finds_the_callers_that_istio_admits() {
    let folder = folder_with(&denying("paths: [/admin]"));
    let unstated = run_on(&folder, &format!("who-can {RESPELT}")).await.expect_success();
    assert_eq!(unstated.stdout, "Nobody can.\n");
    assert_says(&unstated.stderr, &["--verdicts istio"]);
    assert_says(&run_on(&folder, &format!("who-can {RESPELT} --verdicts istio")).await.stdout, &["plaintext callers"]);
}

#[tokio::test]
async fn a_table_that_passes_only_behind_rbacd_fails_with_istios_verdicts() {
    let table = "---\napiVersion: rbacd.io/v1\nkind: PolicyTest\ntests:\n  \
                 - {name: respelt, workload: lib/books, port: 80, path: //admin, expect: deny}\n";
    let folder = folder_with(&(denying("paths: [/admin]") + table));
    assert_says(&run_on(&folder, "test").await.expect_success().stdout, &["respelt passes, but an Istio sidecar"]);
    run_on(&folder, "test --verdicts istio").await.expect_code(1);
}

#[tokio::test]
async fn diff_sees_a_widening_that_only_istio_has() {
    let [old, new] = ["hosts: [a.test, 'a.test:*']", "hosts: [a.test]"].map(|hosts| folder_with(&denying(hosts)));
    let diff = ["diff", old.as_str(), new.as_str(), "--fail-on=widen"];
    assert_says(&rbacd().run(&diff).await.expect_success().stdout, &["--verdicts istio"]);
    rbacd().run(&[&diff[..], &["--verdicts=istio"]].concat()).await.expect_code(1);
}

#[tokio::test]
async fn a_loophole_is_a_warning_only_with_istios_verdicts() {
    let folder = folder_with(&denying("paths: [/admin]"));
    run_on(&folder, "validate --deny-warnings").await.expect_success();
    assert_says(&run_on(&folder, "validate --verdicts istio").await.stdout, &["warning[path-evasion]"]);
}
