//! Bytes as a sequence of xDS requests, right and wrong, between which policies change.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    task::{Context, Poll, Waker},
};

use jiff::{SignedDuration, Timestamp};
use rbacd_envoy::{EnvoyPlane, FILTER, LISTENER, NodeDescription, RESOURCE_TYPES};
use rbacd_index::{Connection, Index, Options, Peer, Proxy};
use rbacd_policy::{Change, Object};
use rbacd_status::ProxyState;
use rbacd_xds::{Interest, Request, Response, Version};
use serde_json::json;

use crate::world;

const NOW: Timestamp = Timestamp::UNIX_EPOCH;
const NAMES: [&str; 16] = [
    "*",
    "",
    "default",
    "ROOTCA",
    "inbound|80||",
    "outbound|10.0.0.1:80",
    "rbacd.http.80",
    "rbacd.http.any",
    "rbacd.http.any-but-80-90",
    "rbacd.tcp.90.mark",
    "rbacd.tcp.90.custom",
    "rbacd.tcp.90.deny",
    "rbacd.tcp.90.allow",
    "rbacd.tcp.90.allow.1",
    "rbacd.tcp.90.deny.4294967295",
    "rbacd.tcp.any-but-80-90.allow",
];

thread_local! {
    static OBJECTS: [Object; 6] = {
        let from = |range: &str| json!({"from": [{"source": {"ipBlocks": [range]}}]});
        let policy = |action, range| world::policy(action, from(range));
        let (narrow, wide) = ("10.0.0.1", "10.0.0.0/8");
        [world::pod(), world::service(), policy("ALLOW", narrow), policy("ALLOW", wide), policy("DENY", wide), policy("CUSTOM", wide)]
    };
}

struct Session {
    index: Index,
    proxy: Arc<Proxy>,
    delta: bool,
    has_workload: bool,
    responses: Vec<Response>,
    answered: BTreeSet<u64>,
    asked_filters: BTreeSet<String>,
    rejected_filters: HashMap<Arc<str>, Version>,
}

pub fn check(input: &[u8]) {
    let [setup, steps @ ..] = input else { return };
    let mut session = Session::new(*setup);
    for step in steps.chunks_exact(4) {
        let &[action, which, low, high] = step else { unreachable!() };
        match action % 8 {
            0 => session.edit(which),
            1 | 2 => session.pull(),
            3 => session.check_status(),
            _ => session.request(action, which, u16::from_le_bytes([low, high])),
        }
    }
    session.index.disconnect(&session.proxy, NOW);
    assert_eq!(session.proxy.state(), ProxyState::Disconnected);
}

impl Session {
    fn new(setup: u8) -> Self {
        let retention = SignedDuration::from_mins(5);
        let mut index = Index::new(
            Options { revision: String::new(), accept_described_workloads: false, retention },
            Arc::new(EnvoyPlane::default()),
        );
        index.set_cluster_ranges(&["10.0.0.0/8".parse().unwrap()], NOW);
        index.apply(OBJECTS.with(|all| all[..3].iter().cloned().map(Change::Put).collect()), NOW);
        let kind = ["sidecar", "standalone", "own-listeners"][usize::from(setup / 2 % 3)];
        let metadata = json!({
            "format": 1, "workload": world::WORKLOAD, "kind": kind, "certDir": "/certs",
            "listen": ["127.0.0.1:1=80", "127.0.0.1:2=90"], "appHost": "app",
        });
        let delta = setup % 2 == 1;
        let description = Ok(Box::new(NodeDescription::read("", metadata).unwrap()) as _);
        let connection = Connection { id: "fuzz".to_owned(), description, version: None, delta, peer: Peer::default() };
        let proxy = index.connect(connection, NOW);
        let (responses, answered, asked_filters, rejected_filters) = Default::default();
        Self { index, proxy, delta, has_workload: true, responses, answered, asked_filters, rejected_filters }
    }

    fn edit(&mut self, which: u8) {
        let (number, removes) = (usize::from(which / 2 % 6), which % 2 == 1);
        let object = OBJECTS.with(|all| all[number].clone());
        if number == 0 {
            self.has_workload = !removes;
        }
        self.index.apply(vec![if removes { Change::Remove(object.key()) } else { Change::Put(object) }], NOW);
    }

    /// `which` picks an earlier response to answer, or none.
    fn request(&mut self, action: u8, which: u8, listed: u16) {
        let flag = |bit: u8| action >> bit & 1 == 1;
        let earlier = self.responses.iter().rev().nth(usize::from(which / 4)).cloned();
        let kind = earlier.as_ref().filter(|_| !flag(3)).map_or(RESOURCE_TYPES[usize::from(which % 4)], |it| it.kind);
        let names = NAMES.iter().enumerate().filter(|(bit, _)| listed >> bit & 1 == 1);
        let names: Vec<String> = names.map(|(_, name)| (*name).to_owned()).collect();
        let (rejects, unsubscribes) = (flag(4), self.delta && flag(5));
        let version =
            earlier.as_ref().filter(|_| !flag(6)).map_or("0123456789abcdef".to_owned(), |it| it.version.to_string());

        if let Some(answered) = earlier.as_ref().filter(|it| it.kind == kind && self.answered.insert(it.nonce)) {
            for filter in answered.resources.iter().filter(|_| rejects && kind == FILTER) {
                let mut later =
                    self.responses.iter().filter(|it| it.nonce > answered.nonce).flat_map(|it| &it.resources);
                if !later.any(|it| it.name == filter.name) {
                    self.rejected_filters.insert(filter.name.clone(), filter.version);
                }
            }
        }
        if kind == FILTER {
            self.asked_filters.retain(|name| self.delta && !(unsubscribes && names.contains(name)));
            self.asked_filters.extend(names.iter().filter(|_| !unsubscribes).cloned());
        }
        let held = names.iter().filter(|_| flag(7)).map(|name| (name.clone(), version.clone())).collect();
        let interest = match (self.delta, unsubscribes) {
            (false, _) => Interest::StateOfTheWorld { names, version },
            (true, false) => Interest::Delta { subscribe: names, unsubscribe: Vec::new(), held },
            (true, true) => Interest::Delta { subscribe: Vec::new(), unsubscribe: names, held },
        };
        let nonce = earlier.map(|it| it.nonce.to_string()).unwrap_or_default();
        let request = Request { kind, nonce, error: rejects.then(|| "no".to_owned()), interest };
        let received = self.proxy.receive(request, NOW).unwrap();
        self.index.watch(&self.proxy, &received.unsupplied);
    }

    fn pull(&mut self) {
        let before = self.responses.len();
        while let Poll::Ready(response) = self.proxy.poll_response(&mut Context::from_waker(Waker::noop()), NOW) {
            assert!(self.responses.len() - before < 2 * NAMES.len(), "responses never end");
            assert!(self.responses.last().is_none_or(|last| last.nonce < response.nonce));
            assert!(self.has_workload || response.kind != LISTENER || response.resources.is_empty());
            for filter in response.resources.iter().filter(|_| response.kind == FILTER) {
                assert!(self.asked_filters.contains(&*filter.name), "{} was not asked for", filter.name);
                let is_repeated = self.rejected_filters.remove(&filter.name) == Some(filter.version);
                assert!(!is_repeated || response.needs_salt, "Envoy would acknowledge {} unread", filter.name);
            }
            self.responses.push(response);
        }
    }

    fn check_status(&mut self) {
        let is_synced = self.proxy.status().state == ProxyState::Synced;
        let before = self.responses.len();
        self.pull();
        assert!(!is_synced || (self.has_workload && self.responses.len() == before), "it is SYNCED too soon");
    }
}
