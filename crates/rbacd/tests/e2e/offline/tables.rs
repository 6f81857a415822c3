use std::fs;

use rbacd_testkit::Folder;

use super::{BOOKS, assert_says, folder_with, run_on};

const TESTS: &str = "apiVersion: rbacd.io/v1
kind: PolicyTest
defaults: {workload: lib/books, port: 80}
tests:
  - {name: reading, method: GET, expect: allow}
  - {name: <writing>, method: PUT, expect: deny}
";

#[tokio::test]
async fn tests_among_the_policies_are_found_and_do_not_disturb() {
    let folder = folder_with(BOOKS);
    assert_says(&run_on(&folder, "test").await.expect_code(1).stderr, &["no-tests"]);
    folder.write("tests.yaml", TESTS);
    assert_eq!(run_on(&folder, "test").await.expect_success().stdout, "2 passed, 0 failed; 1 of 1 rule covered\n");
    run_on(&folder, "validate --deny-warnings").await.expect_success();
}

#[tokio::test]
async fn a_failure_is_explained_in_each_format() {
    let (folder, apart) = (folder_with(&BOOKS.replace("GET", "PUT")), Folder::new());
    let (tests, junit) = (apart.write("tests.yaml", TESTS), apart.path().join("out/junit.xml"));
    let line = format!("test {} --junit {}", tests.display(), junit.display());
    let text = run_on(&folder, &line).await.expect_code(1).stdout;
    assert_says(
        &text,
        &["FAIL reading", "tests.yaml:5): expected allow, got deny", "expected PUT, got GET", "2 failed"],
    );
    assert_says(&fs::read_to_string(junit).unwrap(), &["failures=\"2\"", "&lt;writing&gt;", "expected PUT, got GET"]);

    let report = run_on(&folder, &format!("{line} -o json")).await.expect_code(1).json();
    assert_eq!(report["failed"], 2);
    assert_eq!(report["tests"][1]["explanation"]["rule"]["policy"], "lib/readers");
}

#[tokio::test]
async fn uncovered_rules_fail_only_when_denied() {
    let folder = folder_with(&format!("{BOOKS}    - to: [{{operation: {{methods: [HEAD]}}}}]\n---\n{TESTS}"));
    assert_says(
        &run_on(&folder, "test").await.expect_success().stdout,
        &["rule 1 of ALLOW lib/readers", "1 of 2 rules"],
    );
    run_on(&folder, "test --deny-uncovered").await.expect_code(1);
}

#[tokio::test]
async fn a_faulty_test_fails_the_run_and_the_junit_report() {
    let folder = folder_with(BOOKS);
    folder.write("tests.yaml", TESTS.replace("method: PUT", "methd: PUT"));
    let junit = folder.path().join("junit.xml");
    let done = run_on(&folder, &format!("test --junit {}", junit.display())).await.expect_code(1);
    assert_says(&done.stderr, &["tests.yaml:6", "did you mean `method`?"]);
    assert_says(&fs::read_to_string(junit).unwrap(), &["errors=\"1\""]);
}
