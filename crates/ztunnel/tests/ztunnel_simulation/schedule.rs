//! One seeded run, and what must hold after each of its steps.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IteratorRandom};
use rbacd_index::Index;
use rbacd_policy::{Catalog, Change, Decision, DryRun, Key, Name, Object, Request, evaluate};
use rbacd_status::{ProxyState, ProxyStatus, Survey, Tallies};
use rbacd_xds::Response;
use rbacd_ztunnel::{ADDRESS, AUTHORIZATION};
use serde_json::{Value, json};

use crate::{
    generate::{self, ACCOUNTS, NAMESPACES, PORTS, SIDES, pick},
    model::{Call, Ztunnel},
    server::{NODES, NOW, Stream, pod, read, server, service, without_mesh},
};

const STEPS: usize = 150;
const MOST_ROUNDS_TO_CONVERGE: usize = 200;

/// Each makes the server seem to do something wrong.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// ztunnel acknowledges policies that it has yet to apply.
    PoliciesArriveLate,
    RejectionTakenForAcceptance,
    /// Each change of a Pod's policies gives them new names.
    NamesChange,
}

#[derive(Debug)]
pub enum Violation {
    Unguarded,
    WrongAllow,
    WrongRefusal,
    FalselySynced,
    FalselyEnforced,
    NotRevoked,
    NotConverged,
}

type Checked = Result<(), (Violation, String)>;

struct Node {
    ztunnel: Ztunnel,
    stream: Option<Stream>,
    /// For each Pod, the first catalog of the history that its ztunnel may still enforce.
    oldest: BTreeMap<Name, usize>,
    /// Something of these Pods was rejected since they were last synced.
    disturbed: BTreeSet<Name>,
    late: Option<Response>,
}

struct Schedule {
    random: StdRng,
    fault: Option<Fault>,
    objects: BTreeMap<Key, Object>,
    history: Vec<Catalog>,
    index: Index,
    nodes: [Node; 2],
    log: Vec<String>,
}

/// With the steps that led to it.
pub fn run(seed: u64, fault: Option<Fault>) -> Result<(), (Violation, String)> {
    let node = |name| Node {
        ztunnel: Ztunnel::on(name),
        stream: None,
        oldest: BTreeMap::new(),
        disturbed: BTreeSet::new(),
        late: None,
    };
    let (index, random) = (server([]), StdRng::seed_from_u64(seed));
    let history = vec![index.catalog().clone()];
    let mut schedule =
        Schedule { random, fault, objects: BTreeMap::new(), history, index, nodes: NODES.map(node), log: Vec::new() };
    schedule.play().map_err(|(violation, detail)| (violation, format!("{}\n{detail}", schedule.log.join("\n"))))
}

fn ensure(holds: bool, violation: Violation, about: impl std::fmt::Debug) -> Checked {
    if holds { Ok(()) } else { Err((violation, format!("{about:?}"))) }
}

/// `None` if the Pod is no ambient Pod of that node.
fn verdict(catalog: &Catalog, node: &str, call: &Call) -> Option<bool> {
    let pod = catalog.workload(&call.pod).filter(|pod| catalog.is_ambient(pod) && pod.node.as_deref() == Some(node))?;
    let principal = call.caller.map(|(namespace, account)| format!("cluster.local/ns/{namespace}/sa/{account}"));
    let request =
        Request { principal, source_ip: call.source, destination_ip: call.destination, ..Request::to_port(call.port) };
    Some(evaluate(&catalog.ztunnel_profile(pod), &request, DryRun::Ignore).decision == Decision::Allow)
}

impl Schedule {
    fn play(&mut self) -> Checked {
        (0..8).for_each(|_| self.edit());
        for _ in 0..STEPS {
            let at = self.random.random_range(0..NODES.len());
            match self.random.random_range(0..100) {
                0..15 => self.edit(),
                15..17 => self.disconnect(at),
                17 => self.restart_ztunnel(at),
                18 => self.restart_server(),
                19..22 => _ = self.index.expire(NOW),
                _ => _ = self.exchange(at, true)?,
            }
            self.check(at)?;
        }
        self.converge()
    }

    fn edit(&mut self) {
        let mut changes = Vec::new();
        for _ in 0..self.random.random_range(1..=2) {
            let gone = self.objects.keys().choose(&mut self.random).cloned();
            if let Some(key) = gone.filter(|_| self.random.random_bool(0.2)) {
                self.log.push(format!("delete {key}"));
                self.objects.remove(&key);
                changes.push(Change::Remove(key));
            } else {
                let document = self.document();
                self.log.push(format!("put {document}"));
                let object = read(document);
                self.objects.insert(object.key(), object.clone());
                changes.push(Change::Put(object));
            }
        }
        self.index.apply(changes, NOW);
        self.history.push(self.index.catalog().clone());
    }

    fn document(&mut self) -> Value {
        let random = &mut self.random;
        let (namespace, name) = (pick(random, &NAMESPACES), pick(random, &["one", "two"]));
        match random.random_range(0..20) {
            0..7 => generate::policy(random, namespace, name),
            7 => generate::policy(random, "istio-system", name),
            8 => generate::peer_authentication(random, namespace),
            9 | 10 => {
                let side = pick(random, &SIDES);
                let mut service = service(namespace, side, &format!("10.96.{}.{}", namespace.len(), side.len()));
                if random.random_bool(0.2) {
                    service["metadata"]["labels"] = json!({"istio.io/use-waypoint": "waypoint"});
                }
                service
            }
            11 => {
                let listeners = json!([{"name": "mesh", "port": 15008, "protocol": "HBONE"}]);
                json!({
                    "apiVersion": "gateway.networking.k8s.io/v1", "kind": "Gateway",
                    "metadata": {"namespace": namespace, "name": "waypoint"},
                    "spec": {"gatewayClassName": "istio-waypoint", "listeners": listeners},
                })
            }
            _ => {
                let (account, node) = (pick(random, &ACCOUNTS), pick(random, &NODES));
                let mut pod = pod(namespace, name, account, node, random.random_range(6..12));
                pod["metadata"]["labels"]["side"] = pick(random, &SIDES).into();
                pod["status"]["phase"] = pick(random, &["Running", "Running", "Running", "Pending", "Failed"]).into();
                if random.random_bool(0.2) { without_mesh(pod) } else { pod }
            }
        }
    }

    fn disconnect(&mut self, at: usize) {
        self.log.push(format!("{} disconnects", NODES[at]));
        if let Some(stream) = self.nodes[at].stream.take() {
            self.index.disconnect(&stream.proxy, NOW);
        }
    }

    fn restart_ztunnel(&mut self, at: usize) {
        self.disconnect(at);
        self.log.push("and restarts".to_owned());
        self.nodes[at].ztunnel = Ztunnel::on(NODES[at]);
    }

    fn restart_server(&mut self) {
        self.log.push("the server restarts".to_owned());
        self.index = server(self.objects.values().cloned());
        self.nodes.iter_mut().for_each(|node| node.stream = None);
    }

    /// One message moves, if one can. Either end may be slow.
    fn exchange(&mut self, at: usize, may_reject: bool) -> Result<bool, (Violation, String)> {
        let node = &mut self.nodes[at];
        let stream = node.stream.get_or_insert_with(|| Stream::open(&mut self.index, &node.ztunnel));
        let first = self.random.random_range(0..3);
        if (first == 0 && stream.read()) || (first == 1 && stream.write()) {
            return Ok(true);
        }
        let Some(mut response) = stream.responses.pop_front() else { return Ok(stream.read() || stream.write()) };
        let names = Vec::from_iter(response.resources.iter().map(|resource| resource.name.clone()));
        let rejects = names.iter().choose(&mut self.random).filter(|_| may_reject && self.random.random_bool(0.06));
        self.log.push(format!("{} gets {names:?} -{:?}, rejects {rejects:?}", NODES[at], response.removed));
        if let Some(name) = rejects {
            let pod = name.trim_start_matches("Kubernetes//Pod/").split(':').next().unwrap();
            node.disturbed.extend(pod.parse::<Name>().ok());
        }
        if self.fault == Some(Fault::PoliciesArriveLate) && response.kind == AUTHORIZATION {
            let earlier = node.late.replace(response.clone());
            (response.resources, response.removed) = earlier.map(|it| (it.resources, it.removed)).unwrap_or_default();
        }
        if self.fault == Some(Fault::NamesChange) && response.kind == AUTHORIZATION {
            node.ztunnel.connections.iter_mut().for_each(|(_, listed)| listed.clear());
        }
        let (mut answer, closed) = node.ztunnel.receive(&response, rejects.map(|name| &**name));
        answer.error.take_if(|_| self.fault == Some(Fault::RejectionTakenForAcceptance));
        stream.requests.push_back(answer);
        ensure(response.kind != ADDRESS || closed.is_empty(), Violation::WrongRefusal, &closed)?;
        closed.iter().try_for_each(|call| self.check_verdict(at, call, false))?;
        Ok(true)
    }

    fn call(&mut self, pod: &Name) -> Call {
        let random = &mut self.random;
        let caller = random.random_bool(0.8).then(|| (pick(random, &NAMESPACES), pick(random, &ACCOUNTS)));
        let [source, destination] = [(); 2].map(|()| IpAddr::from([10, 244, 0, random.random_range(2..16)]));
        Call { pod: pod.clone(), port: pick(random, &PORTS), caller, source, destination }
    }

    /// Some policy set since the Pod was last synced must agree.
    fn check_verdict(&self, at: usize, call: &Call, is_allowed: bool) -> Checked {
        let node = &self.nodes[at];
        let mut since = self.history[node.oldest.get(&call.pod).copied().unwrap_or(0)..].iter();
        let is_right =
            node.disturbed.contains(&call.pod) || since.any(|it| verdict(it, NODES[at], call) == Some(is_allowed));
        ensure(is_right, if is_allowed { Violation::WrongAllow } else { Violation::WrongRefusal }, call)
    }

    fn check(&mut self, at: usize) -> Checked {
        let ztunnel = &self.nodes[at].ztunnel;
        let local = ztunnel.workloads().filter(|workload| workload.node == NODES[at]);
        let local = Vec::from_iter(local.map(|it| (Name::new(&it.namespace, &it.name), it.policies.clone())));
        for (pod, listed) in &local {
            let holds_all = listed.iter().all(|name| self.nodes[at].ztunnel.policies.contains_key(name));
            ensure(!listed.is_empty() && holds_all, Violation::Unguarded, pod)?;
            let call = self.call(pod);
            let is_allowed = self.nodes[at].ztunnel.admits(&call, listed);
            self.check_verdict(at, &call, is_allowed)?;
            if is_allowed && self.random.random_bool(0.2) {
                self.nodes[at].ztunnel.connections.push((call, listed.clone()));
            }
        }
        // They end with their Pod, or when istio-cni takes it away.
        self.nodes[at].ztunnel.connections.retain(|(call, _)| local.iter().any(|(pod, _)| *pod == call.pod));
        let Some(stream) = &self.nodes[at].stream else { return Ok(()) };
        stream.proxy.ward_statuses(&|_| true).iter().try_for_each(|status| self.check_status(at, status))
    }

    fn check_status(&mut self, at: usize, status: &ProxyStatus) -> Checked {
        let (pod, catalog) = (status.workload.as_ref().unwrap(), self.index.catalog().clone());
        let tallies = Tallies::of(&Survey::new(&catalog, [], [status]));
        let profile = catalog.ztunnel_profile(catalog.workload(pod).unwrap());
        let mut selecting = profile.resources().map(|(kind, meta)| Key { kind, name: meta.name.clone() });
        let is_counted = selecting.all(|key| tallies.get(&key).is_some_and(|tally| tally.by_ztunnel == 1));
        if status.state != ProxyState::Synced {
            let claims_some = profile.resources().any(|(kind, meta)| {
                tallies.get(&Key { kind, name: meta.name.clone() }).is_some_and(|tally| tally.enforcing > 0)
            });
            let is_known = self.nodes[at].ztunnel.local(pod).is_some();
            return ensure(is_known || !claims_some, Violation::FalselyEnforced, status);
        }
        ensure(is_counted, Violation::NotConverged, status)?;
        let calls = [(); 2].map(|()| self.call(pod));
        let node = &mut self.nodes[at];
        let listed = node.ztunnel.local(pod).map(|workload| &workload.policies);
        for call in calls {
            let is_allowed = listed.map(|listed| node.ztunnel.admits(&call, listed));
            ensure(is_allowed == verdict(&catalog, NODES[at], &call), Violation::FalselySynced, (&call, is_allowed))?;
        }
        for (call, _) in node.ztunnel.connections.iter().filter(|(call, _)| call.pod == *pod) {
            ensure(verdict(&catalog, NODES[at], call) == Some(true), Violation::NotRevoked, call)?;
        }
        node.oldest.insert(pod.clone(), self.history.len() - 1);
        node.disturbed.remove(pod);
        Ok(())
    }

    /// What was rejected is tried again only on a new stream. After that, ztunnel holds what a new one gets from a new
    /// server, and that server has nothing to send it.
    fn converge(&mut self) -> Checked {
        let mut fresh = server(self.objects.values().cloned());
        for (at, name) in NODES.into_iter().enumerate() {
            for _ in 0..2 {
                let mut rounds = 0;
                while self.exchange(at, false)? {
                    self.check(at)?;
                    rounds += 1;
                    ensure(rounds < MOST_ROUNDS_TO_CONVERGE, Violation::NotConverged, "the stream is never silent")?;
                }
                if self.nodes[at].stream.as_ref().is_some_and(|stream| stream.proxy.state() == ProxyState::Error) {
                    self.disconnect(at);
                }
            }
            let (node, mut new) = (&mut self.nodes[at], Ztunnel::on(name));
            let status = node.stream.as_ref().map(|stream| stream.proxy.status());
            let is_synced = status.as_ref().is_some_and(|status| status.state == ProxyState::Synced);
            ensure(is_synced && node.ztunnel.is_ready(), Violation::NotConverged, status)?;
            Stream::open(&mut fresh, &new).settle(&mut new);
            let [old, new] = [&node.ztunnel, &new].map(|it| (&it.addresses, &it.policies));
            ensure(old == new, Violation::NotConverged, (old, new))?;
            let sent = Stream::open(&mut fresh, &node.ztunnel).settle(&mut node.ztunnel);
            ensure(sent.is_empty(), Violation::NotConverged, sent)?;
        }
        Ok(())
    }
}
