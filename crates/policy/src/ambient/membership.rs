//! Which workloads ztunnel fronts, and which are waypoints.

use crate::{
    Catalog, Enforcer, Gateway, GatewayApi, Name, Redirection, Shared, Verdicts, Workload, WorkloadKind,
    well_known::{DATAPLANE_MODE, TUNNEL, WAYPOINT_CLASS},
};

impl Catalog {
    /// Those that `--verdicts` asks for, or else the owner's.
    pub fn ambient_verdicts(&self) -> Verdicts {
        self.stated_verdicts().unwrap_or_else(|| self.ambient_owner())
    }

    pub(crate) fn asks_for_ambient(&self, workload: &Workload) -> bool {
        match workload.labels.get(DATAPLANE_MODE) {
            Some(mode) => mode == "ambient",
            None => self.enrolment(&workload.name.namespace).is_some_and(|namespace| namespace.is_ambient),
        }
    }

    /// Whether its node's ztunnel has it, or may be handed it at any moment.
    pub fn is_ambient(&self, workload: &Workload) -> bool {
        let marks = &workload.marks;
        workload.kind != WorkloadKind::Entry
            && marks.sidecar.is_none()
            && !marks.host_network
            && (marks.redirection != Redirection::Absent || self.asks_for_ambient(workload))
    }

    /// Whether a tunnel to its port 15008 is answered.
    pub fn speaks_hbone(&self, workload: &Workload) -> bool {
        let is_redirected = match workload.marks.redirection {
            Redirection::Enabled => true,
            Redirection::Pending => false,
            Redirection::Absent => !workload.is_live(),
        };
        let has_own_sidecar = || {
            self.ambient_verdicts() == Verdicts::Rbacd
                && workload.marks.sidecar.is_some()
                && self.enforcer(workload) == Enforcer::Rbacd
        };
        (is_redirected && self.is_ambient(workload))
            || workload.labels.get(TUNNEL).is_some_and(|tunnel| tunnel == "http")
            || self.waypoint_run_by(workload).is_some()
            || has_own_sidecar()
    }

    pub fn waypoint(&self, name: &Name) -> Option<&Shared<Gateway>> {
        self.gateway(GatewayApi::Kubernetes, name).filter(|gateway| self.counts_as_waypoint(gateway))
    }

    pub fn waypoints(&self) -> impl Iterator<Item = &Shared<Gateway>> {
        self.gateways().filter(|gateway| self.counts_as_waypoint(gateway))
    }

    /// rbacd writes the status itself. Until a waypoint of its own is up, calls to it fail.
    fn counts_as_waypoint(&self, gateway: &Gateway) -> bool {
        gateway.waypoint.as_ref().is_some_and(|waypoint| match self.ambient_verdicts() {
            Verdicts::Rbacd => gateway.class == WAYPOINT_CLASS && waypoint.has_hbone,
            Verdicts::Istio => !waypoint.awaits_address(),
        })
    }

    /// The waypoint of which `workload` is a Pod.
    pub fn waypoint_run_by(&self, workload: &Workload) -> Option<&Shared<Gateway>> {
        let gateway = self.waypoint(&Name::new(&workload.name.namespace, workload.gateway()?))?;
        let has_account = gateway.waypoint.as_ref()?.service_account == workload.service_account;
        let has_other_proxy = workload.marks.sidecar.is_some() || workload.marks.redirection != Redirection::Absent;
        (has_account && !has_other_proxy && workload.kind != WorkloadKind::Entry).then_some(gateway)
    }

    pub fn waypoint_pods<'a>(&'a self, gateway: &'a Gateway) -> impl Iterator<Item = &'a Shared<Workload>> {
        let workloads = self.workloads_in(&gateway.name.namespace);
        workloads.filter(move |workload| gateway.selects(workload) && self.waypoint_run_by(workload).is_some())
    }

    /// The identity that the workloads behind it see, as policies write it.
    pub fn waypoint_principal(&self, gateway: &Gateway) -> String {
        let account = gateway.waypoint.as_ref().map_or(&*gateway.name.name, |it| it.service_account.as_str());
        format!("{}/ns/{}/sa/{account}", self.mesh().trust_domain, gateway.name.namespace)
    }
}
