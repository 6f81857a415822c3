//! Resources that reach no proxy.
//!
//! A workload often comes from other files than its policy. So in files, a resource that selects nothing is told
//! only if some workload looks as if it was meant.

use rbacd_policy::{
    Attachment, Code, Enforcer, Kind, Labels, Name, PeerAuthentication, Profile, Target, Workload, nearest,
};

use super::{
    findings::{Findings, listed, similar_namespace},
    ports::service_port,
    world::World,
};
use crate::selector::MissedLabel;

pub(super) fn attachment(world: &World<'_>, attachment: &Attachment, out: &mut Findings<'_>) {
    let (gateways, others): (Vec<_>, Vec<_>) = attachment.targets.iter().partition(|target| target.is_gateway());
    needs_waypoint(world, attachment, out);
    if !world.has_workloads() || !world.selected_by(&out.key).is_empty() {
        return;
    }
    if !gateways.is_empty() {
        targets_nothing(world, attachment, &gateways, out);
    } else if others.is_empty() {
        selects_nothing(world, attachment, out);
    }
}

/// In files the Service, or the label of its namespace, may be elsewhere. `missing-waypoint` tells of faulty bindings.
fn needs_waypoint(world: &World<'_>, attachment: &Attachment, out: &mut Findings<'_>) {
    let (catalog, namespace) = (world.catalog, &*out.meta.name.namespace);
    let is_told = |target: &Target| match catalog.targeted(namespace, target) {
        Some(front) if catalog.binding(front).name().is_some() => false,
        Some(_) if catalog.enrolment(namespace).is_some() => true,
        _ if target.kind == "GatewayClass" && namespace == catalog.mesh().root_namespace && !catalog.is_whole() => {
            false
        }
        _ => world.is_live || !may_have_waypoint(world, namespace),
    };
    let unenforced = catalog.unenforced_targets(namespace, attachment).into_iter().filter(|(it, _)| is_told(it));
    let places = Vec::from_iter(unenforced.map(|(target, cause)| format!("{target} ({cause})")));
    if !places.is_empty() {
        let message = format!("only a waypoint enforces this policy, and nothing does on {}", listed(places));
        let remedy =
            "give it one with the label istio.io/use-waypoint, or select the workloads behind it with `selector`";
        out.warn(attachment.position, Code::NeedsWaypoint, message, remedy);
    }
}

fn may_have_waypoint(world: &World<'_>, namespace: &str) -> bool {
    let catalog = world.catalog;
    let is_in_reach = |other: &str| other == namespace || namespace == catalog.mesh().root_namespace;
    let mut waypoints = catalog.gateways().filter(|gateway| gateway.class.contains("waypoint"));
    waypoints.any(|waypoint| is_in_reach(&waypoint.name.namespace))
        || catalog.enrolment(namespace).is_some_and(|it| it.is_ambient || it.waypoint.name().is_some())
        || catalog.workloads_in(namespace).any(|workload| catalog.enforcer(workload) == Enforcer::Ztunnel)
}

/// Istio makes a Gateway's Pods, so files hold only the Gateway.
fn targets_nothing(world: &World<'_>, attachment: &Attachment, targets: &[&Target], out: &mut Findings<'_>) {
    let (catalog, namespace) = (world.catalog, &out.meta.name.namespace);
    let is_target = |name: &str| targets.iter().any(|target| target.name == name);
    let resembles_target = |name: &str| targets.iter().any(|target| nearest(&target.name, [name]).is_some());
    let known = || catalog.gateways().map(|gateway| &gateway.name);
    if !world.is_live && known().any(|name| name.namespace == *namespace && is_target(&name.name)) {
        return;
    }
    let remedy = match known().find(|name| resembles_target(&name.name)) {
        Some(name) if name.namespace != *namespace => format!("there is a Gateway {name}; put the policy beside it"),
        Some(name) if !is_target(&name.name) => format!("did you mean {}?", name.name),
        _ if !world.is_live => return,
        _ => "put the policy in the namespace of Pods labelled gateway.networking.k8s.io/gateway-name".to_owned(),
    };
    let message = format!("no workload in {namespace} is a Pod of {}", listed(targets));
    out.warn(attachment.position, Code::SelectsNothing, message, remedy);
}

fn selects_nothing(world: &World<'_>, attachment: &Attachment, out: &mut Findings<'_>) {
    let (catalog, namespace, selector) = (world.catalog, &*out.meta.name.namespace, &attachment.selector);
    let is_in_root = namespace == catalog.mesh().root_namespace;
    let sharing_a_label = || selector.iter().flat_map(|(key, value)| world.labelled(key, value));
    let own = || catalog.workloads_in(namespace).map(|workload| &**workload);
    let in_reach = || own().chain(sharing_a_label().filter(|_| is_in_root));
    // What fits here has another revision's proxy.
    if (is_in_root && !catalog.is_whole()) || in_reach().any(|workload| workload.has_labels(selector)) {
        return;
    }
    let is_wanting = |workload: &&Workload| !has_its_own(world, workload, out);
    // Several policies may well be meant for one workload, so the least slip counts even if it has another.
    let is_slip =
        |workload: &Workload| MissedLabel::of(selector, workload).is_some_and(|missed| missed.distance() <= 1);
    // A namespace that holds nothing else may be misspelt, or left out and so `default`.
    let is_stray = own().next().is_none() && catalog.enrolment(namespace).is_none() && !is_in_root;
    let other_namespaces = world.accounts().keys().copied();
    let remedy = if let Some(elsewhere) = sharing_a_label().filter(is_wanting).find(|it| it.has_labels(selector)) {
        format!("{} has these labels; move the policy to its namespace", elsewhere.name)
    } else if let Some(difference) = near_miss(selector, in_reach().filter(|it| is_wanting(it) || is_slip(it))) {
        difference
    } else if let Some(similar) = similar_namespace(namespace, other_namespaces).filter(|_| is_stray) {
        format!("did you mean the namespace {similar}?")
    } else if is_stray && namespace == "default" {
        "set the namespace of its workloads; the root namespace reaches all".to_owned()
    } else if world.is_live {
        "check the namespace, and the labels of the Pods rather than of their Deployment".to_owned()
    } else {
        return;
    };
    let place = if is_in_root { "any namespace" } else { namespace };
    let message = match selector.is_empty() {
        true => format!("there is no workload in {place}"),
        false => format!(
            "no workload in {place} has {}",
            listed(selector.iter().map(|(key, value)| format!("{key}={value}")))
        ),
    };
    out.warn(attachment.position, Code::SelectsNothing, message, remedy);
}

/// Whether a resource of the same kind and action picks `workload` out, so that this one is probably another's.
fn has_its_own(world: &World<'_>, workload: &Workload, out: &Findings<'_>) -> bool {
    let Some(profile) = world.group_of(workload).map(|group| &group.profile) else { return false };
    let picks = |attachment: &Attachment| !attachment.selector.is_empty();
    match out.key.kind {
        Kind::PeerAuthentication => profile.peer_authentications.iter().any(|it| picks(&it.attachment)),
        Kind::RequestAuthentication => profile.request_authentications.iter().any(|it| picks(&it.attachment)),
        _ => {
            let action = world.catalog.policy(&out.key.name).map(|policy| policy.action);
            profile.policies.iter().any(|it| Some(it.action) == action && picks(&it.attachment))
        }
    }
}

/// The workload that misses `selector` by one label and looks as if it was meant, and how it misses.
fn near_miss<'a>(selector: &'a Labels, workloads: impl Iterator<Item = &'a Workload>) -> Option<String> {
    let compare = |workload: &'a Workload| {
        let missed = MissedLabel::of(selector, workload)?;
        // `orders` for `orders-api`, or the Deployment's name for its Pods' label.
        let overlaps = |other: &str| {
            let extends = |long: &str, short: &str| long.starts_with(short) || long.ends_with(short);
            !other.is_empty() && (extends(other, missed.value) || extends(missed.value, other))
        };
        let is_akin = overlaps(&workload.name.name) || missed.instead.is_some_and(|(_, value)| overlaps(value));
        let rank = [missed.is_slip(), is_akin, missed.shared > 0].iter().position(|holds| *holds)?;
        Some((rank, missed.distance(), &workload.name, missed.found()))
    };
    workloads.filter_map(compare).min().map(|(.., name, has)| format!("the nearest is {name}, which has {has}"))
}

pub(super) fn peer_authentication(world: &World<'_>, policy: &PeerAuthentication, out: &mut Findings<'_>) {
    let (catalog, attachment, name) = (world.catalog, &policy.attachment, &policy.meta.name);
    let has_selector = !attachment.selector.is_empty();
    if has_selector && *name.namespace == *catalog.mesh().root_namespace {
        let message = "a PeerAuthentication with a selector is ignored in the root namespace";
        let remedy = "move it to its workload's namespace";
        return out.warn(attachment.position, Code::IgnoredPeerAuthentication, message, remedy);
    }
    let rival = |profile: &Profile| -> Option<Name> {
        let mut same_level = profile.peer_authentications.iter().filter(|other| {
            !other.fails_closed
                && other.meta.name.namespace == name.namespace
                && other.attachment.selector.is_empty() != has_selector
        });
        same_level.next().map(|winner| winner.meta.name.clone()).filter(|winner| winner != name)
    };
    let remedy = "merge the two; of several at one level only the oldest counts";
    // What wins on a workload with just the selector's labels leaves this one no workload at all.
    if let Some(winner) = rival(&catalog.profile(&Workload::described(name.clone(), attachment.selector.clone()))) {
        let message = format!("this PeerAuthentication is ignored in favour of {winner}");
        return out.warn(policy.meta.position, Code::IgnoredPeerAuthentication, message, remedy);
    }
    let mut selects_any = !world.selected_by(&out.key).is_empty();
    for workload in
        catalog.workloads_in(&name.namespace).filter(|workload| attachment.selects(&name.namespace, workload))
    {
        selects_any = true;
        let Some(group) = world.group_of(workload) else { continue };
        if let Some(winner) = rival(&group.profile) {
            let message = format!("on {} this PeerAuthentication is ignored in favour of {winner}", workload.name);
            out.warn(policy.meta.position, Code::IgnoredPeerAuthentication, message, remedy);
        }
        policy.port_modes.keys().for_each(|port| service_port(group, *port, policy.meta.position, out));
    }
    if !selects_any && world.has_workloads() {
        selects_nothing(world, attachment, out);
    }
}
