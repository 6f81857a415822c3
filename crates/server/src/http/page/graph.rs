//! Who may call whom, as a picture and as a list.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem::discriminant,
};

use jiff::Timestamp;
use maud::{Markup, html};
use rbacd_analysis::{
    edges::{Edge, Origin},
    text::{counted, listed},
};
use rbacd_api::DecisionFilter;
use rbacd_evidence::{CallOutcome, Decided, Grouping};
use rbacd_policy::Name;

use super::{
    address::{Address, Param},
    explain,
    map::{self, Line, Node, Traffic},
    widgets::{age, badge, key, notice, pager, rule_link, table, workload_link},
};
use crate::{
    background::off_thread,
    error::ApiError,
    view::{Graph, GraphQuestion, RulesInUse, Target, View, Window},
};

const ROWS: usize = 50;
const MAX_NODES: usize = 100;
const MAX_LINES: usize = 400;
const MAX_NAMES: usize = 6;
const MAX_REPORTS: usize = 2_000;

/// An edge, and what is known of the requests that passed on it.
struct Call<'a> {
    edge: &'a Edge,
    last_seen: Option<Timestamp>,
    /// When traffic last used a rule that admits other edges too.
    shared_use: Option<Timestamp>,
}

impl Call<'_> {
    fn traffic(&self) -> Traffic {
        match (self.last_seen, self.shared_use) {
            (Some(_), _) => Traffic::Seen,
            (None, Some(_)) => Traffic::Shared,
            (None, None) => Traffic::Unseen,
        }
    }
}

pub async fn get(view: View, address: Address) -> Result<Markup, ApiError> {
    let workload = address.name(Param::Workload);
    let is_preview = workload.is_none() && address.get(Param::View).is_none();
    let namespace = address.get(Param::Namespace).filter(|_| workload.is_none()).map(str::to_owned);
    let passed = DecisionFilter {
        namespace: namespace.clone(),
        workload: workload.clone(),
        outcome: Some("allowed,audited,would-deny".to_owned()),
        group: Some(Grouping::Owner),
        limit: Some(MAX_REPORTS),
        ..DecisionFilter::default()
    };
    let offset = (!is_preview).then(|| address.offset(Param::Targets));
    let graph = view.graph(GraphQuestion { namespace, workload, search: address.search(), offset }).await?;
    let mut reports =
        if graph.targets.is_empty() { Vec::new() } else { view.decisions(passed).await?.answer.decisions };
    let edges = graph.targets.iter().flat_map(|target| target.edges.iter().flatten());
    let policies = edges.flat_map(|edge| &edge.rules).map(|(policy, _)| policy.clone()).collect();
    let in_use = view.rules_in_use(policies).await?;
    off_thread(move || {
        // A refused request can be marked for audit too.
        reports
            .retain(|row| matches!(row.outcome, CallOutcome::Allowed | CallOutcome::Audited | CallOutcome::WouldDeny));
        render(&address, &graph, &reports, &in_use, is_preview)
    })
    .await
}

fn render(address: &Address, graph: &Graph, reports: &[Decided], in_use: &RulesInUse, is_preview: bool) -> Markup {
    let targets = Vec::from_iter(graph.targets.iter().map(|target| (target, calls(target, reports, in_use))));
    let title = if address.get(Param::Workload).is_some() { "Who may call it" } else { "Who may call whom" };
    html! {
        div.title {
            h2 { (title) }
            @if is_preview { a href=(address.tab("graph")) { "All callers, with their terms" } }
            @else { (pager(&address.with(Param::Edges, ""), Param::Targets, graph.window, false)) }
        }
        @if graph.window.total == 0 { p.empty { "No workloads." } }
        @else if targets.is_empty() {
            p.empty { (graph.window.total) " workloads are too many for one picture. Choose a namespace, or search." }
        } @else {
            (picture(address, &targets))
            @if !is_preview { (list(address, &targets)) }
            p.note {
                "Traffic is known from the counts of ALLOW rules and from reports, so a line that shows none may still be in use. "
                @if !graph.is_whole { "Callers in namespaces that you may not read appear only as accounts." }
            }
        }
    }
}

/// A report counts for the narrowest edges that fit it.
fn calls<'a>(target: &'a Target, reports: &[Decided], in_use: &RulesInUse) -> Vec<Call<'a>> {
    let edges = target.edges.as_deref().unwrap_or_default();
    let named = BTreeSet::from_iter(edges.iter().flat_map(|edge| &edge.ports).flatten());
    let mut calls = Vec::from_iter(edges.iter().map(|edge| Call { edge, last_seen: None, shared_use: None }));
    add_counts(&mut calls, in_use);
    for row in reports.iter().filter(|row| row.owner == target.name || row.workload == target.name) {
        let port = Some(row.call.port).filter(|port| named.contains(port));
        let fits = |edge: &Edge| edge.ports.contains(&port) && edge.is_from(row.call.caller.as_deref());
        // The widest come first.
        let Some(narrowest) = edges.iter().rfind(|edge| fits(edge)) else { continue };
        let is_as_narrow = |edge: &Edge| discriminant(&edge.admission.from) == discriminant(&narrowest.admission.from);
        for call in calls.iter_mut().filter(|call| fits(call.edge) && is_as_narrow(call.edge)) {
            call.last_seen = call.last_seen.max(Some(row.tally.last_seen));
        }
    }
    calls
}

/// A rule's traffic is an edge's only if the rule admits no other.
fn add_counts(calls: &mut [Call<'_>], in_use: &RulesInUse) {
    let mut edges_of = BTreeMap::<_, usize>::new();
    for rule in calls.iter().flat_map(|call| &call.edge.rules) {
        *edges_of.entry(rule).or_default() += 1;
    }
    for call in calls {
        for (rule, used) in call.edge.rules.iter().filter_map(|rule| in_use.get_key_value(rule)) {
            let is_shared = used.is_shared || edges_of[rule] > 1;
            let time = if is_shared { &mut call.shared_use } else { &mut call.last_seen };
            *time = (*time).max(Some(used.last_used));
        }
    }
}

/// Its name, and what sort of caller it is.
fn describe(origin: &Origin) -> (String, &'static str) {
    match origin {
        Origin::Anyone => ("Anyone".to_owned(), "even in plaintext"),
        Origin::Plaintext => ("Plaintext".to_owned(), "anyone without an identity"),
        Origin::AnyIdentity => ("Any identity".to_owned(), "with a trusted certificate"),
        Origin::Namespace(namespace) => (format!("{namespace}/*"), "the whole namespace"),
        Origin::Pattern(pattern) => (pattern.clone(), "identities that fit"),
        Origin::Account(name) => (name.to_string(), "account, no known workload"),
        Origin::Workload(name) => (name.to_string(), "workload"),
        Origin::Hidden => ("Other identities".to_owned(), "that a mesh-wide rule names"),
    }
}

fn ports<'a>(ports: impl IntoIterator<Item = &'a Option<u16>>) -> String {
    let ports = BTreeSet::from_iter(ports);
    let mut words = Vec::from_iter(ports.iter().copied().flatten().map(u16::to_string));
    words.extend(
        ports.contains(&None).then(|| if ports.len() > 1 { "unnamed ports" } else { "any unnamed port" }.to_owned()),
    );
    words.join(", ")
}

/// Empty if every request of every such caller passes.
fn limits(edge: &Edge) -> Vec<String> {
    let admission = &edge.admission;
    let mut limits = Vec::from_iter(admission.part.map(|(some, all)| format!("{some} of its {all} Pods")));
    limits.extend(admission.terms.iter().cloned());
    let except = Vec::from_iter(admission.except.iter().map(|origin| describe(origin).0));
    limits.extend((!except.is_empty()).then(|| format!("except {}", listed(&except, MAX_NAMES, ", "))));
    limits
}

fn example(address: &Address, edge: &Edge) -> Option<Address> {
    edge.example.as_ref().map(|(pod, request)| explain::link(address, pod, edge.via.as_ref(), request))
}

fn picture(address: &Address, targets: &[(&Target, Vec<Call<'_>>)]) -> Markup {
    let link = |name: &Name| Address::of(Param::Workload, name);
    let (mut nodes, mut places) = (Vec::new(), BTreeMap::new());
    for (target, calls) in targets {
        let (class, detail) = match (&target.edges, &target.gap) {
            (None, _) => ("warn", "callers unknown".to_owned()),
            (_, Some(_)) => ("bad", "unprotected".to_owned()),
            _ if !target.doubts.is_empty() => ("warn", "see its view for doubts".to_owned()),
            _ if calls.is_empty() => ("target", "nobody may call it".to_owned()),
            _ => ("target", ports(calls.iter().flat_map(|call| &call.edge.ports))),
        };
        places.insert(Origin::Workload(target.name.clone()), nodes.len());
        nodes.push(Node { label: target.name.to_string(), detail, class, link: Some(link(&target.name)) });
    }
    let mut joined = BTreeMap::<(usize, usize), Vec<&Call<'_>>>::new();
    for (to, (_, calls)) in targets.iter().enumerate() {
        for call in calls {
            let origin = &call.edge.admission.from;
            let from = *places.entry(origin.clone()).or_insert_with(|| {
                let (label, detail) = describe(origin);
                let class = if matches!(origin, Origin::Anyone | Origin::Plaintext) { "warn" } else { "caller" };
                nodes.push(Node { label, detail: detail.to_owned(), class, link: origin.workload().map(link) });
                nodes.len() - 1
            });
            joined.entry((from, to)).or_default().push(call);
        }
    }
    for (node, _) in joined.extract_if(.., |(from, to), _| from == to).map(|(pair, _)| pair) {
        nodes[node].detail += " ↺";
    }
    if nodes.len() > MAX_NODES || joined.len() > MAX_LINES {
        return notice(
            "plain",
            format!("{} are too many to draw. The list has them all.", counted(joined.len(), "line")),
        );
    }
    let line = |((from, to), calls): ((usize, usize), Vec<&Call<'_>>)| {
        let terms = |call: &&Call<'_>| [vec![ports(&call.edge.ports)], limits(call.edge)].concat().join("; ");
        let terms = Vec::from_iter(calls.iter().map(terms)).join("\n");
        Line {
            from,
            to,
            title: format!("{} → {}\n{terms}", nodes[from].label, nodes[to].label),
            is_conditional: calls.iter().all(|call| !limits(call.edge).is_empty()),
            traffic: calls.iter().map(|call| call.traffic()).max().unwrap_or(Traffic::Unseen),
            link: example(address, calls[0].edge),
        }
    };
    html! {
        (map::draw(&nodes, &Vec::from_iter(joined.into_iter().map(line))))
        p.legend {
            span { "any request" } span.conditional { "only some" }
            span.used { "carries traffic" } span.shared { "shares a rule that is in use" }
        }
    }
}

fn list(address: &Address, targets: &[(&Target, Vec<Call<'_>>)]) -> Markup {
    let mut entries = Vec::new();
    for (target, calls) in targets {
        let has_remark = calls.is_empty() || target.gap.is_some() || !target.doubts.is_empty();
        entries.extend(has_remark.then_some((*target, None)));
        entries.extend(calls.iter().map(|call| (*target, Some(call))));
    }
    let window = Window::new(address.offset(Param::Edges), ROWS, entries.len());
    let rows =
        window.of(entries).map(|(target, call)| call.map_or_else(|| remark(target), |it| row(address, target, it)));
    html! {
        div #edges .of-one[address.get(Param::Workload).is_some()] {
            div.title { h3 { "Every caller" } (pager(address, Param::Edges, window, false)) }
            (table(address, &["To", "From", "Ports", "Terms", "Traffic", ""], rows, ""))
        }
    }
}

fn remark(target: &Target) -> Markup {
    html! {
        tr data-key=(key(&target.name)) {
            td { (workload_link(&target.name)) }
            td.long colspan="5" {
                @match &target.edges {
                    None => { span.warn { "rbacd cannot tell who may call it. " } }
                    Some(edges) if edges.is_empty() && target.doubts.is_empty() => { "Nobody may call it. " }
                    Some(_) => {}
                }
                @if let Some(gap) = &target.gap { span.bad { "It is " (gap) } }
                @for doubt in &target.doubts { small.warn { (doubt) } }
            }
        }
    }
}

fn row(address: &Address, target: &Target, call: &Call<'_>) -> Markup {
    let (edge, admission) = (call.edge, &call.edge.admission);
    let ((label, sort), limits) = (describe(&admission.from), limits(edge));
    html! {
        tr data-key=(key((&target.name, &label, sort, &limits))) {
            td { (workload_link(&target.name)) }
            td.main data-label="from" {
                @match admission.from.workload() {
                    Some(workload) => { (workload_link(workload)) }
                    None => { span.name { (label) } " " span.quiet { (sort) } }
                }
                @if !admission.members.is_empty() { small { "with " (listed(&admission.members, MAX_NAMES, ", ")) } }
            }
            td data-label="on" { (ports(&edge.ports)) }
            td.long {
                @if limits.is_empty() { span.quiet { "any request" } } @else { (limits.join("; ")) }
                @for (policy, index) in edge.rules.iter().take(MAX_NAMES) { small { (rule_link(policy, index)) } }
            }
            td.tight {
                @match (call.last_seen, call.shared_use) {
                    (Some(time), _) => { (badge("good", "in use")) " " span.quiet { (age(time)) " ago" } }
                    (None, Some(time)) => { span.quiet { "shared rule, " (age(time)) " ago" } }
                    (None, None) => { span.quiet { "none seen" } }
                }
            }
            td.number.action { @if let Some(link) = example(address, edge) { a.explain href=(link) { "Example" } } }
        }
    }
}
