use std::task::{Context, Poll, Waker};

use rbacd_index::{Connection, Index, Options, Peer};
use rbacd_policy::{Change, Object, read_document};
use rbacd_xds::{Interest, Request, ResourceType};
use serde_json::json;

use super::*;
use crate::{CLUSTER, EnvoyPlane, LISTENER, NodeDescription};

const START: Timestamp = Timestamp::constant(1_800_000_000, 0);

fn address(number: usize) -> SocketAddr {
    ([10, 1, (number >> 8) as u8, number as u8], 80).into()
}

fn names(number: usize) -> [String; 2] {
    [Stage::Dialled, Stage::Sniffed].map(|stage| stage.of(address(number)).to_string())
}

fn lookup(number: usize, now: Timestamp) -> String {
    Stage::Lookup(now.as_second().unsigned_abs() / 10).of(address(number)).to_string()
}

fn pod(number: usize) -> Object {
    let annotations = json!({"sidecar.istio.io/status": "{}"});
    let pod = json!({
        "apiVersion": "v1", "kind": "Pod", "status": {"phase": "Running", "podIP": address(number).ip()},
        "metadata": {"namespace": "shop", "name": format!("pod-{number}"), "annotations": annotations},
    });
    read_document(&pod.into(), None).objects.remove(0).0
}

/// The sidecar of Pod 0. It accepts all clusters and listeners.
struct Sidecar {
    index: Index,
    proxy: Arc<Proxy>,
    now: Timestamp,
    clusters: BTreeSet<String>,
    listeners: BTreeSet<String>,
}

impl Sidecar {
    /// It brings `inherited` from an earlier stream, as subscriptions and as clusters.
    fn connect(pods: usize, inherited: Vec<String>) -> Self {
        let options = Options { revision: "default".into(), accept_described_workloads: false, retention: GRACE };
        let mut index = Index::new(options, Arc::new(EnvoyPlane::default()));
        index.set_cluster_ranges(&["10.0.0.0/8".parse().unwrap()], START);
        index.apply((0..=pods).map(pod).map(Change::Put).collect(), START);
        let id = "sidecar~10.1.0.0~pod-0.shop~shop.svc.cluster.local";
        let description = Ok(Box::new(NodeDescription::read(id, json!(null)).unwrap()) as _);
        let connection = Connection { id: id.into(), description, version: None, delta: true, peer: Peer::default() };
        let proxy = index.connect(connection, START);
        let clusters = inherited.iter().cloned().collect();
        let mut sidecar = Self { index, proxy, now: START, clusters, listeners: BTreeSet::new() };
        let held = inherited.iter().map(|name| (name.clone(), "0".repeat(16))).collect();
        let subscribe = inherited.into_iter().chain(["*".to_owned()]).collect();
        sidecar.send(CLUSTER, "", subscribe, held);
        sidecar.send(LISTENER, "", Vec::new(), Vec::new());
        sidecar.accept_all();
        sidecar
    }

    fn send(&mut self, kind: &'static ResourceType, nonce: &str, subscribe: Vec<String>, held: Vec<(String, String)>) {
        let interest = Interest::Delta { subscribe, unsubscribe: Vec::new(), held };
        let request = Request { kind, nonce: nonce.to_owned(), error: None, interest };
        let received = self.proxy.receive(request, self.now).expect("the stream is not refused");
        self.index.watch(&self.proxy, &received.unsupplied);
    }

    fn accept_all(&mut self) {
        while let Poll::Ready(response) = self.proxy.poll_response(&mut Context::from_waker(Waker::noop()), self.now) {
            let names = response.resources.iter().map(|resource| resource.name.to_string());
            if response.kind == LISTENER {
                self.listeners.extend(names);
            } else if response.kind == CLUSTER {
                let is_sniffed = names.clone().any(|name| name.ends_with("|sniffed"));
                assert!(!is_sniffed || self.listeners.contains("outboundPacer"), "a cluster came before its listener");
                self.clusters.extend(names);
                response.removed.iter().for_each(|name| _ = self.clusters.remove(&**name));
            }
            self.send(response.kind, &response.nonce.to_string(), Vec::new(), Vec::new());
            if response.kind == LISTENER {
                self.ask_for_filters(&response.resources);
            }
        }
    }

    /// Clusters are removed only once the proxy holds the filters that its listeners name.
    fn ask_for_filters(&mut self, listeners: &[Resource]) {
        let Some(inbound) = listeners.iter().find(|listener| &*listener.name == "virtualInbound") else { return };
        let ports = crate::Ports::AllBut(BTreeSet::new());
        let tcp = crate::TcpSlot::ALL.map(|slot| crate::FilterName::Tcp { ports: ports.clone(), slot, epoch: 0 });
        let filters = tcp.into_iter().chain([crate::FilterName::Http { ports, epoch: 0 }]);
        let filters: Vec<String> = filters.map(|name| name.to_string()).collect();
        assert!(filters.iter().all(|name| String::from_utf8_lossy(&inbound.body).contains(name)));
        self.send(crate::FILTER, "", filters, Vec::new());
    }

    fn ask(&mut self, names: impl IntoIterator<Item = String>) {
        self.send(CLUSTER, "", names.into_iter().collect(), Vec::new());
        self.accept_all();
    }

    fn apply(&mut self, change: Change) {
        self.index.apply(vec![change], self.now);
        self.accept_all();
    }

    fn wait_half_a_minute(&mut self) {
        for _ in 0..30 {
            self.now += SignedDuration::from_secs(1);
            self.index.expire(self.now);
        }
        self.accept_all();
    }

    fn destinations(&self) -> Vec<String> {
        self.clusters.iter().filter(|name| name.starts_with("outbound|")).cloned().collect()
    }
}

#[test]
fn a_sidecar_gets_internal_listeners_only_with_its_first_destination() {
    let mut sidecar = Sidecar::connect(1, Vec::new());
    assert_eq!(Vec::from_iter(&sidecar.listeners), ["virtualInbound", "virtualOutbound"]);
    sidecar.ask([names(1)[0].clone()]);
    assert_eq!((sidecar.listeners.len(), sidecar.destinations()), (5, names(1).to_vec()));
}

#[test]
fn a_destination_goes_with_its_pod_and_returns_with_the_next() {
    let mut sidecar = Sidecar::connect(2, Vec::new());
    sidecar.ask([names(1), names(2), names(3)].map(|[dialled, _]| dialled));
    sidecar.apply(Change::Remove(pod(1).key()));
    sidecar.wait_half_a_minute();
    assert_eq!(sidecar.destinations(), names(2));
    sidecar.apply(Change::Put(pod(1)));
    assert_eq!(sidecar.destinations(), [names(1), names(2)].concat());
}

#[test]
fn a_released_destination_that_is_called_again_stays_and_follows_its_address() {
    let mut sidecar = Sidecar::connect(0, names(1).into());
    assert_eq!(sidecar.destinations(), [""; 0]);
    sidecar.ask([lookup(1, START)]);
    assert_eq!(sidecar.destinations(), [names(1)[0].clone(), lookup(1, START)]);
    sidecar.wait_half_a_minute();
    assert_eq!(sidecar.destinations(), names(1)[..1]);
    sidecar.apply(Change::Put(pod(1)));
    assert_eq!(sidecar.destinations(), names(1));
}

#[test]
fn a_lookup_from_an_earlier_stream_is_answered_only_while_a_connection_may_wait_for_it() {
    let sidecar = Sidecar::connect(0, vec![lookup(1, START), lookup(2, START - SignedDuration::from_mins(1))]);
    assert_eq!(sidecar.destinations(), [names(1)[0].clone(), lookup(1, START)]);
}

#[test]
fn a_sidecar_that_brings_more_names_than_a_stream_may_have_keeps_those_in_use() {
    let sidecar = Sidecar::connect(1, (1..=12_000).flat_map(names).collect());
    assert_eq!(sidecar.destinations(), names(1));
}

#[test]
fn past_the_limit_the_oldest_destination_makes_room_and_can_be_called_again() {
    let mut sidecar = Sidecar::connect(1, Vec::new());
    for batch in 0..3 {
        sidecar.ask((1..=7_000).map(|number| Stage::Dialled.of(address(7_000 * batch + number)).to_string()));
    }
    assert_eq!(sidecar.destinations().len(), MAX_HELD);
    assert!(sidecar.clusters.contains(&names(21_000)[0]) && !sidecar.clusters.contains(&names(1)[0]));
    sidecar.ask([lookup(1, START)]);
    assert!(names(1).iter().all(|name| sidecar.clusters.contains(name)));
}
