//! A mesh of Istio's whose proxies are stock Envoy.
//!
//! `$ISTIOD` names a real istiod, which then injects, signs and configures. Without it a stand-in does. Either way the
//! fixture plays istio-agent, and `rbacd capture` stands for Istio's iptables rules, which use the same ports and user.

mod ca;
mod config;
mod istiod;
mod proxy;
mod secrets;
mod stand_in;

use std::cell::RefCell;
use std::process::Command;
use std::rc::Rc;

use ca::{ADDRESS, NAMESPACE};
use futures::future::join_all;
use istiod::Istiod;
use proxy::Proxy;
use serde_json::{Value, json};

use super::network::ip;
use super::{Cluster, RunningPod, backs, items, target_port};
use crate::Output;

pub struct Istio {
    control_plane: ControlPlane,
    proxies: RefCell<Vec<Rc<Proxy>>>,
}

enum ControlPlane {
    Real(Istiod),
    StandIn,
}

impl Istio {
    /// In `istio-system`, as the default revision, with a self-signed root.
    pub async fn install(cluster: &Cluster) -> Self {
        ip(Command::new("ip"), &format!("address add {ADDRESS}/32 dev lo")).await;
        cluster.kube.create_service_account(NAMESPACE, "default").await;
        let control_plane = match Istiod::install(cluster).await {
            Some(istiod) => ControlPlane::Real(istiod),
            None => {
                stand_in::install(cluster).await;
                ControlPlane::StandIn
            }
        };
        // It runs on the node, and this Pod leads its Service there.
        let metadata =
            json!({ "namespace": NAMESPACE, "name": "istiod", "labels": { "app": "istiod", "istio": "pilot" } });
        let spec = json!({ "containers": [{ "name": "discovery", "image": "istiod" }] });
        cluster
            .kube
            .apply(&json!({ "apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec }).to_string())
            .await;
        let status = json!({ "status": { "phase": "Running", "podIP": ADDRESS, "podIPs": [{ "ip": ADDRESS }] } });
        let patch = ["patch", "pod/istiod", "-n", NAMESPACE, "--subresource=status", "-p", &status.to_string()];
        cluster.kube.kubectl(&patch, "").await.expect_success();
        cluster.route_services().await;
        if let ControlPlane::Real(istiod) = &control_plane {
            istiod.await_injection(cluster).await;
        }
        Self { control_plane, proxies: RefCell::default() }
    }

    /// Adds Helm values, as JSON, to those of istiod's chart.
    pub async fn upgrade(&self, cluster: &Cluster, values: &Value) {
        match &self.control_plane {
            ControlPlane::Real(istiod) => istiod.upgrade(cluster, values).await,
            ControlPlane::StandIn => stand_in::upgrade(cluster, values).await,
        }
    }

    /// So that it repairs nothing which the test then breaks.
    pub async fn pause(&self) {
        if let ControlPlane::Real(istiod) = &self.control_plane {
            istiod.process.pause().await;
        }
    }

    /// Like [`Cluster::admit`], with the stand-in among the webhooks.
    pub async fn admit(&self, cluster: &Cluster, pod: &Value) -> Output {
        cluster.admit(&self.submitted(cluster, pod).await).await
    }

    /// Like [`Cluster::run`]. Other proxies learn of the Pod at the next [`Istio::sync`].
    pub async fn run(&self, cluster: &Cluster, pod: &Value, app_ports: &[u16]) -> RunningPod {
        let mut pod = cluster.start_unready(&self.submitted(cluster, pod).await, app_ports).await;
        if items(&pod.object["spec"]["volumes"]).iter().any(|volume| volume["name"] == "istio-envoy") {
            let mut proxy = Proxy::prepare(cluster, &pod).await;
            let bootstrap = match &self.control_plane {
                ControlPlane::Real(_) => istiod::bootstrap(&mut proxy).await,
                ControlPlane::StandIn => stand_in::bootstrap(cluster, &proxy).await,
            };
            proxy.start(&pod, bootstrap).await;
            self.proxies.borrow_mut().push(Rc::new(proxy));
        }
        pod.become_ready(cluster).await;
        pod
    }

    /// Like [`RunningPod::delete`]. `last_moment` comes once no proxy of Istio's sends the Pod anything new.
    pub async fn delete(&self, cluster: &Cluster, pod: RunningPod, last_moment: impl Future<Output = ()>) {
        let (name, address) = (pod.name().to_owned(), pod.ip);
        let leave = async {
            self.sync(cluster).await;
            join_all(self.proxies().iter().map(|proxy| proxy.await_endpoint(address, false))).await;
            last_moment.await;
        };
        pod.delete(cluster, leave).await;
        self.proxies.borrow_mut().retain(|proxy| proxy.pod["metadata"]["name"] != *name);
    }

    /// Does the work of kube-proxy, of the EndpointSlice controller and of the stand-in.
    pub async fn sync(&self, cluster: &Cluster) {
        cluster.route_services().await;
        match &self.control_plane {
            ControlPlane::Real(_) => publish_endpoints(cluster).await,
            ControlPlane::StandIn => stand_in::configure(cluster, &self.proxies()).await,
        }
    }

    /// Syncs, until every proxy of Istio's can send to `pod`.
    pub async fn announce(&self, cluster: &Cluster, pod: &RunningPod) {
        self.sync(cluster).await;
        let proxies = self.proxies();
        let callers =
            proxies.iter().filter(|proxy| proxy.pod["metadata"]["namespace"] != pod.object["metadata"]["namespace"]);
        join_all(callers.map(|proxy| proxy.await_endpoint(pod.ip, true))).await;
    }

    fn proxies(&self) -> Vec<Rc<Proxy>> {
        self.proxies.borrow().clone()
    }

    async fn submitted(&self, cluster: &Cluster, pod: &Value) -> Value {
        match &self.control_plane {
            ControlPlane::Real(_) => pod.clone(),
            ControlPlane::StandIn => stand_in::inject(cluster, pod.clone()).await,
        }
    }
}

async fn publish_endpoints(cluster: &Cluster) {
    let (pods, mut slices) = (cluster.kube.get(&["pods", "-A"]).await, Vec::new());
    for service in cluster.services().await {
        let (own, members) = (&service["metadata"], items(&pods["items"]).iter().filter(|pod| backs(pod, &service)));
        let Some(first) = members.clone().next() else { continue };
        let ports = items(&service["spec"]["ports"]).iter();
        let ports = ports.map(|port| json!({ "name": port["name"], "port": target_port(first, &port["targetPort"]) }));
        let endpoints = members.map(|pod| {
            let target = json!({ "kind": "Pod", "namespace": own["namespace"], "name": pod["metadata"]["name"] });
            json!({ "addresses": [pod["status"]["podIP"]], "conditions": { "ready": true }, "targetRef": target })
        });
        let labels = json!({
            "kubernetes.io/service-name": own["name"],
            "endpointslice.kubernetes.io/managed-by": "endpointslice-controller.k8s.io",
        });
        slices.push(json!({
            "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": "IPv4",
            "metadata": { "namespace": own["namespace"], "name": own["name"], "labels": labels },
            "ports": Value::from_iter(ports), "endpoints": Value::from_iter(endpoints),
        }));
    }
    cluster.kube.apply(&json!({ "apiVersion": "v1", "kind": "List", "items": slices }).to_string()).await;
}
