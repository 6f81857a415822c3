//! The source on a real API server.

use std::path::{Path, PathBuf};

use futures::{StreamExt, stream};
use kube::config::{Config, KubeConfigOptions, Kubeconfig};
use rbacd_policy::{Action, Name};
use rbacd_sources::{
    Source,
    SourceState::{Healthy, Invalid, Unreachable},
};
use rbacd_testkit::{Folder, Kube, Pod, eventually};
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::crds::shipped;
use crate::{
    Cluster, ClusterWatch, KubeOptions, Search, read_cluster,
    recorder::{Recorder, health_becomes, policy, summary},
};

const POLICIES: &str = "/apis/security.istio.io/v1beta1/namespaces/shop/authorizationpolicies";
const STRICT: &str = "apiVersion: security.istio.io/v1
kind: PeerAuthentication
metadata: {name: strict, namespace: shop}
spec: {mtls: {mode: STRICT}}";
const MACHINE: &str = "apiVersion: networking.istio.io/v1alpha3
kind: WorkloadEntry
metadata: {name: machine, namespace: shop}
spec: {address: 10.0.0.1, labels: {app: legacy}}";

async fn client(kubeconfig: &Path) -> Cluster {
    let kubeconfig = Kubeconfig::read_from(kubeconfig).unwrap();
    Cluster::of(Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await.unwrap()).unwrap()
}

fn options(mesh_config: Option<PathBuf>) -> KubeOptions {
    KubeOptions { mesh_config, mesh_config_map: None, ambient: false }
}

struct Watched {
    kube: Kube,
    admin: Cluster,
    /// Has only the permissions that `grant` gives.
    account: Cluster,
    source: ClusterWatch,
    seen: Recorder,
}

async fn install(kube: &Kube, crds: &[Value]) {
    let list = json!({"apiVersion": "v1", "kind": "List", "items": crds});
    kube.install_crds(Folder::new().write("crds.json", list.to_string())).await;
}

#[tokio::test]
async fn only_a_config_map_that_was_not_named_may_be_absent_at_the_start() {
    let kube = Kube::start().await;
    install(&kube, &shipped()).await;
    let (admin, seen) = (client(kube.kubeconfig()).await, Recorder::default());
    assert!(!read_cluster(&admin, &options(None)).await.unwrap().has_errors());
    let unnamed = ClusterWatch::start(&admin, options(None), Recorder::default().sink(), Default::default());
    health_becomes(&unnamed.unwrap(), Healthy, "").await;

    let named = KubeOptions { mesh_config: None, mesh_config_map: Some(Name::new("default", "mesh")), ambient: false };
    assert!(read_cluster(&admin, &named).await.unwrap().has_errors());
    let source = ClusterWatch::start(&admin, named, seen.sink(), CancellationToken::new()).unwrap();
    health_becomes(&source, Invalid, "ConfigMap default/mesh: it does not exist").await;
    assert!(seen.states().is_empty());
    let create = ["create", "configmap", "mesh", "-n", "default", "--from-literal=mesh=rootNamespace: root"];
    kube.kubectl(&create, "").await.expect_success();
    health_becomes(&source, Healthy, "").await;
    assert_eq!(seen.states()[0].mesh().root_namespace, "root");
}

#[tokio::test]
async fn a_crd_from_before_v1_is_not_taken_for_a_kind_without_objects() {
    let kube = Kube::start().await;
    let mut crds = shipped();
    let old = crds.iter_mut().find(|crd| crd["spec"]["names"]["kind"] == "PeerAuthentication").unwrap();
    old["spec"]["versions"][0]["served"] = false.into();
    install(&kube, &crds).await;
    let (admin, seen) = (client(kube.kubeconfig()).await, Recorder::default());
    let source = ClusterWatch::start(&admin, options(None), seen.sink(), CancellationToken::new()).unwrap();
    health_becomes(&source, Invalid, "peerauthentications.security.istio.io does not serve v1").await;
    assert!(seen.states().is_empty());
}

impl Watched {
    /// A source that has no permission yet, on a cluster with one Pod and no CRD.
    async fn start() -> Self {
        let kube = Kube::start().await;
        kube.create_service_account("istio-system", "rbacd").await;
        kube.create_pod(&Pod::new("shop", "orders").label("app", "orders")).await;
        let admin = client(kube.kubeconfig()).await;
        let account = client(&kube.kubeconfig_for("istio-system", "rbacd").await).await;
        let seen = Recorder::default();
        let source = ClusterWatch::start(&account, options(None), seen.sink(), CancellationToken::new()).unwrap();
        Self { kube, admin, account, source, seen }
    }

    /// Healthy, with policy `a` and the trust domain `one.example`.
    async fn loaded(crds: &[Value]) -> Self {
        let watched = Self::start().await;
        install(&watched.kube, crds).await;
        watched.kube.apply(&policy("a", 1)).await;
        watched.set_mesh("mesh", "trustDomain: one.example").await;
        watched.grant(&["list", "watch"], "").await;
        health_becomes(&watched.source, Healthy, "").await;
        watched
    }

    async fn grant(&self, verbs: &[&str], without: &str) {
        let rule = |group: &str, resources: &str| {
            let resources: Vec<_> = resources.split(' ').filter(|resource| *resource != without).collect();
            json!({"apiGroups": [group], "resources": resources, "verbs": verbs})
        };
        let mut mesh = rule("", "configmaps");
        mesh["resourceNames"] = json!([if without == "istio" { "another" } else { "istio" }]);
        let security = rule("security.istio.io", "authorizationpolicies peerauthentications requestauthentications");
        let networking = rule("networking.istio.io", "workloadentries serviceentries");
        let mut rules = vec![security, networking, rule("", "pods services"), mesh];
        rules.extend((without != "endpointslices").then(|| rule("discovery.k8s.io", "endpointslices")));
        let (api_version, metadata) = ("rbac.authorization.k8s.io/v1", json!({"name": "rbacd"}));
        let role = json!({"apiVersion": api_version, "kind": "ClusterRole", "metadata": metadata, "rules": rules});
        let binding = json!({
            "apiVersion": api_version, "kind": "ClusterRoleBinding", "metadata": metadata,
            "roleRef": {"kind": "ClusterRole", "name": "rbacd"},
            "subjects": [{"kind": "ServiceAccount", "namespace": "istio-system", "name": "rbacd"}],
        });
        self.kube.apply(&format!("{role}\n{binding}")).await;
    }

    async fn set_mesh(&self, key: &str, text: &str) {
        let metadata = json!({"namespace": "istio-system", "name": "istio"});
        let map = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {key: text}});
        self.kube.apply(&map.to_string()).await;
    }

    /// Unlike kubectl, this returns so soon after the write that a watch may still be behind.
    async fn send(&self, method: &str, path: &str, body: Value) {
        let request = http::Request::builder().method(method).uri(path).header("content-type", "application/json");
        self.admin.client.request_text(request.body(body.to_string().into_bytes()).unwrap()).await.unwrap();
    }

    async fn create_policy(&self, name: &str, spec: Value) {
        let (api_version, metadata) = ("security.istio.io/v1beta1", json!({"name": name}));
        let body =
            json!({"apiVersion": api_version, "kind": "AuthorizationPolicy", "metadata": metadata, "spec": spec});
        self.send("POST", POLICIES, body).await;
    }

    async fn delete_policy(&self, name: &str) {
        self.send("DELETE", &format!("{POLICIES}/{name}"), json!({})).await;
    }

    async fn caught_up(&self) -> rbacd_policy::Catalog {
        self.source.catch_up(&[]).await.unwrap();
        self.seen.catalog()
    }
}

#[tokio::test]
async fn nothing_loads_until_all_can_be_read() {
    let watched = Watched::start().await;
    health_becomes(&watched.source, Invalid, "no permission to list pods").await;
    watched.grant(&["list"], "").await;
    health_becomes(&watched.source, Invalid, "no permission to watch pods").await;
    health_becomes(&watched.source, Invalid, "the CRD authorizationpolicies.security.istio.io is not").await;
    let refusal = read_cluster(&watched.account, &options(None)).await.unwrap_err().to_string();
    assert!(refusal.contains("the CRD authorizationpolicies"), "{refusal}");

    install(&watched.kube, &shipped()[..1]).await;
    watched.kube.apply(&policy("a", 1).replace("/v1", "/v1beta1")).await;
    watched.set_mesh("mesh", "trustDomain: [").await;
    watched.grant(&["list", "watch"], "istio").await;
    health_becomes(&watched.source, Invalid, "no permission to list configmaps (istio-system/istio)").await;
    watched.grant(&["list", "watch"], "").await;
    health_becomes(&watched.source, Invalid, "ConfigMap istio-system/istio").await;
    assert!(watched.source.catch_up(&[]).await.is_err());
    assert!(watched.seen.states().is_empty());

    watched.set_mesh("mesh", "trustDomain: one.example").await;
    let health = health_becomes(&watched.source, Healthy, "").await;
    assert_eq!(health.diagnostics.iter().map(|found| found.code.as_str()).collect::<Vec<_>>(), ["missing-crd"; 4]);
    let first = &watched.seen.states()[0];
    assert_eq!((summary(first).as_str(), first.mesh().trust_domain.as_str()), ("a=1", "one.example"));
    assert_eq!(first.workload(&Name::new("shop", "orders")).unwrap().labels["app"], "orders");
    assert!(first.service(&Name::new("default", "kubernetes")).is_some());
}

#[tokio::test]
async fn catch_up_sees_each_write_and_deletion() {
    let watched = Watched::loaded(&shipped()).await;
    for namespaces in [vec![], vec!["shop".to_owned(), "absent".to_owned()]].iter().cycle().take(10) {
        watched.create_policy("brief", json!({})).await;
        watched.source.catch_up(namespaces).await.unwrap();
        assert_eq!(summary(&watched.seen.catalog()), "a=1 brief=");
        watched.delete_policy("brief").await;
        watched.source.catch_up(namespaces).await.unwrap();
        assert_eq!(summary(&watched.seen.catalog()), "a=1");
    }
    assert!(watched.source.catch_up(&["../..".to_owned()]).await.unwrap_err().to_string().contains("not the name of"));

    // None of these changes a generation.
    watched.kube.apply(&policy("a", 2).replace("/v1", "/v1beta1")).await;
    watched.kube.kubectl(&["annotate", "ap/a", "-n", "shop", "istio.io/dry-run=true"], "").await.expect_success();
    watched.kube.create_pod(&Pod::new("shop", "orders").label("app", "changed")).await;
    let catalog = watched.caught_up().await;
    assert_eq!(summary(&catalog), "a=2");
    assert_eq!(catalog.policies().next().unwrap().meta.annotations["istio.io/dry-run"], "true");
    assert_eq!(catalog.workload(&Name::new("shop", "orders")).unwrap().labels["app"], "changed");
}

#[tokio::test]
async fn an_unreadable_object_fails_closed_and_stops_no_other() {
    let watched = Watched::loaded(&shipped()).await;
    let too_deep = (0..200).fold(json!(1), |inner, _| json!([inner]));
    watched.create_policy("deep", json!({"rules": [{}], "extra": too_deep})).await;
    watched.create_policy("misspelt", json!({"rules": [{"form": []}]})).await;
    watched.create_policy("sound", json!({})).await;
    let listed = read_cluster(&watched.account, &options(None)).await.unwrap();
    assert!(listed.has_errors());
    for catalog in [watched.caught_up().await, listed.catalog("")] {
        let validity: Vec<_> = catalog.policies().map(|policy| policy.meta.is_valid()).collect();
        assert_eq!(validity, [true, false, false, true]);
        assert_eq!(catalog.policy(&Name::new("shop", "deep")).unwrap().action, Action::Deny);
    }
    let about: Vec<_> = watched.source.health().diagnostics.into_iter().filter_map(|found| found.object).collect();
    assert!(about.contains(&"AuthorizationPolicy shop/misspelt".to_owned()), "{about:?}");
}

#[tokio::test]
async fn crds_that_come_later_are_picked_up() {
    let watched = Watched::loaded(&shipped()[..1]).await;
    install(&watched.kube, &shipped()).await;
    watched.kube.apply(STRICT).await;
    watched
        .kube
        .apply(
            "apiVersion: security.istio.io/v1\nkind: RequestAuthentication\nmetadata: {name: tokens, namespace: shop}
spec: {jwtRules: [{issuer: 'https://issuer.example'}]}",
        )
        .await;
    watched.kube.apply(MACHINE).await;
    let catalog = watched.caught_up().await;
    assert_eq!((catalog.peer_authentications().count(), catalog.key_sources().len()), (1, 1));
    assert_eq!(catalog.workload(&Name::new("shop", "machine")).unwrap().labels["app"], "legacy");
    assert_eq!(watched.source.health().diagnostics, []);
}

#[tokio::test]
async fn the_mesh_configuration_is_never_guessed() {
    let watched = Watched::loaded(&shipped()).await;
    for (key, text, cause) in
        [("mesh", "trustDomain: 1", "trustDomain"), ("mesh", "", "is empty"), ("mseh", "{}", "no key `mesh`")]
    {
        watched.set_mesh(key, text).await;
        let refusal = watched.source.catch_up(&[]).await.unwrap_err().to_string();
        assert!(refusal.contains(cause), "{refusal}");
    }
    watched.kube.apply(&policy("a", 3)).await;
    watched.seen.reaches("a=3").await;
    assert_eq!(watched.seen.catalog().mesh().trust_domain, "one.example");
    watched.kube.kubectl(&["delete", "configmap/istio", "-n", "istio-system"], "").await.expect_success();
    assert!(
        watched.source.catch_up(&[]).await.unwrap_err().to_string().contains("istio-system/istio: it does not exist")
    );
    assert_eq!(watched.source.health().state, Invalid);
    assert!(watched.seen.states().iter().all(|state| state.mesh().trust_domain == "one.example"));
    watched.set_mesh("mesh", "trustDomain: two.example").await;
    assert_eq!(watched.caught_up().await.mesh().trust_domain, "two.example");
}

#[tokio::test]
async fn a_mesh_configuration_file_wins_and_long_lists_are_whole() {
    let watched = Watched::loaded(&shipped()).await;
    let create = async |number| {
        let spec = json!({"containers": [{"name": "app", "image": "app"}]});
        let pod = json!({"metadata": {"name": format!("pod-{number}")}, "spec": spec});
        watched.send("POST", "/api/v1/namespaces/shop/pods", pod).await;
    };
    stream::iter(0..510).for_each_concurrent(8, create).await;
    assert_eq!(watched.caught_up().await.workloads().count(), 511);

    let (folder, seen, stop) = (Folder::new(), Recorder::default(), CancellationToken::new());
    let options = options(Some(folder.write("mesh.yaml", "trustDomain: file.example")));
    let source = ClusterWatch::start(&watched.account, options, seen.sink(), stop.clone()).unwrap();
    health_becomes(&source, Healthy, "").await;
    let first = &seen.states()[0];
    assert_eq!((first.workloads().count(), first.mesh().trust_domain.as_str()), (511, "file.example"));
    folder.write("mesh.yaml", "trustDomain: edited.example");
    // Spawned, as a request handler would.
    let spawned = source.clone();
    tokio::spawn(async move { spawned.catch_up(&[]).await }).await.unwrap().unwrap();
    assert_eq!(seen.catalog().mesh().trust_domain, "edited.example");
    folder.write("mesh.yaml", "{");
    health_becomes(&source, Invalid, "mesh.yaml").await;
    stop.cancel();
}

#[tokio::test]
async fn outages_and_lost_permissions_keep_the_last_state() {
    let mut watched = Watched::loaded(&shipped()).await;
    watched.kube.apply(STRICT).await;
    watched.caught_up().await;
    let calls = watched.seen.states().len();
    watched.kube.apiserver().pause().await;
    assert!(watched.source.catch_up(&[]).await.unwrap_err().to_string().contains("unreachable"));
    health_becomes(&watched.source, Unreachable, "no answer").await;
    watched.kube.apiserver().resume();
    watched.kube.apply(&policy("b", 1)).await;
    assert_eq!(summary(&watched.caught_up().await), "a=1 b=1");

    // A running watch outlives its permission, so this bites only after the restart.
    watched.grant(&["list", "watch"], "peerauthentications").await;
    watched.kube.apiserver().kill().await;
    health_becomes(&watched.source, Unreachable, "unreachable").await;
    assert!(watched.source.catch_up(&[]).await.is_err());
    watched.kube.restart_apiserver().await;
    health_becomes(&watched.source, Invalid, "no permission to list peerauthentications.security.istio.io").await;
    assert!(read_cluster(&watched.account, &options(None)).await.is_err());
    for state in &watched.seen.states()[calls..] {
        assert!(summary(state).starts_with("a=1"));
        assert_eq!((state.peer_authentications().count(), state.workloads().count()), (1, 1));
    }

    watched.kube.apply(&STRICT.replace("name: strict", "name: second")).await;
    watched.kube.kubectl(&["delete", "pa/strict", "-n", "shop"], "").await.expect_success();
    watched.grant(&["list", "watch"], "").await;
    health_becomes(&watched.source, Healthy, "").await;
    assert_eq!(&*watched.caught_up().await.peer_authentications().next().unwrap().meta.name.name, "second");
    assert!(watched.seen.states()[calls..].iter().all(|state| state.peer_authentications().count() == 1));
}

#[tokio::test]
async fn catching_up_on_an_address_brings_its_owner() {
    let watched = Watched::loaded(&shipped()).await;
    for number in 1..=9 {
        let (name, pods) = (format!("new-{number}"), "/api/v1/namespaces/shop/pods");
        let addresses = [format!("10.1.0.{number}"), format!("fd00::{number}"), format!("10.96.1.{number}")];
        let mut object = json!({"metadata": {"name": name}, "spec": {"containers": [{"name": "app", "image": "app"}]}});
        if number % 3 == 2 {
            object["spec"] = json!({"clusterIP": addresses[2], "ports": [{"port": 80}]});
            watched.send("POST", "/api/v1/namespaces/shop/services", object).await;
        } else {
            watched.send("POST", pods, object.clone()).await;
            object["status"] = json!({"podIP": addresses[0], "podIPs": [{"ip": addresses[0]}, {"ip": addresses[1]}]});
            watched.send("PUT", &format!("{pods}/{name}/status"), object).await;
        }
        let address = addresses[number % 3].parse().unwrap();
        let search = Search { address, is_second_family: number % 3 == 1, may_be_a_service: number % 3 == 2 };
        watched.source.catch_up_on(search).await.unwrap();
        let (catalog, name) = (watched.seen.catalog(), Name::new("shop", &name));
        let of_pod = catalog.workload(&name).map(|pod| &pod.addresses);
        assert!(of_pod.or(catalog.service(&name).map(|it| &it.cluster_ips)).unwrap().contains(&address));
    }
}

#[tokio::test]
async fn a_role_without_endpoint_slices_loads_with_a_warning() {
    let watched = Watched::start().await;
    install(&watched.kube, &shipped()).await;
    watched.grant(&["list", "watch"], "endpointslices").await;
    health_becomes(&watched.source, Healthy, "").await;
    watched.caught_up().await;
    let warnings = || Vec::from_iter(watched.source.health().diagnostics.into_iter().map(|found| found.message));
    eventually("only that warning is left", async || {
        matches!(&warnings()[..], [only] if only.starts_with("endpointslices.discovery.k8s.io may not be listed"))
    })
    .await;
    watched.grant(&["list", "watch"], "").await;
    eventually("they are read", async || warnings().is_empty()).await;
}

#[tokio::test]
async fn a_deleted_crd_leaves_none_of_its_kind() {
    let watched = Watched::loaded(&shipped()).await;
    watched.kube.apply(MACHINE).await;
    assert!(watched.caught_up().await.workload(&Name::new("shop", "machine")).is_some());
    watched.kube.kubectl(&["delete", "crd/workloadentries.networking.istio.io"], "").await.expect_success();
    eventually("a warning", async || watched.source.health().diagnostics.len() == 1).await;
    assert!(watched.caught_up().await.workload(&Name::new("shop", "machine")).is_none());
}
