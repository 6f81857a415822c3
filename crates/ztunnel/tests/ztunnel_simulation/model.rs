//! ztunnel as its source reads and as it behaves, with every way in which it lets a caller through by accident.

use std::{collections::BTreeMap, net::IpAddr};

use ipnet::IpNet;
use prost::Message;
use rbacd_policy::Name;
use rbacd_xds::{Interest, Request, ResourceType, Response};
use rbacd_ztunnel::{
    ADDRESS, AUTHORIZATION,
    pb::{
        self,
        authorization::{Action, Scope},
        text::Pattern,
    },
};

#[derive(Clone, Debug, PartialEq)]
pub struct Call {
    pub pod: Name,
    pub port: u16,
    /// A namespace and an account. `None` is plaintext.
    pub caller: Option<(&'static str, &'static str)>,
    pub source: IpAddr,
    pub destination: IpAddr,
}

#[derive(Default)]
pub struct Ztunnel {
    pub node: &'static str,
    /// Each with its version.
    pub addresses: BTreeMap<String, (String, pb::Address)>,
    pub policies: BTreeMap<String, (String, pb::Authorization)>,
    /// Each with the policies that its Pod listed when it opened, by which alone it is checked again.
    pub connections: Vec<(Call, Vec<String>)>,
    accepted: [bool; 2],
}

impl Ztunnel {
    pub fn on(node: &'static str) -> Self {
        Self { node, ..Self::default() }
    }

    pub fn is_ready(&self) -> bool {
        self.accepted == [true; 2]
    }

    pub fn first_requests(&self) -> [Request; 2] {
        let addresses = self.addresses.iter().map(|(name, (version, _))| (name.clone(), version.clone()));
        let policies = self.policies.iter().map(|(name, (version, _))| (name.clone(), version.clone()));
        [request(ADDRESS, addresses.collect()), request(AUTHORIZATION, policies.collect())]
    }

    /// Applies all but the resource that it `rejects`. Also returns the connections that this closes.
    pub fn receive(&mut self, response: &Response, rejects: Option<&str>) -> (Request, Vec<Call>) {
        let is_of_addresses = response.kind == ADDRESS;
        for name in &response.removed {
            if is_of_addresses {
                self.addresses.remove(&**name);
            } else {
                self.policies.remove(&**name);
            }
        }
        for resource in response.resources.iter().filter(|resource| Some(&*resource.name) != rejects) {
            let (name, version, body) = (resource.name.to_string(), resource.version.to_string(), &resource.body[..]);
            if is_of_addresses {
                self.addresses.insert(name, (version, pb::Address::decode(body).unwrap()));
            } else {
                self.policies.insert(name, (version, pb::Authorization::decode(body).unwrap()));
            }
        }
        self.accepted[usize::from(is_of_addresses)] |= rejects.is_none();
        let mut connections = std::mem::take(&mut self.connections);
        let is_refused = |(call, listed): &mut (Call, Vec<String>)| !is_of_addresses && !self.admits(call, listed);
        let closed = connections.extract_if(.., is_refused).map(|(call, _)| call).collect();
        self.connections = connections;
        let error = rejects.map(|name| format!("{name}: unknown enum value"));
        (Request { nonce: response.nonce.to_string(), error, ..request(response.kind, Vec::new()) }, closed)
    }

    pub fn workloads(&self) -> impl Iterator<Item = &pb::Workload> {
        self.addresses.values().filter_map(|(_, address)| match &address.owner {
            Some(pb::address::Owner::Workload(workload)) => Some(workload),
            _ => None,
        })
    }

    /// Connections to a Pod that it cannot find are closed.
    pub fn local(&self, pod: &Name) -> Option<&pb::Workload> {
        self.workloads().find(|it| it.node == self.node && *it.namespace == *pod.namespace && *it.name == *pod.name)
    }

    /// A listed policy that it lacks is skipped.
    pub fn admits(&self, call: &Call, listed: &[String]) -> bool {
        let applies = |name: &String, policy: &pb::Authorization| match policy.scope() {
            Scope::Global => true,
            Scope::Namespace => *policy.namespace == *call.pod.namespace,
            Scope::Listed => listed.contains(name),
        };
        let policies = self.policies.iter().filter(|(name, (_, policy))| applies(name, policy)).map(|(_, (_, it))| it);
        let (allow, deny): (Vec<_>, Vec<_>) = policies.partition(|policy| policy.action() == Action::Allow);
        let any_fits = |policies: &[&pb::Authorization]| {
            policies.iter().flat_map(|policy| &policy.rules).any(|rule| {
                let holds = |it: &pb::Clause| it.matches.is_empty() || it.matches.iter().any(|it| fits(it, call));
                rule.clauses.iter().all(holds)
            })
        };
        !any_fits(&deny) && (allow.is_empty() || any_fits(&allow))
    }
}

fn request(kind: &'static ResourceType, held: Vec<(String, String)>) -> Request {
    let interest = Interest::Delta { subscribe: Vec::new(), unsubscribe: Vec::new(), held };
    Request { kind, nonce: String::new(), error: None, interest }
}

fn fits(fields: &pb::Match, call: &Call) -> bool {
    let principal = call.caller.map(|(namespace, account)| format!("cluster.local/ns/{namespace}/sa/{account}"));
    let namespace = call.caller.map_or("", |(namespace, _)| namespace);
    let is_account = |it: &pb::Account| call.caller.is_some_and(|own| own == (&*it.namespace, &*it.name));
    let is_within = |any_of: &[pb::Range], none_of: &[pb::Range], address: IpAddr| {
        holds(&ranges(any_of), &ranges(none_of), |range| range.contains(&address))
    };
    *fields != pb::Match::default()
        && holds(&fields.namespaces, &fields.not_namespaces, |it| text_fits(it, namespace))
        && holds(&fields.principals, &fields.not_principals, |it| principal.as_ref().is_some_and(|p| text_fits(it, p)))
        && holds(&fields.accounts, &fields.not_accounts, is_account)
        && holds(&fields.ports, &fields.not_ports, |port| *port == u32::from(call.port))
        && is_within(&fields.sources, &fields.not_sources, call.source)
        && is_within(&fields.destinations, &fields.not_destinations, call.destination)
}

fn holds<T>(any_of: &[T], none_of: &[T], fits: impl Fn(&T) -> bool) -> bool {
    (any_of.is_empty() || any_of.iter().any(&fits)) && !none_of.iter().any(&fits)
}

/// One that makes no sense is dropped without a word.
fn ranges(ranges: &[pb::Range]) -> Vec<IpNet> {
    let read = |range: &pb::Range| {
        let v4 = <[u8; 4]>::try_from(&range.address[..]).map(IpAddr::from);
        let address = v4.or_else(|_| <[u8; 16]>::try_from(&range.address[..]).map(IpAddr::from)).ok()?;
        IpNet::new(address, range.length as u8).ok()
    };
    ranges.iter().filter_map(read).collect()
}

fn text_fits(text: &pb::Text, value: &str) -> bool {
    match text.pattern.as_ref().unwrap() {
        Pattern::Exact(exact) => value == exact,
        Pattern::Prefix(prefix) => value.starts_with(prefix),
        Pattern::Suffix(suffix) => value.ends_with(suffix),
        Pattern::Present(_) => !value.is_empty(),
    }
}
