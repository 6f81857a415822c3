//! Which of a workload's routes a question is about.

use rbacd_policy::{Catalog, Destination, Profile, Via, Workload};

use super::{
    port::service_port_mixup,
    question::{Question, QuestionError},
};

/// One of `Catalog::routes`, with the port that is dialled on it.
#[derive(Clone, Copy)]
pub(crate) struct Way<'a> {
    /// `None` if the workload has no other.
    pub via: Option<&'a Via>,
    pub profile: &'a Profile,
    pub port: u16,
}

impl Way<'_> {
    pub fn workload_port(&self) -> u16 {
        self.profile.passage.as_ref().and_then(|passage| passage.target(self.port)).unwrap_or(self.port)
    }
}

/// First the one that is meant. If the question names none, the caller's others to the same port follow.
pub(crate) fn ways<'a>(
    catalog: &Catalog,
    question: &Question,
    target: &Workload,
    routes: &'a [(Via, Profile)],
) -> Result<Vec<Way<'a>>, QuestionError> {
    let has_detours = routes.len() > 1;
    let way = |(via, profile): &'a (Via, Profile), port| Way { via: has_detours.then_some(via), profile, port };
    let direct = |port| Vec::from_iter(routes.last().map(|route| way(route, port)));
    if !has_detours && question.via.is_none() {
        return Ok(direct(question.port));
    }
    let detours = if question.caller_honours_waypoints(catalog) { &routes[..routes.len() - 1] } else { &[] };
    let fronts = Vec::from_iter(catalog.fronts_of(target).into_iter().map(|(front, _)| front));
    let dialled = fronts.iter().find(|front| has_address(**front, question)).map(|front| front.via());
    if let Some(via) = question.via.clone().or(dialled) {
        let port = workload_port(&fronts, &via, question.port, target)?;
        let detour = detours.iter().find(|(own, _)| *own == via);
        return Ok(detour.map_or_else(|| direct(port), |route| vec![way(route, question.port)]));
    }

    let of_service = || routes.iter().find_map(|(_, it)| it.passage.as_ref()?.ports.as_ref()?.get(&question.port));
    let port = *service_port_mixup(catalog, target, question.port).and_then(|_| of_service()).unwrap_or(&question.port);
    let mut ways = Vec::new();
    for route in detours {
        match route.1.passage.as_ref().and_then(|passage| passage.ports.as_ref()) {
            Some(ports) => ways.extend(ports.iter().filter(|(_, to)| **to == port).map(|(from, _)| way(route, *from))),
            None => ways.push(way(route, port)),
        }
    }
    let named = question.host.as_deref().and_then(|host| host.split(['.', ':']).next());
    let is_named = |way: &Way<'_>| matches!(way.via, Some(Via::Service(name)) if Some(&**name) == named);
    ways.sort_by_key(|way| (way.via == Some(&Via::Address), !is_named(way), way.port != question.port));
    ways.extend(direct(port));
    Ok(ways)
}

fn has_address(front: Destination<'_>, question: &Question) -> bool {
    question.destination_ip.is_some_and(|address| match front {
        Destination::Service(service) => service.cluster_ips.contains(&address),
        Destination::Entry(entry) => entry.addresses.iter().any(|range| range.contains(&address)),
        Destination::Workload(workload) => workload.addresses.contains(&address),
    })
}

fn workload_port(fronts: &[Destination<'_>], via: &Via, port: u16, target: &Workload) -> Result<u16, QuestionError> {
    if *via == Via::Direct {
        return Ok(port);
    }
    let Some(front) = fronts.iter().find(|front| front.via() == *via) else {
        let known = Vec::from_iter(fronts.iter().map(|front| front.via().to_string())).join(", ");
        let message = format!("{via} does not lead to {}", target.name);
        return Err(QuestionError { message, remedy: format!("write {known} or direct") });
    };
    let Some(ports) = front.ports_to(target) else { return Ok(port) };
    ports.get(&port).copied().ok_or_else(|| QuestionError {
        message: format!("port {port} of {via} does not lead to {}", target.name),
        remedy: format!("write one of its own ports: {}", Vec::from_iter(ports.keys().map(u16::to_string)).join(", ")),
    })
}
