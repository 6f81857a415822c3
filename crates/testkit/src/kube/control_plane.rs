use std::net::SocketAddr;
use std::process::Command;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};

use crate::ca::p256_key;
use crate::{Ca, Folder, Identity, Loopback, Process, Tool, web};

/// Where Pods look for the API.
pub(crate) const API_SERVICE_IP: &str = "10.96.0.1";
pub(crate) const API_SERVICE_IPV6: &str = "fd00:96::1";
const API_PORT: u16 = 6443;
const ETCD_CLIENT_PORT: u16 = 2379;
const ETCD_PEER_PORT: u16 = 2380;

/// etcd and kube-apiserver on an address of their own.
pub(super) struct ControlPlane {
    apiserver: Process,
    apiserver_command: Command,
    host: Loopback,
    identity: Identity,
    admin_token: String,
    pub front_proxy_ca: Ca,
    _etcd: Process,
    files: Folder,
}

impl ControlPlane {
    pub async fn start(extra_flags: &[&str]) -> Self {
        let (host, files) = (Loopback::unique(), Folder::new());
        let etcd = start_etcd(host, &files).await;
        let identity = Ca::new().issue_for(&[&host.to_string(), API_SERVICE_IP, API_SERVICE_IPV6]);
        let admin_token = format!("{:032x}", rand::random::<u128>());
        let mut apiserver_command = apiserver_command(host, &files, &identity, &admin_token);
        let front_proxy_ca = Ca::new();
        apiserver_command.args(aggregation_flags(&files, &front_proxy_ca));
        let apiserver = Process::spawn(apiserver_command.args(extra_flags));
        let started =
            Self { apiserver, apiserver_command, host, identity, admin_token, front_proxy_ca, _etcd: etcd, files };
        started.wait_ready().await;
        started
    }

    pub fn apiserver(&self) -> &Process {
        &self.apiserver
    }

    pub async fn restart_apiserver(&mut self) {
        self.apiserver.kill().await;
        self.apiserver = Process::spawn(&mut self.apiserver_command);
        self.wait_ready().await;
    }

    pub fn admin_token(&self) -> &str {
        &self.admin_token
    }

    /// The PEM key with which ServiceAccount tokens are signed.
    pub fn token_key(&self) -> String {
        std::fs::read_to_string(self.files.path().join("service-account-signing-key-file")).expect("the token key")
    }

    pub fn kubeconfig(&self, token: &str) -> String {
        self.kubeconfig_of(json!({ "token": token }))
    }

    pub fn kubeconfig_of(&self, user: Value) -> String {
        let root = STANDARD.encode(&self.identity.root_cert);
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{ "name": "test", "cluster": { "server": self.url(), "certificate-authority-data": root } }],
            "users": [{ "name": "test", "user": user }],
            "contexts": [{ "name": "test", "context": { "cluster": "test", "user": "test" } }],
            "current-context": "test",
        });
        format!("{config:#}")
    }

    pub fn addr(&self) -> SocketAddr {
        self.host.port(API_PORT)
    }

    pub fn root_cert(&self) -> &str {
        &self.identity.root_cert
    }

    pub fn client(&self) -> reqwest::Client {
        web::client_trusting(self.identity.roots())
    }

    pub fn url(&self) -> String {
        format!("https://{}", self.addr())
    }

    async fn wait_ready(&self) {
        let http = self.client();
        // The default namespace can appear a moment after readiness.
        for route in ["/readyz", "/api/v1/namespaces/default"] {
            let request = || http.get(format!("{}{route}", self.url())).bearer_auth(&self.admin_token);
            self.apiserver.eventually(&format!("serves {route}"), async || web::fetch_ok(request()).await).await;
        }
    }
}

async fn start_etcd(host: Loopback, files: &Folder) -> Process {
    let clients = format!("http://{}", host.port(ETCD_CLIENT_PORT));
    let peers = format!("http://{}", host.port(ETCD_PEER_PORT));
    let mut command = Tool::Etcd.command();
    command.current_dir(files.path()).args(["--name", "test", "--data-dir", "etcd", "--unsafe-no-fsync"]);
    command.args(["--listen-client-urls", &clients, "--advertise-client-urls", &clients]);
    command.args(["--listen-peer-urls", &peers, "--initial-advertise-peer-urls", &peers]);
    command.args(["--initial-cluster", &format!("test={peers}")]);
    let (etcd, http) = (Process::spawn(&mut command), web::client());
    etcd.eventually("is healthy", async || web::fetch_ok(http.get(format!("{clients}/health"))).await).await;
    etcd
}

/// As kubeadm sets them.
fn aggregation_flags(files: &Folder, ca: &Ca) -> [String; 7] {
    let identity = ca.issue_user("front-proxy");
    let file = |flag, content| format!("--{flag}={}", files.write(flag, content).display());
    [
        file("requestheader-client-ca-file", identity.root_cert),
        file("proxy-client-cert-file", identity.cert_chain),
        file("proxy-client-key-file", identity.key),
        "--requestheader-allowed-names=front-proxy".to_owned(),
        "--requestheader-username-headers=X-Remote-User".to_owned(),
        "--requestheader-group-headers=X-Remote-Group".to_owned(),
        "--requestheader-extra-headers-prefix=X-Remote-Extra-".to_owned(),
    ]
}

fn apiserver_command(host: Loopback, files: &Folder, identity: &Identity, admin_token: &str) -> Command {
    let token_key = p256_key();
    let mut command = Tool::KubeApiserver.command();
    for (flag, content) in [
        ("tls-cert-file", identity.cert_chain.clone()),
        ("tls-private-key-file", identity.key.clone()),
        ("token-auth-file", format!("{admin_token},admin,admin,system:masters\n")),
        ("service-account-signing-key-file", token_key.serialize_pem()),
        ("service-account-key-file", token_key.public_key_pem()),
    ] {
        command.arg(format!("--{flag}")).arg(files.write(flag, content));
    }
    command.args([
        &format!("--etcd-servers=http://{}", host.port(ETCD_CLIENT_PORT)),
        &format!("--bind-address={host}"),
        &format!("--advertise-address={host}"),
        &format!("--secure-port={API_PORT}"),
        // The `kubernetes` Service cannot have a loopback endpoint.
        "--endpoint-reconciler-type=none",
        "--authorization-mode=RBAC",
        "--service-account-issuer=https://kubernetes.default.svc.cluster.local",
        "--service-cluster-ip-range=10.96.0.0/16",
    ]);
    command
}
