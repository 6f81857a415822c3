//! Everything about a proxy's listeners and clusters. No rule is in it, so it survives policy edits and is shared by
//! the proxies of many workloads.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
    time::Duration,
};

use ipnet::{IpNet, Ipv6Net};
use rbacd_index::Revocations;
use rbacd_policy::{
    AuthorizerProtocol, Fronted, MeshConfig, MtlsMode, Profile, Protocol, Shared, Transport,
    well_known::{HBONE_PORT, INBOUND_PORT, OUTBOUND_PORT},
};

use crate::{NodeDescription, Ports, Role, Via, cluster::HttpVersion, limits::Limits, rules::may_ask_about_tcp};

/// Passing a connection on to one of the sidecar's own ports would loop.
pub const RESERVED_PORTS: [u16; 2] = [OUTBOUND_PORT, INBOUND_PORT];

/// The cluster of the ports that nothing declares.
pub const PASSTHROUGH: &str = "InboundPassthroughCluster";

/// The epoch of each chain that has been drained. Any other is in epoch 0.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Epochs {
    pub http: BTreeMap<Ports, u32>,
    pub tcp: BTreeMap<Ports, u32>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    pub(crate) role: Role,
    pub(crate) mesh: Shared<MeshConfig>,
    pub(crate) limits: Limits,
    pub(crate) inbound: Vec<Inbound>,
    pub(crate) entrances: Vec<Entrance>,
    /// It may call by HBONE.
    pub(crate) opens_tunnels: bool,
    pub(crate) cluster_ranges: Arc<[IpNet]>,
    pub(crate) cert_dir: Option<String>,
    pub(crate) revocations: Revocations,
    pub(crate) ipv6: bool,
    has_internal_listeners: bool,
}

/// How some ports of the workload are served.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Inbound {
    pub ports: Ports,
    pub protocol: Protocol,
    pub mode: MtlsMode,
    /// Without the checkpoint, the authorizer can only be asked at the caller's first byte.
    pub dials_at_first_byte: bool,
    pub upstream: HttpVersion,
    pub translates_grpc_web: bool,
    pub is_server_first: bool,
    /// How long the inspectors wait for the caller's first bytes. Zero is without end.
    pub detection_timeout: Duration,
    pub trusted_hops: Option<u32>,
}

/// The ports that tunnels to some addresses lead to.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Entrance {
    /// `None` is a sidecar's own Pod, whose addresses are not listed.
    pub fronted: Option<Fronted>,
    pub addresses: Vec<IpAddr>,
    pub inbound: Vec<Inbound>,
}

impl Entrance {
    /// Of its listener.
    pub fn name(&self) -> String {
        self.fronted.as_ref().map_or("tunnel".to_owned(), |fronted| format!("tunnel/{fronted}"))
    }
}

impl Inbound {
    /// As for connections that bring no mTLS of their own, which is how they come out of a tunnel.
    fn new(profile: &Profile, ports: Ports) -> Self {
        let port = ports.number();
        let protocol = port.map_or(Protocol::Sniffed, |port| profile.protocol(port));
        let is_among = |declared: &BTreeSet<u16>| port.is_some_and(|port| declared.contains(&port));
        let upstream = match protocol {
            Protocol::Sniffed => HttpVersion::AsReceived,
            _ if is_among(&profile.http2_ports) => HttpVersion::Two,
            _ => HttpVersion::One,
        };
        Self {
            protocol,
            mode: MtlsMode::Disable,
            dials_at_first_byte: false,
            upstream,
            translates_grpc_web: is_among(&profile.grpc_web_ports),
            is_server_first: is_among(&profile.server_first_ports),
            detection_timeout: port
                .map_or(profile.mesh.protocol_detection_timeout, |port| profile.detection_timeout(port)),
            trusted_hops: profile.trusted_hops,
            ports,
        }
    }

    pub fn cluster_name(&self, transport: Transport) -> String {
        match (self.ports.fronted(), self.ports.number(), transport) {
            // A sidecar behind the waypoint has to be told which it is.
            (Some(_), _, Transport::Http) => format!("backend|{}|http", self.ports),
            (Some(_), _, Transport::Tcp) => format!("backend|{}|tcp", self.ports),
            (None, Some(port), _) => format!("inbound|{port}||"),
            (None, None, _) => PASSTHROUGH.to_owned(),
        }
    }
}

impl Layout {
    /// `cluster_ranges` are the Pod and Service addresses, for which a sidecar asks before it connects.
    pub fn new(node: &NodeDescription, profile: &Profile, cluster_ranges: &Arc<[IpNet]>) -> Self {
        let has_internal_listeners = node.has_internal_listeners();
        let inbound = |ports: Ports| {
            let plain = Inbound::new(profile, ports);
            // Without certificates a STRICT port still listens, and its filters refuse everyone.
            let mode = if node.cert_dir.is_some() { profile.mtls_mode(plain.ports.number()) } else { plain.mode };
            let dials_at_first_byte =
                !has_internal_listeners && plain.protocol != Protocol::Http && may_ask_about_tcp(profile, &plain.ports);
            Inbound { mode, dials_at_first_byte, ..plain }
        };
        let ports: BTreeSet<Ports> = match &node.role {
            Role::OwnListeners | Role::Waypoint { .. } => BTreeSet::new(),
            Role::Standalone { listen, .. } => {
                listen.iter().map(|exposure| Ports::One(exposure.workload_port)).collect()
            }
            Role::Sidecar => {
                let mut own = profile.configured_ports();
                own.retain(|port| !RESERVED_PORTS.contains(port));
                own.iter().copied().map(Ports::One).chain([Ports::AllBut(own.clone())]).collect()
            }
        };
        Self {
            role: node.role.clone(),
            mesh: profile.mesh.clone(),
            limits: Limits::new(profile.connections, node.listens_with_keepalive()),
            inbound: ports.into_iter().map(inbound).collect(),
            entrances: Vec::new(),
            opens_tunnels: false,
            cluster_ranges: if node.role == Role::Sidecar { ranges_for(node, cluster_ranges) } else { Arc::default() },
            cert_dir: node.cert_dir.clone(),
            revocations: Revocations::default(),
            ipv6: node.role.is_meshed() && node.ipv6,
            has_internal_listeners,
        }
    }

    /// Has a sidecar take tunnels for each of its ports, as ztunnel calls it.
    pub(crate) fn add_own_entrance(&mut self, profile: &Profile) {
        self.inbound.retain(|inbound| inbound.ports != Ports::One(HBONE_PORT));
        let ports = self.inbound.iter().map(|inbound| inbound.ports.clone().tunnelled(None));
        let inbound = ports.map(|ports| Inbound::new(profile, ports)).collect();
        self.entrances.push(Entrance { fronted: None, addresses: Vec::new(), inbound });
    }

    /// Has a waypoint take the tunnels for `addresses`. A Service has only the ports that it declares.
    pub(crate) fn add_entrance(&mut self, fronted: &Fronted, addresses: Vec<IpAddr>, profile: &Profile) {
        let declared: BTreeSet<u16> = profile.ports.keys().copied().collect();
        let others = matches!(fronted, Fronted::Workload(_)).then(|| Ports::AllBut(declared.clone()));
        let ports = declared.into_iter().map(Ports::One).chain(others);
        let inbound: Vec<_> =
            ports.map(|ports| Inbound::new(profile, ports.tunnelled(Some(fronted.clone())))).collect();
        // Envoy rejects a listener without chains.
        if !inbound.is_empty() {
            self.entrances.push(Entrance { fronted: Some(fronted.clone()), addresses, inbound });
        }
    }

    pub(crate) fn is_waypoint(&self) -> bool {
        matches!(self.role, Role::Waypoint { .. })
    }

    pub(crate) fn takes_tunnels(&self) -> bool {
        self.is_waypoint() || !self.entrances.is_empty()
    }

    fn all_inbound(&self) -> impl Iterator<Item = &Inbound> {
        self.inbound.iter().chain(self.entrances.iter().flat_map(|entrance| &entrance.inbound))
    }

    /// The HTTP chains that the listeners name.
    pub fn http_ports(&self) -> impl Iterator<Item = &Ports> {
        self.all_inbound().filter(|inbound| inbound.protocol != Protocol::Tcp).map(|inbound| &inbound.ports)
    }

    /// The TCP chains that the listeners name.
    pub fn tcp_ports(&self) -> impl Iterator<Item = &Ports> {
        self.all_inbound().filter(|inbound| inbound.protocol != Protocol::Http).map(|inbound| &inbound.ports)
    }

    /// The TLS inspectors that the listeners name.
    pub fn inspector_ports(&self) -> impl Iterator<Item = &Ports> {
        self.all_inbound().filter(|inbound| self.switches_inspector(inbound)).map(|inbound| &inbound.ports)
    }

    /// Whether the TLS inspector is on only while a rule needs it. A sidecar's socket always inspects the ports that it
    /// sniffs.
    pub(crate) fn switches_inspector(&self, inbound: &Inbound) -> bool {
        let may_skip = match inbound.protocol {
            Protocol::Http => false,
            Protocol::Tcp => true,
            Protocol::Sniffed => self.role != Role::Sidecar || inbound.ports.via() == Via::Tunnel,
        };
        may_skip && inbound.mode == MtlsMode::Disable
    }

    /// It follows the mesh's providers and not the policies, so that deleting a CUSTOM policy closes nothing.
    pub(crate) fn has_checkpoint(&self) -> bool {
        let mut authorizers = self.mesh.providers.iter().flat_map(|provider| &provider.authorizer);
        self.has_internal_listeners
            && self.tcp_ports().next().is_some()
            && authorizers.any(|authorizer| authorizer.protocol == AuthorizerProtocol::Grpc)
    }
}

/// Ranges that were stated for IPv4 alone say nothing of where the Pods' IPv6 addresses are. The sidecar then asks about
/// each one, or it would call meshed Pods in plaintext.
fn ranges_for(node: &NodeDescription, ranges: &Arc<[IpNet]>) -> Arc<[IpNet]> {
    if node.ipv6 && !ranges.is_empty() && ranges.iter().all(|range| range.addr().is_ipv4()) {
        return ranges.iter().copied().chain([Ipv6Net::default().into()]).collect();
    }
    ranges.clone()
}
