//! The CA against a real Kubernetes API.

use std::fs;
use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use axum::extract::ConnectInfo;
use kube::config::{KubeConfigOptions, Kubeconfig};
use prometheus_client::registry::Registry;
use rbacd_identity::{Authority, CaMetrics, LabCa, SpiffeId, TlsHandshake, TlsPeer, TrustDomains};
use rbacd_ports::{Limits, Port};
use rbacd_testkit::{Ca, Client, Folder, Identity, Kube, Loopback, Request, eventually, in_time};
use serde_json::json;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

use super::{Readers, Signer, publish_trust_bundle, start_authority};

const HOME: &str = "istio-system";
const HOUR: Duration = Duration::from_hours(1);

/// All that the CA may do.
const PERMISSIONS: &str = "
apiVersion: v1
kind: List
items:
- apiVersion: rbac.authorization.k8s.io/v1
  kind: ClusterRole
  metadata: {name: ca}
  rules:
  - {apiGroups: [''], resources: [secrets], resourceNames: [cacerts, rbacd-ca], verbs: [list, watch]}
  - {apiGroups: [''], resources: [configmaps], resourceNames: [rbacd-root-cert], verbs: [list, watch, update]}
  - {apiGroups: [''], resources: [secrets, configmaps], verbs: [create]}
  - {apiGroups: [''], resources: [namespaces, pods], verbs: [list, watch]}
- apiVersion: rbac.authorization.k8s.io/v1
  kind: ClusterRoleBinding
  metadata: {name: ca}
  roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: ca}
  subjects: [{kind: ServiceAccount, name: rbacd, namespace: istio-system}]
";

struct Cluster {
    kube: Kube,
    account: crate::Cluster,
    domains: watch::Sender<TrustDomains>,
    metrics: CaMetrics,
}

impl Cluster {
    async fn start() -> Self {
        let kube = Kube::start().await;
        kube.create_service_account(HOME, "rbacd").await;
        kube.apply(PERMISSIONS).await;
        let kubeconfig = Kubeconfig::read_from(kube.kubeconfig_for(HOME, "rbacd").await).unwrap();
        let mut config = kube::Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await.unwrap();
        config.proxy_url = None;
        let domains = watch::Sender::new(TrustDomains { own: "cluster.local".into(), aliases: vec!["alias".into()] });
        Self { kube, account: crate::Cluster::of(config).unwrap(), domains, metrics: CaMetrics::default() }
    }

    async fn authority(&self, namespace: &str, metrics: CaMetrics) -> anyhow::Result<Authority> {
        let start = start_authority(
            &self.account,
            namespace,
            Signer::Own,
            self.domains.subscribe(),
            metrics,
            Default::default(),
        );
        in_time("the CA", start).await
    }

    /// With its metrics in `self.metrics`.
    async fn publishing_authority(&self) -> Authority {
        let authority = self.authority(HOME, self.metrics.clone()).await.unwrap();
        tokio::spawn(publish_trust_bundle(self.account.clone(), HOME.to_owned(), Readers::Mesh, authority.published()));
        authority
    }

    async fn kubectl(&self, line: &str) -> String {
        self.kube.kubectl(&line.split(' ').collect::<Vec<_>>(), "").await.expect_success().stdout
    }

    /// Waits until exactly these namespaces hold the ConfigMap, all with this bundle.
    async fn wait_published(&self, namespaces: &[&str], bundle: &str) {
        let wanted: Vec<_> = namespaces.iter().map(|namespace| json!([namespace, bundle])).collect();
        eventually("the bundle is published", async || {
            let maps = self.kubectl("get configmaps -A --field-selector=metadata.name=rbacd-root-cert -o json").await;
            let maps: serde_json::Value = serde_json::from_str(&maps).unwrap();
            let summary = |map: &serde_json::Value| json!([map["metadata"]["namespace"], map["data"]["root-cert.pem"]]);
            let found: Vec<_> = maps["items"].as_array().unwrap().iter().map(summary).collect();
            if found == wanted { Ok(()) } else { Err(found) }
        })
        .await;
    }

    async fn put_cacerts(&self, signer: &Path, roots: &str) {
        let data = json!({
            "ca-cert.pem": read(signer, "ca-cert.pem"), "ca-key.pem": read(signer, "ca-key.pem"), "root-cert.pem": roots,
        });
        let metadata = json!({"namespace": HOME, "name": "cacerts"});
        let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": data});
        self.kube.apply(&secret.to_string()).await;
    }
}

fn read(folder: &Path, name: &str) -> String {
    fs::read_to_string(folder.join(name)).unwrap()
}

fn issue(ca: &Folder, trust_domain: &str, ttl: Duration, trusting: &str) -> Identity {
    let (folder, id) = (Folder::new(), SpiffeId::new(trust_domain, "shop", "orders").unwrap());
    LabCa::open(ca.path(), trust_domain).unwrap().issue(&id, ttl, folder.path()).unwrap();
    let (cert_chain, key) = (read(folder.path(), "cert-chain.pem"), read(folder.path(), "key.pem"));
    Identity { cert_chain, key, root_cert: trusting.to_owned() }
}

fn new_root() -> (Folder, String) {
    let folder = Folder::new();
    assert!(LabCa::open(folder.path(), "cluster.local").unwrap().is_new());
    let root = read(folder.path(), "root-cert.pem");
    (folder, root)
}

async fn wait_metric(cluster: &Cluster, line: &str) {
    let mut registry = Registry::default();
    cluster.metrics.register(&mut registry);
    eventually(line, async || {
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &registry).unwrap();
        if text.lines().any(|found| found == line) { Ok(()) } else { Err(text) }
    })
    .await;
}

/// Answers with the caller's identity.
async fn serve(authority: &Authority) -> SocketAddr {
    let address = Loopback::unique().port(15012);
    let certificate = authority.serving_certificate(&[address.ip().to_string()]).unwrap();
    let port = Port::new(TcpListener::bind(address).await.unwrap(), Limits::HTTP, drop);
    let who =
        async |ConnectInfo(peer): ConnectInfo<TlsPeer>| peer.identity.map(|id| id.to_string()).unwrap_or_default();
    let tls = TlsHandshake::new(certificate).identifying_workloads();
    tokio::spawn(port.serve(tls, axum::Router::new().fallback(who), Default::default()));
    address
}

/// A cluster whose CA is an operator's, with that CA's folder and root.
async fn with_cacerts() -> (Cluster, Folder, String) {
    let (cluster, (ca, root)) = (Cluster::start().await, new_root());
    cluster.put_cacerts(ca.path(), &root).await;
    (cluster, ca, root)
}

fn client(identity: Identity) -> Client {
    Client::mtls(&identity).alpn(&["http/1.1"])
}

#[tokio::test]
async fn replicas_agree_on_one_root_until_the_operator_brings_one() {
    let cluster = Cluster::start().await;
    let replicas = futures::future::join_all([(); 4].map(|()| cluster.publishing_authority())).await;
    let own_root = replicas[0].trust_bundle().borrow().clone();
    assert!(replicas.iter().all(|replica| *replica.trust_bundle().borrow() == own_root));
    cluster.wait_published(&[HOME], &own_root).await;

    let (operators, operators_root) = new_root();
    cluster.put_cacerts(operators.path(), &operators_root).await;
    cluster.wait_published(&[HOME], &operators_root).await;
}

#[tokio::test]
async fn neither_a_broken_secret_nor_its_replacement_changes_the_root() {
    let cluster = Cluster::start().await;
    let mut bundle = cluster.publishing_authority().await.trust_bundle();
    let (own_root, (operators, operators_root)) = (bundle.borrow().clone(), new_root());
    cluster.put_cacerts(operators.path(), &operators_root).await;
    in_time("the operator's root", bundle.wait_for(|pem| *pem == operators_root)).await.unwrap();
    cluster.put_cacerts(operators.path(), &own_root).await;
    wait_metric(&cluster, "ca_secret_usable 0").await;
    cluster.kubectl("delete secret cacerts -n istio-system").await;
    cluster.put_cacerts(operators.path(), &operators_root).await;
    wait_metric(&cluster, "ca_secret_usable 1").await;
    assert!(!bundle.has_changed().unwrap());
}

#[tokio::test]
async fn a_removed_alias_ends_its_connections_and_no_others() {
    let (cluster, ca, root) = with_cacerts().await;
    let address = serve(&cluster.authority(HOME, CaMetrics::default()).await.unwrap()).await;
    let client = |domain| client(issue(&ca, domain, HOUR, &root));
    let (mut of_alias, mut own) = (client("alias").http1(address).await, client("cluster.local").http1(address).await);
    assert_eq!(of_alias.get("/").await.status(), Some(200));

    cluster.domains.send_modify(|domains| domains.aliases = vec!["added".into()]);
    assert_eq!(of_alias.get("/").await.status(), None);
    assert_eq!(client("alias").get(address, "/").await.status(), None);
    assert_eq!(client("added").get(address, "/").await.status(), Some(200));
    assert_eq!(own.get("/").await.status(), Some(200));
}

#[tokio::test]
async fn an_unreadable_secret_is_left_alone() {
    let cluster = Cluster::start().await;
    cluster.kubectl("create secret generic rbacd-ca -n default --from-literal=format=2").await;
    let before = cluster.kubectl("get secret rbacd-ca -n default -o json").await;
    let error =
        format!("{:#}", cluster.authority("default", CaMetrics::default()).await.err().expect("a refusal to start"));
    assert!(error.starts_with("cannot use the CA in Secret default/rbacd-ca: its `format` is not 1"), "{error}");
    assert_eq!(cluster.kubectl("get secret rbacd-ca -n default -o json").await, before);
}

#[tokio::test]
async fn the_bundle_goes_where_it_is_needed_and_follows_the_root() {
    let (cluster, _, root) = &with_cacerts().await;
    cluster.publishing_authority().await;
    cluster.wait_published(&[HOME], root).await;
    let namespace =
        |name, labels| json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}});
    let items = [
        namespace("disabled", json!({"istio-injection": "disabled"})),
        namespace("labelled", json!({"istio-injection": "enabled"})),
        namespace("revised", json!({"istio.io/rev": "default"})),
    ];
    cluster.kube.apply(&json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string()).await;
    cluster.kube.create_service_account("with-pod", "default").await;
    cluster.kubectl("run app -n with-pod --image=app --annotations=sidecar.istio.io/status=injected").await;
    let namespaces = [HOME, "labelled", "revised", "with-pod"];
    cluster.wait_published(&namespaces, root).await;

    cluster.kubectl("delete configmap rbacd-root-cert -n labelled").await;
    cluster.kubectl(r#"patch configmap rbacd-root-cert -n revised -p {"data":{"root-cert.pem":"edited"}}"#).await;
    cluster.wait_published(&namespaces, root).await;

    let (next, next_root) = new_root();
    cluster.put_cacerts(next.path(), &next_root).await;
    cluster.wait_published(&namespaces, &next_root).await;
}

#[tokio::test]
async fn only_workloads_of_the_mesh_are_identified() {
    let (cluster, ca, root) = &with_cacerts().await;
    let address = serve(&cluster.publishing_authority().await).await;
    let _never_speaks = TcpStream::connect(address).await.unwrap();
    let of_alias = client(issue(ca, "alias", HOUR, root));
    assert_eq!(of_alias.get(address, "/").await.body(), "spiffe://alias/ns/shop/sa/orders");

    let foreign = Identity { root_cert: root.to_owned(), ..Ca::new().issue("cluster.local/ns/shop/sa/orders") };
    for stranger in [foreign, issue(ca, "other", HOUR, root)] {
        assert_eq!(client(stranger).get(address, "/").await.status(), None);
    }
    wait_metric(cluster, r#"identity_refusals_total{reason="foreign_certificate"} 2"#).await;
}

#[tokio::test]
async fn connections_last_as_long_as_trust() {
    let (cluster, ca, root) = &with_cacerts().await;
    let address = serve(&cluster.publishing_authority().await).await;
    let of_alias = client(issue(ca, "alias", HOUR, root));
    let (get, brief) = (Request::get("/"), client(issue(ca, "cluster.local", Duration::from_secs(8), root)));
    let (mut expiring, mut lasting) = (brief.http1(address).await, of_alias.http1(address).await);
    assert_eq!(expiring.send(&get).await.status(), Some(200));
    eventually("the connection ends with its certificate", async || expiring.send(&get).await.status().is_none()).await;
    eventually("a new one is refused", async || brief.get(address, "/").await.status().is_none()).await;
    assert_eq!(lasting.send(&get).await.status(), Some(200));

    let (next, next_root) = new_root();
    let of_next = client(issue(&next, "cluster.local", HOUR, &next_root));
    cluster.put_cacerts(next.path(), &format!("{root}{next_root}")).await;
    eventually("rbacd serves under the next root", async || of_next.get(address, "/").await.status() == Some(200))
        .await;
    assert_eq!(lasting.send(&get).await.status(), Some(200));
    cluster.put_cacerts(next.path(), &next_root).await;
    eventually("the connection ends with its root", async || lasting.send(&get).await.status().is_none()).await;
}
