//! One seeded run: the real index and streams, a few model Envoys, and a network that delays and breaks.

use std::{
    collections::VecDeque,
    sync::Arc,
    task::{Context, Poll, Waker},
};

use jiff::{SignedDuration, Timestamp};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use rbacd_envoy::{EnvoyPlane, FILTER, NodeDescription, salted_filter};
use rbacd_index::{Connection, Index, Options, Peer, PeerIdentity, Proxy};
use rbacd_policy::Change;
use rbacd_xds::{Interest, Request, Response};
use serde_json::json;

use crate::{
    envoy::Envoy,
    gate,
    invariants::{self, Violation},
    world::{Calls, Id, PODS, PORTS, World},
};

const STEPS: usize = 70;
/// Far more than a quiet exchange takes. A response that is sent again and again reaches it.
const MAX_ROUNDS: usize = 200;

/// A mistake that a server could make, planted to show that the invariants notice.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    NoSalt,
    RejectionTakenForAcceptance,
    RelistInPieces,
    ServingBeforeTheLoad,
    IdentityIgnored,
    LostResponse,
    OpenGate,
}

pub struct Node {
    pub pod: Id,
    pub account: &'static str,
    is_sidecar: bool,
    pub envoy: Envoy,
    pub stream: Option<Arc<Proxy>>,
    responses: VecDeque<Response>,
    pub allowed: Calls,
    /// What some policy set has allowed since the proxy was last SYNCED.
    pub may_pass: Calls,
    /// What all of them have allowed.
    pub must_pass: Calls,
    failed_to_bind: bool,
}

pub struct Schedule {
    random: StdRng,
    fault: Option<Fault>,
    /// Reading status makes the server compile, so some schedules must go long without it.
    status_probability: f64,
    now: Timestamp,
    pub world: World,
    pub index: Index,
    pub nodes: Vec<Node>,
    /// Streams whose end the server has yet to notice.
    half_open: Vec<Arc<Proxy>>,
    log: Vec<String>,
}

/// The error tells what was violated, after the steps that led to it.
pub fn run(seed: u64, fault: Option<Fault>) -> Result<(), (Violation, String)> {
    let mut schedule = Schedule::new(seed, fault);
    schedule.play().map_err(|violation| (violation, schedule.log.join("\n")))
}

fn empty_index(now: Timestamp) -> Index {
    let retention = SignedDuration::from_hours(1);
    let mut index = Index::new(
        Options { revision: "default".into(), accept_described_workloads: false, retention },
        Arc::new(EnvoyPlane::default()),
    );
    index.set_cluster_ranges(&[], now);
    index
}

fn describe(Request { kind, nonce, error, interest }: &Request) -> String {
    let kind = kind.service;
    match interest {
        Interest::Delta { subscribe, unsubscribe, .. } => {
            format!("{kind} {nonce} {error:?} +{subscribe:?} -{unsubscribe:?}")
        }
        Interest::StateOfTheWorld { names, .. } => format!("{kind} {nonce} {error:?} {names:?}"),
    }
}

impl Schedule {
    fn new(seed: u64, fault: Option<Fault>) -> Self {
        let (mut random, mut world, now) = (StdRng::seed_from_u64(seed), World::default(), Timestamp::UNIX_EPOCH);
        let mut node = |pod| {
            world.put_pod(pod, &mut random);
            let is_sidecar = random.random_bool(0.5);
            Node {
                pod,
                account: world.pods[&pod].account,
                is_sidecar,
                envoy: Envoy::new(is_sidecar || random.random_bool(0.4)),
                stream: None,
                responses: VecDeque::new(),
                allowed: Calls::default(),
                may_pass: Calls::default(),
                must_pass: Calls::default(),
                failed_to_bind: false,
            }
        };
        let nodes = PODS.map(&mut node).into();
        let status_probability = if random.random_bool(0.4) { 1.0 } else { 0.15 };
        Self {
            random,
            fault,
            status_probability,
            now,
            world,
            index: empty_index(now),
            nodes,
            half_open: Vec::new(),
            log: Vec::new(),
        }
    }

    fn play(&mut self) -> Result<(), Violation> {
        for _ in 0..3 {
            self.world.edit(&mut self.random);
        }
        self.note_new_policies();
        for _ in 0..STEPS {
            self.now += SignedDuration::from_millis(1);
            self.step()?;
            self.check()?;
        }
        self.log.push("faults stop".into());
        self.world.remove_poison();
        self.apply(self.world.list())?;
        self.half_open.drain(..).for_each(|proxy| self.index.disconnect(&proxy, self.now));
        for node in 0..self.nodes.len() {
            // A port that was taken is tried again only on the next stream.
            if self.nodes[node].stream.is_none() || self.nodes[node].failed_to_bind {
                self.disconnect(node, true);
                self.connect(node);
            }
            self.settle(node)?;
            invariants::converged(self, node)?;
            self.nodes[node].envoy.end_drains();
            self.settle(node)?;
            invariants::converged(self, node)?;
        }
        invariants::status(self)
    }

    fn step(&mut self) -> Result<(), Violation> {
        let node = self.random.random_range(0..self.nodes.len());
        match self.random.random_range(0..100) {
            _ if !self.index.is_loaded() && self.random.random_bool(0.3) => self.relist(0),
            0..22 if self.index.is_loaded() => {
                let change = self.world.edit(&mut self.random);
                self.apply(vec![change])
            }
            0..25 => self.relist(3),
            25..28 => self.restart(),
            28..32 => {
                let is_noticed = self.random.random_bool(0.5);
                self.disconnect(node, is_noticed);
                Ok(())
            }
            32..34 => {
                self.half_open.drain(..).for_each(|proxy| self.index.disconnect(&proxy, self.now));
                Ok(())
            }
            34..39 => {
                self.log.push(format!("{node}: drains end"));
                self.nodes[node].envoy.end_drains();
                Ok(())
            }
            _ if self.nodes[node].stream.is_none() => {
                self.connect(node);
                Ok(())
            }
            39..60 => self.settle(node),
            _ => (0..self.random.random_range(1..12)).try_for_each(|_| {
                let direction = self.random.random_range(0..3);
                self.exchange(node, direction, true).map(drop)
            }),
        }
    }

    fn apply(&mut self, changes: Vec<Change>) -> Result<(), Violation> {
        self.log.push(format!("the policies become {:?}", self.world));
        self.note_new_policies();
        self.index.apply(changes, self.now);
        self.check()
    }

    fn check(&mut self) -> Result<(), Violation> {
        self.nodes.iter().try_for_each(invariants::verdicts)?;
        if self.random.random_bool(self.status_probability) { invariants::status(self) } else { Ok(()) }
    }

    fn note_new_policies(&mut self) {
        for node in &mut self.nodes {
            node.allowed = self.world.allowed(node.pod, node.account);
            node.may_pass = node.may_pass.or(node.allowed);
            // A chain whose first filter is rejected refuses everyone.
            node.must_pass =
                if self.world.is_poisoned(node.pod) { Calls::default() } else { node.must_pass.and(node.allowed) };
        }
    }

    /// Some edits go unseen, and then all is listed again.
    fn relist(&mut self, missed_edits: usize) -> Result<(), Violation> {
        for _ in 0..missed_edits {
            self.world.edit(&mut self.random);
        }
        if self.fault != Some(Fault::RelistInPieces) {
            return self.apply(self.world.list());
        }
        for change in self.world.list() {
            self.apply(vec![change])?;
            self.settle(0)?;
        }
        Ok(())
    }

    fn restart(&mut self) -> Result<(), Violation> {
        self.log.push("rbacd restarts".into());
        (0..self.nodes.len()).for_each(|node| self.disconnect(node, true));
        self.half_open.clear();
        self.index = empty_index(self.now);
        if self.fault == Some(Fault::ServingBeforeTheLoad) {
            let is_policy = |change: &Change| matches!(change, Change::Put(object) if object.meta().is_some());
            self.index.apply(self.world.list().into_iter().filter(|change| !is_policy(change)).collect(), self.now);
        }
        Ok(())
    }

    fn connect(&mut self, number: usize) {
        self.log.push(format!("{number}: connects"));
        let node = &mut self.nodes[number];
        let mut metadata =
            json!({"format": 1, "workload": format!("{}/{}", node.pod.0, node.pod.1), "certDir": "/certs"});
        if node.is_sidecar {
            metadata["kind"] = "sidecar".into();
        } else {
            metadata["kind"] = "standalone".into();
            metadata["appHost"] = "127.0.0.1".into();
            metadata["listen"] = PORTS.iter().map(|port| format!("127.0.0.1:{}={port}", port + 10_000)).collect();
        }
        let identity = PeerIdentity { namespace: node.pod.0.into(), service_account: node.account.into() };
        let peer = Peer { address: None, identity: (self.fault != Some(Fault::IdentityIgnored)).then_some(identity) };
        let description = Ok(Box::new(NodeDescription::read("", metadata).unwrap()) as _);
        let connection =
            Connection { id: number.to_string(), description, version: None, delta: node.envoy.delta, peer };
        node.stream = Some(self.index.connect(connection, self.now));
        node.failed_to_bind = false;
        node.envoy.open_stream();
    }

    fn disconnect(&mut self, node: usize, is_noticed: bool) {
        let Some(proxy) = self.nodes[node].stream.take() else { return };
        self.log.push(format!("{node}: disconnects"));
        self.nodes[node].responses.clear();
        if is_noticed { self.index.disconnect(&proxy, self.now) } else { self.half_open.push(proxy) }
    }

    /// Exchanges messages until there are none.
    fn settle(&mut self, node: usize) -> Result<(), Violation> {
        for _ in 0..MAX_ROUNDS {
            let mut has_moved = false;
            for direction in 0..3 {
                has_moved |= self.exchange(node, direction, false)?;
            }
            if !has_moved {
                return Ok(());
            }
        }
        Err(Violation::NoConvergence)
    }

    /// The server reads a request, or writes a response, or Envoy reads one. Returns whether there was one.
    fn exchange(&mut self, number: usize, direction: u8, may_fail_to_bind: bool) -> Result<bool, Violation> {
        let node = &mut self.nodes[number];
        let Some(proxy) = node.stream.clone() else { return Ok(false) };
        match direction {
            0 if !node.envoy.requests.is_empty() => {
                let mut request = node.envoy.requests.remove(0);
                self.log.push(format!("{number}: rbacd reads {}", describe(&request)));
                request.error.take_if(|_| self.fault == Some(Fault::RejectionTakenForAcceptance));
                let received = proxy.receive(request, self.now).unwrap();
                self.index.watch(&proxy, &received.unsupplied);
            }
            1 => {
                let polled = proxy.poll_response(&mut Context::from_waker(Waker::noop()), self.now);
                let Poll::Ready(mut response) = polled else { return Ok(false) };
                let sent = response.resources.iter().map(|resource| format!("{}@{}", resource.name, resource.version));
                let sent: Vec<_> = sent.collect();
                self.log.push(format!("{number}: rbacd writes {} {} {sent:?}", response.kind.service, response.nonce));
                if response.kind == FILTER {
                    invariants::is_its_own(&self.world, node, &response)?;
                    if self.fault == Some(Fault::OpenGate) {
                        response.resources.iter_mut().filter(|it| it.name.contains(".gate")).for_each(gate::open);
                    }
                    let needs_salt = response.needs_salt && self.fault != Some(Fault::NoSalt);
                    for resource in response.resources.iter_mut().filter(|_| needs_salt) {
                        std::sync::Arc::make_mut(&mut resource.0).body =
                            salted_filter(&resource.body, self.random.random()).unwrap().into();
                    }
                }
                if self.fault != Some(Fault::LostResponse) || self.random.random_bool(0.98) {
                    node.responses.push_back(response);
                }
            }
            2 if let Some(response) = node.responses.pop_front() => {
                self.log.push(format!("{number}: Envoy reads {}", response.nonce));
                node.failed_to_bind |= node.envoy.receive(&response, may_fail_to_bind && self.random.random_bool(0.1));
                if self.random.random_bool(0.1) {
                    node.envoy.connect(Calls(self.random.random()));
                }
            }
            _ => return Ok(false),
        }
        invariants::verdicts(node)?;
        if self.random.random_bool(self.status_probability) {
            invariants::synced(node)?;
        }
        Ok(true)
    }
}
