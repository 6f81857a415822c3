//! Selection: everything that bears on the requests to one workload.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use serde::{Deserialize, Serialize};

use crate::{
    Action, AuthorizationPolicy, Authorizer, AuthorizerError, Catalog, ConnectionSettings, Excess, JwtRule, Keys, Kind,
    MeshConfig, Meta, MtlsMode, PeerAuthentication, PortSet, Protocol, RequestAuthentication, ServicePort, Shared,
    Verdicts, Workload, catalog::Namespace,
};

/// A caller's proxy sends its ClientHello at once. This leaves time to send it again, twice, and delays each greeting.
const GREETING_DELAY: Duration = Duration::from_secs(1);

/// How one connection is handled, once any sniffing is done.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    Http,
    Tcp,
}

/// Workloads with equal profiles get equal verdicts and equal filters. Comparing two is cheap.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Profile {
    pub mesh: Shared<MeshConfig>,
    pub policies: Vec<Shared<AuthorizationPolicy>>,
    pub request_authentications: Vec<Shared<RequestAuthentication>>,
    /// Those that count, the most specific first.
    pub peer_authentications: Vec<Shared<PeerAuthentication>>,
    /// Sorted by issuer, which gives each its name in Envoy.
    pub token_rules: Vec<TokenRule>,
    /// The workload's ports that a Service declares.
    pub ports: BTreeMap<u16, Protocol>,
    /// Those of them on which the application speaks HTTP/2.
    pub http2_ports: BTreeSet<u16>,
    /// Those on which the proxy turns gRPC-Web into gRPC, once the policies have passed it.
    pub grpc_web_ports: BTreeSet<u16>,
    /// Those on which the application speaks first.
    pub server_first_ports: BTreeSet<u16>,
    /// For the CUSTOM policies, if there are any: whom to ask, or why their rules deny instead.
    pub authorizer: Option<Result<Authorizer, AuthorizerError>>,
    pub trusted_hops: Option<u32>,
    pub connections: ConnectionSettings,
    pub verdicts: Verdicts,
    /// The ports on which no proxy sees the requests. Empty in a profile that is served.
    pub unguarded: PortSet,
    /// Of one of Istio's gateways: the mode of each port that a Gateway describes, in place of PeerAuthentication's.
    pub gateway: Option<BTreeMap<u16, MtlsMode>>,
    pub excess: Option<Box<Excess>>,
}

/// A JWT rule with its keys.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct TokenRule {
    pub owner: Shared<RequestAuthentication>,
    index: usize,
    pub keys: Keys,
}

impl TokenRule {
    pub fn rule(&self) -> &JwtRule {
        &self.owner.rules[self.index]
    }
}

impl Profile {
    pub fn protocol(&self, port: u16) -> Protocol {
        self.ports.get(&port).copied().unwrap_or(Protocol::Sniffed)
    }

    /// `None` asks about a port that no PeerAuthentication names.
    pub fn mtls_mode(&self, port: Option<u16>) -> MtlsMode {
        if let Some(modes) = &self.gateway {
            return port.and_then(|port| modes.get(&port).copied()).unwrap_or(MtlsMode::Permissive);
        }
        let mode_of = |policy: &Shared<PeerAuthentication>| match policy.fails_closed {
            true => Some(MtlsMode::Strict),
            false => port.and_then(|port| policy.port_modes.get(&port).copied()).or(policy.mode),
        };
        self.peer_authentications.iter().find_map(mode_of).unwrap_or(MtlsMode::Permissive)
    }

    /// How long a silent caller may take to show what it speaks, before it counts as plaintext. Zero is without end.
    pub fn detection_timeout(&self, port: u16) -> Duration {
        let greets_plaintext =
            self.server_first_ports.contains(&port) && self.mtls_mode(Some(port)) == MtlsMode::Permissive;
        match self.mesh.protocol_detection_timeout {
            Duration::ZERO if greets_plaintext => GREETING_DELAY,
            stated => stated,
        }
    }

    /// An enforced ALLOW policy selects the workload.
    pub fn denies_by_default(&self) -> bool {
        self.policies.iter().any(|policy| policy.action == Action::Allow && !policy.dry_run)
    }

    /// The ports that a Service, a Gateway, a PeerAuthentication or the capture sets apart from all others.
    pub fn configured_ports(&self) -> BTreeSet<u16> {
        let with_mode = self.peer_authentications.iter().flat_map(|policy| policy.port_modes.keys());
        self.ports.keys().chain(with_mode).chain(&self.unguarded.listed).copied().collect()
    }

    /// The security resources that select the workload, even if it is past a limit.
    pub fn resources(&self) -> impl Iterator<Item = (Kind, &Meta)> {
        let denies_all = self.excess.as_ref().is_some_and(|excess| excess.denies_all);
        let policies = if denies_all { &[] } else { &self.policies[..] };
        (policies.iter().map(|policy| (Kind::AuthorizationPolicy, &policy.meta)))
            .chain(self.peer_authentications.iter().map(|policy| (Kind::PeerAuthentication, &policy.meta)))
            .chain(self.request_authentications.iter().map(|policy| (Kind::RequestAuthentication, &policy.meta)))
            .chain(self.excess.iter().flat_map(|excess| excess.left_out()))
    }

    /// Groups of token rules, by index. A request needs a good token for one rule of each group: the rules marked
    /// REQUIRED that look in the same places are alternatives.
    pub fn required_token_groups(&self) -> Vec<Vec<usize>> {
        let mut groups: Vec<Vec<usize>> = Vec::new();
        for (index, token) in self.token_rules.iter().enumerate().filter(|(_, token)| token.rule().required) {
            match groups.iter_mut().find(|group| self.token_rules[group[0]].rule().shares_locations_with(token.rule()))
            {
                Some(group) => group.push(index),
                None => groups.push(vec![index]),
            }
        }
        groups
    }
}

impl Catalog {
    /// `Workload::is_selected_like` must compare all that this reads of a workload.
    pub fn profile(&self, workload: &Workload) -> Profile {
        self.unlimited_profile(workload).within_limits(self.budget_state(&workload.name.namespace))
    }

    pub(crate) fn unlimited_profile(&self, workload: &Workload) -> Profile {
        let own = self.namespace(&workload.name.namespace);
        let is_in_root = *workload.name.namespace == *self.mesh().root_namespace;
        let root = self.namespace(&self.mesh().root_namespace).filter(|_| !is_in_root);
        let in_reach = || root.into_iter().chain(own);

        let policies = in_reach().flat_map(|space| space.policies.values());
        let policies: Vec<_> = policies
            .filter(|policy| policy.attachment.selects(&policy.meta.name.namespace, workload))
            .cloned()
            .collect();
        let mut request_authentications: Vec<_> = in_reach()
            .flat_map(|space| space.request_authentications.values())
            .filter(|policy| policy.attachment.selects(&policy.meta.name.namespace, workload))
            .cloned()
            .collect();
        request_authentications.sort_by(|a, b| a.meta.age_order().cmp(&b.meta.age_order()));
        let declared = own.map(|space| declared_ports(space, workload)).unwrap_or_default();
        let declared_as = |is_so: fn(&ServicePort) -> bool| -> BTreeSet<u16> {
            declared.iter().filter(|(_, port)| is_so(port)).map(|(number, _)| *number).collect()
        };
        Profile {
            mesh: self.mesh().clone(),
            peer_authentications: peer_authentications(workload, own, root, is_in_root),
            token_rules: self.token_rules(&request_authentications),
            ports: declared.iter().map(|(number, port)| (*number, port.protocol)).collect(),
            http2_ports: declared_as(|port| port.http2),
            grpc_web_ports: declared_as(|port| port.grpc_web),
            server_first_ports: declared_as(|port| port.server_first),
            authorizer: self.authorizer(&policies),
            trusted_hops: workload.trusted_hops.or(workload.gateway().map(|_| self.mesh().gateway_trusted_hops)),
            connections: workload.connections.or(self.mesh().connections),
            policies,
            request_authentications,
            verdicts: self.stated_verdicts().unwrap_or_default(),
            unguarded: PortSet::default(),
            gateway: None,
            excess: None,
        }
    }

    fn token_rules(&self, owners: &[Shared<RequestAuthentication>]) -> Vec<TokenRule> {
        let mut rules = Vec::new();
        for owner in owners {
            for (index, rule) in owner.rules.iter().enumerate() {
                let keys = match (&rule.jwks, &rule.key_source) {
                    (Some(inline), _) => Keys::Known(inline.clone()),
                    (None, Some(source)) => self.keys(&owner.meta.name.namespace, source),
                    (None, None) => Keys::Unavailable,
                };
                rules.push(TokenRule { owner: owner.clone(), index, keys });
            }
        }
        rules.sort_by(|a, b| a.rule().issuer.cmp(&b.rule().issuer));
        rules
    }
}

/// The oldest at each level counts. One with a selector in the root namespace never does.
fn peer_authentications(
    workload: &Workload,
    own: Option<&Namespace>,
    root: Option<&Namespace>,
    is_in_root: bool,
) -> Vec<Shared<PeerAuthentication>> {
    let selecting = |space: Option<&Namespace>| -> Vec<Shared<PeerAuthentication>> {
        let all = space.into_iter().flat_map(|space| space.peer_authentications.values());
        all.filter(|policy| policy.attachment.selects(&policy.meta.name.namespace, workload)).cloned().collect()
    };
    let (own, root) = (selecting(own), selecting(root));
    let oldest = |candidates: &[Shared<PeerAuthentication>], with_selector: bool| {
        let level = candidates.iter().filter(|p| !p.fails_closed && p.attachment.selector.is_empty() != with_selector);
        level.min_by(|a, b| a.meta.age_order().cmp(&b.meta.age_order())).cloned()
    };
    let unreadable = own.iter().chain(&root).filter(|policy| policy.fails_closed).cloned();
    let levels = [oldest(&own, true).filter(|_| !is_in_root), oldest(&own, false), oldest(&root, false)];
    unreadable.chain(levels.into_iter().flatten()).collect()
}

/// Where Services disagree about a port, the oldest wins.
fn declared_ports<'a>(space: &'a Namespace, workload: &Workload) -> BTreeMap<u16, &'a ServicePort> {
    let mut services: Vec<_> = space.services.values().filter(|service| service.selects(workload)).collect();
    services.sort_by_key(|service| (service.created.is_none(), service.created));
    let mut ports = BTreeMap::new();
    for port in services.into_iter().flat_map(|service| &service.ports) {
        if let Some(target) = port.target_on(workload) {
            ports.entry(target).or_insert(port);
        }
    }
    ports
}
