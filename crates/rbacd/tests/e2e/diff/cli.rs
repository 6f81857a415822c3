use std::process::Command;

use rbacd_testkit::{Folder, Output, run};
use serde_json::{Value, json};

use super::{allow_namespaces, policy, rbacd, shop};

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
async fn an_edit_of_a_policy_inside_another_resource_fails_the_gate() {
    let template = |objects: Value, caller: &str| {
        let parameters = json!([{"name": "CALLER", "value": caller}]);
        shop(&[
            json!({"apiVersion": "template.openshift.io/v1", "kind": "Template", "objects": objects, "parameters": parameters}),
        ])
    };
    let [narrow, wide] = ["a", "*"].map(|caller| template(json!([allow_namespaces(&["${CALLER}"])]), caller));
    let same = diff(&narrow, &narrow, &[]).await.expect_success();
    assert!(same.stderr.contains("warning[wrapped-policy]"), "{}", same.stderr);
    let edited = diff(&narrow, &wide, &["--fail-on", "widen"]).await.expect_code(1);
    assert!(edited.stdout.contains("compare what it renders"), "{}", edited.stdout);

    let reference = json!([{"apiVersion": "security.istio.io/v1", "kind": "AuthorizationPolicy", "name": "allow"}]);
    let [one, other] = ["a", "b"].map(|caller| template(reference.clone(), caller));
    assert!(!diff(&one, &other, &[]).await.expect_success().stderr.contains("wrapped-policy"));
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
async fn who_can_names_what_is_unprotected_or_unknown() {
    let who_can = async |metadata: Value, flags: &[&str]| {
        let folder = Folder::new();
        let mut pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata});
        (pod["metadata"]["namespace"], pod["metadata"]["name"]) = (json!("shop"), json!("db"));
        folder.write("all.json", json!([pod, policy("closed", "ALLOW", json!([]))]).to_string());
        rbacd().run(&[&["who-can", "-f", folder.as_str(), "--workload=shop/db"], flags].concat()).await
    };
    assert_eq!(who_can(json!({}), &[]).await.expect_success().stdout, "Nobody can.\n");

    let opted_out = json!({"labels": {"sidecar.istio.io/inject": "false"}});
    let text = who_can(opted_out.clone(), &[]).await.expect_success().stdout;
    assert!(text.contains("plaintext callers") && text.contains("shop/db is unprotected on every port"), "{text}");
    let gap = &who_can(opted_out, &["-o=json"]).await.json()["unprotected"];
    assert_eq!((&gap["gap"], &gap["allBut"], gap["remedy"].is_string()), (&json!("opted-out"), &json!(true), true));

    let excluded = json!({"annotations": {"traffic.sidecar.istio.io/excludeInboundPorts": "5432"}});
    assert!(who_can(excluded.clone(), &[]).await.stdout.contains("--port 5432"));
    let text = who_can(excluded, &["--port=80"]).await.stdout;
    assert!(!text.contains("Nobody") && text.contains("unprotected on port 5432"), "{text}");

    let ambient = json!({"labels": {"istio.io/dataplane-mode": "ambient"}});
    assert_eq!(who_can(ambient, &[]).await.expect_success().stdout, "Nobody can.\n");
}

#[tokio::test]
async fn a_caller_that_takes_another_account_fails_the_gate() {
    let with_account = |account: &str| {
        let (metadata, spec) = (json!({"namespace": "web", "name": "front"}), json!({"serviceAccountName": account}));
        let admins = policy("admins", "ALLOW", json!([{"from": [{"source": {"serviceAccounts": ["web/admin"]}}]}]));
        shop(&[admins, json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})])
    };
    let [plain, admin] = ["front", "admin"].map(with_account);
    for format in ["-o=text", "-o=markdown"] {
        let text = diff(&plain, &admin, &["--fail-on=widen", format]).await.expect_code(1).stdout;
        assert!(text.contains("web/front, calling as someone else,") && text.contains("gains"), "{text}");
    }
    let change = &diff(&plain, &admin, &["-o=json"]).await.json()["callerChanges"][0];
    assert_eq!(change["knownCallers"], json!(["web/front"]));
    assert_eq!(change["requestBefore"]["from"], "cluster.local/ns/web/sa/front");
    diff(&admin, &plain, &["--fail-on=widen"]).await.expect_success();
}
