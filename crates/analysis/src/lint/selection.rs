//! Resources that reach no proxy.

use rbacd_policy::{Attachment, Code, Labels, Name, PeerAuthentication, Profile, Workload, nearest};

use super::{
    findings::{Findings, listed},
    ports::service_port,
    world::World,
};

pub(super) fn attachment(world: &World<'_>, attachment: &Attachment, out: &mut Findings<'_>) {
    let (gateways, others): (Vec<_>, Vec<_>) = attachment.targets.iter().partition(|target| target.is_gateway());
    if !others.is_empty() {
        let message =
            format!("nothing enforces this policy on {}: only a waypoint does, and rbacd has none", listed(&others));
        out.warn(attachment.position, Code::NeedsWaypoint, message, "select the workloads behind it with `selector`");
    }
    if !world.has_workloads() || !world.selected_by(&out.key).is_empty() {
        return;
    }
    if !gateways.is_empty() {
        let message = format!("no workload in {} is a Pod of {}", out.meta.name.namespace, listed(gateways));
        let remedy = "put the policy in the namespace of Pods labelled gateway.networking.k8s.io/gateway-name";
        out.warn(attachment.position, Code::SelectsNothing, message, remedy);
    } else if others.is_empty() {
        selects_nothing(world, attachment, out);
    }
}

fn selects_nothing(world: &World<'_>, attachment: &Attachment, out: &mut Findings<'_>) {
    let (namespace, selector) = (&*out.meta.name.namespace, &attachment.selector);
    let is_in_root = namespace == world.catalog.mesh().root_namespace;
    if is_in_root && !world.catalog.is_whole() {
        return;
    }
    let place = if is_in_root { "any namespace" } else { namespace };
    let message = match selector.is_empty() {
        true => format!("there is no workload in {place}"),
        false => format!(
            "no workload in {place} has {}",
            listed(selector.iter().map(|(key, value)| format!("{key}={value}")))
        ),
    };
    let sharing_a_label = || selector.iter().flat_map(|(key, value)| world.labelled(key, value));
    let in_reach = world.catalog.workloads_in(namespace).map(|workload| &**workload);
    let remedy = if let Some(elsewhere) = sharing_a_label().find(|workload| attachment.selects(namespace, workload)) {
        format!("{} has these labels; move the policy to its namespace", elsewhere.name)
    } else if let Some(difference) = near_miss(selector, in_reach.chain(sharing_a_label().filter(|_| is_in_root))) {
        difference
    } else if let Some(similar) =
        nearest(namespace, world.accounts().keys().copied().filter(|other| *other != namespace))
    {
        format!("did you mean the namespace {similar}?")
    } else {
        "check the namespace, and the labels of the Pods rather than of their Deployment".to_owned()
    };
    out.warn(attachment.position, Code::SelectsNothing, message, remedy);
}

/// The workload that misses `selector` by one label, and how.
fn near_miss<'a>(selector: &Labels, workloads: impl Iterator<Item = &'a Workload>) -> Option<String> {
    let compare = |workload: &'a Workload| {
        let mut missed = selector.iter().filter(|(key, value)| workload.labels.get(*key) != Some(value));
        let (key, value) = missed.next().filter(|_| missed.next().is_none())?;
        let renamed = workload.labels.iter().find(|(_, other)| *other == value);
        let (distance, has) = match (workload.labels.get(key), renamed) {
            (Some(other), _) => (strsim::osa_distance(value, other), format!("{key}={other}")),
            (None, Some((other, _))) => (1, format!("{other}={value}")),
            (None, None) if selector.len() > 1 => (usize::MAX, format!("no label {key}")),
            (None, None) => return None,
        };
        Some((distance, &workload.name, has))
    };
    workloads.filter_map(compare).min().map(|(_, name, has)| format!("the nearest is {name}, which has {has}"))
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
