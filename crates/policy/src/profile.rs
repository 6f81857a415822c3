//! Selection: everything that bears on the requests to one workload.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
    time::Duration,
};

use serde::{Deserialize, Serialize};

use crate::{
    Action, Attachment, AuthorizationPolicy, Authorizer, AuthorizerError, Catalog, ConnectionSettings, Excess, JwtRule,
    Keys, Kind, MeshConfig, Meta, MtlsMode, Name, PeerAuthentication, PortSet, Protocol, RequestAuthentication,
    ServicePort, Shared, Verdicts, Workload,
    catalog::{Namespace, Policies},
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

/// The kind of proxy that applies a profile.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Hop {
    /// Or a gateway, or a standalone proxy.
    #[default]
    Sidecar,
    Ztunnel,
    Waypoint,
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
    /// A sidecar that ztunnel calls by HBONE, which brings an identity even to a DISABLE port. False in a profile that is
    /// served.
    pub takes_tunnels: bool,
    /// Of one of Istio's gateways: the mode of each port that a Gateway describes, in place of PeerAuthentication's.
    pub gateway: Option<BTreeMap<u16, MtlsMode>>,
    pub excess: Option<Box<Excess>>,
    pub hop: Hop,
    /// Of the calls that are sent to a waypoint. `None` in a profile that is served.
    pub passage: Option<Arc<Passage>>,
}

/// How calls get from what the caller dials to one workload.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Passage {
    /// `None` where they go straight, to be compared with a catalog in which they do not.
    pub waypoint: Option<Name>,
    /// From a Service's ports to the workload's. `None` if the workload's own address is dialled.
    pub ports: Option<BTreeMap<u16, u16>>,
    /// Why every call fails.
    pub fault: Option<String>,
    pub relay: Option<Relay>,
}

/// The second hop: the waypoint calls the workload.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Relay {
    /// The workload's effective one.
    pub profile: Profile,
    pub principal: Option<String>,
    /// The addresses of the waypoint's Pods and of the workload, as far as they are known and a rule looks at them.
    pub sources: Vec<IpAddr>,
    pub destinations: Vec<IpAddr>,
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
        match self.hop {
            Hop::Ztunnel => Protocol::Tcp,
            Hop::Sidecar | Hop::Waypoint => self.ports.get(&port).copied().unwrap_or(Protocol::Sniffed),
        }
    }

    /// `None` asks about a port that no PeerAuthentication names.
    pub fn mtls_mode(&self, port: Option<u16>) -> MtlsMode {
        if self.hop == Hop::Waypoint || self.passage.is_some() {
            return MtlsMode::Strict;
        }
        if let Some(modes) = &self.gateway {
            return port.and_then(|port| modes.get(&port).copied()).unwrap_or(MtlsMode::Permissive);
        }
        let mode_of = |policy: &Shared<PeerAuthentication>| match policy.fails_closed {
            true => Some(MtlsMode::Strict),
            false => port.and_then(|port| policy.port_modes.get(&port).copied()).or(policy.mode),
        };
        let stated = self.peer_authentications.iter().find_map(mode_of).unwrap_or(MtlsMode::Permissive);
        if self.hop == Hop::Ztunnel { self.mode_at_ztunnel(stated) } else { stated }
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
        let policies = self.policies.iter().filter(|policy| !policy.is_built_in());
        (policies.map(|policy| (Kind::AuthorizationPolicy, &policy.meta)))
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
        let mut profile = self.unlimited_profile(workload);
        profile.policies.extend(self.waypoint_guard(workload));
        profile.within_limits(self.budget_state(&workload.name.namespace))
    }

    /// Without what only rbacd adds.
    pub(crate) fn unlimited_profile(&self, workload: &Workload) -> Profile {
        let (own, root) = (&*workload.name.namespace, self.mesh().root_namespace.as_str());
        let (is_in_root, both) = (own == root, [root, own]);
        let namespaces = &both[usize::from(is_in_root)..];
        let selects = |meta: &Meta, attachment: &Attachment| attachment.selects(&meta.name.namespace, workload);
        let (own, root) = (self.namespace(own), self.namespace(root).filter(|_| !is_in_root));
        Profile {
            peer_authentications: peer_authentications(workload, own, root, is_in_root),
            trusted_hops: workload.trusted_hops.or(workload.gateway().map(|_| self.mesh().gateway_trusted_hops)),
            connections: workload.connections.or(self.mesh().connections),
            ..self.profile_of(
                namespaces,
                |policies| policies.fitting(workload),
                selects,
                &self.declared_ports(workload),
            )
        }
    }

    /// With the policies and token rules of `namespaces` that apply. No policy but the `candidates` is asked.
    pub(crate) fn profile_of(
        &self,
        namespaces: &[&str],
        candidates: impl Fn(&Policies) -> Vec<&Shared<AuthorizationPolicy>>,
        applies: impl Fn(&Meta, &Attachment) -> bool,
        declared: &BTreeMap<u16, &ServicePort>,
    ) -> Profile {
        let in_reach = || namespaces.iter().filter_map(|name| self.namespace(name));
        let policies = in_reach().flat_map(|space| candidates(&space.policies));
        let policies: Vec<_> = policies.filter(|policy| applies(&policy.meta, &policy.attachment)).cloned().collect();
        let mut request_authentications: Vec<_> = in_reach()
            .flat_map(|space| space.request_authentications.values())
            .filter(|policy| applies(&policy.meta, &policy.attachment))
            .cloned()
            .collect();
        request_authentications.sort_by(|a, b| a.meta.age_order().cmp(&b.meta.age_order()));
        let declared_as = |is_so: fn(&ServicePort) -> bool| -> BTreeSet<u16> {
            declared.iter().filter(|(_, port)| is_so(port)).map(|(number, _)| *number).collect()
        };
        Profile {
            mesh: self.mesh().clone(),
            peer_authentications: Vec::new(),
            token_rules: self.token_rules(&request_authentications),
            ports: declared.iter().map(|(number, port)| (*number, port.protocol)).collect(),
            http2_ports: declared_as(|port| port.http2),
            grpc_web_ports: declared_as(|port| port.grpc_web),
            server_first_ports: declared_as(|port| port.server_first),
            authorizer: self.authorizer(&policies),
            trusted_hops: None,
            connections: self.mesh().connections,
            policies,
            request_authentications,
            verdicts: self.stated_verdicts().unwrap_or_default(),
            unguarded: PortSet::default(),
            takes_tunnels: false,
            gateway: None,
            excess: None,
            hop: Hop::Sidecar,
            passage: None,
        }
    }

    /// Where Services disagree about a port, the oldest wins.
    pub(crate) fn declared_ports(&self, workload: &Workload) -> BTreeMap<u16, &ServicePort> {
        let services = self.services_in(&workload.name.namespace);
        let mut services: Vec<_> = services.filter(|service| service.selects(workload)).collect();
        services.sort_by_key(|service| (service.created.is_none(), service.created));
        let mut ports = BTreeMap::new();
        for port in services.into_iter().flat_map(|service| &service.ports) {
            if let Some(target) = port.target_on(workload) {
                ports.entry(target).or_insert(port);
            }
        }
        ports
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
