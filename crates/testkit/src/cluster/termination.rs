//! How a Pod ends: what the API server, kube-proxy and the kubelet do once it is deleted.

use std::time::Duration;

use futures::future::join_all;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout_at};

use super::pod::RunningPod;
use super::{Cluster, items, text};
use crate::Signal;

impl RunningPod {
    /// Takes the Pod out of its Services and starts all `preStop` hooks at once. An application gets SIGTERM when its hook
    /// and then `last_moment` have ended, and the sidecars, last first, when every application has exited.
    pub async fn delete(mut self, cluster: &Cluster, last_moment: impl Future<Output = ()>) {
        let (name, namespace) = (self.name().to_owned(), text(&self.object["metadata"]["namespace"]).to_owned());
        let delete = async |flags: &[&str]| {
            let args = [&["delete", "pod", &name, "-n", &namespace, "--wait=false"], flags].concat();
            cluster.kube.kubectl(&args, "").await.expect_success();
        };
        // A Pod that is on no node would be removed at once.
        if self.object["spec"]["nodeName"].is_null() {
            let metadata = json!({ "namespace": namespace, "name": name });
            let binding =
                json!({ "apiVersion": "v1", "kind": "Binding", "metadata": metadata, "target": { "name": "node" } });
            cluster.kube.kubectl(&["create", "-f", "-"], &binding.to_string()).await.expect_success();
        }
        delete(&[]).await;
        tokio::join!(cluster.route_services(), self.stop_containers(last_moment));
        let ended = json!({ "phase": "Succeeded", "conditions": [{ "type": "Ready", "status": "False" }] });
        self.report(cluster, ended).await;
        delete(&["--grace-period=0", "--force"]).await;
    }

    async fn stop_containers(&self, last_moment: impl Future<Output = ()>) {
        let spec = &self.object["spec"];
        let grace = spec["terminationGracePeriodSeconds"].as_u64().expect("a grace period");
        let deadline = Instant::now() + Duration::from_secs(grace);
        let applications: Vec<_> = items(&spec["containers"]).iter().collect();
        let sidecars: Vec<_> =
            items(&spec["initContainers"]).iter().filter(|it| self.running(text(&it["name"])).is_some()).collect();
        let stop_applications = async {
            self.run_pre_stop_hooks(&applications).await;
            last_moment.await;
            join_all(applications.iter().map(|container| self.stop(container, deadline))).await;
            if let Some(stand_in) = &self.app {
                stand_in.stop().await;
            }
        };
        tokio::join!(stop_applications, self.run_pre_stop_hooks(&sidecars));
        for sidecar in sidecars.iter().rev() {
            self.stop(sidecar, deadline).await;
        }
    }

    /// A kubelet would only report a hook that fails.
    async fn run_pre_stop_hooks(&self, containers: &[&Value]) {
        const HOOK: &str = "/lifecycle/preStop";
        let hooked = containers.iter().filter(|container| container.pointer(HOOK).is_some());
        join_all(hooked.map(async |container| {
            assert!(self.passes(container, HOOK).await, "the preStop hook of {} failed", container["name"]);
        }))
        .await;
    }

    async fn stop(&self, container: &Value, deadline: Instant) {
        let Some(process) = self.running(text(&container["name"])) else { return };
        process.signal(Signal::TERM);
        if timeout_at(deadline, process.exited()).await.is_err() {
            process.kill().await;
        }
    }
}
