use super::{BOOKS, assert_says, folder_with, rbacd, run_on};

const POST: &str = "explain --workload lib/books --port 80 --method POST";

#[tokio::test]
async fn a_denial_is_explained_and_is_no_fault() {
    let text = run_on(&folder_with(BOOKS), POST).await.expect_success().stdout;
    assert_says(
        &text,
        &["deny: ", "rule 0 of ALLOW lib/readers", "books.yaml:10", "(line 12): expected GET, got POST"],
    );
}

#[tokio::test]
async fn the_text_names_the_enforcer_or_the_gap() {
    assert_says(&run_on(&folder_with(BOOKS), POST).await.stdout, &["Guarded  by rbacd"]);
    let table =
        "---\n{apiVersion: rbacd.io/v1, kind: PolicyTest, tests: [{workload: lib/books, port: 80, expect: allow}]}";
    let folder = folder_with(&(BOOKS.replace("app: books", "sidecar.istio.io/inject: 'false'") + table));
    let gap = "port 80 of lib/books is unprotected: it or its namespace opts out";
    assert_says(&run_on(&folder, POST).await.expect_success().stdout, &["allow: no proxy", gap, "Guarded  by nothing"]);
    assert_says(&run_on(&folder, "test").await.expect_success().stdout, &[gap]);
}

#[tokio::test]
async fn an_invalid_policy_is_explained_as_it_is_enforced() {
    let folder = folder_with(&BOOKS.replace("rules", "rule"));
    let done = run_on(&folder, "explain --workload lib/books --port 80 --method GET -o json").await.expect_code(1);
    assert_eq!(done.json()["decision"], "deny");
    assert_says(&done.stderr, &["error[unknown-field]", "fails-closed"]);
}

#[tokio::test]
async fn a_server_gives_the_same_answer() {
    let folder = folder_with(BOOKS);
    let server = rbacd().files(folder.path()).start().await;
    let url = format!("http://{}", server.http_addr());
    let ask = async |line: &str| server.run(&line.split(' ').chain(["--server", &url]).collect::<Vec<_>>()).await;

    let line = format!("{POST} -o json");
    assert_eq!(ask(&line).await.expect_success().json(), run_on(&folder, &line).await.json());
    assert_says(&ask(&POST.replace("books", "book")).await.expect_code(1).stderr, &["did you mean lib/books?"]);
    assert_says(&ask(&format!("{POST} --path /{}", "x".repeat(70_000))).await.expect_code(1).stderr, &["413"]);
}
