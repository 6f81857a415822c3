//! The real index and data plane, and a stream to them.

use std::{
    collections::VecDeque,
    sync::Arc,
    task::{Context, Poll, Waker},
};

use jiff::{SignedDuration, Timestamp};
use prost::Message;
use rbacd_index::{Connection, Index, Options, Peer, Proxy};
use rbacd_policy::{Change, Name, Object, read_document};
use rbacd_xds::{Request, Response};
use rbacd_ztunnel::{ZtunnelPlane, pb};
use serde_json::{Value, json};

use crate::model::Ztunnel;

pub const NODES: [&str; 2] = ["north", "south"];
pub const NOW: Timestamp = Timestamp::UNIX_EPOCH;

pub fn read(document: Value) -> Object {
    let mut reading = read_document(&document.into(), None);
    assert!(!reading.diagnostics.iter().any(|found| found.is_error()), "{:?}", reading.diagnostics);
    reading.objects.remove(0).0
}

/// It runs, and istio-cni has taken it.
pub fn pod(namespace: &str, name: &str, account: &str, node: &str, host: u8) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "namespace": namespace, "name": name, "uid": format!("{name}-{account}-{host}"),
            "labels": {"istio.io/dataplane-mode": "ambient", "side": "left"},
            "annotations": {"ambient.istio.io/redirection": "enabled"},
        },
        "spec": {"serviceAccountName": account, "nodeName": node, "containers": [{"name": "app"}]},
        "status": {
            "phase": "Running", "podIP": format!("10.244.0.{host}"), "conditions": [{"type": "Ready", "status": "True"}],
        },
    })
}

pub fn without_mesh(mut pod: Value) -> Value {
    pod["metadata"]["labels"]["istio.io/dataplane-mode"] = "none".into();
    pod["metadata"]["annotations"] = json!({});
    pod
}

pub fn service(namespace: &str, side: &str, address: &str) -> Value {
    let spec = json!({"selector": {"side": side}, "clusterIP": address, "ports": [{"port": 80, "targetPort": 8080}]});
    json!({"apiVersion": "v1", "kind": "Service", "metadata": {"namespace": namespace, "name": side}, "spec": spec})
}

/// With a ztunnel's Pod on each node.
pub fn server(objects: impl IntoIterator<Item = Object>) -> Index {
    let options =
        Options { revision: "default".into(), accept_described_workloads: false, retention: SignedDuration::ZERO };
    let mut index =
        Index::new(options, Arc::new(ZtunnelPlane::default())).with_ambient(Name::new("istio-system", "ztunnel"));
    let ztunnels =
        (200..).zip(NODES).map(|(host, node)| read(without_mesh(pod("istio-system", node, "ztunnel", node, host))));
    index.apply(ztunnels.chain(objects).map(Change::Put).collect(), NOW);
    index
}

pub struct Stream {
    pub proxy: Arc<Proxy>,
    pub requests: VecDeque<Request>,
    pub responses: VecDeque<Response>,
}

impl Stream {
    pub fn open(index: &mut Index, ztunnel: &Ztunnel) -> Self {
        Self::open_as(index, ztunnel, &Name::new("istio-system", ztunnel.node))
    }

    pub fn open_as(index: &mut Index, ztunnel: &Ztunnel, pod: &Name) -> Self {
        let fields = [("NAME", &*pod.name), ("NAMESPACE", &*pod.namespace), ("NODE_NAME", ztunnel.node)];
        let fields = fields.map(|(key, text)| (key.to_owned(), pb::metadata::Value { text: text.to_owned() }));
        let id = format!("ztunnel~10.0.0.1~{}.{}~svc", pod.name, pod.namespace);
        let description = index.plane_for(&id).describe(&id, &pb::Metadata { fields: fields.into() }.encode_to_vec());
        let proxy =
            index.connect(Connection { id, description, version: None, delta: true, peer: Peer::default() }, NOW);
        Self { proxy, requests: ztunnel.first_requests().into(), responses: VecDeque::new() }
    }

    /// The server reads one request. False if there is none.
    pub fn read(&mut self) -> bool {
        self.requests.pop_front().map(|request| self.proxy.receive(request, NOW).unwrap()).is_some()
    }

    /// The server writes one response. False if it has none.
    pub fn write(&mut self) -> bool {
        let Poll::Ready(response) = self.proxy.poll_response(&mut Context::from_waker(Waker::noop()), NOW) else {
            return false;
        };
        self.responses.push_back(response);
        true
    }

    /// Runs until both are silent, and returns the names that were sent or removed.
    pub fn settle(&mut self, ztunnel: &mut Ztunnel) -> Vec<String> {
        let mut names = Vec::new();
        while self.read() || self.write() || !self.responses.is_empty() {
            let Some(response) = self.responses.pop_front() else { continue };
            names
                .extend(response.resources.iter().map(|it| &it.name).chain(&response.removed).map(|it| it.to_string()));
            self.requests.push_back(ztunnel.receive(&response, None).0);
        }
        names
    }
}
