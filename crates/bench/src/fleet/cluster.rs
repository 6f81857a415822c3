//! A real Kubernetes API, and the writes that the benchmarks make to it.

use std::path::Path;

use anyhow::{Context, Result};
use http::{Method, Request, header::CONTENT_TYPE};
use kube::{Client, Config, config::Kubeconfig};
use rbacd_testkit::{Kube, eventually};
use serde_json::{Value, json};

use super::{
    concurrently,
    world::{App, Pod, Policy, ROOT_NAMESPACE, Shape, namespace_name},
};

const CRDS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy/crds.yaml");
pub const SECURITY: &str = "security.istio.io/v1";

pub struct Cluster {
    client: Client,
    kube: Kube,
}

impl Cluster {
    pub async fn start(shape: Shape) -> Result<Self> {
        let cluster = Self::without_pods(shape).await?;
        concurrently("Pods", shape.pods(), async |pod| cluster.create_pod(pod).await).await?;
        Ok(cluster)
    }

    pub async fn without_pods(shape: Shape) -> Result<Self> {
        eprintln!("starting Kubernetes");
        let kube = Kube::start().await;
        kube.install_crds(CRDS).await;
        let kubeconfig = Kubeconfig::read_from(kube.kubeconfig())?;
        let mut config = Config::from_custom_kubeconfig(kubeconfig, &Default::default()).await?;
        config.proxy_url = None;
        let cluster = Self { client: config.try_into()?, kube };
        cluster.seed(shape).await?;
        Ok(cluster)
    }

    pub fn kubeconfig(&self) -> &Path {
        self.kube.kubeconfig()
    }

    async fn seed(&self, shape: Shape) -> Result<()> {
        let namespaces = (0..shape.namespaces).map(namespace_name).chain([ROOT_NAMESPACE.to_owned()]);
        let create = async |name| self.post("/api/v1/namespaces", json!({"metadata": {"name": name}})).await;
        concurrently("namespaces", namespaces, create).await?;
        let strict = security_object("PeerAuthentication", "default", &json!({"mtls": {"mode": "STRICT"}}));
        self.post(&format!("/apis/{SECURITY}/namespaces/{ROOT_NAMESPACE}/peerauthentications"), strict).await?;
        concurrently("apps", shape.apps(), async |app| self.create_app(app).await).await?;
        concurrently("policies", shape.policies(), async |policy| self.create_policy(&policy).await).await?;
        Ok(())
    }

    pub async fn create_app(&self, app: App) -> Result<()> {
        let metadata = json!({"name": app.name()});
        self.post(&core_path(app, "serviceaccounts"), json!({"metadata": metadata})).await?;
        self.post(&core_path(app, "services"), json!({"metadata": metadata, "spec": app.service_spec()})).await?;
        Ok(())
    }

    pub async fn create_pod(&self, pod: Pod) -> Result<()> {
        self.create_pod_from(pod, pod.manifest()).await
    }

    pub async fn create_pod_from(&self, pod: Pod, manifest: Value) -> Result<()> {
        self.post(&core_path(pod.app, "pods"), manifest).await?;
        let status = core_path(pod.app, &format!("pods/{}/status", pod.name()));
        self.send(Method::PATCH, &status, json!({"status": pod.running_status()})).await.map(drop)
    }

    pub async fn delete_pod(&self, pod: Pod) -> Result<()> {
        let path = core_path(pod.app, &format!("pods/{}", pod.name()));
        self.send(Method::DELETE, &path, json!({"gracePeriodSeconds": 0})).await.map(drop)
    }

    pub async fn create_policy(&self, policy: &Policy) -> Result<()> {
        let object = security_object("AuthorizationPolicy", &policy.name, &policy.spec);
        self.post(&policies_path(&policy.namespace()), object).await.map(drop)
    }

    pub async fn update_policy(&self, policy: &Policy) -> Result<()> {
        let path = format!("{}/{}", policies_path(&policy.namespace()), policy.name);
        self.send(Method::PATCH, &path, json!({"spec": policy.spec})).await.map(drop)
    }

    pub async fn dry_run_policy(&self, namespace: usize, spec: &Value) -> Result<()> {
        let path = format!("{}?dryRun=All", policies_path(&namespace_name(namespace)));
        self.post(&path, security_object("AuthorizationPolicy", "tried", spec)).await.map(drop)
    }

    /// The token that a kubelet would mount for the Pod's agent.
    pub async fn token(&self, pod: Pod) -> Result<String> {
        let bound = json!({"apiVersion": "v1", "kind": "Pod", "name": pod.name()});
        let path = core_path(pod.app, &format!("serviceaccounts/{}/token", pod.app.name()));
        let answer = self.post(&path, json!({"spec": {"audiences": ["rbacd"], "boundObjectRef": bound}})).await?;
        text_at(&answer, "/status/token")
    }

    /// The roots, once rbacd has published them.
    pub async fn trust_bundle(&self) -> Result<String> {
        let path = format!("/api/v1/namespaces/{}/configmaps/rbacd-root-cert", namespace_name(0));
        let read = async || anyhow::Ok(self.client.request_text(Request::get(&path).body(Vec::new())?).await?);
        text_at(&eventually("rbacd publishes its roots", read).await, "/data/root-cert.pem")
    }

    pub async fn post(&self, path: &str, body: Value) -> Result<String> {
        self.send(Method::POST, path, body).await
    }

    pub async fn send(&self, method: Method, path: &str, body: Value) -> Result<String> {
        let kind = if method == Method::PATCH { "application/merge-patch+json" } else { "application/json" };
        let request = Request::builder().method(&method).uri(path).header(CONTENT_TYPE, kind);
        let answer = self.client.request_text(request.body(body.to_string().into_bytes())?).await;
        answer.with_context(|| format!("Kubernetes failed at {method} {path}"))
    }
}

fn core_path(app: App, rest: &str) -> String {
    format!("/api/v1/namespaces/{}/{rest}", app.namespace_name())
}

pub fn policies_path(namespace: &str) -> String {
    format!("/apis/{SECURITY}/namespaces/{namespace}/authorizationpolicies")
}

pub fn security_object(kind: &str, name: &str, spec: &Value) -> Value {
    json!({"apiVersion": SECURITY, "kind": kind, "metadata": {"name": name}, "spec": spec})
}

fn text_at(json: &str, pointer: &str) -> Result<String> {
    let object: Value = serde_json::from_str(json)?;
    let text = object.pointer(pointer).and_then(Value::as_str);
    text.map(str::to_owned).with_context(|| format!("the answer of Kubernetes lacks {pointer}"))
}
