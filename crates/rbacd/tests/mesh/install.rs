//! The chart, installed by Helm, with its replicas running from their own Pod template.

use std::process::Command;

use rbacd_testkit::{Cluster, Node, Output, RunningPod, eventually, isolated, run};
use serde_json::{Value, json};

use crate::{RBACD, path};

pub const SYSTEM: &str = "rbacd-system";

pub struct Mesh {
    pub replicas: Vec<RunningPod>,
    pub cluster: Cluster,
}

/// Runs `test` on a fresh installation with one replica.
pub fn in_mesh(test: impl AsyncFnOnce(&Mesh)) {
    isolated(async |node| {
        let mesh = Mesh::install(node, 1, &[]).await;
        test(&mesh).await;
        mesh.assert_nothing_was_forbidden();
    });
}

impl Mesh {
    pub async fn install(node: Node, replicas: usize, values: &[&str]) -> Self {
        let mut mesh = Self { replicas: Vec::new(), cluster: Cluster::start(node, RBACD).await };
        mesh.namespace(SYSTEM, json!({ "pod-security.kubernetes.io/enforce": "restricted" })).await;
        mesh.helm("install", values).await.expect_success();
        for _ in 0..replicas {
            mesh.add_replica().await;
        }
        mesh
    }

    pub async fn helm(&self, verb: &str, args: &[&str]) -> Output {
        let chart = path("deploy");
        let fixed = [verb, "rbacd", &chart, "-n", SYSTEM, "--set=image.repository=rbacd"];
        self.cluster.kube.helm(&[&fixed, args].concat()).await
    }

    /// Returns once the API server can call both webhooks.
    pub async fn add_replica(&mut self) {
        let cluster = &self.cluster;
        self.replicas.push(cluster.run(&cluster.pod_of(SYSTEM, "rbacd").await, &[]).await);
        cluster.route_services().await;
        cluster.kube.create_service_account("default", "default").await;
        let pod = pod("default", "trial", json!({ "labels": { "sidecar.istio.io/inject": "true" } }));
        for object in [pod, policy("default", "trial", json!({}))] {
            let admitted = async || Some(cluster.admit(&object).await).filter(Output::succeeded);
            eventually(&format!("the webhook for a {} answers", object["kind"]), admitted).await;
        }
    }

    /// Also makes the namespace's default account, as a controller would.
    pub async fn namespace(&self, name: &str, labels: Value) {
        self.cluster.kube.create_service_account(name, "default").await;
        let metadata = json!({ "name": name, "labels": labels });
        self.apply(&json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": metadata })).await;
    }

    /// Makes the Gateway `waypoint` for this kind of traffic, and runs a Pod of the Deployment that rbacd makes of it.
    pub async fn waypoint(&self, namespace: &str, traffic: &str) -> RunningPod {
        let metadata =
            json!({ "namespace": namespace, "name": "waypoint", "labels": { "istio.io/waypoint-for": traffic } });
        let listener = json!({ "name": "mesh", "port": 15008, "protocol": "HBONE" });
        let spec = json!({ "gatewayClassName": "istio-waypoint", "listeners": [listener] });
        let version = "gateway.networking.k8s.io/v1";
        self.apply(&json!({ "apiVersion": version, "kind": "Gateway", "metadata": metadata, "spec": spec })).await;
        let get = ["get", "deployment/waypoint", "-n", namespace];
        eventually("the waypoint is deployed", async || self.cluster.kube.kubectl(&get, "").await.succeeded()).await;
        self.cluster.run(&self.cluster.pod_of(namespace, "waypoint").await, &[]).await
    }

    pub async fn apply(&self, object: &Value) {
        self.cluster.kube.apply(&object.to_string()).await;
    }

    pub async fn kubectl(&self, args: &[&str]) -> Output {
        self.cluster.kube.kubectl(args, "").await.expect_success()
    }

    /// A command of the operator, who has a kubeconfig and nothing else.
    pub async fn rbacd(&self, args: &[&str]) -> Output {
        let mut command = Command::new(RBACD);
        command.env_clear().env("KUBECONFIG", self.cluster.kube.kubeconfig()).args(args).arg("--kube");
        run(command, "").await
    }

    /// Until every proxy enforces what Kubernetes holds.
    pub async fn wait(&self) {
        self.rbacd(&["wait", "--timeout=100s"]).await.expect_success();
    }

    /// Of the first replica.
    pub async fn metrics(&self) -> String {
        self.replicas[0].send("GET", "http://127.0.0.1:15014/metrics").await.1
    }

    /// A missing permission is often only a warning, so the logs are where it shows.
    pub fn assert_nothing_was_forbidden(&self) {
        for replica in &self.replicas {
            let log = replica.process("rbacd").log();
            assert!(!log.to_lowercase().contains("forbidden"), "the chart lacks a permission:\n{log}");
        }
    }
}

pub fn pod(namespace: &str, name: &str, mut metadata: Value) -> Value {
    metadata["namespace"] = namespace.into();
    metadata["name"] = name.into();
    let spec = json!({ "containers": [{ "name": "app", "image": "app" }] });
    json!({ "apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec })
}

pub fn policy(namespace: &str, name: &str, spec: Value) -> Value {
    let metadata = json!({ "namespace": namespace, "name": name });
    json!({ "apiVersion": "security.istio.io/v1", "kind": "AuthorizationPolicy", "metadata": metadata, "spec": spec })
}
