//! The second hop, on which a waypoint calls the workload.

use rbacd_policy::{Attribute, Catalog, Decision, DryRun, Hop, Profile, Relay, Request, evaluate};

pub(crate) const IS_WAYPOINT: &str =
    "it is a waypoint, and only the policies for all its calls are considered; ask about a workload behind it";

/// `request` as it gets furthest on the workload's `port`, from any of the waypoint's Pods.
pub(crate) fn relayed(relay: &Relay, request: &Request, port: u16, dry_run: DryRun) -> (Request, Decision) {
    let decided = relay.requests(request, port).into_iter().map(|onward| {
        let decision = evaluate(&relay.profile, &onward, dry_run).decision;
        (onward, decision)
    });
    decided.max_by_key(|(_, decision)| decision.openness()).unwrap_or((Request::to_port(port), Decision::Deny))
}

pub(crate) fn relay_of(profile: &Profile) -> Option<&Relay> {
    profile.passage.as_ref()?.relay.as_ref()
}

/// Why an answer about all the calls that `profile` decides may be wrong.
pub(crate) fn doubts_about_all(catalog: &Catalog, profile: &Profile) -> Vec<String> {
    let mut doubts = doubts_about_one(catalog, profile);
    let reads_requests = |it: &Profile| it.authorizer.is_some() || it.looks_at(Attribute::is_http_only);
    if relay_of(profile).is_some_and(|relay| relay.profile.hop == Hop::Sidecar && reads_requests(&relay.profile)) {
        doubts
            .push("its sidecar has HTTP rules of its own behind the waypoint, which are not modelled together".into());
    }
    doubts
}

/// The same for one request.
pub(crate) fn doubts_about_one(catalog: &Catalog, profile: &Profile) -> Vec<String> {
    let mut doubts = Vec::new();
    let Some(waypoint) = profile.passage.as_ref().and_then(|passage| passage.waypoint.as_ref()) else { return doubts };
    if catalog.hides(&waypoint.namespace) {
        doubts.push(format!("the waypoint {waypoint} may have policies in a namespace that you may not read"));
    }
    let Some(relay) = relay_of(profile) else { return doubts };
    let tests = |attribute: Attribute| {
        let is_seen = relay.profile.hop != Hop::Ztunnel || attribute != Attribute::RemoteIp;
        is_seen && relay.profile.looks_at(|it| *it == attribute)
    };
    if relay.sources.is_empty() && (tests(Attribute::SourceIp) || tests(Attribute::RemoteIp)) {
        doubts.push(format!("a rule tests the caller's address, and that of the waypoint {waypoint} is not known"));
    }
    if relay.destinations.is_empty() && tests(Attribute::DestinationIp) {
        doubts.push("a rule behind the waypoint tests the workload's address, which is not known".to_owned());
    }
    if relay.profile.hop == Hop::Sidecar && !relay.profile.request_authentications.is_empty() {
        doubts.push("its sidecar checks tokens behind the waypoint, which may have removed them".to_owned());
    }
    doubts
}
