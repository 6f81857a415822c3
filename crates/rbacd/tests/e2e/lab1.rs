//! Lab 1, from the files in `examples/lab-1`.

use std::{fs, net::SocketAddr};

use rbacd_testkit::{App, Client, Envoy, Folder, Kube, Loopback, Rbacd, Request, Verdict, eventually};
use serde_json::Value;

use crate::site::{RBACD, proxy_in_state, pushes};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");
const DENY_RULE: &str = "ns[default]-policy[deny-admin]-rule[0]";

fn example(name: &str) -> String {
    fs::read_to_string(format!("{ROOT}/examples/lab-1/policies/{name}.yaml")).unwrap()
}

enum Store {
    Files(Folder),
    Kube(Box<Kube>),
}

impl Store {
    async fn put(&self, name: &str, text: &str) {
        match self {
            Self::Files(folder) => _ = folder.write(&format!("{name}.yaml"), text),
            Self::Kube(kube) => _ = kube.kubectl(&["apply", "-f", "-"], text).await.expect_success(),
        }
    }

    async fn delete(&self, name: &str) {
        match self {
            Self::Files(folder) => folder.remove(&format!("{name}.yaml")),
            Self::Kube(kube) => _ = kube.kubectl(&["delete", "authorizationpolicy", name], "").await.expect_success(),
        }
    }

    async fn put_all(&self) {
        for name in ["payments", "deny-admin", "allow-get"] {
            self.put(name, &example(name)).await;
        }
    }
}

struct Lab {
    envoy: Envoy,
    proxy: SocketAddr,
    _app: App,
}

impl Lab {
    async fn answers(&self) -> [Verdict; 4] {
        let mut answers = Vec::new();
        for (method, path) in [("GET", "/"), ("GET", "/admin/x"), ("POST", "/"), ("POST", "/admin")] {
            answers.push(Client::plaintext().send(self.proxy, &Request::new(method, path)).await.verdict());
        }
        answers.try_into().unwrap()
    }

    async fn http_filters(&self) -> Vec<Value> {
        let dump = self.envoy.config_dump().await;
        let ecds = dump["configs"].as_array().unwrap().iter().find_map(|section| section.get("ecds_filters")).unwrap();
        ecds[0]["ecds_filter"]["typed_config"]["default_filter_chain"]["filters"].as_array().unwrap().clone()
    }
}

async fn run_lab(store: &Store, rbacd: &Rbacd) -> Lab {
    use Verdict::{Allow, Deny};
    let host = Loopback::unique();
    let proxy = host.port(10087);
    let flags = ["--workload=default/payments", &format!("--listen={proxy}=8110"), &format!("--app-host={host}")];
    let lab = Lab {
        _app: App::http(host.port(8110)).await,
        envoy: Envoy::start(&rbacd.bootstrap(&flags).await).await,
        proxy,
    };
    let wait_for = async |policy| rbacd.run(&["wait", policy, "--timeout=100s"]).await.expect_success();

    wait_for("default/deny-admin").await;
    assert_eq!(lab.answers().await, [Allow, Deny, Deny, Deny]);
    assert_eq!(Client::plaintext().get(proxy, "/admin").await.body(), "RBAC: access denied");
    let filters = lab.http_filters().await;
    assert_eq!(
        filters.iter().map(|filter| &filter["name"]).collect::<Vec<_>>(),
        ["rbacd_guard", "istio_authz_deny", "envoy.filters.http.rbac"]
    );
    assert!(filters[1]["typed_config"]["rules"]["policies"][DENY_RULE].is_object());
    assert!(filters[1].to_string().contains("\"/admin"), "the blocked path is there as it was written");
    assert!(lab.envoy.config_dump().await.to_string().contains("inbound|8110||"));

    store.delete("allow-get").await;
    wait_for("default/allow-get").await;
    assert_eq!(lab.answers().await, [Allow, Deny, Allow, Deny]);

    store.put("allow-get", &example("allow-get")).await;
    let dry_run =
        example("deny-admin").replace("metadata:\n", "metadata:\n  annotations: {istio.io/dry-run: 'true'}\n");
    store.put("deny-admin", &dry_run).await;
    wait_for("default/deny-admin").await;
    assert_eq!(lab.answers().await, [Allow, Allow, Deny, Deny]);
    // The stamp of the dry run and the guard come first.
    let deny = &lab.http_filters().await[2]["typed_config"];
    assert!(deny["rules"].is_null() && deny["shadow_rules"]["policies"][DENY_RULE].is_object(), "{deny}");
    assert_eq!(lab.envoy.stat("http.inbound_0.0.0.0_8110.rbac.istio_dry_run_deny_.shadow_denied").await, Some(2));
    assert_eq!(lab.envoy.stat("listener_manager.listener_modified").await, Some(0));
    lab
}

#[tokio::test]
async fn from_files() {
    let folder = Folder::new();
    let rbacd = Rbacd::new(RBACD).files(folder.path());
    let store = Store::Files(folder);
    store.put_all().await;
    let rbacd = rbacd.start().await;
    run_lab(&store, &rbacd).await;

    let report = rbacd
        .run(&["validate", "-f", &format!("{ROOT}/examples/lab-1/policies/deny-admin.yaml")])
        .await
        .expect_success();
    assert!(report.stdout.contains("closes every TCP port"), "{}", report.stdout);
}

#[tokio::test]
async fn from_kubernetes_and_through_restarts() {
    use Verdict::{Allow, Deny};
    let kube = Kube::start().await;
    kube.install_crds(format!("{ROOT}/deploy/crds.yaml")).await;
    kube.create_service_account("default", "default").await;
    let mut rbacd = Rbacd::new(RBACD).kube(kube.kubeconfig()).start().await;
    let mut store = Store::Kube(Box::new(kube));
    store.put_all().await;
    let lab = run_lab(&store, &rbacd).await;
    let verdicts = lab.answers().await;
    let policies = proxy_in_state(&rbacd, "SYNCED").await["policies"].clone();
    assert_eq!((&policies[0]["name"], &policies[0]["generation"]), (&"default/allow-get".into(), &1.into()));

    let Store::Kube(kube) = &mut store else { unreachable!() };
    kube.apiserver().kill().await;
    eventually("the source is unreachable", async || {
        rbacd.get_json("/v1/proxies").await["source"]["state"] == "unreachable"
    })
    .await;
    assert_eq!(lab.answers().await, verdicts);
    rbacd.run(&["wait", "--timeout=1s"]).await.expect_code(1);

    // Without the API a new rbacd knows no policy, which must not pass for there being none.
    rbacd.respawn().await;
    eventually("rbacd answers", async || rbacd.try_get("/ready").await.filter(|(status, _)| *status == 503)).await;
    proxy_in_state(&rbacd, "NOT SENT").await;
    assert_eq!(lab.answers().await, verdicts);

    kube.restart_apiserver().await;
    rbacd.run(&["wait", "--timeout=100s"]).await.expect_success();
    assert_eq!(lab.answers().await, verdicts);
    assert_eq!(pushes(&rbacd).await, 0.0);

    kube.kubectl(&["label", "pod", "payments", "app=other", "--overwrite"], "").await.expect_success();
    rbacd.run(&["wait", "--timeout=100s"]).await.expect_success();
    eventually("the port is served as the new labels say", async || lab.answers().await == [Allow; 4]).await;

    // Stored by a client that validates nothing, a misspelt `from` must not become a rule that allows everyone.
    let misspelt = "{apiVersion: security.istio.io/v1, kind: AuthorizationPolicy, metadata: {name: typo}, spec: {rules: [{form: []}]}}";
    kube.kubectl(&["apply", "--validate=false", "-f", "-"], misspelt).await.expect_success();
    assert!(rbacd.run(&["wait", "default/typo"]).await.expect_code(1).stdout.contains("did you mean `from`"));
    proxy_in_state(&rbacd, "SYNCED").await;
    assert_eq!(lab.answers().await, [Deny; 4]);
}
