//! Changes merged for people to read: like ports into one entry, and like workloads into one section.

use std::collections::{BTreeSet, HashMap};

use rbacd_policy::{Name, Request};
use serde_json::Value;

use super::{Change, Diff, Effect};
use crate::text::counted;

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
    pub details: [(&'static str, String); 3],
}

pub fn sections(diff: &Diff) -> Vec<Section<'_>> {
    let (mut sections, mut places) = (Vec::new(), HashMap::new());
    for changes in diff.changes.chunk_by(|a, b| a.workload == b.workload) {
        let place = *places.entry(entries(changes)).or_insert_with_key(|entries: &Vec<Entry>| {
            sections.push(Section { workloads: Vec::new(), entries: entries.clone() });
            sections.len() - 1
        });
        sections[place].workloads.push(&changes[0].workload);
    }
    sections
}

fn entries(changes: &[Change]) -> Vec<Entry> {
    // How a request is refused matters little beside who gets in.
    let moves_access = changes.iter().any(|change| change.effect != Effect::Refusal);
    let mut merged: Vec<Vec<&Change>> = Vec::new();
    for change in changes.iter().filter(|change| !moves_access || change.effect != Effect::Refusal) {
        match merged.iter_mut().find(|like| differ_only_in_port(like[0], change)) {
            Some(like) => like.push(change),
            None => merged.push(vec![change]),
        }
    }
    merged.iter().map(|like| entry(like)).collect()
}

fn differ_only_in_port(a: &Change, b: &Change) -> bool {
    (a.before, a.after, &a.callers, &a.before_reason, &a.after_reason)
        == (b.before, b.after, &b.callers, &b.before_reason, &b.after_reason)
        && Request { port: b.request.0.port, ..a.request.0.clone() } == b.request.0
}

fn entry(like: &[&Change]) -> Entry {
    let first = like[0];
    let ports: BTreeSet<_> = like.iter().map(|change| (!change.other_ports).then_some(change.request.0.port)).collect();
    let verb = match first.effect {
        Effect::Gain => "gains",
        Effect::Loss => "loses",
        Effect::Refusal => "is refused differently for",
    };
    let transport = if first.request.0.http.is_some() { "some HTTP requests" } else { "TCP connections" };
    let details = [
        ("such as", explain_flags(&first.request.0)),
        ("before", format!("{}: {}", first.before, first.before_reason)),
        ("after", format!("{}: {}", first.after, first.after_reason)),
    ];
    let what = format!("{verb} {transport} on {}", port_list(&ports));
    Entry { effect: first.effect, callers: first.callers.clone(), what, details }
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
pub fn explain_flags(request: &Request) -> String {
    let plain = Request::to_port(request.port);
    let mut flags = vec![("port", request.port.to_string())];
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
        count(diff.changes.iter().filter(|change| change.effect == effect).map(|change| &change.workload).collect())
    };
    let parts = [
        ("access widens on", with(Effect::Gain)),
        ("access narrows on", with(Effect::Loss)),
        ("refusals change on", with(Effect::Refusal)),
        ("the answer is unknown for", count(diff.unknown.iter().map(|unknown| &unknown.workload).collect())),
    ];
    let parts: Vec<String> =
        parts.iter().filter(|(_, count)| *count > 0).map(|(what, count)| format!("{what} {count}")).collect();
    let outcome = if parts.is_empty() { "no request is decided differently".to_owned() } else { parts.join(", ") };
    format!("Compared {}: {outcome}.", counted(diff.compared, "workload"))
}
