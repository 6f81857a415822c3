use std::process::Command;

use rbacd_testkit::{Folder, Kube, Output, Pod, run};
use serde_json::{Value, json};

use super::{policy, rbacd, shop};

fn allow_namespaces(namespaces: &[&str]) -> Value {
    policy("allow", "ALLOW", json!([{"from": [{"source": {"namespaces": namespaces}}]}]))
}

async fn diff(old: &Folder, new: &Folder, flags: &[&str]) -> Output {
    rbacd().run(&[&["diff", old.as_str(), new.as_str()], flags].concat()).await
}

fn notices(output: &Output, code: &str) -> Vec<Value> {
    let all = output.json()["notices"].as_array().expect("notices").clone();
    all.into_iter().filter(|notice| notice["code"] == code).map(|notice| notice["message"].clone()).collect()
}

#[tokio::test]
async fn the_exit_status_gates_a_pull_request() {
    let [narrow, wide, reordered] =
        [&["a"][..], &["a", "b"], &["b", "a"]].map(|names| shop(&[allow_namespaces(names)]));
    let same = diff(&wide, &reordered, &[]).await.expect_success();
    assert_eq!(same.stdout, "Compared 1 workload: no request is decided differently.\n");
    diff(&wide, &narrow, &[]).await.expect_code(1);
    diff(&wide, &narrow, &["--fail-on", "widen"]).await.expect_success();
    diff(&narrow, &wide, &["--fail-on", "widen"]).await.expect_code(1);

    let unknown = diff(&wide, &narrow, &["--fail-on", "widen", "--budget", "10"]).await.expect_code(1);
    assert!(unknown.stdout.ends_with("the answer is unknown for 1.\n"), "{}", unknown.stdout);

    let empty = Folder::new();
    assert!(diff(&empty, &empty, &[]).await.stderr.contains("warning[empty-folder]"));

    reordered.write("cut.yaml", "kind: [");
    assert_eq!(diff(&wide, &reordered, &[]).await.expect_code(1).stdout, "");
    for usage in [&["diff", wide.as_str()][..], &["diff", "-", "-"], &["diff", "--kube", "a", "b"]] {
        rbacd().run(usage).await.expect_code(2);
    }
}

#[tokio::test]
async fn an_edit_of_the_mesh_configuration_is_compared() {
    let (folder, meshes) = (shop(&[allow_namespaces(&["a"])]), Folder::new());
    let old = format!("--old-mesh-config={}", meshes.write("old.yaml", "{}").display());
    let new = format!("--mesh-config={}", meshes.write("new.yaml", "trustDomainAliases: [other.test]").display());
    diff(&folder, &folder, &[&new]).await.expect_success();
    let changes = &diff(&folder, &folder, &[&old, &new, "-o", "json"]).await.expect_code(1).json()["changes"];
    assert_eq!(changes[0]["request"]["from"], "other.test/ns/a/sa/x");
}

#[tokio::test]
async fn only_an_edit_that_may_revoke_on_tcp_drains() {
    let [narrow, wide] = [&["a"][..], &["a", "b"]].map(|names| shop(&[allow_namespaces(names)]));
    let drains = async |old, new| notices(&diff(old, new, &["-o", "json"]).await, "drain");
    assert_eq!(drains(&wide, &narrow).await, ["open TCP connections are drained on port 9000 and undeclared ports"]);
    assert_eq!(drains(&narrow, &wide).await, [""; 0]);
    let http_only = shop(&[
        allow_namespaces(&["a"]),
        policy("deny", "DENY", json!([{"to": [{"operation": {"ports": ["8080"]}}]}])),
    ]);
    assert_eq!(drains(&narrow, &http_only).await, [""; 0]);
}

#[tokio::test]
async fn examples_can_be_pasted_and_users_text_stays_text() {
    let claim = |value: &str| {
        let when = json!([{"key": "request.headers[x-note]", "values": [value]}]);
        policy("allow", "ALLOW", json!([{"to": [{"operation": {"ports": ["8080"]}}], "when": when}]))
    };
    let [old, new] = ["plain", "it's `$(x)` <b>@all</b>\u{202e}"].map(|value| shop(&[claim(value)]));
    let markdown = diff(&old, &new, &["-o", "markdown"]).await.stdout;
    assert!(markdown.contains(r"--header 'x-note: it'\''s `$(x)` <b>@all</b>\u{202e}' ``"), "{markdown}");

    let new = shop(&[claim("it's `true` $HOME")]);
    let text = diff(&old, &new, &[]).await.stdout;
    let flags = text.lines().find_map(|line| line.trim().strip_prefix("such as")).expect("an example");
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!("\"$0\" explain -f \"$1\" --workload shop/orders -o json {flags}")]);
    shell.args([env!("CARGO_BIN_EXE_rbacd"), new.as_str()]);
    assert_eq!(run(shell, "").await.json()["decision"], "allow", "{text}");
}

#[tokio::test]
async fn who_can_lists_workloads_and_other_callers() {
    let folder = shop(&[allow_namespaces(&["shop"])]);
    let who_can = async |flags: &[&str]| rbacd().run(&[&["who-can", "-f", folder.as_str()], flags].concat()).await;
    let answer = who_can(&["--workload", "shop/orders", "--port", "9000", "-o", "json"]).await.expect_success().json();
    let callers = Vec::from_iter(
        answer["callers"].as_array().expect("callers").iter().map(|it| json!([it["kind"], it["caller"]])),
    );
    assert_eq!(callers, [json!(["workload", "shop/orders"]), json!(["identity", "cluster.local/ns/shop/sa/x"])]);
    assert!(who_can(&["--workload", "shop/order"]).await.expect_code(1).stderr.contains("did you mean shop/orders?"));
    for typo in ["--method=get", "--path=orders"] {
        who_can(&["--workload", "shop/orders", typo]).await.expect_code(2);
    }
}

#[tokio::test]
async fn a_folder_is_compared_with_the_cluster() {
    let (kube, folder) = (Kube::start().await, Folder::new());
    kube.install_crds(concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy/crds.yaml")).await;
    for namespace in ["shop", "bank"] {
        kube.create_pod(&Pod::new(namespace, "orders")).await;
        kube.apply(
            &policy(&format!("{namespace}/allow"), "ALLOW", json!([{"from": [{"source": {"namespaces": ["a"]}}]}]))
                .to_string(),
        )
        .await;
    }
    let rbacd = rbacd().env("KUBECONFIG", kube.kubeconfig());
    let changed = async |flags: &[&str]| {
        let diff = rbacd.run(&[&["diff", "--kube", folder.as_str(), "-o", "json"], flags].concat()).await.json();
        let mut workloads =
            Vec::from_iter(diff["changes"].as_array().expect("changes").iter().map(|it| it["workload"].clone()));
        workloads.dedup();
        workloads
    };
    folder.write("allow.json", allow_namespaces(&["a"]).to_string());
    assert_eq!(changed(&[]).await, [""; 0]);
    assert_eq!(changed(&["--all-namespaces"]).await, ["bank/orders"]);
    folder.write("allow.json", allow_namespaces(&["a", "b"]).to_string());
    assert_eq!(changed(&[]).await, ["shop/orders"]);
}
