//! Repositories as people keep them, with the real kustomize and Helm.

use std::{fs, os::unix::fs::PermissionsExt};

use rbacd_testkit::{Folder, Kube, Output, Pod, Rbacd, Tool, eventually, run};
use serde_json::json;

use super::{BOOKS, assert_says};

const ORDERS: &str = "{apiVersion: v1, kind: Pod, metadata: {name: orders, labels: {app: orders}}}\n";
pub const NO_ADMIN: &str = "# Keeps callers out of the console.
apiVersion: security.istio.io/v1
kind: AuthorizationPolicy
metadata: {name: no-admin}
spec:
  action: DENY
  rules:
    - to:
        - operation:
            ports: ['80']
            paths: [/admin]
";
const TABLE: &str = "{apiVersion: rbacd.io/v1, kind: PolicyTest,
  tests: [{name: admin, workload: shop/orders, port: 80, path: /admin, expect: deny}]}";
const ASK: &str = "explain --workload shop/orders --port 80 --path /admin";

pub fn rbacd() -> Rbacd {
    super::rbacd().env("PATH", Tool::Kubectl.path().parent().unwrap())
}

/// `line` is split at spaces.
pub async fn run_in(rbacd: &Rbacd, folder: &Folder, line: &str, stdin: &str) -> Output {
    let mut command = rbacd.command(&line.split(' ').collect::<Vec<_>>());
    command.current_dir(folder.path());
    run(command, stdin).await
}

async fn ask(folder: &Folder, line: &str) -> Output {
    run_in(&rbacd(), folder, line, "").await
}

pub fn shop() -> Folder {
    let folder = Folder::new();
    folder.write("base/orders.yaml", ORDERS);
    folder.write("base/no-admin.yaml", NO_ADMIN);
    folder.write("base/kustomization.yaml", "resources: [orders.yaml, no-admin.yaml]");
    folder.write("prod/kustomization.yaml", "{namespace: shop, resources: [../base]}");
    folder
}

#[track_caller]
fn assert_one_error(done: Output, phrases: &[&str]) {
    let done = done.expect_code(1);
    let said = done.stdout + &done.stderr;
    assert_eq!(said.lines().filter(|line| line.starts_with("error")).count(), 1, "{said}");
    assert_says(&said, phrases);
}

#[tokio::test]
async fn every_command_reads_what_kustomize_renders() {
    let folder = shop();
    folder.write("prod/tests/admin.yaml", TABLE);
    for input in ["prod", ".", "prod/kustomization.yaml"] {
        let answer = ask(&folder, &format!("{ASK} -f {input}")).await.expect_success();
        assert!(answer.stdout.starts_with("deny") && answer.stdout.contains("base/no-admin.yaml:8"), "{answer:?}");
    }
    assert_says(&ask(&folder, "test -f prod").await.expect_success().stdout, &["1 passed, 0 failed"]);
    let filters = ask(&folder, "render -f prod --workload shop/orders").await.expect_success();
    assert_says(&filters.stdout, &["ns[shop]-policy[no-admin]"]);
}

#[tokio::test]
async fn a_policy_that_a_kustomization_drops_is_a_widening() {
    let (old, new) = (shop(), shop());
    new.write("base/kustomization.yaml", "resources: [orders.yaml]");
    let diff =
        rbacd().run(&["diff", old.as_str(), new.as_str(), "--fail-on", "widen", "-o", "json"]).await.expect_code(1);
    assert_eq!(diff.json()["changes"][0]["workload"], "shop/orders");
    assert_says(&diff.stderr, &["warning[unlisted-file]", "base/no-admin.yaml:2"]);
}

#[tokio::test]
async fn a_fault_in_rendered_output_is_shown_where_it_was_written() {
    let folder = shop();
    let fault = async || {
        let report = ask(&folder, "validate -f prod -o json").await.expect_code(1).json();
        let found =
            report["diagnostics"].as_array().unwrap().iter().find(|found| found["severity"] == "error").unwrap();
        json!([found["code"], found["file"], found["line"]])
    };
    folder.write("prod/kustomization.yaml", "{namePrefix: prod-, resources: [../base]}");
    folder.write("base/no-admin.yaml", NO_ADMIN.replace("paths", "path"));
    assert_eq!(fault().await, json!(["unknown-field", "base/no-admin.yaml", 11]));
    assert_says(
        &ask(&folder, "validate -f prod").await.stdout,
        &["path: [/admin]", "as prod/kustomization.yaml renders it"],
    );

    folder.write("base/no-admin.yaml", format!("{NO_ADMIN}  action: ALLOW\n"));
    assert_eq!(fault().await, json!(["unrendered", "base/no-admin.yaml", 12]));

    folder.write("base/no-admin.yaml", NO_ADMIN);
    folder.write("prod/patch.yaml", NO_ADMIN.replace("'80'", "http"));
    folder.write("prod/kustomization.yaml", "{resources: [../base], patches: [{path: patch.yaml}]}");
    assert_eq!(fault().await, json!(["invalid-port", "prod/patch.yaml", 10]));
}

#[tokio::test]
async fn what_cannot_be_rendered_gets_one_message() {
    let folder = shop();
    let without_tools = rbacd().env("PATH", folder.path());
    assert_one_error(
        run_in(&without_tools, &folder, &format!("{ASK} -f prod"), "").await,
        &["`kustomize` nor `kubectl`"],
    );
    folder.write("dev/kustomization.yaml", "resources: [../base, gone.yaml]");
    assert_one_error(
        ask(&folder, "who-can --workload shop/orders -f dev").await,
        &["gone.yaml", "kubectl kustomize ./dev"],
    );
    assert_one_error(ask(&folder, "test -f .").await, &["  ./dev\n", "  ./prod\n", "-f ./dev"]);
    folder.write("base/kustomization.yaml", "resources: [");
    assert_says(&ask(&folder, "validate -f base").await.expect_code(1).stdout, &["1 error, 0 warnings"]);
    folder.write("dev/kustomization.yaml", "helmCharts: [{name: web}]");
    assert_one_error(ask(&folder, "validate -f dev").await, &["kubectl kustomize --enable-helm ./dev |"]);
}

#[tokio::test]
async fn a_kustomization_starts_no_program() {
    let folder = Folder::new();
    let script = folder.write("run.sh", format!("#!/bin/sh\n: > {}/ran\n", folder.as_str()));
    fs::set_permissions(script, fs::Permissions::from_mode(0o755)).unwrap();
    let annotations = "{config.kubernetes.io/function: 'exec: {path: ./run.sh}'}";
    folder.write(
        "g.yaml",
        format!("{{apiVersion: a.test/v1, kind: G, metadata: {{name: g, annotations: {annotations}}}}}"),
    );
    folder.write("kustomization.yaml", "generators: [g.yaml]");
    assert_one_error(ask(&folder, "validate -f .").await, &["plugins disabled"]);
    assert!(!folder.path().join("ran").exists());
}

#[tokio::test]
async fn serve_follows_a_kustomization_and_its_bases() {
    let folder = shop();
    let server = rbacd().files(folder.path().join("prod")).start().await;
    let decision = async || {
        let line = format!("{ASK} -o json --server http://{}", server.http_addr());
        run_in(&server, &folder, &line, "").await.expect_success().json()["decision"].clone()
    };
    assert_eq!(decision().await, "deny");
    folder.write("base/kustomization.yaml", "resources: [orders.yaml, gone.yaml]");
    server.run(&["wait", "--timeout", "5s"]).await.expect_code(1);
    assert_eq!(decision().await, "deny");
    folder.write("base/gone.yaml", NO_ADMIN.replace("/admin", "/other"));
    eventually("the edit is served", async || (decision().await == "allow").then_some(())).await;
}

#[tokio::test]
async fn a_chart_is_read_through_the_command_that_its_message_gives() {
    let folder = Folder::new();
    folder.write("web/Chart.yaml", "{apiVersion: v2, name: web, version: 0.1.0}");
    folder.write("web/templates/orders.yaml", ORDERS.replace("app: orders", "app: orders, app: orders"));
    folder.write("web/templates/policy.yaml", NO_ADMIN.replace("no-admin", "{{ .Chart.Name | quote }} "));
    assert_one_error(ask(&folder, &format!("{ASK} -f web")).await, &["helm template ./web | rbacd validate -f -"]);

    let mut helm = Tool::Helm.command();
    helm.args(["template", "./web"]).current_dir(folder.path());
    let rendered = run(helm, "").await.expect_success().stdout;
    let answer = run_in(&rbacd(), &folder, &format!("{ASK} -f - -n shop"), &rendered).await.expect_success();
    assert!(answer.stdout.starts_with("deny"), "{answer:?}");
    let faulty = run_in(&rbacd(), &folder, "validate -f -", &rendered.replace("paths", "path")).await;
    assert_says(&faulty.stdout, &["default/web, from web/templates/policy.yaml"]);
}

#[tokio::test]
async fn each_command_takes_a_namespace_and_patterns() {
    let folder = Folder::new();
    for side in ["old", "new"] {
        folder.write(&format!("{side}/orders.yaml"), ORDERS);
        folder.write(&format!("{side}/drafts/cut.yaml"), "kind: [");
    }
    let expired = "no-admin, annotations: {rbacd.io/expires: '2020-01-01'}";
    folder.write("old/no-admin.yaml", NO_ADMIN.replace("no-admin", expired));
    folder.write("old/table.yaml", TABLE);
    for (line, code, phrase) in [
        (&*format!("{ASK} -f old"), 0, "deny"),
        ("test -f old old", 0, "1 passed"),
        ("render -f old --workload shop/orders", 0, "ns[shop]"),
        ("who-can -f old --workload shop/orders --port 80 -o json", 0, "shop/orders"),
        ("validate -f old", 0, "1 security resource"),
        ("audit -f old", 1, "shop/no-admin"),
        ("diff old new", 1, "shop/orders"),
    ] {
        assert_says(
            &ask(&folder, &format!("{line} -n shop --exclude drafts")).await.expect_code(code).stdout,
            &[phrase],
        );
    }
    let server = rbacd().files(folder.path().join("old")).args(["-n", "shop", "--exclude", "drafts"]).start().await;
    let served = ask(&folder, &format!("{ASK} --server http://{}", server.http_addr())).await.expect_success();
    assert!(served.stdout.starts_with("deny"), "{served:?}");
    for usage in ["validate -f old -n Shop", "validate -f old --exclude a[", "diff old new -n a/b"] {
        ask(&folder, usage).await.expect_code(2);
    }
}

#[tokio::test]
async fn beside_a_cluster_the_namespace_is_the_contexts() {
    let (kube, folder) = (Kube::start().await, Folder::new());
    kube.install_crds(concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy/crds.yaml")).await;
    for namespace in ["shop", "bank"] {
        kube.create_pod(&Pod::new(namespace, "orders")).await;
    }
    kube.kubectl(&["config", "set-context", "--current", "--namespace", "shop"], "").await.expect_success();
    folder.write("no-admin.yaml", NO_ADMIN);
    let rbacd = rbacd().env("KUBECONFIG", kube.kubeconfig());
    for (line, namespace) in [("diff --kube .", "shop"), ("diff --kube . -n bank", "bank")] {
        assert_says(&run_in(&rbacd, &folder, line, "").await.stderr, &[&format!("in: {namespace}\n")]);
    }
}

#[tokio::test]
async fn empty_input_is_no_success() {
    let folder = Folder::new();
    folder.write("books.yaml", BOOKS);
    folder.write("blank.yaml", "---\n# Source: web/templates/policy.yaml\n");
    folder.write("other/map.yaml", "{apiVersion: v1, kind: ConfigMap}");
    folder.write("none/README.md", "");
    for input in ["-", "- -f books.yaml", "blank.yaml -f books.yaml", "other", "none", ". --exclude books.yaml"] {
        for command in ["validate", "audit", "explain --workload a/b --label a=b --port 80"] {
            assert_one_error(ask(&folder, &format!("{command} -f {input}")).await, &["error[empty-input]"]);
        }
    }
    for sides in ["- books.yaml", "blank.yaml books.yaml", "none other"] {
        ask(&folder, &format!("diff --fail-on widen {sides}")).await.expect_code(1);
    }
}

#[tokio::test]
async fn a_kustomized_installation_is_a_mesh_configuration() {
    let folder = shop();
    let mesh = "pathNormalization: {normalization: MERGE_SLASHES}";
    folder.write(
        "istio/map.yaml",
        format!("{{apiVersion: v1, kind: ConfigMap, metadata: {{name: istio}}, data: {{mesh: '{mesh}'}}}}"),
    );
    folder.write("istio/kustomization.yaml", "resources: [map.yaml, ../base]");
    let question = "explain -f prod --verdicts istio --workload shop/orders --port 80 --path //admin -o json";
    assert_eq!(ask(&folder, question).await.json()["decision"], "allow");
    assert_eq!(ask(&folder, &format!("{question} --mesh-config istio")).await.json()["decision"], "deny");
}
