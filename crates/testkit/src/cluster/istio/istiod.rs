//! A real istiod, installed from Istio's own charts. It runs on the node of the test's network namespace.

use std::env;
use std::net::SocketAddr;
use std::process::Command;

use serde_json::{Value, json};

use super::ca::{ADDRESS, NAMESPACE};
use super::config::static_cluster;
use super::proxy::Proxy;
use super::secrets;
use crate::cluster::Cluster;
use crate::{Folder, Process};

pub struct Istiod {
    pub process: Process,
    chart: String,
    files: Folder,
}

impl Istiod {
    /// `None` without `$ISTIOD`.
    pub async fn install(cluster: &Cluster) -> Option<Self> {
        let program = env::var_os("ISTIOD").filter(|program| !program.is_empty())?;
        let charts =
            env::var("ISTIO_CHARTS").expect("$ISTIO_CHARTS names the folder manifests/charts of Istio's source");
        let (base, chart) = (format!("{charts}/base"), format!("{charts}/istio-control/istio-discovery"));
        let (kube, files) = (&cluster.kube, Folder::new());
        kube.helm(&["install", "istio-base", &base, "-n", NAMESPACE]).await.expect_success();
        // This and the two variables leave out the filters named `istio.*`, which stock Envoy lacks.
        kube.helm(&["install", "istiod", &chart, "-n", NAMESPACE, "--set=telemetry.enabled=false"])
            .await
            .expect_success();
        let mut command = Command::new(program);
        command.env_clear().envs([("PILOT_ENABLE_METADATA_EXCHANGE", "false"), ("PILOT_ENABLE_ALPN_FILTER", "false")]);
        command.envs([("POD_NAMESPACE", NAMESPACE), ("POD_NAME", "istiod"), ("REVISION", "default")]);
        command.envs([("CLUSTER_ID", "Kubernetes"), ("ENABLE_NATIVE_SIDECARS", "true")]);
        command.current_dir(files.path()).args(["discovery", "--kubeconfig"]).arg(kube.kubeconfig());
        Some(Self { process: Process::spawn(&mut command), chart, files })
    }

    pub async fn await_injection(&self, cluster: &Cluster) {
        let metadata =
            json!({ "namespace": NAMESPACE, "name": "trial", "labels": { "sidecar.istio.io/inject": "true" } });
        let spec = json!({ "containers": [{ "name": "app", "image": "app" }] });
        let pod = json!({ "apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec });
        let inject = async || {
            let admitted = cluster.admit(&pod).await;
            if admitted.stdout.contains("istio-envoy") { Ok(()) } else { Err(admitted.stderr) }
        };
        self.process.eventually("injects", inject).await;
    }

    pub async fn upgrade(&self, cluster: &Cluster, values: &Value) {
        let file = format!("--values={}", self.files.write("values.json", values.to_string()).display());
        // istiod has changed the failure policy of its own webhook.
        let upgrade = ["upgrade", "istiod", &self.chart, "-n", NAMESPACE, "--reuse-values", "--force-conflicts", &file];
        cluster.kube.helm(&upgrade).await.expect_success();
    }
}

pub async fn bootstrap(proxy: &mut Proxy) -> Value {
    let secrets = secrets::serve((ADDRESS, 0).into(), proxy.identity.clone()).await;
    let clusters = [("xds-grpc", SocketAddr::from((ADDRESS, 15010))), ("sds-grpc", secrets.addr)];
    proxy.secrets = Some(secrets);
    let ads = json!({ "ads": {}, "initial_fetch_timeout": "0s" });
    let server =
        json!({ "api_type": "DELTA_GRPC", "grpc_services": [{ "envoy_grpc": { "cluster_name": "xds-grpc" } }] });
    json!({
        "dynamic_resources": { "ads_config": server, "cds_config": ads, "lds_config": ads },
        "static_resources": { "clusters": clusters.map(|(name, address)| static_cluster(name, &[address], true)) },
    })
}
