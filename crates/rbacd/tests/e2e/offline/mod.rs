//! `validate`, `explain` and `test`.

mod ambient;
mod audit;
mod explain;
mod repositories;
mod sarif;
mod tables;
mod validate;
mod verdicts;

use rbacd_testkit::{Folder, Output, Rbacd};

const BOOKS: &str = "apiVersion: v1
kind: Pod
metadata: {name: books, namespace: lib, labels: {app: books}}
---
apiVersion: security.istio.io/v1
kind: AuthorizationPolicy
metadata: {name: readers, namespace: lib}
spec:
  rules:
    - to:
        - operation:
            methods: [GET]
";

fn rbacd() -> Rbacd {
    Rbacd::new(env!("CARGO_BIN_EXE_rbacd"))
}

fn folder_with(policies: &str) -> Folder {
    let folder = Folder::new();
    folder.write("books.yaml", policies);
    folder
}

/// `line` is split at spaces.
async fn run_on(folder: &Folder, line: &str) -> Output {
    rbacd().run(&line.split(' ').chain(["-f", folder.as_str()]).collect::<Vec<_>>()).await
}

#[track_caller]
fn assert_says(text: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(text.contains(phrase), "no {phrase:?} in:\n{text}");
    }
}
