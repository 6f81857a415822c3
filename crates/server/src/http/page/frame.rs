//! What every view has: the way to the others, and what rbacd does not know.

use std::collections::BTreeSet;

use maud::{Markup, html};
use rbacd_sources::SourceState;
use rbacd_status::ProxyStatus;

use super::{
    address::{Address, Param},
    explain::FORM,
    scene::{Scene, Subject},
    widgets::{age, notice},
};

const TABS: [(&str, &str); 6] = [
    ("", "Overview"),
    ("workloads", "Workloads"),
    ("policies", "Policies"),
    ("proxies", "Proxies"),
    ("decisions", "Decisions"),
    ("graph", "Graph"),
];

pub fn header(scene: &Scene) -> Markup {
    let address = &scene.address;
    let current = match scene.subject {
        Subject::Mesh => address.get(Param::View).unwrap_or_default(),
        Subject::Workload(_) => "workloads",
        Subject::Policy(_) => "policies",
    };
    let (chosen, of_proxies) =
        (address.get(Param::Namespace), scene.overview.proxies.answer.iter().map(ProxyStatus::namespace));
    let namespaces = BTreeSet::from_iter(scene.catalog().namespaces().chain(of_proxies).chain(chosen));
    let kept = address.keeping(|param| matches!(param, Param::View | Param::State | Param::Outcome));
    let mut explain = address.closed().with(Param::Explain, FORM);
    if let Subject::Workload(name) = &scene.subject
        && let Some(pod) = scene.workloads().next()
    {
        let port = scene.catalog().profile(pod).ports.into_keys().next().map(|port| port.to_string());
        explain = explain.with(Param::To, name).with(Param::Port, port.unwrap_or_default());
    }
    html! {
        header {
            a.brand href=(Address::default()) { img src="page/icon.svg" alt=""; "rbacd" }
            nav #tabs {
                @for (view, label) in TABS {
                    a href=(address.tab(view)) aria-current=[(view == current).then_some("page")] { (label) }
                }
            }
            form #filters role="search" {
                (kept.hidden_fields())
                select #namespace name=(Param::Namespace.name()) aria-label="Namespace" {
                    option value="" { "All namespaces" }
                    @for namespace in namespaces.into_iter().filter(|namespace| !namespace.is_empty()) {
                        option data-key=(namespace) value=(namespace) selected[Some(namespace) == chosen] { (namespace) }
                    }
                }
                input #search type="search" name=(Param::Search.name()) value=[address.get(Param::Search)]
                    placeholder="Search" aria-label="Search" autocomplete="off" spellcheck="false";
                a #ask .button href=(explain) { "Explain" }
            }
        }
    }
}

pub fn faults(scene: &Scene) -> Markup {
    let source = &scene.overview.source;
    let heading = match source.state {
        SourceState::Healthy => None,
        SourceState::Loading => Some("rbacd has not loaded its source"),
        SourceState::Invalid => Some("The source has been invalid"),
        SourceState::Unreachable => Some("The source has been unreachable"),
    };
    html! {
        div #faults role="alert" {
            @if let Some(heading) = heading {
                (notice("bad", html! {
                    strong { (heading) span aria-hidden="true" { " for " (age(source.since)) } ". " }
                    "Proxies keep the last good state, and this page may lack later edits. "
                    (source.message.as_deref().unwrap_or_default())
                }))
            }
            @for unasked in &scene.overview.proxies.unasked {
                (notice("bad", html! {
                    strong { "The proxies of replica " (unasked.replica) " are missing from every count: " }
                    (unasked.reason)
                }))
            }
        }
    }
}
