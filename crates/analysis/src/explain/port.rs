//! Ports about which a verdict misleads.

use rbacd_policy::{Catalog, Enforcer, Workload, WorkloadKind, well_known::STATUS_PORT};

pub fn notes_on_port(catalog: &Catalog, target: &Workload, port: u16) -> Vec<String> {
    let mut notes = Vec::from_iter(service_port_mixup(catalog, target, port));
    if let Enforcer::None(gap) = catalog.enforcer_on(target, port) {
        notes.push(format!("port {port} of {} is unprotected: {}; {}", target.name, gap.cause(), gap.remedy()));
    }
    if port == STATUS_PORT && target.kind != WorkloadKind::Entry && catalog.enforcer(target) == Enforcer::Rbacd {
        notes.push(format!("port {port} of a Pod with a sidecar is its agent's, and meets no policy"));
    }
    notes.extend(open_scrape(catalog, target));
    notes
}

/// The agent serves it, so no verdict covers it.
pub(crate) fn open_scrape(catalog: &Catalog, target: &Workload) -> Option<String> {
    (target.marks.is_scraped && catalog.enforcer(target) == Enforcer::Rbacd)
        .then(|| format!("anyone can read the path that its prometheus.io annotations name, on port {STATUS_PORT}"))
}

/// Says so if `port` is only a Service's number for another port of the workload.
pub(crate) fn service_port_mixup(catalog: &Catalog, target: &Workload, port: u16) -> Option<String> {
    let services = catalog.services_in(&target.name.namespace).filter(|service| service.selects(target));
    let routes: Vec<_> = services
        .flat_map(|service| service.ports.iter().map(move |declared| (&service.name, declared)))
        .filter_map(|(service, declared)| Some((service, declared.port, declared.target_on(target)?)))
        .collect();
    let is_own = routes.iter().any(|(.., own)| *own == port) || target.ports.iter().any(|own| own.number == port);
    let (service, _, own) = routes.iter().find(|(_, declared, _)| *declared == port && !is_own)?;
    Some(format!("{port} is the port of Service {service}; policies see the workload's port, {own}"))
}
