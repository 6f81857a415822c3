//! One workload, `shop/orders`, behind a standalone Envoy that an rbacd serves from a folder.

use std::net::SocketAddr;

use rbacd_testkit::{
    App, Client, Envoy, EnvoyOptions, Folder, Kube, Loopback, Process, Rbacd, Tool, Verdict, eventually,
};
use serde_json::{Value, json};

pub const RBACD: &str = env!("CARGO_BIN_EXE_rbacd");
pub const HTTP: u16 = 8080;
pub const TCP: u16 = 9000;
pub const OTHER_TCP: u16 = 9001;
/// No Service declares it.
pub const SNIFFED: u16 = 7000;
pub const PORTS: [u16; 4] = [HTTP, TCP, OTHER_TCP, SNIFFED];
pub const XDS_PROTOCOLS: [&str; 2] = ["delta", "sotw"];

pub fn workload() -> [Value; 2] {
    let metadata = json!({"name": "orders", "namespace": "shop", "labels": {"app": "orders"}});
    let ports =
        json!([{"name": "http", "port": HTTP}, {"name": "tcp-a", "port": TCP}, {"name": "tcp-b", "port": OTHER_TCP}]);
    [
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"containers": [{"name": "app", "image": "app"}]}}),
        json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": {"selector": {"app": "orders"}, "ports": ports}}),
    ]
}

pub fn resource(kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": "security.istio.io/v1", "kind": kind, "metadata": {"name": name, "namespace": "shop"}, "spec": spec})
}

pub fn policy(name: &str, action: &str, rules: Value) -> Value {
    resource("AuthorizationPolicy", name, json!({"action": action, "rules": rules}))
}

/// A rule about paths of the HTTP port only.
pub fn paths(paths: &[&str]) -> Value {
    json!([{"to": [{"operation": {"ports": [HTTP.to_string()], "paths": paths}}]}])
}

pub fn list(items: &[Value]) -> String {
    json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string()
}

/// A Kubernetes API that holds the workload and `policies`.
pub async fn cluster(policies: &[Value]) -> Kube {
    let kube = Kube::start().await;
    kube.install_crds(concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy/crds.yaml")).await;
    kube.create_service_account("shop", "default").await;
    kube.apply(&list(&[&workload(), policies].concat())).await;
    kube
}

/// The applications, and where Envoy listens for them.
pub struct Host {
    pub ip: Loopback,
    _apps: [App; 4],
}

impl Host {
    pub async fn start() -> Self {
        Self::start_with(App::tcp).await
    }

    /// `other_tcp` starts the application of that port.
    pub async fn start_with(other_tcp: impl AsyncFnOnce(SocketAddr) -> App) -> Self {
        let ip = Loopback::unique();
        let apps = [
            App::http(ip.port(HTTP)).await,
            App::tcp(ip.port(TCP)).await,
            other_tcp(ip.port(OTHER_TCP)).await,
            App::sniffing(ip.port(SNIFFED)).await,
        ];
        Self { ip, _apps: apps }
    }

    pub fn proxy(&self, port: u16) -> SocketAddr {
        self.ip.port(port + 10_000)
    }

    /// What `bootstrap` and `proxy` are told of the workload.
    fn flags(&self) -> Vec<String> {
        let mut flags = vec!["--workload=shop/orders".to_owned(), format!("--app-host={}", self.ip)];
        flags.extend(PORTS.map(|port| format!("--listen={}={port}", self.proxy(port))));
        flags
    }

    pub async fn bootstrap(&self, rbacd: &Rbacd, extra: &[&str]) -> Value {
        rbacd.bootstrap(&self.flags().iter().map(String::as_str).chain(extra.iter().copied()).collect::<Vec<_>>()).await
    }

    pub async fn get(&self, path: &str) -> Verdict {
        Client::plaintext().get(self.proxy(HTTP), path).await.verdict()
    }
}

pub struct Site {
    pub host: Host,
    pub folder: Folder,
    pub settings: Folder,
    pub rbacd: Rbacd,
}

impl Site {
    pub async fn start(policies: &[Value]) -> Self {
        Self::serving(&workload(), policies).await
    }

    pub async fn serving(workload: &[Value], policies: &[Value]) -> Self {
        let (folder, settings) = (Folder::new(), Folder::new());
        folder.write("workload.json", list(workload));
        folder.write("policies.json", list(policies));
        let mesh = settings.write("mesh.yaml", "{}");
        let rbacd = Rbacd::new(RBACD).files(folder.path()).args(["--mesh-config"]).args([mesh]).start().await;
        Self { host: Host::start().await, folder, settings, rbacd }
    }

    pub async fn envoy(&self, bootstrap_flags: &[&str]) -> Envoy {
        let options = EnvoyOptions { concurrency: 2, ..EnvoyOptions::default() };
        let envoy = Envoy::start_with(&self.host.bootstrap(&self.rbacd, bootstrap_flags).await, options).await;
        self.wait().await;
        envoy
    }

    /// An Envoy that `rbacd proxy` runs.
    pub async fn rbacd_proxy(&self) -> Process {
        let mut command = self.rbacd.command(&["proxy"]);
        command.args(self.host.flags()).arg(format!("--xds-addr={}", self.rbacd.xds_addr()));
        command.arg(format!("--admin-addr={}", Loopback::unique().port(15000)));
        let proxy = Process::spawn(command.arg("--envoy").arg(Tool::Envoy.path()).args(["--", "--concurrency", "1"]));
        self.wait().await;
        proxy
    }

    pub fn write(&self, policies: &[Value]) {
        self.folder.write("policies.json", list(policies));
    }

    pub async fn apply(&self, policies: &[Value]) {
        self.write(policies);
        self.wait().await;
    }

    pub async fn wait(&self) {
        self.rbacd.run(&["wait", "--timeout=100s"]).await.expect_success();
    }
}

/// The status of the only proxy, once it is in `state`.
pub async fn proxy_in_state(rbacd: &Rbacd, state: &str) -> Value {
    eventually(&format!("the proxy is {state}"), async || {
        let status = rbacd.get_json("/v1/proxies").await;
        match status["proxies"].as_array().map(Vec::as_slice) {
            Some([proxy]) if proxy["state"] == state => Ok(proxy.clone()),
            _ => Err(status),
        }
    })
    .await
}

pub async fn pushes(rbacd: &Rbacd) -> f64 {
    rbacd.metric("rbacd_pushes_total", &[]).await.unwrap()
}
