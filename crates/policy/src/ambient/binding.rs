//! The waypoint through which a Service, a ServiceEntry or a Pod's address is called.

use std::{iter::once, sync::Arc};

use crate::{
    Attachment, Catalog, Gateway, Key, Kind, Name, Service, ServiceEntry, ServicePort, Shared, Target, Verdicts,
    WaypointLabel, Workload, well_known::WAYPOINT_CLASS,
};

/// What a caller dials.
#[derive(Clone, Copy, Debug)]
pub enum Destination<'a> {
    Service(&'a Service),
    Entry(&'a ServiceEntry),
    Workload(&'a Workload),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Binding {
    None,
    Bound(Shared<Gateway>),
    /// No such Gateway counts as a waypoint.
    Missing(Name),
    Refused(Name, Refusal),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
pub enum Refusal {
    #[strum(to_string = "does not admit this namespace in its listener's allowedRoutes")]
    Namespace,
    #[strum(to_string = "is not for this kind of traffic, by its label istio.io/waypoint-for")]
    Traffic,
    #[strum(to_string = "gets no calls to a headless Service, since those go to the Pods' addresses")]
    Headless,
    #[strum(to_string = "gets no calls to a Service of type ExternalName, which has no address")]
    ExternalName,
    #[strum(to_string = "is rbacd's, and serves no ServiceEntry")]
    Entry,
}

impl<'a> Destination<'a> {
    pub fn name(self) -> &'a Name {
        match self {
            Self::Service(service) => &service.name,
            Self::Entry(entry) => &entry.name,
            Self::Workload(workload) => &workload.name,
        }
    }

    pub fn key(self) -> Key {
        let kind = match self {
            Self::Service(_) => Kind::Service,
            Self::Entry(_) => Kind::ServiceEntry,
            Self::Workload(workload) => Kind::Workload(workload.kind),
        };
        Key { kind, name: self.name().clone() }
    }

    /// `None` for a workload, on whose address any port can be called.
    pub fn ports(self) -> Option<&'a [ServicePort]> {
        match self {
            Self::Service(service) => Some(&service.ports),
            Self::Entry(entry) => Some(&entry.ports),
            Self::Workload(_) => None,
        }
    }

    pub(super) fn label(self) -> WaypointLabel {
        match self {
            Self::Service(service) => service.waypoint.clone(),
            Self::Entry(entry) => entry.waypoint.clone(),
            Self::Workload(workload) => WaypointLabel::of(&workload.labels, &workload.name.namespace),
        }
    }
}

impl Binding {
    pub fn gateway(&self) -> Option<&Shared<Gateway>> {
        if let Self::Bound(gateway) = self { Some(gateway) } else { None }
    }

    /// The waypoint that is asked for.
    pub fn name(&self) -> Option<&Name> {
        match self {
            Self::None => None,
            Self::Bound(gateway) => Some(&gateway.name),
            Self::Missing(name) | Self::Refused(name, _) => Some(name),
        }
    }

    /// Why the waypoint that is asked for is not used.
    pub fn fault(&self) -> Option<String> {
        match self {
            Self::None | Self::Bound(_) => None,
            Self::Missing(name) => Some(format!("the waypoint {name} does not exist or is not ready")),
            Self::Refused(name, refusal) => Some(format!("the waypoint {name} {refusal}")),
        }
    }
}

impl Catalog {
    pub fn binding(&self, destination: Destination<'_>) -> Binding {
        let (own, namespace) = (destination.label(), &destination.name().namespace);
        let Some(name) = own.or(self.enrolment(namespace).map(|it| &it.waypoint)).name().cloned() else {
            return Binding::None;
        };
        // A namespace's label is meant only for what its waypoint can take.
        let misfit = |refusal| match own {
            WaypointLabel::Unstated => Binding::None,
            _ => Binding::Refused(name.clone(), refusal),
        };
        if matches!(destination, Destination::Service(service) if service.is_headless) {
            return misfit(Refusal::Headless);
        }
        if matches!(destination, Destination::Service(service) if service.is_alias) {
            return misfit(Refusal::ExternalName);
        }
        if matches!(destination, Destination::Entry(_)) && self.ambient_verdicts() == Verdicts::Rbacd {
            return misfit(Refusal::Entry);
        }
        let Some(gateway) = self.waypoint(&name) else { return Binding::Missing(name) };
        let is_for = gateway.waypoint.as_ref().is_some_and(|waypoint| match destination {
            Destination::Workload(_) => waypoint.for_workloads,
            Destination::Service(_) | Destination::Entry(_) => waypoint.for_services,
        });
        let is_mistaken = gateway.waypoint.as_ref().is_some_and(|waypoint| waypoint.has_unknown_traffic);
        if is_mistaken && self.ambient_verdicts() == Verdicts::Rbacd {
            Binding::Refused(name, Refusal::Traffic)
        } else if !is_for {
            misfit(Refusal::Traffic)
        } else if self.admits(gateway, namespace) {
            Binding::Bound(gateway.clone())
        } else {
            Binding::Refused(name, Refusal::Namespace)
        }
    }

    pub(crate) fn admits(&self, gateway: &Gateway, namespace: &str) -> bool {
        let labels = || {
            let mut labels = self.enrolment(namespace).map(|it| it.labels.clone()).unwrap_or_default();
            labels.insert("kubernetes.io/metadata.name".to_owned(), namespace.to_owned());
            labels
        };
        gateway.waypoint.as_ref().is_some_and(|it| it.admits(*gateway.name.namespace == *namespace, labels))
    }

    fn services_and_entries_in(&self, namespace: &str) -> impl Iterator<Item = Destination<'_>> + use<'_> {
        let services = self.services_in(namespace).map(|service| Destination::Service(service));
        services.chain(self.service_entries_in(namespace).map(|entry| Destination::Entry(entry)))
    }

    /// All that is bound to a waypoint.
    pub fn behind(&self, gateway: &Gateway) -> Vec<Destination<'_>> {
        let own = &gateway.name.namespace;
        let in_namespace = |namespace: &Arc<str>| {
            let workloads = self.workloads_in(namespace).map(|workload| Destination::Workload(workload));
            self.services_and_entries_in(namespace).chain(workloads)
        };
        let all = once(own).chain(self.waypoint_users(own)).flat_map(in_namespace);
        all.filter(|it| self.binding(*it).gateway().is_some_and(|bound| bound.name == gateway.name)).collect()
    }

    /// The Services and ServiceEntries that select `workload`, and last itself.
    pub fn fronts_of<'a>(&'a self, workload: &'a Workload) -> Vec<(Destination<'a>, Binding)> {
        let selecting = self.services_and_entries_in(&workload.name.namespace).filter(|front| match front {
            Destination::Service(service) => service.selects(workload),
            Destination::Entry(entry) => entry.selects(workload),
            Destination::Workload(_) => false,
        });
        selecting.chain([Destination::Workload(workload)]).map(|front| (front, self.binding(front))).collect()
    }

    /// The Service or ServiceEntry that a policy of `namespace` targets.
    pub fn targeted(&self, namespace: &str, target: &Target) -> Option<Destination<'_>> {
        let name = Name::new(namespace, &target.name);
        match target.kind.as_str() {
            "Service" => self.service(&name).map(|service| Destination::Service(service)),
            "ServiceEntry" => self.service_entry(&name).map(|entry| Destination::Entry(entry)),
            _ => None,
        }
    }

    /// The targets of a policy in `namespace` that need a waypoint and have none, each with the cause.
    pub fn unenforced_targets(&self, namespace: &str, attachment: &Attachment) -> Vec<(Target, String)> {
        let cause = |target: &Target| match (target.kind.as_str(), self.targeted(namespace, target)) {
            ("Gateway", _) => None,
            ("GatewayClass", _) if namespace != self.mesh().root_namespace || target.name != WAYPOINT_CLASS => {
                Some(format!("only the class {WAYPOINT_CLASS} can be targeted, and only from the root namespace"))
            }
            ("GatewayClass", _) => self.waypoints().next().is_none().then(|| "there is no waypoint".to_owned()),
            (_, None) => Some("it does not exist".to_owned()),
            (_, Some(destination)) => match self.binding(destination) {
                Binding::None => Some("it uses no waypoint".to_owned()),
                binding => binding.fault(),
            },
        };
        attachment.targets.iter().filter_map(|target| Some((target.clone(), cause(target)?))).collect()
    }
}
