//! Changes merged for people to read: like ports into one entry, and like workloads into one section.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use rbacd_policy::{Name, Request, Via};
use serde_json::Value;

use super::{Change, Diff, Effect, owners::Owners};
use crate::text::counted;

const MAX_NAMES: usize = 8;

pub struct Section<'a> {
    pub workloads: Vec<&'a Name>,
    pub entries: Vec<Entry>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Entry {
    pub effect: Effect,
    pub callers: String,
    /// The rest of the sentence that `callers` starts. It has no text of the user's.
    pub what: String,
    /// The lines below that sentence, each with its label.
    pub details: Vec<(&'static str, String)>,
}

pub fn sections(diff: &Diff) -> Vec<Section<'_>> {
    let (mut sections, mut places) = (Vec::new(), HashMap::new());
    let mut by_workload = BTreeMap::<&Name, Vec<&Change>>::new();
    diff.all_changes().for_each(|change| by_workload.entry(&change.workload).or_default().push(change));
    for (workload, mut changes) in by_workload {
        changes.sort_by_key(|change| change.effect);
        let place = *places.entry(entries(&changes, &diff.owners)).or_insert_with_key(|entries: &Vec<Entry>| {
            sections.push(Section { workloads: Vec::new(), entries: entries.clone() });
            sections.len() - 1
        });
        sections[place].workloads.push(workload);
    }
    sections.iter_mut().for_each(|section| section.workloads = diff.owners.group(section.workloads.clone()));
    sections
}

fn entries(changes: &[&Change], owners: &Owners) -> Vec<Entry> {
    // How a request is refused or spelt matters little beside who gets in.
    let moves_access = |change: &Change| matches!(change.effect, Effect::Gain | Effect::Loss);
    let shows_all = !changes.iter().copied().any(moves_access);
    let mut merged: Vec<Vec<&Change>> = Vec::new();
    for change in changes.iter().copied().filter(|change| shows_all || moves_access(change)) {
        match merged.iter_mut().find(|like| differ_only_in_port(like[0], change)) {
            Some(like) => like.push(change),
            None => merged.push(vec![change]),
        }
    }
    merged.iter().map(|like| entry(like, owners)).collect()
}

fn differ_only_in_port(a: &Change, b: &Change) -> bool {
    (a.effect, a.before, a.after, &a.callers, &a.known, &a.before_reason, &a.after_reason)
        == (b.effect, b.before, b.after, &b.callers, &b.known, &b.before_reason, &b.after_reason)
        && a.via == b.via
        && Request { port: b.request.0.port, ..a.request.0.clone() } == b.request.0
}

fn entry(like: &[&Change], owners: &Owners) -> Entry {
    let first = like[0];
    let ports: BTreeSet<_> = like.iter().map(|change| (!change.other_ports).then_some(change.request.0.port)).collect();
    let verb = match first.effect {
        Effect::Gain => "gains",
        Effect::Loss => "loses",
        Effect::Refusal => "is refused differently for",
        Effect::Syntax => "has the syntax checked differently in",
    };
    let transport = if first.request.0.http.is_some() { "some HTTP requests" } else { "TCP connections" };
    let mut details = Vec::new();
    if !first.known.names.is_empty() {
        details.push(("known", names(&owners.group(&first.known.names), first.known.more)));
    }
    details.push(("such as", explain_flags(first.via.as_ref(), &first.request.0)));
    details.extend(first.request_before.as_ref().map(|before| ("was", explain_flags(first.via.as_ref(), &before.0))));
    details.push(("before", format!("{}: {}", first.before, first.before_reason)));
    details.push(("after", format!("{}: {}", first.after, first.after_reason)));
    let way = match first.via {
        Some(Via::Service(_) | Via::Entry(_)) => " of the Service",
        Some(Via::Address) => " of the Pod's address",
        Some(Via::Direct) => ", round the waypoint",
        None => "",
    };
    let what = format!("{verb} {transport} on {}{way}", port_list(&ports));
    Entry { effect: first.effect, callers: first.callers.clone(), what, details }
}

/// The first few, and how many follow. `unlisted` are not among `all`.
pub fn names(all: &[impl ToString], unlisted: usize) -> String {
    let shown = Vec::from_iter(all.iter().take(MAX_NAMES).map(ToString::to_string)).join(", ");
    match all.len().saturating_sub(MAX_NAMES) + unlisted {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

/// `None` stands for the undeclared ports.
pub fn port_list(ports: &BTreeSet<Option<u16>>) -> String {
    let named: Vec<String> = ports.iter().flatten().map(u16::to_string).collect();
    let noun = if named.len() == 1 { "port" } else { "ports" };
    match (named.is_empty(), ports.contains(&None)) {
        (true, _) => "undeclared ports".to_owned(),
        (false, true) => format!("{noun} {} and undeclared ports", named.join(", ")),
        (false, false) => format!("{noun} {}", named.join(", ")),
    }
}

/// The flags of `rbacd explain` for a request, quoted for a shell.
pub fn explain_flags(via: Option<&Via>, request: &Request) -> String {
    let plain = Request::to_port(request.port);
    let mut flags = Vec::from_iter(via.map(|via| ("via", via.to_string())));
    flags.push(("port", request.port.to_string()));
    flags.extend(request.principal.clone().map(|principal| ("from", principal)));
    flags.extend((request.source_ip != plain.source_ip).then(|| ("source-ip", request.source_ip.to_string())));
    flags.extend(
        (request.destination_ip != plain.destination_ip)
            .then(|| ("destination-ip", request.destination_ip.to_string())),
    );
    flags.extend((request.sni != plain.sni).then(|| ("sni", request.sni.clone())));
    if let Some(http) = &request.http {
        flags.extend([("method", http.method.clone()), ("host", http.host.clone()), ("path", http.path.clone())]);
        flags.extend(http.headers.iter().map(|(name, value)| ("header", format!("{name}: {value}"))));
        flags.extend(http.claims.clone().map(|claims| ("claims", Value::Object(claims).to_string())));
    }
    let flag = |(name, value): (&str, String)| {
        let separator = if value.starts_with('-') { '=' } else { ' ' };
        match !value.is_empty() && value.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._/:%".contains(&byte)) {
            true => format!("--{name}{separator}{value}"),
            false => format!("--{name}{separator}'{}'", value.replace('\'', r"'\''")),
        }
    };
    flags.into_iter().map(flag).collect::<Vec<_>>().join(" ")
}

/// The result in one sentence. It has no text of the user's.
pub fn headline(diff: &Diff) -> String {
    let count = |names: BTreeSet<&Name>| names.len();
    let with = |effect| {
        count(diff.all_changes().filter(|change| change.effect == effect).map(|change| &change.workload).collect())
    };
    let parts = [
        ("access widens on", with(Effect::Gain)),
        ("access narrows on", with(Effect::Loss)),
        ("refusals change on", with(Effect::Refusal)),
        ("checks of syntax change on", with(Effect::Syntax)),
        ("the answer is unknown for", count(diff.unknown.iter().map(|unknown| &unknown.workload).collect())),
    ];
    let parts: Vec<String> =
        parts.iter().filter(|(_, count)| *count > 0).map(|(what, count)| format!("{what} {count}")).collect();
    let outcome = if parts.is_empty() { "no request is decided differently".to_owned() } else { parts.join(", ") };
    format!("Compared {}: {outcome}.", counted(diff.compared, "workload"))
}
