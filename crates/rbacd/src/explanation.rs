//! An explanation as text.

use std::sync::Arc;

use rbacd_analysis::{
    Explained, Explanation, Group, Mismatch, NearMiss, Resource, RulePlace, Step, StepOutcome, Unselected, Verdict,
};
use rbacd_policy::StageKind;

use crate::output::{escape, listed};

const MAX_SHOWN_VALUES: usize = 8;

pub fn render_all(answer: &Explained) -> String {
    let scope = |Group { pods, callers, .. }: &Group| {
        let from = (!callers.is_empty()).then(|| format!(" from {}", listed(callers)));
        let to = (!pods.is_empty()).then(|| format!(" to {}", listed(pods)));
        String::from_iter(from.into_iter().chain(to))
    };
    match answer {
        Explained::One(group) if scope(group).is_empty() => render(&group.explanation, usize::MAX),
        Explained::One(group) => format!("{}\nThis holds{}.\n", render(&group.explanation, usize::MAX), scope(group)),
        Explained::Several { decision, reason, groups, .. } => {
            let overview = groups.iter().map(|it| format!("  {}{}\n", it.explanation.verdict.decision, scope(it)));
            let details = groups.iter().map(|it| format!("\n=={}\n{}", scope(it), render(&it.explanation, usize::MAX)));
            escape(&format!("{decision}: {reason}")) + "\n" + &String::from_iter(overview.chain(details))
        }
    }
}

/// `max_policies` shortens the list of the policies that select the workload.
pub fn render(explanation: &Explanation, max_policies: usize) -> String {
    let Explanation { verdict, workload, request, policies, .. } = explanation;
    let what = match (&request.method, &request.path, &request.host) {
        (Some(method), Some(path), Some(host)) => format!("{method} {path} (host {host})"),
        (Some(method), Some(path), None) => format!("{method} {path}"),
        _ => "a TCP connection".to_owned(),
    };
    let mut lines = summary("", verdict);
    let enforcer = match explanation.enforcer.as_str() {
        "" => "an enforcer that the server does not name",
        "none" => "nothing",
        "istio" => "Istio",
        other => other,
    };
    let port = match explanation.unprotected {
        Some(_) => request.port.to_string(),
        None => format!("{} ({}, {})", request.port, request.protocol, request.mtls_mode),
    };
    let (to, guard) = match (&explanation.waypoint, &explanation.via) {
        (Some(hop), Some(via)) => (
            format!("{workload} port {}, via {via} port {port}", hop.workload_port),
            format!("the waypoint {}, then by {enforcer}", hop.name),
        ),
        (None, Some(_)) => (format!("{workload} port {port}, round its waypoint"), enforcer.to_owned()),
        _ => (format!("{workload} port {port}"), enforcer.to_owned()),
    };
    lines.extend([
        String::new(),
        format!("Request  {what}"),
        format!("From     {} at {}", request.from.as_deref().unwrap_or("plaintext"), request.source_ip),
        format!("To       {to}"),
        format!("Guarded  by {guard}"),
        String::new(),
        format!("{} {workload}", if policies.is_empty() { "No policy selects" } else { "Policies that select" }),
    ]);
    lines.extend(policies.iter().take(max_policies).map(resource));
    if policies.len() > max_policies {
        lines.push(format!("  and {} more", policies.len() - max_policies));
    }
    let heading = if explanation.waypoint.is_some() { "Stages at the waypoint" } else { "Stages" };
    lines.extend([String::new(), heading.to_owned()]);
    let second_hop = explanation.waypoint.as_ref().and_then(|hop| Some((&hop.from, hop.second_hop.as_ref()?)));
    lines
        .extend(verdict.stages.iter().filter(|it| second_hop.is_none() || it.stage != StageKind::SecondHop).map(stage));
    if let Some((from, second)) = second_hop {
        lines.extend([
            String::new(),
            format!("Stages at the workload, from {}", from.as_deref().unwrap_or("plaintext")),
        ]);
        lines.extend(second.stages.iter().map(stage));
        if second.nearest.is_some() {
            lines.extend(summary("", second).into_iter().skip(1));
        }
    }
    if let Some(dry_run) = &explanation.dry_run {
        lines.push(String::new());
        lines.extend(summary("With dry-run policies enforced, ", dry_run));
    }
    lines.extend(explanation.notes.iter().flat_map(|note| [String::new(), format!("note: {note}")]));
    lines.iter().map(|line| escape(line) + "\n").collect()
}

fn stage(step: &Step) -> String {
    let outcome = match step.outcome {
        StepOutcome::Pass => "pass",
        StepOutcome::Ask => "ask",
        StepOutcome::Refuse => "refuse",
    };
    let matched = step.rule.as_ref().map(|rule| format!(": {}", rule.name)).unwrap_or_default();
    format!("  {:<10}  {outcome:<6}  {}{matched}", stage_name(step.stage), step.detail)
}

fn summary(lead: &str, verdict: &Verdict) -> Vec<String> {
    let mut lines = vec![format!("{lead}{}: {}", verdict.decision, verdict.reason)];
    lines.extend(verdict.rule.iter().map(|deciding| format!("  decided by {}", rule(deciding))));
    if let Some(NearMiss { rule: nearest, invalid, failed }) = &verdict.nearest {
        lines.push(format!("  nearest is {}", rule(nearest)));
        lines.extend(invalid.then(|| "    a part of the rule cannot be read, so it allows nothing".to_owned()));
        lines.extend(failed.iter().map(mismatch));
    }
    if let Some(Unselected { rule: matching, expected, actual }) = &verdict.unselected {
        lines.push(format!("  {} would allow it, but does not select the workload", rule(matching)));
        lines.push(format!("    selector: expected {expected}, got {}", actual.as_deref().unwrap_or("no such label")));
    }
    lines
}

pub fn rule(rule: &RulePlace) -> String {
    format!("rule {} of {} {}{}", rule.index, rule.action, rule.policy, place(&rule.file, rule.line))
}

pub fn place(file: &Option<Arc<str>>, line: Option<u32>) -> String {
    match (file, line) {
        (Some(file), Some(line)) => format!(" ({file}:{line})"),
        (Some(file), None) => format!(" ({file})"),
        (None, _) => String::new(),
    }
}

fn mismatch(failed: &Mismatch) -> String {
    let mut expected: Vec<&str> = failed.expected.iter().take(MAX_SHOWN_VALUES).map(String::as_str).collect();
    expected.extend((failed.expected.len() > MAX_SHOWN_VALUES).then_some("..."));
    let line = failed.line.map(|line| format!(" (line {line})")).unwrap_or_default();
    let hint = failed.hint.as_ref().map(|hint| format!("; {hint}")).unwrap_or_default();
    let but = if failed.negated { "anything but " } else { "" };
    let (expected, actual) = (expected.join(" or "), failed.actual.as_deref().unwrap_or("nothing"));
    format!("    {}{line}: expected {but}{expected}, got {actual}{hint}", failed.field)
}

fn resource(resource: &Resource) -> String {
    let what = resource.action.map_or(resource.kind.clone(), |action| action.to_string());
    let dry_run = if resource.dry_run { ", dry-run" } else { "" };
    let invalid = if resource.valid { "" } else { ", invalid" };
    format!("  {what} {}{dry_run}{invalid}{}", resource.name, place(&resource.file, resource.line))
}

fn stage_name(stage: StageKind) -> &'static str {
    match stage {
        StageKind::Connection => "connection",
        StageKind::Http => "HTTP",
        StageKind::Custom => "CUSTOM",
        StageKind::Token => "token",
        StageKind::Audit => "AUDIT",
        StageKind::Deny => "DENY",
        StageKind::Allow => "ALLOW",
        StageKind::SecondHop => "second hop",
    }
}
