//! `rbacd history` and `rbacd rollback`, on a real API server and a real Envoy.

use std::path::{Path, PathBuf};

use rbacd_testkit::{Envoy, Kube, Output, Pod, Rbacd, Verdict, eventually, run};
use serde_json::{Value, json};

use crate::site::{Host, RBACD, list, paths, policy, resource, workload};

const DEPLOY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy");
const STORE: [&str; 2] = ["-n=istio-system", "configmap/rbacd-history-shop"];

struct Shop {
    envoy: Envoy,
    host: Host,
    rbacd: Rbacd,
    /// May write AuthorizationPolicies in `shop`, and read neither Pods nor the stored history.
    tenant: PathBuf,
    kube: Kube,
}

impl Shop {
    async fn start() -> Self {
        let kube = Kube::start().await;
        kube.install_crds(format!("{DEPLOY}/crds.yaml")).await;
        kube.create_service_account("shop", "default").await;
        kube.create_namespace("istio-system").await;
        kube.kubectl(&["apply", "-n=shop", "-f", &format!("{DEPLOY}/tenant-role.yaml")], "").await.expect_success();
        kube.apply(&list(&workload())).await;
        let (rbacd, host) = (Rbacd::new(RBACD).kube(kube.kubeconfig()).start().await, Host::start().await);
        let envoy = Envoy::start(&host.bootstrap(&rbacd, &[]).await).await;
        Self { envoy, host, rbacd, tenant: kube.kubeconfig_for("shop", "policy-deployer").await, kube }
    }

    async fn ask(&self, kubeconfig: &Path, args: &[&str]) -> Output {
        let mut command = self.rbacd.command(args);
        command.env("KUBECONFIG", kubeconfig).arg(format!("--server={}", self.rbacd.http_addr()));
        run(command, "").await
    }

    async fn history(&self) -> Value {
        self.ask(&self.tenant, &["history", "-n=shop", "-o=json"]).await.expect_success().json()
    }

    async fn current(&self) -> u64 {
        self.history().await["current"].as_u64().unwrap()
    }

    async fn rollback(&self, kubeconfig: &Path, flags: &[&str]) -> Output {
        self.ask(kubeconfig, &[&["rollback", "-n=shop", "--timeout=100s"], flags].concat()).await
    }

    async fn kubectl(&self, args: &[&str]) -> String {
        self.kube.kubectl(args, "").await.expect_success().stdout
    }

    /// Returns the revision.
    async fn apply(&self, resources: &[Value]) -> u64 {
        self.kube.apply(&list(resources)).await;
        self.current().await
    }

    async fn clear(&self) {
        self.kubectl(&["delete", "-n=shop", "ap,pa", "--all"]).await;
    }

    async fn wait(&self) {
        self.rbacd.run(&["wait", "--timeout=100s"]).await.expect_success();
    }
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}

fn identified() -> Value {
    policy("identified", "ALLOW", json!([{"from": [{"source": {"principals": ["*"]}}]}]))
}

fn writes(report: &Value) -> Vec<String> {
    let word = |value: &Value| value.as_str().unwrap().to_owned();
    report["writes"].as_array().unwrap().iter().map(|it| word(&it["verb"]) + " " + &word(&it["name"])).collect()
}

#[tokio::test]
async fn a_first_policy_can_be_undone() {
    let shop = Shop::start().await;
    assert_eq!(shop.history().await["revisions"], json!([]));
    assert_has(&shop.rollback(&shop.tenant, &[]).await.expect_code(1).stderr, &["shop has no earlier revision"]);
    let enforced = policy("admin", "DENY", paths(&["/admin"]));
    let mut trial = enforced.clone();
    trial["metadata"]["annotations"] = json!({"istio.io/dry-run": "true"});
    // `wait` alone makes a revision of a state that is gone a moment later.
    shop.kube.apply(&trial.to_string()).await;
    shop.wait().await;
    assert_eq!(shop.apply(std::slice::from_ref(&enforced)).await, 3);

    let text = shop.rollback(&shop.tenant, &["--dry-run"]).await.expect_success().stdout;
    assert_has(&text, &["shop/orders", "gains", "--path /admin", "would update AuthorizationPolicy admin"]);
    assert_eq!(shop.current().await, 3);
    let text = shop.rollback(&shop.tenant, &[]).await.expect_success().stdout;
    println!("{text}");
    assert_has(&text, &["Restored revision 2 of shop.", "1 of 1 proxy", "--to 3"]);
    assert_eq!(shop.host.get("/admin").await, Verdict::Allow);
    // The next apply must end the dry run that the rollback brought back.
    shop.apply(&[enforced]).await;
    shop.wait().await;
    assert_eq!(shop.host.get("/admin").await, Verdict::Deny);

    let report = shop.rollback(&shop.tenant, &["--to=1", "-o=json"]).await.expect_success().json();
    assert_eq!((&report["outcome"], writes(&report)), (&json!("restored"), vec!["delete admin".to_owned()]));
    let report = shop.rollback(&shop.tenant, &["--to=1", "-o=json"]).await.expect_success().json();
    assert_eq!(report["outcome"], "unchanged");
    let text = shop.ask(&shop.tenant, &["history", "-n=shop"]).await.expect_success().stdout;
    println!("{text}");
    assert_has(&text, &["6 (current)", "create AuthorizationPolicy admin"]);

    let shown = shop.ask(&shop.tenant, &["history", "-n=shop", "--show=2"]).await.expect_success().stdout;
    shop.kube.apply(&shown).await;
    assert_eq!(shop.history().await["revisions"][6]["sameAs"], 4);
    for (args, complaint) in [(["-n=shop", "--show=99"], "no revision 99"), (["-n=../x", "-o=json"], "not the name")] {
        assert_has(
            &shop.ask(&shop.tenant, &[&["history"], &args[..]].concat()).await.expect_code(1).stderr,
            &[complaint],
        );
    }
}

#[tokio::test]
async fn a_rollback_never_opens_what_both_sets_refuse() {
    let shop = Shop::start().await;
    let mut guard = policy("guard", "DENY", paths(&["/admin"]));
    guard["metadata"]["labels"] = json!({"kustomize.toolkit.fluxcd.io/name": "shop"});
    let wide = shop.apply(&[guard, policy("door", "ALLOW", paths(&["/*"]))]).await;
    shop.kube.apply(&policy("door", "ALLOW", paths(&["/public"])).to_string()).await;
    shop.kubectl(&["delete", "-n=shop", "ap/guard"]).await;
    shop.wait().await;
    let narrow = shop.current().await;

    for (to, order, other) in [
        (wide, ["create guard", "update door"], Verdict::Allow),
        (narrow, ["update door", "delete guard"], Verdict::Deny),
    ] {
        let (flags, mut rounds) = ([&*format!("--to={to}"), "-o=json"], 0);
        let traffic = async {
            while rounds < 100_000 {
                assert_eq!(shop.host.get("/admin").await, Verdict::Deny);
                assert_eq!(shop.host.get("/public").await, Verdict::Allow);
                rounds += 1;
            }
        };
        let report = tokio::select! {
            output = shop.rollback(&shop.tenant, &flags) => output.expect_success().json(),
            () = traffic => panic!("the rollback did not end"),
        };
        assert!(rounds > 0);
        assert_eq!(writes(&report), order);
        assert_eq!(shop.host.get("/other").await, other);
        assert_eq!(report["proxies"], json!({"current": 1, "total": 1}));
        assert_has(&report["warnings"].to_string(), &["Flux manages AuthorizationPolicy guard"]);
    }
}

#[tokio::test]
async fn a_rollback_that_cannot_be_finished_is_not_begun() {
    let shop = Shop::start().await;
    let refuses = async |to: u64, reason: &[&str]| {
        let before = shop.current().await;
        let text = shop.rollback(&shop.tenant, &[&format!("--to={to}")]).await.expect_code(1).stdout;
        assert_has(&text, &[&["Refused, and nothing was changed"], reason].concat());
        assert_eq!(shop.current().await, before);
    };
    let pair = |a, b| [policy("a", "DENY", paths(&[a])), policy("b", "DENY", paths(&[b]))];
    let unswapped = shop.apply(&pair("/x", "/y")).await;
    let swapped = shop.apply(&pair("/y", "/x")).await;
    refuses(unswapped, &["shop/orders would let through", "which both sets refuse"]).await;

    let mut held = policy("held", "DENY", paths(&["/z"]));
    held["metadata"]["finalizers"] = json!(["example.com/hold"]);
    shop.apply(&[held]).await;
    refuses(swapped, &["cannot delete AuthorizationPolicy held", "finalizers"]).await;
    shop.kubectl(&["patch", "-n=shop", "ap/held", "--type=merge", r#"-p={"metadata":{"finalizers":null}}"#]).await;

    shop.apply(&[resource("PeerAuthentication", "default", json!({"mtls": {"mode": "PERMISSIVE"}}))]).await;
    refuses(swapped, &["cannot delete PeerAuthentication default", "forbidden"]).await;
}

#[tokio::test]
async fn an_unacknowledged_write_holds_back_the_next_kind() {
    let shop = Shop::start().await;
    let admin = shop.kube.kubeconfig();
    let to = format!("--to={}", shop.apply(&[identified()]).await);
    shop.apply(&[resource("PeerAuthentication", "strict", json!({"mtls": {"mode": "STRICT"}}))]).await;
    shop.kubectl(&["delete", "-n=shop", "ap/identified"]).await;
    shop.wait().await;

    shop.envoy.process().pause().await;
    let report = shop.ask(admin, &["rollback", "-n=shop", &to, "--timeout=1s", "-o=json"]).await.expect_code(1).json();
    assert_eq!(writes(&report), ["create identified", "delete strict"]);
    assert_eq!((&report["outcome"], &report["written"]), (&json!("stopped"), &json!(1)), "{report:#}");
    shop.kubectl(&["get", "-n=shop", "pa/strict"]).await;
    shop.envoy.process().resume();
    shop.wait().await;
    shop.rollback(admin, &[&to]).await.expect_success();
    assert_eq!(shop.host.get("/").await, Verdict::Deny);
}

#[tokio::test]
async fn a_plan_knows_the_pods_that_have_a_standalone_proxy() {
    let shop = Shop::start().await;
    let to = format!("--to={}", shop.apply(&[policy("admin", "DENY", paths(&["/admin"]))]).await);
    shop.apply(&[policy("admin", "DENY", paths(&["/admin", "/debug"]))]).await;
    shop.wait().await;
    let plan = shop.rollback(&shop.tenant, &[&to, "--dry-run"]).await.expect_success().stdout;
    assert!(plan.contains("gains") && !plan.contains("proxy"), "{plan}");
}

#[tokio::test]
async fn an_unprotected_pod_does_not_stop_a_rollback_but_fails_it() {
    let shop = Shop::start().await;
    let to = format!("--to={}", shop.apply(&[policy("admin", "DENY", paths(&["/admin"]))]).await);
    shop.clear().await;
    shop.kube.create_pod(&Pod::new("shop", "old").ip([10, 9, 0, 1].into())).await;
    shop.wait().await;
    let text = shop.rollback(&shop.tenant, &[&to]).await.expect_code(1).stdout;
    assert_has(&text, &["Restored revision", "shop/old is unprotected: it has no sidecar"]);
    assert_eq!(shop.host.get("/admin").await, Verdict::Deny);
}

#[tokio::test]
async fn only_edits_make_revisions_and_they_outlive_the_process() {
    let mut shop = Shop::start().await;
    shop.apply(&[identified()]).await;
    let (before, stored) = (shop.history().await, shop.kube.get(&STORE).await);
    assert_eq!(
        stored["metadata"]["ownerReferences"][0]["uid"],
        shop.kube.get(&["namespace/shop"]).await["metadata"]["uid"]
    );
    shop.kubectl(&[
        "patch",
        "-n=shop",
        "ap/identified",
        "--subresource=status",
        "--type=merge",
        r#"-p={"status":{"a":1}}"#,
    ])
    .await;
    shop.kubectl(&["label", "-n=shop", "ap/identified", "team=shop"]).await;
    assert_eq!(shop.history().await, before);
    assert_eq!(shop.kube.get(&STORE).await, stored);
    let as_tenant = format!("--kubeconfig={}", shop.tenant.display());
    for verb in ["get", "delete"] {
        let denied = shop.kube.kubectl(&[&[&*as_tenant, verb], &STORE[..]].concat(), "").await.expect_code(1);
        assert_has(&denied.stderr, &["Forbidden"]);
    }

    // Nobody asks for these two: one made while rbacd is down, and one that is left to settle.
    let is_stored = async |shop: &Shop, ahead: u64| {
        let number = format!(r#""number":{}"#, before["current"].as_u64().unwrap() + ahead);
        let stored = async || shop.kube.get(&STORE).await["data"]["history.json"].as_str().unwrap().contains(&number);
        eventually(&number, stored).await;
    };
    shop.rbacd.process().terminate().await;
    shop.clear().await;
    shop.rbacd.restart().await;
    is_stored(&shop, 1).await;
    shop.kube.apply(&policy("late", "DENY", paths(&["/late"])).to_string()).await;
    is_stored(&shop, 2).await;
    shop.rollback(shop.kube.kubeconfig(), &[&format!("--to={}", before["current"])]).await.expect_success();
    assert_eq!(shop.host.get("/").await, Verdict::Deny);
}

#[tokio::test]
async fn a_history_of_another_format_is_left_alone() {
    let shop = Shop::start().await;
    shop.apply(&[identified()]).await;
    let data = json!({"history.json": r#"{"format": 2}"#});
    shop.kubectl(&[&["patch", "--type=merge", &format!("-p={}", json!({"data": data}))], &STORE[..]].concat()).await;
    shop.clear().await;
    shop.rbacd.process().wait_for_log("stored in format 2").await;
    assert_has(&shop.ask(&shop.tenant, &["history", "-n=shop"]).await.expect_code(1).stderr, &["format 2"]);
    assert_eq!(shop.kube.get(&STORE).await["data"], data);
}

#[tokio::test]
async fn a_missing_namespace_or_permission_only_delays_history() {
    let kube = Kube::start().await;
    kube.install_crds(format!("{DEPLOY}/crds.yaml")).await;
    kube.create_service_account("shop", "rbacd").await;
    let grant = async |name: &str, verbs: Value, resources: Value| {
        let rules = json!([{"verbs": verbs, "apiGroups": ["*"], "resources": resources}]);
        let role = json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole", "metadata": {"name": name}, "rules": rules});
        kube.apply(&role.to_string()).await;
        let bind = ["create", "clusterrolebinding", name, "--clusterrole", name, "--serviceaccount=shop:rbacd"];
        kube.kubectl(&bind, "").await.expect_success();
    };
    grant("read", json!(["get", "list", "watch"]), json!(["*"])).await;
    grant("lead", json!(["*"]), json!(["leases"])).await;
    kube.apply(&policy("admin", "DENY", paths(&["/admin"])).to_string()).await;

    let rbacd = Rbacd::new(RBACD).kube(kube.kubeconfig_for("shop", "rbacd").await).start().await;
    kube.create_namespace("istio-system").await;
    rbacd.process().wait_for_log("history is not kept for now: configmaps is forbidden").await;
    let history = async || rbacd.run(&["history", "-n=shop", &format!("--server={}", rbacd.http_addr())]).await;
    assert_has(&history().await.expect_success().stderr, &["warning: the present state of shop is not recorded"]);
    grant("record", json!(["create", "patch"]), json!(["configmaps"])).await;
    eventually("the set is recorded", async || history().await.stdout.contains("1 (current)")).await;
}
