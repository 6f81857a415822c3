//! The rows of `rbacd decisions`.

use maud::{Markup, html};
use rbacd_analysis::{edges::account_of, text::counted};
use rbacd_api::{DecisionFilter, DecisionList, Gathered, MAX_DECISIONS};
use rbacd_evidence::{Call, CallOutcome, Cause, Decided, Grouping};
use rbacd_policy::Name;

use super::{
    address::{Address, Param},
    scene::{Scene, Subject},
    widgets::{age, badge, card, key, name, notice, pager, rule_link, table, workload_link},
};
use crate::{error::ApiError, view::Window};

const ANY_OUTCOME: &str = "denied,unauthenticated,would-deny,would-allow,audited,allowed";
const PLAINTEXT: &str = "plaintext";
/// By the name in the address, with its label and its outcomes.
const CHOICES: [(&str, &str, &str); 6] = [
    ("refused", "Refused", "denied,unauthenticated,would-allow"),
    ("dry-run", "Dry run", "would-deny,would-allow"),
    ("audited", "Audited", "audited"),
    ("allowed", "Allowed", "allowed"),
    (PLAINTEXT, "Plaintext", ANY_OUTCOME),
    ("all", "All", ANY_OUTCOME),
];
/// Rows past those shown, so that the pager can tell how many there are.
const LOOK_AHEAD: usize = 200;

/// A policy's view starts with all that its rules did, and any other with refusals.
fn choice(address: &Address) -> (&'static str, &'static str) {
    let usual = if matches!(Subject::of(address), Subject::Policy(_)) { CHOICES[5] } else { CHOICES[0] };
    let chosen = CHOICES.into_iter().find(|(name, ..)| address.get(Param::Outcome) == Some(*name));
    let (name, _, outcomes) = chosen.unwrap_or(usual);
    (name, outcomes)
}

pub fn filter(address: &Address) -> DecisionFilter {
    let (chosen, outcomes) = choice(address);
    let all = DecisionFilter {
        outcome: Some(outcomes.to_owned()),
        caller: (chosen == PLAINTEXT).then(|| PLAINTEXT.to_owned()),
        group: Some(Grouping::Owner),
        limit: Some(address.offset(Param::Decisions).saturating_add(LOOK_AHEAD).min(MAX_DECISIONS)),
        ..DecisionFilter::default()
    };
    let text = |param| address.get(param).map(str::to_owned);
    match Subject::of(address) {
        Subject::Mesh => DecisionFilter { namespace: text(Param::Namespace), search: text(Param::Search), ..all },
        Subject::Workload(name) => DecisionFilter { workload: Some(name), ..all },
        Subject::Policy(name) => DecisionFilter { policy: Some(name), ..all },
    }
}

pub fn list(scene: &Scene, found: &Result<Gathered<DecisionList>, ApiError>) -> Markup {
    let (address, (chosen, _)) = (&scene.address, choice(&scene.address));
    let Gathered { answer, unasked } = match found {
        Ok(found) => found,
        Err(ApiError(_, reason)) => return card("decisions", "Decisions", Markup::default(), notice("bad", reason)),
    };
    let window = Window::new(address.offset(Param::Decisions), scene.rows, answer.decisions.len());
    let controls = html! {
        nav.choices aria-label="Outcomes" {
            @for (name, label, _) in CHOICES {
                a href=(address.with(Param::Decisions, "").with(Param::Outcome, name))
                    aria-current=[(name == chosen).then_some("true")] { (label) }
            }
        }
        (pager(address, Param::Decisions, window, answer.truncated))
    };
    let columns = ["Outcome", "Request", "To", "From", "Why", "Count", "Last", ""];
    let rows = window.of(&answer.decisions).map(|seen| row(address, seen));
    let coverage = &answer.coverage;
    let body = html! {
        (table(address, &columns, rows, &scene.none("reports of this kind")))
        p.note {
            "Reports of the last " (age(coverage.collected_since)) ". "
            @if matches!(chosen, "allowed" | "all" | PLAINTEXT) { "An allowed request is reported only under a dry run. " }
            @if matches!(scene.subject, Subject::Policy(_)) { "One that matches no ALLOW rule is in its workload's view. " }
            span.warn {
                @if coverage.dropped > 0 { "There was no room for " (counted(coverage.dropped as usize, "request")) ". " }
                @if !coverage.losses.is_empty() { "Some were lost; rbacd decisions says when. " }
                @for unasked in unasked { "Those of replica " (unasked.replica) " are missing. " }
            }
        }
    };
    card("decisions", "Decisions", controls, body)
}

pub fn outcome_badge(outcome: CallOutcome) -> Markup {
    let tone = match outcome {
        CallOutcome::Denied | CallOutcome::Unauthenticated => "bad",
        CallOutcome::WouldDeny => "warn",
        CallOutcome::WouldAllow | CallOutcome::Audited => "info",
        CallOutcome::Allowed => "good",
    };
    badge(tone, outcome.to_string())
}

pub fn request(call: &Call) -> Markup {
    html! {
        span.request {
            b { (call.method.as_deref().unwrap_or("TCP")) } " " (call.path.as_deref().unwrap_or_default())
            @if call.path_is_prefix { "…" }
        }
    }
}

/// Another trust domain than the usual one stays visible.
pub fn caller(call: &Call) -> Markup {
    let account = call.caller.as_deref().filter(|it| it.starts_with("cluster.local/ns/")).and_then(account_of);
    html! {
        @match (&account, &call.caller) {
            (Some(account), identity) => { span.name title=[identity] { (name(account)) } }
            (None, Some(identity)) => { span.name { (identity) } }
            (None, None) => { @if let Some(address) = call.source_ip { (address) " " } span.quiet { "no identity" } }
        }
    }
}

/// What stays the same while a row's count grows.
fn identity(seen: &Decided) -> u64 {
    // The address of a caller with an identity is only that of its latest request.
    let call = Call { source_ip: seen.call.source_ip.filter(|_| seen.call.caller.is_none()), ..seen.call.clone() };
    key((&seen.owner, call, seen.outcome, seen.cause, &seen.rule, &seen.audit_rule))
}

/// The row that the address asks to have explained.
pub fn explained(address: &Address) -> Option<Decided> {
    serde_json::from_str(address.get(Param::Explain)?).ok()
}

fn row(address: &Address, seen: &Decided) -> Markup {
    let is_open = explained(address).is_some_and(|open| identity(&open) == identity(seen));
    let explain = address.closed().with(Param::Explain, serde_json::to_string(seen).unwrap_or_default());
    html! {
        tr.open[is_open] data-key=(identity(seen)) {
            td { (outcome_badge(seen.outcome)) }
            td.main title=[&seen.host] { (request(&seen.call)) }
            td data-label="to" {
                (workload_link(&seen.owner))
                span.quiet { @if let Some(dialled) = &seen.call.destination { " for " (dialled) } ":" (seen.call.port) }
            }
            td data-label="from" { (caller(&seen.call)) }
            td.long { (why(seen)) }
            td.number data-label="count" { (seen.tally.count) }
            td.number.quiet data-label="last" { (age(seen.tally.last_seen)) }
            td.number.action { a.explain href=(explain) { "Explain" } }
        }
    }
}

fn why(seen: &Decided) -> Markup {
    let place = seen.rule.as_deref().and_then(|rule| {
        let (namespace, rest) = rule.split_once("ns[")?.1.split_once("]-policy[")?;
        let (policy, rest) = rest.split_once("]-rule[")?;
        Some((Name::new(namespace, policy), rest.split_once(']')?.0))
    });
    let cause = match seen.cause {
        Some(Cause::NoAllowRule) => Some("no ALLOW rule matches".to_owned()),
        Some(Cause::DenyRule) => None,
        Some(cause) => Some(cause.to_string().replace('-', " ")),
        None if seen.rule.is_none() && seen.outcome == CallOutcome::WouldDeny => {
            Some("no dry-run ALLOW rule matches".to_owned())
        }
        None => None,
    };
    html! {
        @if let Some(cause) = &cause { span title=[&seen.rule] { (cause) } " " }
        @match (&place, &seen.rule) {
            (Some((policy, index)), _) => { (rule_link(policy, index)) }
            (None, Some(rule)) if cause.is_none() => { span.quiet { (rule) } }
            _ => {}
        }
    }
}
