//! Rules that neither ztunnel nor a waypoint enforces as they are written.

use std::collections::{BTreeSet, HashSet};

use rbacd_policy::{
    Action, Attachment, Attribute, AuthorizationPolicy, Binding, Catalog, Code, Condition, Destination, Diagnostic,
    DryRun, Hop, MtlsMode, Name, PeerAuthentication, Profile, Relay, Request, RequestAuthentication, Verdicts, Via,
    evaluate,
};

use super::{
    findings::Findings,
    ports::port_list,
    world::{Group, World, while_wanted},
};
use crate::hops::{doubts_about_all, relay_of, relayed};

const USE_A_WAYPOINT: &str = "give the Service a waypoint with the label istio.io/use-waypoint, and move the rule to a \
                              policy that targets the Service with targetRefs";
const MEND_THE_BINDING: &str = "create the Gateway or add its manifest, let it take this traffic, or correct the label \
                                istio.io/use-waypoint";

pub(super) fn policy(world: &World<'_>, policy: &AuthorizationPolicy, out: &mut Findings<'_>) {
    if let Some(group) = first_at_ztunnel(world, out) {
        for narrowing in policy.narrowings(group.profile.verdicts) {
            let at = policy.rules[narrowing.rule].position;
            out.warn(at, Code::UncheckedByZtunnel, format!("on {group}, {narrowing}"), USE_A_WAYPOINT);
        }
    }
    empty_selector(world, &policy.attachment, out);
    for group in while_wanted(world.enforcing(&out.key)) {
        workload_ports(policy, group, out);
    }
    if policy.dry_run || policy.action == Action::Audit {
        return;
    }
    if !policy.allows_everything() {
        bypass(world, &policy.attachment, out);
    }
    for group in while_wanted(world.relaying_to(&out.key)) {
        if let Some(relay) =
            relay_of(&group.profile).filter(|_| doubts_about_all(world.catalog, &group.profile).is_empty())
        {
            behind_waypoint(policy, group, relay, out);
        }
    }
}

pub(super) fn request_authentication(world: &World<'_>, resource: &RequestAuthentication, out: &mut Findings<'_>) {
    if let Some(group) = first_at_ztunnel(world, out) {
        let message = format!("on {group}, {}", resource.at_ztunnel(group.profile.verdicts));
        out.warn(resource.meta.position, Code::UncheckedByZtunnel, message, USE_A_WAYPOINT);
    }
    bypass(world, &resource.attachment, out);
}

pub(super) fn peer_authentication(world: &World<'_>, resource: &PeerAuthentication, out: &mut Findings<'_>) {
    let Some(group) = first_at_ztunnel(world, out).filter(|_| !resource.port_modes.is_empty()) else { return };
    let stated = Profile { hop: Hop::Sidecar, ..group.profile.clone() };
    let differs = |port: Option<u16>| {
        (stated.mtls_mode(port) == MtlsMode::Strict) != (group.profile.mtls_mode(port) == MtlsMode::Strict)
    };
    if resource.port_modes.keys().copied().map(Some).chain([None]).any(differs) {
        let mode = group.profile.mtls_mode(None);
        let message = format!("istiod loses this `portLevelMtls`, and makes every port of {group} {mode}");
        let remedy = "write `mtls.mode: STRICT` here, and list the PERMISSIVE ports";
        out.warn(resource.meta.position, Code::UncheckedByZtunnel, message, remedy);
    }
}

fn first_at_ztunnel<'a, 'b>(world: &'a World<'b>, out: &Findings<'_>) -> Option<&'a Group<'b>> {
    world.selected_by(&out.key).into_iter().find(|group| group.profile.hop == Hop::Ztunnel)
}

fn empty_selector(world: &World<'_>, attachment: &Attachment, out: &mut Findings<'_>) {
    if !attachment.has_empty_selector || world.catalog.ambient_verdicts() != Verdicts::Istio {
        return;
    }
    let own = &*out.meta.name.namespace;
    let is_in_reach = |group: &Group<'_>| {
        own == world.catalog.mesh().root_namespace || group.members.iter().any(|it| *it.name.namespace == *own)
    };
    if let Some(group) = world.groups.iter().find(|group| group.profile.hop == Hop::Ztunnel && is_in_reach(group)) {
        let message = format!("istiod gives ztunnel no policy with an empty selector, so {group} escapes this one");
        out.warn(attachment.position, Code::UncheckedByZtunnel, message, "remove the selector");
    }
}

/// The reverse of the mistake on a sidecar.
fn workload_ports(policy: &AuthorizationPolicy, group: &Group<'_>, out: &mut Findings<'_>) {
    let Some(ports) = group.profile.passage.as_ref().and_then(|passage| passage.ports.as_ref()) else { return };
    for condition in policy.rules.iter().flat_map(|rule| rule.conditions()) {
        for port in condition.ports().filter(|port| !ports.contains_key(port)) {
            if let Some((dialled, _)) = ports.iter().find(|(_, target)| **target == port) {
                let message = format!("{port} is the port of {group}, but a waypoint sees that of its Service");
                out.warn(condition.position, Code::ServicePort, message, format!("write {dialled}"));
            }
        }
    }
}

/// The workload's ports that are behind the group's waypoint.
fn relayed_ports(group: &Group<'_>) -> BTreeSet<u16> {
    match group.profile.passage.as_ref().and_then(|passage| passage.ports.as_ref()) {
        Some(ports) => ports.values().copied().collect(),
        None => group.ports.clone(),
    }
}

/// Tries only callers that no rule would name, since a rule that names one means to let it in.
fn bypass(world: &World<'_>, attachment: &Attachment, out: &mut Findings<'_>) {
    let domain = &world.catalog.mesh().trust_domain;
    for group in while_wanted(world.selected_by(&out.key)).filter(|it| !world.catalog.allows_bypass(it.workload)) {
        let Some(relay) = relay_of(&group.profile) else { continue };
        let namespace = &group.workload.name.namespace;
        let callers = [
            ("any plaintext caller".to_owned(), None),
            ("any identity".to_owned(), Some(format!("{domain}/ns/~/sa/~"))),
            (format!("any workload of {namespace}"), Some(format!("{domain}/ns/{namespace}/sa/~"))),
        ];
        for (who, principal) in callers {
            let passes = |port: &u16| {
                let request = Request { principal: principal.clone(), ..Request::to_port(*port) };
                evaluate(&relay.profile, &request, DryRun::Ignore).decision.openness() > 0
            };
            let open = Vec::from_iter(relayed_ports(group).into_iter().filter(passes));
            if !open.is_empty() {
                let message =
                    format!("{who} gets round this policy by calling {} of {group} directly", port_list(&open));
                let waypoint = relay.principal.as_deref().unwrap_or("the waypoint");
                let remedy = format!("select the workload with an ALLOW policy that admits only {waypoint}");
                return out.warn(attachment.position, Code::WaypointBypass, message, remedy);
            }
        }
        if let Some(via) = open_way_through_waypoint(world.catalog, group, &out.meta.name) {
            let message = format!("any caller gets round this policy by calling {group} through {via}");
            let remedy = "target that too, or the Gateway, or close it with an ALLOW policy";
            return out.warn(attachment.position, Code::WaypointBypass, message, remedy);
        }
    }
}

/// Another way to the same ports, on which a waypoint has neither `policy` nor any ALLOW policy.
fn open_way_through_waypoint(catalog: &Catalog, group: &Group<'_>, policy: &Name) -> Option<Via> {
    let guarded = relayed_ports(group);
    let (via, _) = catalog.routes(group.workload).into_iter().find(|(_, profile)| {
        let Some(passage) = profile.passage.as_deref().filter(|passage| passage.relay.is_some()) else { return false };
        let overlaps = passage.ports.as_ref().is_none_or(|ports| ports.values().any(|port| guarded.contains(port)));
        overlaps && !profile.denies_by_default() && profile.resources().all(|(_, meta)| meta.name != *policy)
    })?;
    Some(via)
}

/// `policy` selects the workload, and so sees the waypoint as the caller.
fn behind_waypoint(policy: &AuthorizationPolicy, group: &Group<'_>, relay: &Relay, out: &mut Findings<'_>) {
    let waypoint = relay.principal.as_deref().unwrap_or("a plaintext caller");
    let (mut refused, mut passes) = (Vec::new(), false);
    for port in relayed_ports(group) {
        let (request, decision) = relayed(relay, &Request::to_port(port), port, DryRun::Ignore);
        let evaluation = evaluate(&relay.profile, &request, DryRun::Ignore);
        let is_to_blame = match evaluation.deciding_rule() {
            Some(rule) => rule.policy.meta.name == policy.meta.name,
            // A default deny is to blame only if no policy is there to open it.
            None if policy.rules.is_empty() => {
                relay.profile.policies.iter().all(|it| it.action != Action::Allow || it.rules.is_empty())
            }
            None => policy.action == Action::Allow,
        };
        passes |= decision.openness() > 0;
        refused.extend((decision.openness() == 0 && is_to_blame).then_some(port));
    }
    if !refused.is_empty() {
        let message = format!(
            "every call through the waypoint to {} of {group} is refused, since this policy sees it as {waypoint}",
            port_list(&refused)
        );
        let remedy = "admit the waypoint here, and name the callers in a policy that targets the Service";
        out.warn(policy.meta.position, Code::WaypointRefused, message, remedy);
    }
    let mut conditions = policy.rules.iter().flat_map(|rule| rule.conditions());
    let is_checked_before = policy.action == Action::Allow && group.profile.denies_by_default();
    if let Some(named) = conditions.find(|it| names_others(it, waypoint)).filter(|_| passes && !is_checked_before) {
        let message = format!(
            "`{}` stops no caller that comes to {group} through the waypoint, since this policy sees it as {waypoint}",
            named.field
        );
        let remedy = "name the callers in a policy that targets the Service with targetRefs";
        out.warn(named.position, Code::WaypointHidesCaller, message, remedy);
    }
}

/// Whether it picks out some callers other than the waypoint.
fn names_others(condition: &Condition, waypoint: &str) -> bool {
    let account = waypoint.split_once("/ns/").map(|(_, rest)| rest.replace("/sa/", "/"));
    let is_other = |text: &str| text != "*" && text != waypoint && Some(text) != account.as_deref();
    match condition.attribute {
        Attribute::Principal | Attribute::Namespace | Attribute::ServiceAccount => condition.texts().any(is_other),
        _ => false,
    }
}

fn effect_of_fault(catalog: &Catalog) -> &'static str {
    match catalog.ambient_verdicts() {
        Verdicts::Istio => "its calls go straight to the Pods",
        Verdicts::Rbacd => "its calls fail",
    }
}

pub(super) fn missing_waypoint(world: &World<'_>, attachment: &Attachment, out: &mut Findings<'_>) {
    let catalog = world.catalog;
    for target in &attachment.targets {
        let front = catalog.targeted(&out.meta.name.namespace, target);
        if let Some(fault) = front.and_then(|front| catalog.binding(front).fault()) {
            let message = format!("nothing enforces this policy on {target}: {fault}, so {}", effect_of_fault(catalog));
            out.warn(attachment.position, Code::MissingWaypoint, message, MEND_THE_BINDING);
        }
    }
}

/// The same for what no resource targets: once for each namespace and fault.
pub(super) fn missing_waypoints(catalog: &Catalog) -> Vec<Diagnostic> {
    let attachments = (catalog.policies().map(|it| (&it.meta, &it.attachment)))
        .chain(catalog.request_authentications().map(|it| (&it.meta, &it.attachment)));
    let targeted = attachments.flat_map(|(meta, attachment)| {
        attachment.targets.iter().filter_map(|target| catalog.targeted(&meta.name.namespace, target))
    });
    let mut told: HashSet<(&str, Binding)> =
        targeted.map(|front| (&*front.name().namespace, catalog.binding(front))).collect();
    let services = catalog.namespaces().flat_map(|namespace| catalog.services_in(namespace));
    let fronts = (services.map(|service| Destination::Service(service)))
        .chain(catalog.service_entries().map(|entry| Destination::Entry(entry)))
        .chain(catalog.workloads().map(|workload| Destination::Workload(workload)));
    let warning = |front: Destination<'_>, fault| {
        let message = format!("{fault}, so {}", effect_of_fault(catalog));
        Diagnostic::warning(Code::MissingWaypoint, message, MEND_THE_BINDING).about(front.key())
    };
    let faults = fronts.filter_map(|front| {
        let binding = catalog.binding(front);
        let fault = binding.fault()?;
        told.insert((&*front.name().namespace, binding)).then(|| warning(front, fault))
    });
    faults.collect()
}
