//! The ways in which a workload is called, each as one profile.

use std::{collections::BTreeMap, net::IpAddr, str::FromStr, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::{
    Attribute, Binding, Catalog, Destination, Gateway, Hop, MtlsMode, Passage, PortSet, Profile, Relay, Request, Rule,
    Shared, Value, Verdicts, Workload,
};

/// What the caller dials. A name is of the workload's namespace.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, derive_more::Display)]
#[serde(into = "String", try_from = "String")]
pub enum Via {
    #[display("service/{_0}")]
    Service(Arc<str>),
    #[display("serviceentry/{_0}")]
    Entry(Arc<str>),
    /// The Pod's address, through the Pod's own waypoint if it has one.
    #[display("address")]
    Address,
    /// The Pod's address, round every waypoint.
    #[display("direct")]
    Direct,
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{0:?} is no way to call a workload; write service/NAME, serviceentry/NAME, address or direct")]
pub struct ViaError(String);

impl FromStr for Via {
    type Err = ViaError;

    fn from_str(text: &str) -> Result<Self, ViaError> {
        match text.split_once('/') {
            Some(("service" | "svc", name)) if !name.is_empty() => Ok(Self::Service(name.into())),
            Some(("serviceentry" | "se", name)) if !name.is_empty() => Ok(Self::Entry(name.into())),
            None if text == "address" => Ok(Self::Address),
            None if text == "direct" => Ok(Self::Direct),
            _ => Err(ViaError(text.to_owned())),
        }
    }
}

impl TryFrom<String> for Via {
    type Error = ViaError;

    fn try_from(text: String) -> Result<Self, ViaError> {
        text.parse()
    }
}

impl From<Via> for String {
    fn from(via: Via) -> Self {
        via.to_string()
    }
}

impl Destination<'_> {
    pub fn via(self) -> Via {
        match self {
            Self::Service(service) => Via::Service(service.name.name.clone()),
            Self::Entry(entry) => Via::Entry(entry.name.name.clone()),
            Self::Workload(_) => Via::Address,
        }
    }

    /// From the ports that callers dial to those of `workload`. `None` if they are the same, whichever it is.
    pub fn ports_to(self, workload: &Workload) -> Option<BTreeMap<u16, u16>> {
        Some(self.ports()?.iter().filter_map(|port| Some((port.port, port.target_on(workload)?))).collect())
    }
}

impl Catalog {
    /// Whether the calls do not go straight to the workload. istiod forgets a waypoint that is missing.
    pub fn is_detour(&self, binding: &Binding) -> bool {
        binding.gateway().is_some() || (*binding != Binding::None && self.ambient_verdicts() == Verdicts::Rbacd)
    }

    /// Those of `fronts_of` that are.
    pub fn detours<'a>(&'a self, workload: &'a Workload) -> Vec<(Destination<'a>, Binding)> {
        let mut fronts = self.fronts_of(workload);
        fronts.retain(|(_, binding)| self.is_detour(binding));
        fronts
    }

    /// What decides the calls that take one of the `detours`, over both hops.
    pub fn detour_profile(&self, workload: &Workload, front: Destination<'_>, binding: &Binding) -> Profile {
        let relay = binding.gateway().map(|gateway| self.relay(gateway, workload));
        self.passage_profile(front, binding, front.ports_to(workload), relay)
    }

    /// What decides the calls to `front` before they reach any workload.
    pub fn first_hop(&self, front: Destination<'_>, binding: &Binding) -> Profile {
        let ports = front.ports().filter(|ports| !ports.is_empty());
        self.passage_profile(front, binding, ports.map(|it| it.iter().map(|it| (it.port, it.port)).collect()), None)
    }

    fn passage_profile(
        &self,
        front: Destination<'_>,
        binding: &Binding,
        ports: Option<BTreeMap<u16, u16>>,
        relay: Option<Relay>,
    ) -> Profile {
        let profile = match binding.gateway() {
            Some(gateway) => self.waypoint_profile(gateway, front),
            None => {
                let nothing = self.profile_of(&[], |_| Vec::new(), |_, _| false, &BTreeMap::new());
                Profile { hop: Hop::Waypoint, verdicts: self.ambient_verdicts(), ..nothing }
            }
        };
        let (waypoint, fault) = match self.is_detour(binding) {
            true => (binding.name().cloned(), binding.fault()),
            false => (None, None),
        };
        Profile { passage: Some(Arc::new(Passage { waypoint, ports, fault, relay })), ..profile }
    }

    /// The profile of each of the `detours`, and last that of a direct call.
    pub fn routes(&self, workload: &Workload) -> Vec<(Via, Profile)> {
        let detours = self.detours(workload).into_iter();
        let detours = detours.map(|(front, binding)| (front.via(), self.detour_profile(workload, front, &binding)));
        detours.chain([(Via::Direct, self.effective_profile(workload))]).collect()
    }

    fn relay(&self, gateway: &Gateway, workload: &Workload) -> Relay {
        let profile = self.effective_profile(workload);
        // Istio's waypoint knows no mTLS but the tunnel's, and rbacd's sidecars beside it take none.
        let is_understood = self.ambient_verdicts() == Verdicts::Rbacd || profile.verdicts == Verdicts::Istio;
        let mut relay = Relay {
            principal: is_understood.then(|| self.waypoint_principal(gateway)),
            sources: Vec::new(),
            destinations: Vec::new(),
            profile,
        };
        // Replicas share a profile as long as their addresses are left out.
        if relay.profile.looks_at(|it| matches!(it, Attribute::SourceIp | Attribute::RemoteIp)) {
            relay.sources = self.waypoint_pods(gateway).flat_map(|pod| &pod.addresses).copied().collect();
        }
        if relay.profile.looks_at(|it| *it == Attribute::DestinationIp) {
            relay.destinations.clone_from(&workload.addresses);
        }
        relay
    }
}

impl Passage {
    /// The workload's port for the one that is dialled.
    pub fn target(&self, port: u16) -> Option<u16> {
        self.ports.as_ref().map_or(Some(port), |ports| ports.get(&port).copied())
    }
}

impl Relay {
    /// `request` as the waypoint's Pods pass it on to `port`. There is at least one.
    pub fn requests(&self, request: &Request, port: u16) -> Vec<Request> {
        let mut onward = Request { http: request.http.clone(), ..Request::to_port(port) };
        // Only a tunnel can carry a port that no Service declares.
        let is_tunnelled = self.profile.takes_tunnels && !self.profile.ports.contains_key(&port);
        let has_identity = is_tunnelled || self.profile.mtls_mode(Some(port)) != MtlsMode::Disable;
        onward.principal = self.principal.clone().filter(|_| has_identity);
        let or_default = |known: &[IpAddr]| if known.is_empty() { vec![onward.source_ip] } else { known.to_vec() };
        let mut all = Vec::new();
        for source_ip in or_default(&self.sources) {
            let destinations = or_default(&self.destinations).into_iter();
            all.extend(destinations.map(|destination_ip| Request { source_ip, destination_ip, ..onward.clone() }));
        }
        all
    }
}

impl Profile {
    /// Whether a rule of any of its policies tests such an attribute.
    pub fn looks_at(&self, is_wanted: impl Fn(&Attribute) -> bool) -> bool {
        let mut conditions = self.policies.iter().flat_map(|policy| &policy.rules).flat_map(Rule::conditions);
        conditions.any(|condition| is_wanted(&condition.attribute))
    }

    /// Whether rbacd refuses all callers but the workload's waypoints, on every port.
    pub fn refuses_bypass(&self) -> bool {
        self.policies.iter().any(|policy| policy.is_built_in() && policy.rules.iter().all(|rule| rule.to.is_empty()))
    }

    /// This effective profile for the calls that would take a detour if there were one, in the ports that they dial.
    pub fn without_detour(&self, ports: Option<BTreeMap<u16, u16>>) -> Self {
        let mut profile = self.clone();
        profile.peer_authentications.clear();
        if let Some(ports) = &ports {
            let dialled = |is_wanted: &dyn Fn(u16) -> bool| {
                Vec::from_iter(ports.iter().filter(|(_, target)| is_wanted(**target)).map(|(port, _)| *port))
            };
            profile.ports = ports.iter().filter_map(|(port, target)| Some((*port, *self.ports.get(target)?))).collect();
            let unguarded = dialled(&|target| self.unguarded.contains(target));
            profile.unguarded = PortSet { all_but: false, listed: unguarded.into_iter().collect() };
            for policy in &mut profile.policies {
                let mut renumbered = (**policy).clone();
                let conditions =
                    renumbered.rules.iter_mut().flat_map(|it| it.to.iter_mut().flatten().chain(&mut it.when));
                for condition in conditions.filter(|condition| condition.attribute == Attribute::Port) {
                    let fitting = dialled(&|target| condition.ports().any(|port| port == target));
                    // No list may be empty, and nobody dials port 0.
                    condition.values = fitting.into_iter().chain([0]).map(Value::Port).collect();
                }
                if renumbered.rules != policy.rules {
                    *policy = Shared::new(renumbered);
                }
            }
        }
        profile.passage = Some(Arc::new(Passage { waypoint: None, ports, fault: None, relay: None }));
        profile
    }
}
