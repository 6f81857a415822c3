//! The cluster's objects and what they mean, worked out without any of rbacd's code.

use std::collections::BTreeMap;

use rand::{RngExt, rngs::StdRng, seq::IndexedRandom};
use rbacd_policy::{Change, Key, Kind, Name, WorkloadKind, read_document};
use serde_json::{Value, json};

const ROOT: &str = "istio-system";
pub const PODS: [(&str, &str); 3] = [("east", "one"), ("east", "two"), ("west", "one")];
pub const POLICIES: [(&str, &str); 5] = [("east", "p"), ("east", "q"), ("east", "r"), ("west", "p"), (ROOT, "p")];
/// For app `a` a Service declares the first as HTTP and the second as TCP. All else is sniffed.
pub const PORTS: [u16; 3] = [80, 90, 70];
const APPS: [&str; 2] = ["a", "b"];
const CALLERS: [&str; 3] = ["10.0.0.1", "10.0.0.2", "10.0.0.3"];
/// The model of Envoy rejects a filter that names this address.
pub const POISON: &str = "6.6.6.6";

/// The Pod or policy of that namespace and name.
pub type Id = (&'static str, &'static str);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Call {
    pub port: u16,
    pub caller: &'static str,
    pub says: Says,
}

/// What a caller sends first.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Says {
    Http,
    OtherBytes,
    /// It passes if the application is dialled for it.
    Nothing,
}

/// A set of calls, one bit each.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Calls(pub u32);

impl Calls {
    pub fn such_that(holds: impl Fn(Call) -> bool) -> Self {
        Self(calls().enumerate().filter(|(_, call)| holds(*call)).map(|(bit, _)| 1 << bit).sum())
    }

    pub fn and(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    pub fn or(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub fn first_outside(self, other: Self) -> Option<Call> {
        let outside = self.0 & !other.0;
        if outside == 0 { None } else { calls().nth(outside.trailing_zeros() as usize) }
    }
}

fn calls() -> impl Iterator<Item = Call> {
    let kinds = [Says::Http, Says::OtherBytes, Says::Nothing];
    let to = move |port| CALLERS.map(|caller| kinds.map(|says| Call { port, caller, says }));
    PORTS.into_iter().flat_map(to).flatten()
}

#[derive(Clone, Debug)]
pub struct Pod {
    app: &'static str,
    pub account: &'static str,
}

#[derive(Clone, Debug)]
struct Policy {
    denies: bool,
    app: Option<&'static str>,
    callers: Vec<&'static str>,
    port: Option<u16>,
}

#[derive(Debug, Default)]
pub struct World {
    pub pods: BTreeMap<Id, Pod>,
    policies: BTreeMap<Id, Policy>,
}

impl World {
    /// The calls that a Pod admits. A proxy whose certificate is for another account admits none.
    pub fn allowed(&self, pod: Id, account: &str) -> Calls {
        if !self.serves(pod, account) {
            return Calls::default();
        }
        let (deny, allow): (Vec<_>, Vec<_>) = self.selecting(pod).map(|id| &self.policies[&id]).partition(|p| p.denies);
        let any_matches = |policies: &[&Policy], call: Call| {
            policies.iter().any(|p| p.callers.contains(&call.caller) && p.port.is_none_or(|port| port == call.port))
        };
        Calls::such_that(|call| !any_matches(&deny, call) && (allow.is_empty() || any_matches(&allow, call)))
    }

    pub fn serves(&self, pod: Id, account: &str) -> bool {
        self.pods.get(&pod).is_some_and(|known| known.account == account)
    }

    pub fn selecting(&self, pod: Id) -> impl Iterator<Item = Id> {
        let app = self.pods.get(&pod).map(|known| known.app);
        let selects = move |(id, policy): &(&Id, &Policy)| {
            app.is_some() && [ROOT, pod.0].contains(&id.0) && (policy.app.is_none() || policy.app == app)
        };
        self.policies.iter().filter(selects).map(|(id, _)| *id)
    }

    pub fn is_poisoned(&self, pod: Id) -> bool {
        self.selecting(pod).any(|id| self.policies[&id].callers.contains(&POISON))
    }

    /// One write to the API: a policy or a Pod is created, edited or deleted. A Pod's name is soon used again.
    pub fn edit(&mut self, random: &mut StdRng) -> Change {
        let (policy, pod) = (*POLICIES.choose(random).unwrap(), *PODS.choose(random).unwrap());
        match random.random_range(0..20) {
            0..12 => self.put_policy(policy, random),
            12..15 => {
                self.policies.remove(&policy);
                removal(Kind::AuthorizationPolicy, policy)
            }
            15 => {
                self.pods.remove(&pod);
                removal(Kind::Workload(WorkloadKind::Pod), pod)
            }
            _ => self.put_pod(pod, random),
        }
    }

    pub fn put_pod(&mut self, id: Id, random: &mut StdRng) -> Change {
        let account = if random.random_bool(0.85) { "first" } else { "second" };
        self.pods.insert(id, Pod { app: APPS.choose(random).unwrap(), account });
        put(self.pods[&id].manifest(id))
    }

    fn put_policy(&mut self, id: Id, random: &mut StdRng) -> Change {
        let mut callers: Vec<_> = CALLERS.into_iter().filter(|_| random.random_bool(0.5)).collect();
        callers.push(if random.random_bool(0.12) { POISON } else { "10.9.9.9" });
        let app = random.random_bool(0.4).then(|| *APPS.choose(random).unwrap());
        let port = random.random_bool(0.5).then(|| *PORTS.choose(random).unwrap());
        // Mostly the action stays, so that edits which only widen are common.
        let denies = (id.1 == "q") != random.random_bool(0.2);
        self.policies.insert(id, Policy { denies, app, callers, port });
        put(self.policies[&id].manifest(id))
    }

    pub fn remove_poison(&mut self) {
        self.policies.values_mut().for_each(|policy| policy.callers.retain(|caller| *caller != POISON));
        self.policies.retain(|_, policy| !policy.callers.is_empty());
    }

    /// All objects read afresh, after the removal of all that are absent.
    pub fn list(&self) -> Vec<Change> {
        let absent_policies = POLICIES.into_iter().filter(|id| !self.policies.contains_key(id));
        let absent_pods = PODS.into_iter().filter(|id| !self.pods.contains_key(id));
        (absent_policies.map(|id| removal(Kind::AuthorizationPolicy, id)))
            .chain(absent_pods.map(|id| removal(Kind::Workload(WorkloadKind::Pod), id)))
            .chain(["east", "west"].map(service).map(put))
            .chain(self.pods.iter().map(|(id, pod)| put(pod.manifest(*id))))
            .chain(self.policies.iter().map(|(id, policy)| put(policy.manifest(*id))))
            .collect()
    }
}

impl Pod {
    fn manifest(&self, (namespace, name): Id) -> Value {
        let metadata = json!({"namespace": namespace, "name": name, "labels": {"app": self.app}});
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"serviceAccountName": self.account}})
    }
}

impl Policy {
    fn manifest(&self, (namespace, name): Id) -> Value {
        let mut rule = json!({"from": [{"source": {"ipBlocks": self.callers}}]});
        if let Some(port) = self.port {
            rule["to"] = json!([{"operation": {"ports": [port.to_string()]}}]);
        }
        let mut spec = json!({"action": if self.denies { "DENY" } else { "ALLOW" }, "rules": [rule]});
        if let Some(app) = self.app {
            spec["selector"] = json!({"matchLabels": {"app": app}});
        }
        let metadata = json!({"namespace": namespace, "name": name});
        json!({"apiVersion": "security.istio.io/v1", "kind": "AuthorizationPolicy", "metadata": metadata, "spec": spec})
    }
}

fn service(namespace: &str) -> Value {
    let ports = json!([{"name": "http", "port": PORTS[0]}, {"name": "tcp", "port": PORTS[1]}]);
    let (metadata, spec) =
        (json!({"namespace": namespace, "name": "a"}), json!({"selector": {"app": "a"}, "ports": ports}));
    json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec})
}

fn put(manifest: Value) -> Change {
    let mut reading = read_document(&manifest.into(), None);
    assert!(!reading.diagnostics.iter().any(|found| found.is_error()), "{:?}", reading.diagnostics);
    Change::Put(reading.objects.remove(0).0)
}

fn removal(kind: Kind, (namespace, name): Id) -> Change {
    Change::Remove(Key { kind, name: Name::new(namespace, name) })
}
