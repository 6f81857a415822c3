//! The kubelet's part: starts a Pod's containers in order, probes them and reports the Pod's status.

use std::ops::Deref;
use std::process::Command;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::net::TcpStream;

use super::container::{Container, enter};
use super::network::curl;
use super::{Cluster, Host, HostApp, items, text};
use crate::{Folder, Process, Verdict, run};

/// The image of a container that runs this machine's programs as they are, with only the Pod's network.
pub const MACHINE_IMAGE: &str = "machine";

/// Containers whose command is `rbacd` really run, as do those of [`MACHINE_IMAGE`]. One [`HostApp`] stands in for all others.
pub struct RunningPod {
    /// As the API server admitted it.
    pub object: Value,
    pub(super) app: Option<HostApp>,
    processes: Vec<(String, Process, Folder)>,
    host: Host,
}

impl RunningPod {
    pub(super) async fn start(cluster: &Cluster, object: Value, app_ports: &[u16]) -> Self {
        let mut pod = Self { object, app: None, processes: Vec::new(), host: cluster.node.host().await };
        let addresses: Vec<_> = pod.addresses().iter().map(|ip| json!({ "ip": ip })).collect();
        pod.report(cluster, json!({ "phase": "Pending", "podIP": addresses[0]["ip"], "podIPs": addresses })).await;
        let spec = pod.object["spec"].clone();
        for container in items(&spec["initContainers"]) {
            pod.run(cluster, container, container["restartPolicy"] == "Always").await;
        }
        if !app_ports.is_empty() {
            pod.app = Some(pod.host.app(app_ports).await);
        }
        for container in items(&spec["containers"]) {
            pod.run(cluster, container, true).await;
        }
        pod
    }

    pub(super) async fn become_ready(&mut self, cluster: &Cluster) {
        self.report(cluster, json!({ "phase": "Running", "conditions": [{ "type": "Ready", "status": "True" }] }))
            .await;
    }

    pub fn name(&self) -> &str {
        text(&self.object["metadata"]["name"])
    }

    pub fn process(&self, container: &str) -> &Process {
        self.running(container).expect("a running container of that name")
    }

    pub(super) fn running(&self, container: &str) -> Option<&Process> {
        self.processes.iter().find(|(name, ..)| name == container).map(|(_, process, _)| process)
    }

    /// How many HTTP requests reached the application on `port`.
    pub async fn requests(&self, port: u16) -> u64 {
        self.application().requests(port).await
    }

    pub fn application(&self) -> &HostApp {
        self.app.as_ref().expect("the Pod has an application")
    }

    /// Whether a container's probe or hook, at a place such as `/readinessProbe`, passes.
    pub async fn passes(&self, container: &Value, place: &str) -> bool {
        let handler = container.pointer(place).expect("a probe or a hook");
        if let Some(seconds) = handler["sleep"]["seconds"].as_u64() {
            tokio::time::sleep(Duration::from_secs(seconds)).await;
            true
        } else if let Some(exec) = handler.get("exec") {
            let mut command = enter(self.process(text(&container["name"])));
            command.args(items(&exec["command"]).iter().map(text));
            run(command, "").await.succeeded()
        } else if let Some(port) = handler["tcpSocket"]["port"].as_u64() {
            TcpStream::connect(format!("{}:{port}", self.ip)).await.is_ok()
        } else {
            self.answers(container, &handler["httpGet"]).await
        }
    }

    /// Asks from the node.
    async fn answers(&self, container: &Value, get: &Value) -> bool {
        let named = items(&container["ports"]).iter().find(|port| port["name"] == get["port"]);
        let port = named.map_or(&get["port"], |port| &port["containerPort"]);
        let root = self.url(serde_json::from_value(port.clone()).expect("a port number"));
        let url = format!("{}{}", root.trim_end_matches('/'), text(&get["path"]));
        let mut command = Command::new("curl");
        for header in items(&get["httpHeaders"]) {
            command.args(["--header", &format!("{}: {}", text(&header["name"]), text(&header["value"]))]);
        }
        matches!(curl(command, &[&url]).await.0, Verdict::Allow | Verdict::Status(200..400))
    }

    async fn run(&mut self, cluster: &Cluster, spec: &Value, keeps_running: bool) {
        let files = Folder::new();
        let mut command = if spec["command"][0] == "rbacd" {
            Container { cluster, pod: &self.object, spec }.command(&self.host, &files).await
        } else if spec["image"] == MACHINE_IMAGE {
            let mut command = self.host.command("env");
            command.args(items(&spec["command"]).iter().map(text)).current_dir(text(&spec["workingDir"]));
            command
        } else {
            return;
        };
        if !keeps_running {
            run(command, "").await.expect_success();
            return;
        }
        let name = text(&spec["name"]);
        let process = Process::spawn(&mut command).named(format!("{name} of {}", self.name()));
        self.processes.push((name.to_owned(), process, files));
        let process = self.process(name);
        for probe in ["/startupProbe", "/livenessProbe", "/readinessProbe"] {
            if spec.pointer(probe).is_some() {
                process.eventually(&format!("passes {probe}"), async || self.passes(spec, probe).await).await;
            }
        }
    }

    pub(super) async fn report(&mut self, cluster: &Cluster, status: Value) {
        let (namespace, patch) = (text(&self.object["metadata"]["namespace"]), json!({ "status": status }).to_string());
        let args = ["patch", "pod", self.name(), "-n", namespace, "--subresource=status", "-o=json", "-p", &patch];
        self.object = cluster.kube.kubectl(&args, "").await.expect_success().json();
    }
}

impl Deref for RunningPod {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}
