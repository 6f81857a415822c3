//! The policies that a waypoint applies, and the one that makes callers go through it.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    Attachment, AuthorizationPolicy, Binding, Catalog, Destination, Gateway, Hop, Key, Kind, Meta, Name, Profile,
    Shared, Target, Verdicts, WaypointLabel, Workload,
    well_known::{WAYPOINT_BYPASS, WAYPOINT_CLASS},
};

impl Catalog {
    /// What `gateway` is served for the calls to `destination`. Its ports are those that the caller dials.
    pub fn waypoint_profile(&self, gateway: &Gateway, destination: Destination<'_>) -> Profile {
        self.profile_at(gateway, Some(destination))
    }

    /// Without a destination, what the waypoint applies to all of them.
    pub(crate) fn profile_at(&self, gateway: &Gateway, destination: Option<Destination<'_>>) -> Profile {
        let own = destination.map_or(&gateway.name, Destination::name).namespace.as_ref();
        let mut namespaces = vec![self.mesh().root_namespace.as_str()];
        for namespace in [&*gateway.name.namespace, own] {
            if !namespaces.contains(&namespace) {
                namespaces.push(namespace);
            }
        }
        let declared = match destination {
            Some(Destination::Workload(workload)) => self.declared_ports(workload),
            Some(front) => front.ports().into_iter().flatten().map(|port| (port.port, port)).collect(),
            None => BTreeMap::new(),
        };
        let applies = |meta: &Meta, attachment: &Attachment| {
            let is_meant = |target: &Target| self.is_meant(&meta.name.namespace, target, gateway, destination);
            attachment.is_unreadable || attachment.targets.iter().any(is_meant)
        };
        let verdicts = self.ambient_verdicts();
        let profile = Profile {
            hop: Hop::Waypoint,
            verdicts,
            ..self.profile_of(&namespaces, |all| all.values().collect(), applies, &declared)
        };
        match verdicts {
            Verdicts::Rbacd => profile.within_limits(self.budget_state(own)),
            Verdicts::Istio => profile,
        }
    }

    fn is_meant(&self, namespace: &str, target: &Target, gateway: &Gateway, called: Option<Destination<'_>>) -> bool {
        let name = match (target.kind.as_str(), called) {
            ("GatewayClass", _) => return namespace == self.mesh().root_namespace && target.name == WAYPOINT_CLASS,
            ("Gateway", _) => &gateway.name,
            ("Service", Some(Destination::Service(service))) => &service.name,
            ("ServiceEntry", Some(Destination::Entry(entry))) => &entry.name,
            _ => return false,
        };
        *name.namespace == *namespace && *name.name == target.name
    }

    /// The security resources that a waypoint applies to any call.
    pub fn waypoint_resources(&self, gateway: &Gateway) -> Vec<(Kind, &Meta)> {
        let (root, own) = (self.mesh().root_namespace.as_str(), &*gateway.name.namespace);
        let served = BTreeSet::from_iter(self.behind(gateway).into_iter().map(|it| &*it.name().namespace));
        let applies = |namespace: &str, attachment: &Attachment| {
            let is_meant = |target: &Target| {
                let is_bound =
                    |it: &Destination<'_>| self.binding(*it).gateway().is_some_and(|it| it.name == gateway.name);
                self.is_meant(namespace, target, gateway, self.targeted(namespace, target).filter(is_bound))
            };
            attachment.is_unreadable || attachment.targets.iter().any(is_meant)
        };
        let mut found = Vec::new();
        for namespace in &served | &BTreeSet::from([root, own]) {
            let Some(space) = self.namespace(namespace) else { continue };
            let policies = space.policies.values().filter(|it| applies(namespace, &it.attachment));
            found.extend(policies.map(|it| (Kind::AuthorizationPolicy, &it.meta)));
            let tokens = space.request_authentications.values().filter(|it| applies(namespace, &it.attachment));
            found.extend(tokens.map(|it| (Kind::RequestAuthentication, &it.meta)));
        }
        found
    }

    /// What its waypoints of ours enforce for `workload`, which holds only while its own proxy refuses a way round them.
    /// It leaves out a shared waypoint's own resources, whose status must name no tenant's Pod.
    pub fn enforced_at_waypoints(&self, workload: &Workload) -> BTreeSet<Key> {
        let mut keys = BTreeSet::new();
        if self.ambient_owner() != Verdicts::Rbacd || self.allows_bypass(workload) {
            return keys;
        }
        let is_near =
            |name: &Name| name.namespace == workload.name.namespace || *name.namespace == *self.mesh().root_namespace;
        for (front, binding) in self.fronts_of(workload) {
            let Some(profile) = binding.gateway().map(|gateway| self.waypoint_profile(gateway, front)) else {
                continue;
            };
            let near = profile.resources().filter(|(_, meta)| is_near(&meta.name));
            keys.extend(near.map(|(kind, meta)| Key { kind, name: meta.name.clone() }));
        }
        keys
    }

    /// Whether its own label, or else its namespace's, lets callers go round its waypoints.
    pub fn allows_bypass(&self, workload: &Workload) -> bool {
        let of_namespace = || self.enrolment(&workload.name.namespace)?.labels.get(WAYPOINT_BYPASS);
        workload.labels.get(WAYPOINT_BYPASS).or_else(of_namespace).is_some_and(|value| value == "allow")
    }

    /// Refuses all but the waypoints of `workload`, if it asks for any.
    pub(crate) fn waypoint_guard(&self, workload: &Workload) -> Option<Shared<AuthorizationPolicy>> {
        if self.ambient_verdicts() != Verdicts::Rbacd {
            return None;
        }
        let fronts = self.fronts_of(workload);
        if fronts.iter().all(|(_, binding)| *binding == Binding::None) || self.allows_bypass(workload) {
            return None;
        }
        let (mut principals, mut open, mut guarded) = (BTreeSet::new(), BTreeSet::new(), BTreeSet::new());
        for (front, binding) in &fronts {
            principals.extend(binding.gateway().map(|gateway| self.waypoint_principal(gateway)));
            match (front.ports(), binding) {
                // A headless Service, or one that nobody thought of, must not open a way round.
                (Some(_), Binding::None) if front.label() != WaypointLabel::None => {}
                (Some(ports), Binding::None) => open.extend(ports.iter().filter_map(|port| port.target_on(workload))),
                (Some(ports), _) => guarded.extend(ports.iter().filter_map(|port| port.target_on(workload))),
                (None, Binding::None) => {}
                // It comes last, and its own waypoint is for every port.
                (None, _) => open.clear(),
            }
        }
        Some(self.guards().get((Vec::from_iter(principals), open.difference(&guarded).copied().collect())))
    }
}
