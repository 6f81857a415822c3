//! Which cards each view has.

use std::collections::BTreeSet;

use maud::{Markup, html};
use rbacd_policy::{Name, Workload};

use super::{
    address::{Address, Param},
    decisions, explain, frame, policies, proxies,
    scene::{Scene, Subject},
    widgets::{key, notice},
    workloads,
};
use crate::{background::off_thread, error::ApiError, view::View};

const ROWS_ALONE: usize = 50;
const ROWS_AMONG_OTHERS: usize = 8;

pub async fn get(view: View, address: Address) -> Result<Markup, ApiError> {
    let tab = address.get(Param::View).filter(|_| matches!(Subject::of(&address), Subject::Mesh));
    let rows = if tab.is_some() { ROWS_ALONE } else { ROWS_AMONG_OTHERS };
    let reports = async {
        if matches!(tab, None | Some("decisions")) {
            Some(view.decisions(decisions::filter(&address)).await)
        } else {
            None
        }
    };
    let (overview, reports) = tokio::join!(view.overview(), reports);
    let mut overview = overview?;
    off_thread(move || {
        overview.catalog = view.with_described(overview.catalog.clone(), &overview.proxies.answer);
        let scene = Scene::new(address, overview, rows);
        let reports = reports.map(|found| decisions::list(&scene, &found)).unwrap_or_default();
        let tab = scene.address.get(Param::View);
        let (title, cards) = match &scene.subject {
            Subject::Mesh => (tab.unwrap_or("overview").to_owned(), of_mesh(&scene, reports)),
            Subject::Workload(name) => (name.to_string(), of_workload(&scene, name, reports)),
            Subject::Policy(name) => (name.to_string(), of_policy(&scene, name, reports)),
        };
        html! {
            (frame::header(&scene))
            (frame::faults(&scene))
            main data-key=(key((&scene.subject, tab))) data-title=(title) { (cards) }
            (explain::panel(&scene.address))
        }
    })
    .await
}

fn of_mesh(scene: &Scene, reports: Markup) -> Markup {
    let shown = proxies::shown(scene);
    let proxy_list = || proxies::list(scene, "Proxies", shown.clone(), &scene.none("proxies"));
    let workload_list = || workloads::list(scene, "Workloads", scene.workloads());
    match scene.address.get(Param::View) {
        Some("workloads") => html! { (proxies::gaps(scene, |_| true)) (workload_list()) },
        Some("policies") => policies::list(scene, &shown),
        Some("proxies") => html! { (proxies::tiles(scene, &shown)) (proxy_list()) },
        Some("decisions") => reports,
        Some("graph") => graph(scene),
        Some(_) => notice("bad", "There is no such view."),
        None => html! {
            (proxies::tiles(scene, &shown))
            (reports)
            @if !scene.search.is_empty() { (workload_list()) }
            (proxies::gaps(scene, |_| true))
            div.pair { (policies::list(scene, &shown)) (proxy_list()) }
            (graph(scene))
        },
    }
}

fn of_workload(scene: &Scene, name: &Name, reports: Markup) -> Markup {
    let (pods, shown) = (Vec::from_iter(scene.workloads()), proxies::shown(scene));
    let proxy_list = proxies::list(scene, "Proxies", shown.clone(), "No proxies.");
    if pods.is_empty() {
        return html! { (unknown(scene, "workload", name)) (reports) (proxy_list) };
    }
    html! {
        (workloads::heading(scene, name, &pods))
        (reports)
        (proxies::gaps(scene, |_| true))
        div.pair { (policies::list(scene, &shown)) (proxy_list) }
        (graph(scene))
    }
}

fn of_policy(scene: &Scene, name: &Name, reports: Markup) -> Markup {
    let rollouts = policies::named(scene, name);
    if rollouts.is_empty() {
        return html! { (unknown(scene, "policy", name)) (reports) };
    }
    let tallies = || rollouts.iter().filter_map(|rollout| rollout.tally);
    let lagging = BTreeSet::from_iter(tallies().flat_map(|tally| tally.laggards.keys()));
    let has_gap = |pod: &Name| lagging.contains(pod) || tallies().any(|tally| tally.unprotected.contains_key(pod));
    let mut laggards = proxies::shown(scene);
    laggards.retain(|proxy| proxy.served_workload().is_some_and(|workload| lagging.contains(workload)));
    let is_selected =
        |workload: &Workload| scene.catalog().profile(workload).resources().any(|(_, it)| it.name == *name);
    let reached = Vec::from_iter(scene.workloads());
    let selected = reached.chunk_by(|a, b| a.is_selected_like(b)).filter(|alike| is_selected(alike[0])).flatten();
    html! {
        @for rollout in &rollouts { (policies::heading(scene, rollout)) }
        @if !laggards.is_empty() { (proxies::list(scene, "Proxies of the workloads that lag", laggards, "")) }
        (proxies::gaps(scene, has_gap))
        div.pair { (policies::specs(&rollouts)) (workloads::list(scene, "Workloads that it selects", selected.copied())) }
        (reports)
    }
}

fn unknown(scene: &Scene, what: &str, name: &Name) -> Markup {
    let within = if scene.catalog().is_whole() { "" } else { " in the namespaces that you may read" };
    notice("bad", format!("There is no {what} {name}{within}."))
}

/// It costs the most, so nothing else waits for it.
fn graph(scene: &Scene) -> Markup {
    html! { section #graph .card data-source={ "page/graph" (scene.address.closed()) } {} }
}
