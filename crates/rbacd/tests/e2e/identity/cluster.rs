//! rbacd as the CA of a real Kubernetes API, and agents for it.

use std::{fs, net::SocketAddr, path::PathBuf};

use rbacd_testkit::{
    App, Client, Folder, Identity, Kube, Loopback, Pod, Process, Rbacd, Signal, Tool, Verdict, eventually,
};
use serde_json::{Value, json};

use super::{identity_in, read};

const SERVER_NAME: &str = "rbacd.istio-system.svc";
const APP_PORT: u16 = 8080;

pub struct Cluster {
    pub rbacd: Rbacd,
    pub kube: Kube,
    pub tls_addr: SocketAddr,
}

impl Cluster {
    /// Has the Pods `shop/orders`, `shop/client` and `bank/orders`, each under the account of its name.
    pub async fn start(serve_args: &[&str]) -> Self {
        let kube = Kube::start().await;
        kube.install_crds(concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy/crds.yaml")).await;
        kube.create_namespace("istio-system").await;
        for (namespace, name) in [("shop", "orders"), ("shop", "client"), ("bank", "orders")] {
            kube.create_pod(&Pod::new(namespace, name).service_account(name).port("http", APP_PORT)).await;
        }
        let tls_addr = Loopback::unique().port(15012);
        let rbacd = Rbacd::new(env!("CARGO_BIN_EXE_rbacd")).kube(kube.kubeconfig()).args(serve_args);
        let rbacd = rbacd.args(["--tls-xds-addr", &tls_addr.to_string(), "--server-name", SERVER_NAME]);
        Self { rbacd: rbacd.start().await, kube, tls_addr }
    }

    /// With a ready agent for `shop/orders`, which admits the callers of its own namespace.
    pub async fn with_orders() -> (Self, Agent) {
        let cluster = Self::start(&[]).await;
        cluster.allow(json!({"namespaces": ["sho*"]})).await;
        let orders = cluster.enrol("orders").await;
        (cluster, orders)
    }

    pub async fn kubectl(&self, line: &str) -> String {
        self.kube.kubectl(&line.split(' ').collect::<Vec<_>>(), "").await.expect_success().stdout
    }

    /// What the kubelet would project into a Pod that runs under the account of its name.
    pub async fn token(&self, namespace: &str, pod: &str, audience: &str) -> String {
        let binding = format!("--bound-object-kind Pod --bound-object-name {pod}");
        self.kubectl(&format!("create token {pod} -n {namespace} --audience {audience} {binding}")).await
    }

    pub async fn published_bundle(&self) -> String {
        let args = ["get", "configmap", "rbacd-root-cert", "-n", "istio-system", "-o", "json"];
        eventually("the bundle is published", async || {
            let found = self.kube.kubectl(&args, "").await;
            found.succeeded().then(|| found.json()["data"]["root-cert.pem"].as_str().unwrap().to_owned())
        })
        .await
    }

    /// Allows only this source in namespace `shop`.
    pub async fn allow(&self, source: Value) {
        let policy = json!({
            "apiVersion": "security.istio.io/v1",
            "kind": "AuthorizationPolicy",
            "metadata": {"namespace": "shop", "name": "callers"},
            "spec": {"rules": [{"from": [{"source": source}]}]},
        });
        self.kube.apply(&policy.to_string()).await;
    }

    pub async fn refusals(&self, reason: &str) -> f64 {
        self.rbacd.metric("rbacd_identity_refusals_total", &[("reason", reason)]).await.expect("a known reason")
    }

    /// A ready agent for a Pod in namespace `shop`.
    pub async fn enrol(&self, pod: &str) -> Agent {
        let (token, roots) = (self.token("shop", pod, "rbacd").await, self.published_bundle().await);
        let agent = self.spawn_agent(&format!("shop/{pod}"), &token, &roots, &[]).await;
        agent.wait_ready().await;
        agent
    }

    pub async fn spawn_agent(&self, workload: &str, token: &str, roots: &str, envoy_args: &[&str]) -> Agent {
        let (host, files) = (Loopback::unique(), Folder::new());
        let mut command = self.rbacd.command(&["agent", "--workload", workload, "--server-name", SERVER_NAME]);
        command.args(["--xds-addr", &self.tls_addr.to_string(), "--app-host", &host.to_string()]);
        command.args(["--listen", &format!("{}={APP_PORT}", host.port(8443))]);
        command.args(["--admin-addr", &host.port(15000).to_string(), "--status-addr", &host.port(15021).to_string()]);
        command.arg("--token-file").arg(files.write("token", token));
        command.arg("--root-cert").arg(files.write("roots", roots));
        command.arg("--work-dir").arg(files.path().join("work")).arg("--envoy").arg(Tool::Envoy.path());
        command.args(["--", "--concurrency", "1"]).args(envoy_args);
        Agent {
            process: Process::spawn(&mut command),
            command,
            host,
            files,
            _app: App::http(host.port(APP_PORT)).await,
        }
    }
}

/// `rbacd agent --listen` in front of an application.
pub struct Agent {
    pub process: Process,
    pub command: std::process::Command,
    pub files: Folder,
    host: Loopback,
    _app: App,
}

impl Agent {
    pub fn addr(&self) -> SocketAddr {
        self.host.port(8443)
    }

    pub fn status_addr(&self) -> SocketAddr {
        self.host.port(15021)
    }

    pub fn work_dir(&self) -> PathBuf {
        self.files.path().join("work")
    }

    pub fn identity(&self) -> Identity {
        identity_in(&self.work_dir().join("certs"))
    }

    /// The body of `/ready`, as an error unless the status is 200.
    pub async fn readiness(&self) -> Result<(), String> {
        let reply = Client::plaintext().get(self.status_addr(), "/ready").await;
        if reply.status() == Some(200) { Ok(()) } else { Err(reply.body().to_owned()) }
    }

    pub async fn status_page(&self, route: &str) -> rbacd_testkit::Reply {
        Client::plaintext().get(self.host.port(15021), route).await
    }

    pub async fn wait_ready(&self) {
        self.process.eventually("is ready", async || self.readiness().await).await;
    }

    /// `None` if Envoy does not answer.
    pub async fn envoy_admin(&self, route: &str) -> Option<String> {
        let reply = Client::plaintext().get(self.host.port(15000), route).await;
        reply.status().map(|_| reply.body().to_owned())
    }

    pub fn signal_envoy(&self, signal: Signal) {
        let pid = self.process.pid();
        let child = read(format!("/proc/{pid}/task/{pid}/children")).trim().parse().expect("one child");
        rustix::process::kill_process(rustix::process::Pid::from_raw(child).unwrap(), signal).unwrap();
    }

    pub fn has_certificate(&self) -> bool {
        fs::exists(self.work_dir().join("certs/cert-chain.pem")).unwrap()
    }

    pub async fn wait_verdict(&self, caller: &Identity, verdict: Verdict) {
        let probe = async || match Client::mtls(caller).get(self.addr(), "/").await {
            reply if reply.verdict() == verdict => Ok(()),
            reply => Err(reply),
        };
        self.process.eventually(&format!("answers {verdict:?}"), probe).await;
    }
}
