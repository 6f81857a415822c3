//! The states of the proxies, and the workloads without one.

use std::{cmp::Reverse, collections::BTreeMap};

use jiff::Timestamp;
use maud::{Markup, html};
use rbacd_analysis::text::listed;
use rbacd_policy::Name;
use rbacd_status::{DrainingProxy, ProxyState, ProxyStatus};

use super::{
    address::{Address, Param},
    scene::Scene,
    widgets::{age, badge, card, key, name, notice, pager, policy_link, table, workload_link},
};
use crate::view::Window;

const MAX_REASONS: usize = 3;
const MAX_PENDING: usize = 3;
const GAP_ROWS: usize = 5;

pub fn tone(state: ProxyState) -> &'static str {
    match state {
        ProxyState::Synced => "good",
        ProxyState::Stale | ProxyState::NotSent | ProxyState::Disconnected => "warn",
        ProxyState::Error => "bad",
    }
}

/// Those of the view, in any state.
pub fn shown(scene: &Scene) -> Vec<&ProxyStatus> {
    let is_sought = |proxy: &ProxyStatus| {
        !scene.search.is_empty()
            && scene.shows_namespace(proxy.namespace())
            && (scene.is_sought(&proxy.id) || proxy.address.is_some_and(|address| scene.is_sought(&address)))
    };
    let is_of_view = |proxy: &ProxyStatus| match &proxy.workload {
        Some(workload) => scene.shows_workload(workload),
        None => scene.namespace.is_none() && scene.search.is_empty(),
    };
    scene.overview.proxies.answer.iter().filter(|proxy| is_of_view(proxy) || is_sought(proxy)).collect()
}

pub fn tiles(scene: &Scene, proxies: &[&ProxyStatus]) -> Markup {
    html! {
        nav #states aria-label="Proxies by state" {
            @for state in ProxyState::ALL {
                @let count = proxies.iter().filter(|proxy| proxy.state == state).count();
                @let is_chosen = chosen_state(scene) == Some(state);
                @let to = scene.address.tab("proxies").with(Param::State, if is_chosen { "" } else { state.into() });
                a class={ "card tile " (if count > 0 { tone(state) } else { "plain" }) } href=(to)
                    aria-current=[is_chosen.then_some("true")] { strong { (count) } span { (state) } }
            }
        }
    }
}

fn chosen_state(scene: &Scene) -> Option<ProxyState> {
    let chosen = scene.address.get(Param::State)?;
    ProxyState::ALL.into_iter().find(|state| chosen.eq_ignore_ascii_case(state.into()))
}

pub fn list(scene: &Scene, title: &str, mut proxies: Vec<&ProxyStatus>, if_empty: &str) -> Markup {
    let chosen = chosen_state(scene);
    proxies.retain(|proxy| chosen.is_none_or(|state| proxy.state == state));
    proxies.sort_by_key(|proxy| ProxyState::WORST_FIRST.iter().position(|state| *state == proxy.state));
    let window = Window::new(scene.address.offset(Param::Proxies), scene.rows, proxies.len());
    let if_empty = chosen.map_or(if_empty.to_owned(), |state| format!("None is {state}."));
    let rows = window.of(&proxies).map(|proxy| row(scene, proxy));
    let body = html! {
        div #rejections { (rejections(&proxies)) }
        (table(&scene.address, &["Proxy", "State"], rows, &if_empty))
    };
    card("proxies", title, pager(&scene.address, Param::Proxies, window, false), body)
}

/// The commonest reasons that several proxies share. Each row has its own.
fn rejections(proxies: &[&ProxyStatus]) -> Markup {
    let mut counts = BTreeMap::<&str, usize>::new();
    for proxy in proxies.iter().filter(|proxy| proxy.state == ProxyState::Error) {
        *counts.entry(proxy.message.as_deref().unwrap_or_default()).or_default() += 1;
    }
    let mut counts = Vec::from_iter(counts.into_iter().filter(|(_, count)| *count > 1));
    counts.sort_by_key(|(_, count)| Reverse(*count));
    html! {
        @for (reason, count) in counts.into_iter().take(MAX_REASONS) {
            (notice("bad", html! { strong { (count) " proxies: " } (reason) }))
        }
    }
}

fn row(scene: &Scene, proxy: &ProxyStatus) -> Markup {
    let pending = &proxy.pending_policies;
    html! {
        tr data-key=(key((&proxy.id, &proxy.workload, proxy.address))) {
            td.main {
                @if let Some(workload) = &proxy.workload { (pod_link(scene, workload)) }
                small {
                    (proxy.id)
                    @if let Some(address) = proxy.address { " from\u{a0}" (address.ip()) }
                }
                @if proxy.state == ProxyState::Disconnected { small.warn { (why_disconnected(scene, proxy)) } }
                @if let Some(message) = &proxy.message { small class={ "reason " (tone(proxy.state)) } { (message) } }
                @if let Some(draining) = DrainingProxy::new(proxy, Timestamp::now()) { small.warn { (draining) } }
                @if !pending.is_empty() {
                    small {
                        "Behind on "
                        @for (index, policy) in pending.iter().take(MAX_PENDING).enumerate() {
                            @if index > 0 { ", " } (policy_link(policy))
                        }
                        @if pending.len() > MAX_PENDING { " and " (pending.len() - MAX_PENDING) " more" }
                    }
                }
            }
            td.number {
                (badge(tone(proxy.state), proxy.state.to_string()))
                small title=[proxy.envoy_version.as_ref().map(|version| format!("Envoy {version}"))] {
                    @match proxy.disconnected_at {
                        Some(time) => { "lost " (age(time)) " ago" }
                        None => { "up " (age(proxy.connected_since)) }
                    }
                }
            }
        }
    }
}

/// Names the Pod, and leads to its owner.
fn pod_link(scene: &Scene, pod: &Name) -> Markup {
    html! { a.name href=(Address::of(Param::Workload, scene.owner_of(pod))) { (name(pod)) } }
}

fn why_disconnected(scene: &Scene, proxy: &ProxyStatus) -> &'static str {
    let is_gone = |workload| scene.catalog().workload(workload).is_none();
    if proxy.has_ended(scene.catalog()) {
        "Its Pod has finished or is being deleted."
    } else if proxy.workload.as_ref().is_none_or(is_gone) {
        "Its stream ended, and the source has no such workload."
    } else if proxy.current {
        "Its stream ended: Envoy stopped, or cannot reach rbacd. It had the current configuration."
    } else {
        "Its stream ended: Envoy stopped, or cannot reach rbacd. It may enforce an older configuration."
    }
}

/// Nothing if every workload of the view is guarded. `is_wanted` narrows the view.
pub fn gaps(scene: &Scene, is_wanted: impl Fn(&Name) -> bool) -> Markup {
    let mut gaps = BTreeMap::<_, Vec<&Name>>::new();
    let unprotected = scene.coverage.unprotected.iter();
    let unprotected = unprotected.map(|it| (&it.workload, false, format!("{}; {}", it.finding(), it.remedy)));
    let missing = scene.coverage.missing_proxies.iter().map(|it| (&it.workload, true, it.message.clone()));
    for (pod, is_missing, message) in unprotected.chain(missing) {
        if scene.shows_workload(pod) && is_wanted(pod) {
            gaps.entry((is_missing, scene.owner_of(pod), message)).or_default().push(pod);
        }
    }
    if gaps.is_empty() {
        return Markup::default();
    }
    let window = Window::new(scene.address.offset(Param::Gaps), GAP_ROWS, gaps.len());
    let rows = window.of(&gaps).map(|(gap @ (is_missing, owner, message), pods)| {
        html! {
            tr data-key=(key(gap)) {
                td.main {
                    (workload_link(owner))
                    @if pods[0] != owner { small { (listed(&Vec::from_iter(pods.iter().map(|it| &it.name)), 2, ", ")) } }
                }
                td { (if *is_missing { badge("warn", "not connected") } else { badge("bad", "unprotected") }) }
                td.quiet.long { (message) }
            }
        }
    });
    let body = table(&scene.address, &["Workload", "State", "Cause and remedy"], rows, "");
    card("gaps", "Workloads that no proxy is known to guard", pager(&scene.address, Param::Gaps, window, false), body)
}
