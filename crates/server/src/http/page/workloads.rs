//! Workloads by their Deployment or other owner, and the heading of one's view.

use std::collections::{BTreeMap, BTreeSet};

use maud::{Markup, html};
use rbacd_analysis::text::{counted, listed};
use rbacd_policy::{Enforcer, Kind, Name, Workload, WorkloadKind};
use rbacd_status::ProxyState;

use super::{
    address::Param,
    proxies::tone,
    scene::Scene,
    widgets::{badge, card, key, name, pager, table, workload_link},
};
use crate::view::Window;

const MAX_VALUES: usize = 8;

pub fn list<'a>(scene: &'a Scene, title: &str, workloads: impl Iterator<Item = &'a Workload>) -> Markup {
    let mut owners = BTreeMap::<Name, Vec<&Workload>>::new();
    workloads.for_each(|workload| owners.entry(workload.owner_name()).or_default().push(workload));
    let window = Window::new(scene.address.offset(Param::Workloads), scene.rows, owners.len());
    let rows = window.of(&owners).map(|(owner, pods)| {
        let profile = scene.catalog().profile(pods[0]);
        let rules = profile.policies.iter().filter(|policy| !policy.dry_run).count();
        html! {
            tr data-key=(key(owner)) {
                td.main { (workload_link(owner)) small { (kind(pods)) } }
                td { (guards(scene, pods)) }
                td.quiet.tight { (rules) (if rules == 1 { " policy" } else { " policies" }) }
            }
        }
    });
    let body = table(&scene.address, &["Workload", "Proxies", "Authorization"], rows, &scene.none("workloads"));
    let body = html! { (body) (scene.note_on_hidden()) };
    card("workloads", title, pager(&scene.address, Param::Workloads, window, false), body)
}

fn kind(pods: &[&Workload]) -> String {
    match &pods[0].owner {
        Some(owner) if pods[0].name.name != owner.name => format!("{}, {}", owner.kind, counted(pods.len(), "Pod")),
        Some(owner) => owner.kind.to_string(),
        None if pods[0].kind == WorkloadKind::Template => "Described by its proxy".to_owned(),
        None => Kind::Workload(pods[0].kind).to_string(),
    }
}

/// How many of its proxies are in each state, and what stands before the Pods that have none.
fn guards(scene: &Scene, pods: &[&Workload]) -> Markup {
    let proxies = Vec::from_iter(pods.iter().flat_map(|pod| scene.proxies_of(&pod.name)));
    let served = BTreeSet::from_iter(proxies.iter().filter_map(|proxy| proxy.served_workload()));
    let mut others = BTreeMap::<_, usize>::new();
    for pod in pods.iter().filter(|pod| !served.contains(&pod.name) && !pod.marks.has_finished) {
        let guard = match scene.catalog().enforcer(pod) {
            Enforcer::Rbacd => ("warn", "not connected"),
            Enforcer::Istio => ("plain", "behind Istio's proxy"),
            Enforcer::Ztunnel => ("plain", "behind ztunnel"),
            Enforcer::None(_) => ("bad", "without a proxy"),
        };
        *others.entry(guard).or_default() += 1;
    }
    html! {
        @for state in ProxyState::WORST_FIRST {
            @let count = proxies.iter().filter(|proxy| proxy.state == state).count();
            @if count > 0 { (badge(tone(state), format!("{count} {state}"))) " " }
        }
        @for ((tone, what), count) in others { (badge(tone, format!("{count} {what}"))) " " }
    }
}

/// `pods` is not empty.
pub fn heading(scene: &Scene, subject: &Name, pods: &[&Workload]) -> Markup {
    let distinct = |values: BTreeSet<String>| listed(&Vec::from_iter(values), MAX_VALUES, ", ");
    let accounts = distinct(pods.iter().map(|pod| pod.service_account.clone()).collect());
    let shared =
        pods[0].labels.iter().filter(|(key, value)| pods.iter().all(|pod| pod.labels.get(*key) == Some(*value)));
    let labels = distinct(shared.map(|(key, value)| format!("{key}={value}")).collect());
    let profile = scene.catalog().profile(pods[0]);
    let ports = distinct(profile.ports.iter().map(|(port, protocol)| format!("{port}\u{a0}{protocol}")).collect());
    let modes = profile.configured_ports().into_iter().map(Some).chain([None]).map(|port| profile.mtls_mode(port));
    let modes = distinct(modes.map(|mode| mode.to_string()).collect());
    html! {
        section.card.subject {
            h1.name { (name(subject)) }
            dl {
                div { dt { "Kind" } dd { (kind(pods)) } }
                div { dt { "Proxies" } dd { (guards(scene, pods)) } }
                div { dt { "Service account" } dd { (accounts) } }
                @if !ports.is_empty() { div { dt { "Ports" } dd { (ports) } } }
                // The root namespace may set the mode.
                @if !scene.catalog().hides(scene.root()) { div { dt { "mTLS that policies ask for" } dd { (modes) } } }
                @if !labels.is_empty() { div { dt { "Labels" } dd { (labels) } } }
            }
        }
    }
}
