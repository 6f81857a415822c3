//! A stock Envoy in the place of a Pod's `istio-proxy`.

use std::fs;
use std::net::Ipv4Addr;
use std::process::Command;

use serde_json::{Value, json};

use super::ca::{self, AUDIENCE, NAMESPACE};
use crate::apps::listener::Listener;
use crate::cluster::network::curl;
use crate::cluster::{Cluster, RunningPod, text};
use crate::static_config::socket;
use crate::{Folder, Identity, Process, Tool, eventually, run};

pub struct Proxy {
    pub pod: Value,
    pub identity: Identity,
    /// Holds the identity's files too.
    pub files: Folder,
    pub secrets: Option<Listener>,
    envoy: Option<Process>,
}

pub fn is_gateway(pod: &Value) -> bool {
    pod["metadata"]["annotations"]["inject.istio.io/templates"] == "gateway"
}

impl Proxy {
    /// Gets its certificate, for an RSA key as Istio makes them, and captures the Pod's traffic.
    pub async fn prepare(cluster: &Cluster, pod: &RunningPod) -> Self {
        let (files, kube, object) = (Folder::new(), &cluster.kube, &pod.object);
        let published = ["get", "configmap/istio-ca-root-cert", "-n", NAMESPACE, "-o=json"];
        let published = eventually("Istio's root is published", async || {
            Some(kube.kubectl(&published, "").await).filter(|it| it.succeeded())
        });
        let root_cert = text(&published.await.json()["data"]["root-cert.pem"]).to_owned();
        let (account, namespace) =
            (text(&object["spec"]["serviceAccountName"]), text(&object["metadata"]["namespace"]));
        let token = ["create", "token", account, "-n", namespace, "--audience", AUDIENCE];
        let token = kube.kubectl(&token, "").await.expect_success().stdout;
        let mut openssl = Command::new("openssl");
        openssl
            .current_dir(files.path())
            .args("req -new -newkey rsa:2048 -nodes -subj /O=test -keyout key.pem".split(' '));
        let cert_chain = ca::request(&run(openssl, "").await.expect_success().stdout, token.trim(), &root_cert).await;
        let key = fs::read_to_string(files.path().join("key.pem")).expect("the key that OpenSSL wrote");
        let identity = Identity { cert_chain, key, root_cert };
        identity.write_to(&files);
        if !is_gateway(object) {
            let mut capture = pod.command(&cluster.rbacd);
            capture.args(["capture", "--exclude-inbound-port=15020", "--exclude-inbound-port=15090"]);
            run(capture, "").await.expect_success();
        }
        Self { pod: object.clone(), identity, files, secrets: None, envoy: None }
    }

    pub async fn start(&mut self, pod: &RunningPod, mut bootstrap: Value) {
        let (own, ip) = (&self.pod["metadata"], pod.ip);
        let (role, namespace) = (if is_gateway(&self.pod) { "router" } else { "sidecar" }, text(&own["namespace"]));
        let metadata = json!({
            "NAMESPACE": namespace, "LABELS": own["labels"], "INSTANCE_IPS": ip, "CLUSTER_ID": "Kubernetes",
            "SERVICE_ACCOUNT": self.pod["spec"]["serviceAccountName"], "ISTIO_VERSION": "1.32.0",
        });
        let id = format!("{role}~{ip}~{}.{namespace}~{namespace}.svc.cluster.local", pod.name());
        bootstrap["node"] = json!({ "id": id, "cluster": namespace, "metadata": metadata });
        bootstrap["admin"] = json!({ "address": socket((Ipv4Addr::LOCALHOST, 15000).into()) });
        let limits = json!({ "name": "istio", "static_layer": { "re2.max_program_size.error_level": 32768 } });
        bootstrap["layered_runtime"] = json!({ "layers": [limits] });
        // Capture lets this user pass. Its files are root's.
        let mut envoy = pod.command("setpriv");
        envoy.args([
            "--reuid=1337",
            "--regid=1337",
            "--clear-groups",
            "--inh-caps=+dac_override",
            "--ambient-caps=+dac_override",
        ]);
        envoy.arg(Tool::Envoy.path()).args(["--concurrency", "1", "--disable-hot-restart", "-l", "warn", "-c"]);
        envoy.arg(self.files.write("bootstrap.json", bootstrap.to_string()));
        self.envoy = Some(Process::spawn(&mut envoy).named(format!("Istio's proxy of {}", pod.name())));
        self.await_admin("ready", |state| state.trim() == "LIVE").await;
    }

    pub async fn await_endpoint(&self, address: Ipv4Addr, is_wanted: bool) {
        let is_listed = |line: &str| {
            line.starts_with("outbound|") && line.contains(&format!("::{address}:")) && line.ends_with("::healthy")
        };
        self.await_admin("clusters", |clusters| clusters.lines().any(is_listed) == is_wanted).await;
    }

    pub async fn await_admin(&self, path: &str, is_right: impl Fn(&str) -> bool) {
        let (envoy, url) = (self.envoy.as_ref().expect("a started proxy"), format!("http://127.0.0.1:15000/{path}"));
        let ask = async || {
            let mut command = Command::new("nsenter");
            command.args([&format!("--net=/proc/{}/ns/net", envoy.pid()), "curl"]);
            let answer = curl(command, &[&url]).await.1;
            if is_right(&answer) { Ok(()) } else { Err(answer) }
        };
        envoy.eventually(&format!("has the right /{path}"), ask).await;
    }
}
