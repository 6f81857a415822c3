//! Who enforces the policies of a workload, and what then really decides its requests.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{
    Action, Attachment, Catalog, Code, GatewayListener, Hop, Injection, Meta, MtlsMode, PortSet, Profile, Protocol,
    Redirection, Verdicts, Workload, WorkloadKind,
    marks::has_gateway_labels,
    well_known::{DATAPLANE_MODE, DEFAULT_REVISION, INJECT, REVISION},
};

/// The webhooks never inject there.
const SYSTEM_NAMESPACES: [&str; 3] = ["kube-system", "kube-public", "kube-node-lease"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Enforcer {
    /// A sidecar, waypoint or standalone proxy of this control plane.
    Rbacd,
    /// Istio's sidecar, gateway or waypoint, or any other revision's sidecar.
    Istio,
    /// `Catalog::ambient_owner` says whose.
    Ztunnel,
    None(Gap),
}

/// Why no proxy sees a request.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::Display,
    strum::VariantArray,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Gap {
    OlderThanLabel,
    OutsideMesh,
    /// One of those two, where the Namespace is not known.
    NotInjected,
    OptedOut,
    HostNetwork,
    ExcludedPort,
    NotCaptured,
    BypassesCapture,
    /// Only of a RequestAuthentication.
    TokensUnchecked,
}

impl Gap {
    pub fn cause(self) -> &'static str {
        match self {
            Self::OlderThanLabel => "it has no sidecar, being older than the label that asks for one",
            Self::OutsideMesh => "it has no sidecar, since its namespace is not labelled for injection",
            Self::NotInjected => "it has no sidecar",
            Self::OptedOut => "it or its namespace opts out of the sidecar",
            Self::HostNetwork => "it is on the host's network, and so gets no sidecar",
            Self::ExcludedPort => "the port is excluded from its sidecar's capture",
            Self::NotCaptured => "it is labelled for ambient mode, but istio-cni has not captured it",
            Self::BypassesCapture => "it opts out of ztunnel's inbound capture",
            Self::TokensUnchecked => "ztunnel cannot check tokens",
        }
    }

    pub fn remedy(self) -> &'static str {
        match self {
            Self::OlderThanLabel => "restart it",
            Self::OutsideMesh | Self::NotInjected => "label its namespace for injection, and restart it",
            Self::OptedOut => {
                "remove sidecar.istio.io/inject=false, istio-injection=disabled or istio.io/dataplane-mode=none, and \
                 restart it"
            }
            Self::HostNetwork => "turn hostNetwork off, or guard the port with the node's firewall",
            Self::ExcludedPort => "capture the port in its traffic.sidecar.istio.io annotations, and restart it",
            Self::NotCaptured => "check that istio-cni runs on its node, with ambient.enabled",
            Self::BypassesCapture => "remove the annotation ambient.istio.io/bypass-inbound-capture, and restart it",
            Self::TokensUnchecked => "give its Service a waypoint, and target that Service with targetRefs",
        }
    }
}

/// A policy selects a workload, but nothing enforces it there.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Unprotected {
    pub gap: Gap,
    /// Empty if it is the whole workload, or all but a few of its ports.
    pub ports: Vec<u16>,
}

impl Unprotected {
    fn on(ports: PortSet, enforcer: Enforcer) -> Self {
        match enforcer {
            Enforcer::None(gap) => Self { gap, ports: Vec::new() },
            _ if ports.all_but => Self { gap: Gap::ExcludedPort, ports: Vec::new() },
            _ => Self { gap: Gap::ExcludedPort, ports: ports.listed.into_iter().collect() },
        }
    }
}

/// The resource or the workload accepts it, or the workload has finished.
fn is_gap_harmless(workload: &Workload, meta: &Meta) -> bool {
    meta.ignores(Code::Unprotected) || workload.marks.accepts_gaps || workload.marks.has_finished
}

impl Catalog {
    pub fn enforcer(&self, workload: &Workload) -> Enforcer {
        let marks = &workload.marks;
        let is_ours = self.revision_of(workload).is_none_or(|it| self.revision().is_empty() || it == self.revision());
        let sidecar = if is_ours { Enforcer::Rbacd } else { Enforcer::Istio };
        match &marks.sidecar {
            _ if self.has_stream(&workload.name) || workload.kind == WorkloadKind::Entry => return Enforcer::Rbacd,
            Some(mark) if !mark.is_istio && !marks.host_network => return sidecar,
            None if self.waypoint_run_by(workload).is_some() && self.ambient_owner() == Verdicts::Rbacd => {
                return Enforcer::Rbacd;
            }
            _ if self.is_istio_gateway(workload) => return Enforcer::Istio,
            _ if marks.host_network => return Enforcer::None(Gap::HostNetwork),
            Some(_) => return Enforcer::Istio,
            None => {}
        }
        let enrolment = self.enrolment(&workload.name.namespace);
        let leaves_ambient_mode = workload.labels.get(DATAPLANE_MODE).is_some_and(|mode| mode == "none");
        match self.injection(workload) {
            Injection::Asked(_) if !workload.is_live() => sidecar,
            _ if self.asks_for_ambient(workload) => self.ambient_enforcer(workload),
            Injection::Asked(_) => Enforcer::None(Gap::OlderThanLabel),
            Injection::Refused => Enforcer::None(Gap::OptedOut),
            Injection::Unstated if enrolment.is_some_and(|it| it.is_ambient) => Enforcer::None(Gap::OptedOut),
            Injection::Unstated if enrolment.is_some_and(|it| it.is_live) => Enforcer::None(Gap::OutsideMesh),
            Injection::Unstated if workload.is_live() => Enforcer::None(Gap::NotInjected),
            // Its Namespace is kept elsewhere. What it opts out of shows that to be ambient.
            Injection::Unstated if marks.bypasses_capture => Enforcer::None(Gap::BypassesCapture),
            Injection::Unstated if leaves_ambient_mode => Enforcer::None(Gap::OptedOut),
            Injection::Unstated => Enforcer::Rbacd,
        }
    }

    /// Istio's ztunnel is never vouched for, so its labels are enough.
    fn ambient_enforcer(&self, workload: &Workload) -> Enforcer {
        let is_missed =
            workload.is_live() && !workload.addresses.is_empty() && workload.marks.redirection == Redirection::Absent;
        if workload.marks.bypasses_capture {
            Enforcer::None(Gap::BypassesCapture)
        } else if is_missed && self.ambient_owner() == Verdicts::Rbacd {
            Enforcer::None(Gap::NotCaptured)
        } else {
            Enforcer::Ztunnel
        }
    }

    pub fn enforcer_on(&self, workload: &Workload, port: u16) -> Enforcer {
        match self.enforcer(workload) {
            enforcer @ Enforcer::None(_) => enforcer,
            enforcer if self.unguarded(workload, enforcer).contains(port) => Enforcer::None(Gap::ExcludedPort),
            enforcer => enforcer,
        }
    }

    /// That of its injection, or else of the labels that ask for one.
    pub fn revision_of(&self, workload: &Workload) -> Option<String> {
        match (&workload.marks.sidecar, self.injection(workload)) {
            (Some(mark), _) => mark.revision.as_deref().map(str::to_owned),
            (None, _) if self.is_istio_gateway(workload) => workload.labels.get(REVISION).cloned(),
            (None, Injection::Asked(revision)) => Some(revision),
            (None, _) => None,
        }
    }

    /// As the webhooks' selectors have it: a refusal wins, and then the namespace's label.
    fn injection(&self, workload: &Workload) -> Injection {
        let of_namespace = self.enrolment(&workload.name.namespace).map(|namespace| namespace.injection.clone());
        let opts_in = workload.labels.get(INJECT).is_some_and(|value| value == "true");
        match (of_namespace.unwrap_or_default(), workload.labels.get(REVISION)) {
            _ if workload.marks.opts_out => Injection::Refused,
            (Injection::Unstated, Some(revision)) => Injection::Asked(revision.clone()),
            (Injection::Unstated, None) if opts_in => Injection::Asked(DEFAULT_REVISION.to_owned()),
            (stated, _) => stated,
        }
    }

    /// A Gateway resource makes no gateway of a Pod that runs, since it could select one without a proxy.
    pub fn is_istio_gateway(&self, workload: &Workload) -> bool {
        let is_named = || self.gateways().any(|gateway| gateway.names_istio_gateways() && gateway.selects(workload));
        let looks_so = workload.marks.is_gateway || has_gateway_labels(&workload.labels);
        !workload.marks.is_no_gateway && (looks_so || (!workload.is_live() && is_named()))
    }

    fn verdicts_of(&self, enforcer: Enforcer) -> Verdicts {
        self.stated_verdicts().unwrap_or(match enforcer {
            Enforcer::Istio => Verdicts::Istio,
            Enforcer::Ztunnel | Enforcer::None(Gap::BypassesCapture) => self.ambient_owner(),
            Enforcer::Rbacd | Enforcer::None(_) => Verdicts::Rbacd,
        })
    }

    fn unguarded(&self, workload: &Workload, enforcer: Enforcer) -> PortSet {
        match enforcer {
            Enforcer::None(_) => return PortSet::all(),
            // Neither has a sidecar's capture.
            Enforcer::Ztunnel => return PortSet::default(),
            Enforcer::Istio if self.is_istio_gateway(workload) => return PortSet::default(),
            Enforcer::Istio | Enforcer::Rbacd => {}
        }
        match (&workload.marks.included_ports, self.verdicts_of(enforcer)) {
            // Istio then reads no exclusion.
            (Some(included), Verdicts::Istio) => PortSet { all_but: true, listed: included.iter().copied().collect() },
            _ => PortSet { all_but: false, listed: workload.uncaptured_ports.iter().copied().collect() },
        }
    }

    /// What decides the requests that go straight to `workload`; `routes` has those through a waypoint too. `profile`
    /// is what a sidecar of ours would be served for it.
    pub fn effective_profile(&self, workload: &Workload) -> Profile {
        let enforcer = self.enforcer(workload);
        if enforcer == Enforcer::Ztunnel {
            return self.ztunnel_profile(workload);
        }
        if let Some(gateway) = self.waypoint_run_by(workload).filter(|_| !matches!(enforcer, Enforcer::None(_))) {
            return self.profile_at(gateway, None);
        }
        let revision = self.revision_of(workload).filter(|_| enforcer == Enforcer::Istio);
        let of_revision = revision.and_then(|revision| self.as_revision(&revision, &workload.name.namespace));
        let catalog = of_revision.as_ref().unwrap_or(self);
        let mut profile = match self.verdicts_of(enforcer) {
            Verdicts::Rbacd => catalog.profile(workload),
            // Our limits close nothing that Istio enforces.
            Verdicts::Istio => catalog.unlimited_profile(workload),
        };
        profile.verdicts = self.verdicts_of(enforcer);
        profile.unguarded = self.unguarded(workload, enforcer);
        profile.takes_tunnels = enforcer == Enforcer::Rbacd
            && workload.kind != WorkloadKind::Entry
            && [profile.verdicts, self.ambient_owner()] == [Verdicts::Rbacd; 2];
        if enforcer == Enforcer::Istio && self.is_istio_gateway(workload) {
            self.make_gateway(&mut profile, workload);
        } else if profile.verdicts == Verdicts::Istio {
            profile.trusted_hops = profile.hops_trusted_by_istio();
        }
        profile
    }

    fn make_gateway(&self, profile: &mut Profile, workload: &Workload) {
        let services = self.services_in(&workload.name.namespace).filter(|service| service.selects(workload));
        let service_ports: Vec<_> = services.flat_map(|service| &service.ports).collect();
        let mut listeners: BTreeMap<u16, GatewayListener> = BTreeMap::new();
        for (number, listener) in self.gateways().filter(|it| it.selects(workload)).flat_map(|it| &it.listeners) {
            let target = service_ports.iter().filter(|port| port.port == *number).find_map(|it| it.target_on(workload));
            listener.add_to(&mut listeners, target.unwrap_or(*number));
        }
        // A Gateway that is kept elsewhere may end TLS on a port that the Service calls `https`.
        for protocol in profile.ports.values_mut().filter(|protocol| **protocol == Protocol::Tcp) {
            *protocol = Protocol::Sniffed;
        }
        profile.ports.extend(listeners.iter().map(|(port, listener)| (*port, listener.protocol)));
        profile.gateway = Some(listeners.iter().map(|(port, listener)| (*port, listener.mode)).collect());
        profile.peer_authentications.clear();
        profile.trusted_hops.get_or_insert(self.mesh().gateway_trusted_hops);
    }

    /// The identity with which `caller` arrives. `target` is an effective profile.
    pub fn principal_of(&self, caller: &Workload, target: &Profile, port: u16) -> Option<String> {
        let enforcer = self.enforcer(caller);
        // A proxy tunnels only to those of its own control plane.
        let tunnels = self.verdicts_of(enforcer) == target.verdicts;
        let offers_mtls = match enforcer {
            _ if (target.hop == Hop::Waypoint || target.passage.is_some()) && !self.honours_waypoints(caller) => false,
            Enforcer::Ztunnel | Enforcer::None(Gap::BypassesCapture) => tunnels,
            Enforcer::Rbacd | Enforcer::Istio => tunnels || target.hop == Hop::Sidecar,
            Enforcer::None(_) => false,
        };
        let is_tunnelled = target.takes_tunnels && matches!(enforcer, Enforcer::Ztunnel | Enforcer::None(_));
        let is_accepted =
            !target.unguarded.contains(port) && (is_tunnelled || target.mtls_mode(Some(port)) != MtlsMode::Disable);
        (offers_mtls && is_accepted).then(|| caller.principal(&self.mesh().trust_domain))
    }

    /// Whether its calls are sent through the waypoint of what it dials. Those of Istio's sidecars go round.
    pub fn honours_waypoints(&self, caller: &Workload) -> bool {
        match self.enforcer(caller) {
            Enforcer::Ztunnel | Enforcer::None(Gap::BypassesCapture) => true,
            Enforcer::None(_) => false,
            enforcer => {
                [self.verdicts_of(enforcer), self.ambient_verdicts()] == [Verdicts::Rbacd; 2]
                    && self.waypoint_run_by(caller).is_none()
            }
        }
    }

    /// For a security resource that selects `workload`. `None` also if the gap has been accepted.
    pub fn unprotected(&self, workload: &Workload, meta: &Meta, attachment: &Attachment) -> Option<Unprotected> {
        if is_gap_harmless(workload, meta) {
            return None;
        }
        let enforcer = self.enforcer(workload);
        if enforcer == Enforcer::Ztunnel && self.ambient_owner() == Verdicts::Rbacd && self.is_about_tokens(meta) {
            return Some(Unprotected { gap: Gap::TokensUnchecked, ports: Vec::new() });
        }
        let mut ports = self.unguarded(workload, enforcer);
        if ports.is_empty() {
            return None;
        }
        ports.intersect(self.ports_guarded_by(meta));
        let is_mesh_wide = *meta.name.namespace == *self.mesh().root_namespace
            && attachment.selector.is_empty()
            && attachment.targets.is_empty();
        match enforcer {
            _ if ports.is_empty() => None,
            Enforcer::None(_) if is_mesh_wide && !self.is_in_mesh(&workload.name.namespace) => None,
            _ => Some(Unprotected::on(ports, enforcer)),
        }
    }

    /// The same for one that its waypoint enforces. A rule's ports are a Service's there, so every open port counts.
    pub fn way_round_waypoint(&self, workload: &Workload, meta: &Meta) -> Option<Unprotected> {
        let enforcer = self.enforcer(workload);
        let ports = self.unguarded(workload, enforcer);
        if ports.is_empty() || is_gap_harmless(workload, meta) {
            return None;
        }
        Some(Unprotected::on(ports, enforcer))
    }

    /// The same for any security resource that selects `workload` and can refuse a request.
    pub fn unprotected_by_any(&self, workload: &Workload) -> Option<Unprotected> {
        if self.unguarded(workload, self.enforcer(workload)).is_empty() {
            return None;
        }
        let profile = self.effective_profile(workload);
        let enforced = profile.policies.iter().filter(|it| !it.dry_run && it.action != Action::Audit);
        (enforced.map(|it| (&it.meta, &it.attachment)))
            .chain(profile.peer_authentications.iter().map(|it| (&it.meta, &it.attachment)))
            .chain(profile.request_authentications.iter().map(|it| (&it.meta, &it.attachment)))
            .filter_map(|(meta, attachment)| self.unprotected(workload, meta, attachment))
            .reduce(|mut all, more| {
                all.ports.extend(more.ports);
                all.ports.sort_unstable();
                all.ports.dedup();
                all
            })
    }

    fn is_about_tokens(&self, meta: &Meta) -> bool {
        let found = self.namespace(&meta.name.namespace).and_then(|it| it.request_authentications.get(&meta.name.name));
        found.is_some_and(|policy| policy.meta.digest == meta.digest)
    }

    /// The ports on which the resource that `meta` belongs to has a say.
    fn ports_guarded_by(&self, meta: &Meta) -> PortSet {
        let policy = self.policy(&meta.name).filter(|policy| policy.meta.digest == meta.digest);
        if let Some(policy) = policy.filter(|policy| policy.action != Action::Allow) {
            let mut ports = PortSet::default();
            policy.rules.iter().for_each(|rule| ports.add_reached_by(rule, |_| true));
            return ports;
        }
        let peer = self.namespace(&meta.name.namespace).and_then(|it| it.peer_authentications.get(&meta.name.name));
        let Some(peer) = peer.filter(|peer| peer.meta.digest == meta.digest && !peer.fails_closed) else {
            return PortSet::all();
        };
        let all_but = peer.mode == Some(MtlsMode::Strict);
        let exceptions = peer.port_modes.iter().filter(|(_, mode)| (**mode == MtlsMode::Strict) != all_but);
        PortSet { all_but, listed: exceptions.map(|(port, _)| *port).collect() }
    }

    /// Without a cluster's word, only the control plane's and Kubernetes' own namespaces are taken to be outside.
    pub fn is_in_mesh(&self, namespace: &str) -> bool {
        match self.enrolment(namespace) {
            Some(known) if known.is_in_mesh() => true,
            Some(known) if known.is_live || known.injection == Injection::Refused => false,
            _ => namespace != self.mesh().root_namespace && !SYSTEM_NAMESPACES.contains(&namespace),
        }
    }
}
