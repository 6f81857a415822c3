//! What istiod does in a cluster, as far as rbacd can tell: its objects, its CA, its injection and its configuration.

use std::fs;
use std::process::Command;
use std::rc::Rc;

use futures::future::join_all;
use serde_json::{Value, json};

use super::ca::{self, NAMESPACE, PORT};
use super::config::{Filters, World};
use super::proxy::{Proxy, is_gateway};
use crate::cluster::{Cluster, items, text};
use crate::tools::workspace;
use crate::{Folder, OpensslCa, run};

/// Those that rbacd's own CRDs lack: the group, the kind and the plural.
const KINDS: [(&str, &str, &str); 4] = [
    ("telemetry.istio.io", "Telemetry", "telemetries"),
    ("networking.istio.io", "DestinationRule", "destinationrules"),
    ("networking.istio.io", "VirtualService", "virtualservices"),
    ("networking.istio.io", "Gateway", "gateways"),
];

pub async fn install(cluster: &Cluster) {
    let crds = Folder::new();
    crds.write("security.yaml", fs::read(workspace().join("deploy/crds.yaml")).expect("the chart's CRDs"));
    for (group, kind, plural) in KINDS {
        let schema = json!({ "openAPIV3Schema": { "type": "object", "x-kubernetes-preserve-unknown-fields": true } });
        let versions = json!([{ "name": "v1", "served": true, "storage": true, "schema": schema }]);
        let crd = json!({
            "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
            "metadata": { "name": format!("{plural}.{group}") },
            "spec": { "group": group, "names": { "kind": kind, "plural": plural }, "scope": "Namespaced", "versions": versions },
        });
        crds.write(&format!("{plural}.json"), crd.to_string());
    }
    cluster.kube.install_crds(crds.path()).await;

    let ca = OpensslCa::root_with("-newkey rsa:2048 -subj /O=cluster.local");
    let mut secret = ca.secret(NAMESPACE, None);
    secret["metadata"]["name"] = "istio-ca-secret".into();
    // As older releases leave them.
    for empty in ["cert-chain.pem", "root-cert.pem"] {
        secret["stringData"][empty] = "".into();
    }
    let service = json!({
        "apiVersion": "v1", "kind": "Service", "metadata": { "namespace": NAMESPACE, "name": "istiod" },
        "spec": { "selector": { "app": "istiod" }, "ports": [{ "name": "tls", "port": PORT }] },
    });
    let injector = json!({
        "apiVersion": "admissionregistration.k8s.io/v1", "kind": "MutatingWebhookConfiguration",
        "metadata": { "name": "istio-sidecar-injector", "labels": { "app": "sidecar-injector", "istio.io/rev": "default" } },
    });
    let mesh = config_map("istio", "mesh", &json!({ "rootNamespace": NAMESPACE }).to_string());
    let objects =
        [secret, service, injector, mesh, config_map("istio-ca-root-cert", "root-cert.pem", &ca.certificate())];
    cluster.kube.apply(&json!({ "apiVersion": "v1", "kind": "List", "items": objects }).to_string()).await;
    ca::serve(ca);
}

fn config_map(name: &str, key: &str, content: &str) -> Value {
    let metadata = json!({ "namespace": NAMESPACE, "name": name });
    json!({ "apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": { key: content } })
}

async fn mesh_config(cluster: &Cluster) -> Value {
    let map = cluster.kube.get(&["configmap/istio", "-n", NAMESPACE]).await;
    serde_json::from_str(text(&map["data"]["mesh"])).expect("the stand-in's MeshConfig is JSON")
}

pub async fn upgrade(cluster: &Cluster, values: &Value) {
    let mut mesh = mesh_config(cluster).await;
    for (key, value) in values["meshConfig"].as_object().expect("values for the MeshConfig") {
        mesh[key] = value.clone();
    }
    cluster.kube.apply(&config_map("istio", "mesh", &mesh.to_string()).to_string()).await;
}

/// Leaves the marks of Istio's injection, if the namespace asks for it.
pub async fn inject(cluster: &Cluster, mut pod: Value) -> Value {
    let namespace = cluster.kube.get(&["namespace", text(&pod["metadata"]["namespace"])]).await;
    if namespace["metadata"]["labels"]["istio-injection"] != "enabled" {
        return pod;
    }
    if !is_gateway(&pod) {
        pod["spec"]["initContainers"] =
            json!([{ "name": "istio-proxy", "image": "proxyv2", "restartPolicy": "Always" }]);
        pod["metadata"]["labels"]["security.istio.io/tlsMode"] = "istio".into();
    }
    pod["spec"]["volumes"] = json!([{ "name": "istio-envoy", "emptyDir": {} }]);
    let status = json!({ "volumes": ["istio-envoy"], "revision": "default" });
    pod["metadata"]["annotations"]["sidecar.istio.io/status"] = status.to_string().into();
    pod
}

pub async fn bootstrap(cluster: &Cluster, proxy: &Proxy) -> Value {
    write(cluster, &read_world(cluster).await, proxy).await;
    let file = |name| json!({ "path_config_source": { "path": proxy.files.path().join(name) } });
    json!({ "dynamic_resources": { "cds_config": file("cds.json"), "lds_config": file("lds.json") } })
}

/// Returns once every proxy has loaded what the cluster now holds.
pub async fn configure(cluster: &Cluster, proxies: &[Rc<Proxy>]) {
    let world = read_world(cluster).await;
    let configure = proxies.iter().map(async |proxy| {
        let version = write(cluster, &world, proxy).await;
        proxy.await_admin("stats?filter=version_text", |stats| stats.matches(&version).count() == 2).await;
    });
    join_all(configure).await;
}

async fn read_world(cluster: &Cluster) -> World {
    let kinds = "services,pods,telemetries,destinationrules,virtualservices";
    let objects = items(&cluster.kube.get(&[kinds, "-A"]).await["items"]).to_vec();
    World { mesh: mesh_config(cluster).await, objects }
}

/// Returns the version.
async fn write(cluster: &Cluster, world: &World, proxy: &Proxy) -> String {
    // Without a port, these are the filters that Istio builds.
    let render = async |protocol| {
        let own = &proxy.pod["metadata"];
        let workload = format!("--workload={}/{}", text(&own["namespace"]), text(&own["name"]));
        let mut command = Command::new(&cluster.rbacd);
        command.env_clear().env("KUBECONFIG", cluster.kube.kubeconfig());
        command.args(["render", "--kube", &workload, "--protocol", protocol, "-o=json"]);
        items(&run(command, "").await.expect_success().json()).to_vec()
    };
    let (http, tcp) =
        if is_gateway(&proxy.pod) { Default::default() } else { tokio::join!(render("http"), render("tcp")) };
    let version = format!("{:016x}", rand::random::<u64>());
    for (name, kind, mut resources) in [
        ("cds.json", "cluster.v3.Cluster", world.clusters(proxy.files.path())),
        ("lds.json", "listener.v3.Listener", world.listeners(&proxy.pod, proxy.files.path(), &Filters { http, tcp })),
    ] {
        resources.iter_mut().for_each(|it| it["@type"] = format!("type.googleapis.com/envoy.config.{kind}").into());
        proxy.files.write(name, json!({ "version_info": version, "resources": resources }).to_string());
    }
    version
}
