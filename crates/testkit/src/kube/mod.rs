//! A real Kubernetes API. No controllers, scheduler or kubelet run, so objects stay exactly as a test writes them.

mod control_plane;
mod pod;
mod relay;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;

use control_plane::ControlPlane;
pub(crate) use control_plane::{API_SERVICE_IP, API_SERVICE_IPV6};
pub use pod::Pod;
pub use relay::{ApiFault, ApiRelay};
use serde_json::{Value, json};

use crate::command::{Output, run};
use crate::{Ca, Folder, Identity, Process, Tool, eventually};

pub struct Kube {
    control_plane: ControlPlane,
    kubeconfig: PathBuf,
    files: Folder,
}

impl Kube {
    pub async fn start() -> Self {
        Self::start_with(&[]).await
    }

    pub async fn start_with(apiserver_flags: &[&str]) -> Self {
        let control_plane = ControlPlane::start(apiserver_flags).await;
        let files = Folder::new();
        let kubeconfig = files.write("admin", control_plane.kubeconfig(control_plane.admin_token()));
        Self { control_plane, kubeconfig, files }
    }

    /// The kubeconfig of a user who may do anything.
    pub fn kubeconfig(&self) -> &Path {
        &self.kubeconfig
    }

    /// A kubeconfig with the token, and so only the permissions, of a ServiceAccount that exists.
    pub async fn kubeconfig_for(&self, namespace: &str, account: &str) -> PathBuf {
        let token = self.kubectl(&["create", "token", account, "-n", namespace], "").await.expect_success().stdout;
        self.files.write(&format!("accounts/{namespace}/{account}"), self.control_plane.kubeconfig(token.trim()))
    }

    /// A kubeconfig with a client certificate and no token.
    pub fn kubeconfig_with(&self, identity: &Identity) -> PathBuf {
        let file = |name, content| self.files.write(&format!("user-{:08x}/{name}", rand::random::<u32>()), content);
        let (certificate, key) = (file("certificate", identity.cert_chain.clone()), file("key", identity.key.clone()));
        file(
            "config",
            self.control_plane.kubeconfig_of(json!({ "client-certificate": certificate, "client-key": key })),
        )
    }

    /// The CA of the certificate, for the name `front-proxy`, with which the API server calls aggregated APIs.
    pub fn front_proxy_ca(&self) -> &Ca {
        &self.control_plane.front_proxy_ca
    }

    /// A ServiceAccount token as it will be once it has expired. The API issues none for less than ten minutes.
    pub fn expired(&self, token: &str) -> String {
        crate::jwt::expire(token, &self.control_plane.token_key())
    }

    /// For killing, pausing and resuming the API server. etcd keeps running meanwhile.
    pub fn apiserver(&self) -> &Process {
        self.control_plane.apiserver()
    }

    /// Kills the API server if it runs, starts another on the same address and data, and waits until that is ready.
    pub async fn restart_apiserver(&mut self) {
        self.control_plane.restart_apiserver().await;
    }

    pub async fn kubectl(&self, args: &[&str], stdin: &str) -> Output {
        let mut command = self.kubectl_command();
        command.args(args);
        run(command, stdin).await
    }

    pub async fn helm(&self, args: &[&str]) -> Output {
        self.helm_of(Tool::Helm, args).await
    }

    pub async fn helm_of(&self, version: Tool, args: &[&str]) -> Output {
        let mut command = version.command();
        command.env("KUBECONFIG", &self.kubeconfig).env("HOME", self.files.path()).args(args);
        run(command, "").await
    }

    /// `kubectl get` as JSON, of something that must exist.
    pub async fn get(&self, args: &[&str]) -> Value {
        self.kubectl(&[&["get", "-o", "json"], args].concat(), "").await.expect_success().json()
    }

    pub(crate) fn addr(&self) -> SocketAddr {
        self.control_plane.addr()
    }

    pub(crate) fn root_cert(&self) -> &str {
        self.control_plane.root_cert()
    }

    /// Applies YAML or JSON that the API must accept.
    pub async fn apply(&self, manifests: &str) {
        self.kubectl(&["apply", "-f", "-"], manifests).await.expect_success();
    }

    /// Installs the CRDs in a file or folder, and waits until their kinds can be used.
    pub async fn install_crds(&self, path: impl AsRef<Path>) {
        let mut apply = self.kubectl_command();
        // Large CRDs do not fit the annotation that a client-side apply writes.
        apply.args(["apply", "--server-side", "-o", "name", "-f"]).arg(path.as_ref());
        let applied = run(apply, "").await.expect_success().stdout;
        let prefix = "customresourcedefinition.apiextensions.k8s.io/";
        let kinds: Vec<_> = applied.lines().filter_map(|line| line.strip_prefix(prefix)).collect();
        assert!(!kinds.is_empty(), "{} holds no CRD", path.as_ref().display());
        // Only an established CRD can be listed, and listing also shows that discovery has caught up.
        eventually("the CRDs are established", async || {
            let listed = self.kubectl(&["get", &kinds.join(",")], "").await;
            if listed.succeeded() { Ok(()) } else { Err(listed.stderr) }
        })
        .await;
    }

    /// The Gateway API's kind Gateway, with any content.
    pub async fn install_gateway_crd(&self) {
        let schema = json!({ "type": "object", "x-kubernetes-preserve-unknown-fields": true });
        let version = json!({
            "name": "v1",
            "served": true,
            "storage": true,
            "schema": { "openAPIV3Schema": schema },
            "subresources": { "status": {} },
        });
        let crd = json!({
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {
                "name": "gateways.gateway.networking.k8s.io",
                "annotations": { "api-approved.kubernetes.io": "unapproved, for tests" },
            },
            "spec": {
                "group": "gateway.networking.k8s.io",
                "scope": "Namespaced",
                "names": { "kind": "Gateway", "plural": "gateways", "singular": "gateway" },
                "versions": [version],
            },
        });
        self.install_crds(self.files.write("gateway-crd.json", crd.to_string())).await;
    }

    /// Does nothing if the namespace exists.
    pub async fn create_namespace(&self, name: &str) {
        self.create_missing(&[namespace(name)]).await;
    }

    /// Creates the account and its namespace, where they are missing.
    pub async fn create_service_account(&self, namespace_name: &str, name: &str) {
        let metadata = json!({ "namespace": namespace_name, "name": name });
        let account = json!({ "apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata });
        self.create_missing(&[namespace(namespace_name), account]).await;
    }

    /// Creates or updates the Pod, after its namespace and account.
    pub async fn create_pod(&self, pod: &Pod) {
        self.create_service_account(&pod.namespace, &pod.service_account).await;
        self.apply(&pod.manifest().to_string()).await;
        if let Some(status) = pod.status() {
            let patch = json!({ "status": status }).to_string();
            let args = ["patch", "pod", &pod.name, "-n", &pod.namespace, "--subresource=status", "-p", &patch];
            self.kubectl(&args, "").await.expect_success();
        }
    }

    /// Not an apply, which would take away the labels of a namespace that a test has applied.
    async fn create_missing(&self, objects: &[Value]) {
        let list = json!({ "apiVersion": "v1", "kind": "List", "items": objects }).to_string();
        let created = self.kubectl(&["create", "--save-config", "-f", "-"], &list).await;
        let is_harmless = |line: &str| line.contains("(AlreadyExists)");
        assert!(created.succeeded() || created.stderr.lines().all(is_harmless), "{created:#?}");
    }

    fn kubectl_command(&self) -> Command {
        let mut command = Tool::Kubectl.command();
        // Keeps the developer's own cluster, preferences and cache out of it.
        command.env("KUBECONFIG", &self.kubeconfig).env("KUBERC", "off");
        command.env("KUBECACHEDIR", self.files.path().join("cache"));
        command
    }
}

fn namespace(name: &str) -> Value {
    json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": { "name": name } })
}
