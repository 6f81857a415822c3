use std::{fs, io, process::Stdio};

use serde_json::json;

use super::{BOOKS, assert_says, folder_with, rbacd, run_on};

#[tokio::test]
async fn an_error_is_shown_in_each_format() {
    let folder = folder_with(&BOOKS.replace("methods", "method"));
    let text = run_on(&folder, "validate").await.expect_code(1).stdout;
    assert_says(
        &text,
        &["error[unknown-field]", "books.yaml:12:13", "method: [GET]", "^^^^^^", "`methods`?", "1 error,"],
    );

    let found = &run_on(&folder, "validate -o json").await.expect_code(1).json()["diagnostics"][0];
    assert_eq!(
        [&found["severity"], &found["code"], &found["line"]],
        [&json!("error"), &json!("unknown-field"), &json!(12)]
    );

    let sarif = run_on(&folder, "validate -o sarif").await.expect_code(1).json();
    let place = &sarif["runs"][0]["results"][0]["locations"][0]["physicalLocation"];
    assert_eq!(place["artifactLocation"]["uri"], format!("file://{}/books.yaml", folder.as_str()));
    assert_eq!(place["region"], json!({"startLine": 12, "startColumn": 13}));
    assert_eq!(sarif["runs"][0]["tool"]["driver"]["rules"], json!([{"id": "unknown-field"}]));
}

#[tokio::test]
async fn warnings_fail_only_when_denied() {
    run_on(&folder_with(BOOKS), "validate --deny-warnings").await.expect_success();
    let folder = folder_with(&BOOKS.replace("GET", "get"));
    assert_says(&run_on(&folder, "validate").await.expect_success().stdout, &["warning[not-a-method]"]);
    run_on(&folder, "validate --deny-warnings").await.expect_code(1);
}

#[tokio::test]
async fn the_examples_draw_no_warning() {
    let mut found = Vec::new();
    for example in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples")).unwrap() {
        let folder = example.unwrap().path();
        // That one holds only a configuration for Envoy.
        if folder.is_dir() && !folder.ends_with("own-listeners") {
            let report = rbacd().run(&["validate", "-o", "json", "-f", folder.to_str().unwrap()]).await.json();
            found.extend(report["diagnostics"].as_array().unwrap().iter().map(|it| json!([it["object"], it["code"]])));
        }
    }
    assert!(found.is_empty(), "{found:?}");
}

#[tokio::test]
async fn users_text_cannot_steer_the_terminal() {
    let folder = folder_with(&BOOKS.replace("methods", "\"é\\e[2J\u{202e}\""));
    let text = run_on(&folder, "validate").await.expect_code(1).stdout;
    assert!(!text.contains(['\x1b', '\u{202e}']), "{text:?}");
    assert_says(&text, &["é\\u{1b}[2J"]);
}

#[tokio::test]
async fn wrong_usage_exits_with_2() {
    for line in ["validate", "validate -f a --kube", "explain -f a --workload a/b/c --port 1", "completions dos"] {
        rbacd().run(&line.split(' ').collect::<Vec<_>>()).await.expect_code(2);
    }
}

#[test]
fn a_reader_that_left_is_no_fault() {
    let (reader, writer) = io::pipe().unwrap();
    drop(reader);
    let done = rbacd().command(&["completions", "bash"]).stdout(writer).stderr(Stdio::piped()).output().unwrap();
    assert_eq!((done.status.code(), &done.stderr[..]), (Some(0), &b""[..]));
}
