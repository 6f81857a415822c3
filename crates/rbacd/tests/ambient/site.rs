//! The chart in ambient mode, and a ztunnel on each of two nodes.

use rbacd_testkit::{Families, Node, RunningPod, Ztunnel, eventually};
use serde_json::{Value, json};

use crate::install::{Mesh, SYSTEM, pod};

pub struct Site {
    pub north: Ztunnel,
    pub south: Ztunnel,
    pub mesh: Mesh,
}

impl Site {
    pub async fn start(node: Node, replicas: usize) -> Self {
        let mesh = Mesh::install(node.with(Families::Ipv4), replicas, &["--set=ambient.enabled=true"]).await;
        let north = mesh.cluster.ztunnel(SYSTEM, "north").await;
        Self { north, south: mesh.cluster.ztunnel(SYSTEM, "south").await, mesh }
    }

    pub async fn ambient_namespace(&self, name: &str) {
        self.mesh.namespace(name, json!({"istio.io/dataplane-mode": "ambient"})).await;
    }

    /// An enrolled Pod that runs as the account of its name.
    pub async fn pod(&self, on: &Ztunnel, namespace: &str, name: &str, labels: Value, ports: &[u16]) -> RunningPod {
        self.mesh.cluster.kube.create_service_account(namespace, name).await;
        let mut manifest = pod(namespace, name, json!({"labels": labels}));
        manifest["spec"]["serviceAccountName"] = name.into();
        on.run(&self.mesh.cluster, &manifest, ports).await
    }

    pub async fn enforce(&self, object: &Value) {
        self.mesh.apply(object).await;
        self.mesh.wait().await;
    }

    /// Until an AuthorizationPolicy's condition `Enforced` has this reason. Returns its message.
    pub async fn condition(&self, namespace: &str, policy: &str, reason: &str) -> String {
        eventually(&format!("{policy} is {reason}"), async || {
            let object = self.mesh.cluster.kube.get(&["ap", policy, "-n", namespace]).await;
            let condition = &object["status"]["conditions"][1];
            let is_current = condition["observedGeneration"] == object["metadata"]["generation"];
            let message = condition["message"].as_str().filter(|_| is_current && condition["reason"] == reason);
            message.map(str::to_owned).ok_or_else(|| condition.clone())
        })
        .await
    }
}
