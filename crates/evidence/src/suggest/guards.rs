//! The conditions under which the enforced rules admit a call, beyond what is kept of it.
//!
//! A report does not say which token or header let a request in. So a rule that is made from it takes those conditions
//! over from each ALLOW rule that may have, and the opposite ones from each DENY rule that it got past.

use std::collections::BTreeSet;

use rbacd_policy::{Action, Attribute, Condition, Pattern, Profile, Rule};
use serde_json::{Value, json};

use crate::replay::{Replay, Truth};

/// For one call. Past this, it gets no rule.
const MAX_ALLOW_ALTERNATIVES: usize = 64;
/// Past this, a DENY rule is left to guard a call by itself.
const MAX_ALTERNATIVES: usize = 16;

/// All of these must hold.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Guard(BTreeSet<Term>);

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Term {
    place: Place,
    field: String,
    negated: bool,
    values: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Place {
    Source,
    Operation,
    When,
}

/// Why no rule is made from a call.
pub(super) enum Unguardable {
    /// It passed under earlier policies.
    Refused,
    /// Its conditions are in a policy that the viewer may not read.
    Hidden,
    TooManyWays,
}

impl Guard {
    /// `rule` has one source. A guard's `paths` take the place of its own.
    pub fn add_to(&self, rule: &mut Value) {
        let mut when = Vec::new();
        for Term { place, field, negated, values } in &self.0 {
            match place {
                Place::Source => rule["from"][0]["source"][field] = json!(values),
                Place::Operation => {
                    let entries = rule["to"].as_array_mut().into_iter().flatten();
                    entries.for_each(|entry| entry["operation"][field] = json!(values));
                }
                Place::When if *negated => when.push(json!({"key": field, "notValues": values})),
                Place::When => when.push(json!({"key": field, "values": values})),
            }
        }
        if !when.is_empty() {
            rule["when"] = when.into();
        }
    }
}

/// Alternatives, none of which includes another.
pub(super) fn guards(
    profile: &Profile,
    replay: &Replay<'_>,
    may_quote: &impl Fn(&str) -> bool,
) -> Result<Vec<Guard>, Unguardable> {
    let enforced = |action| profile.policies.iter().filter(move |policy| policy.action == action && !policy.dry_run);
    let rules =
        |action| enforced(action).flat_map(|it| it.rules.iter().map(move |rule| (&*it.meta.name.namespace, rule)));
    let (mut found, mut otherwise) = (BTreeSet::new(), Unguardable::Refused);
    found.extend((!profile.denies_by_default()).then(Guard::default));
    for (namespace, rule) in rules(Action::Allow) {
        match replay.matches(Action::Allow, rule) {
            Truth::No => {}
            _ if may_quote(namespace) => found.extend(guards_of_rule(rule, replay)),
            Truth::Yes => _ = found.insert(Guard::default()),
            Truth::Maybe => otherwise = Unguardable::Hidden,
        }
    }
    if found.contains(&Guard::default()) {
        found = BTreeSet::from([Guard::default()]);
    } else if found.len() > MAX_ALLOW_ALTERNATIVES {
        return Err(Unguardable::TooManyWays);
    }
    for (namespace, rule) in rules(Action::Deny) {
        match replay.matches(Action::Deny, rule) {
            Truth::Yes => return Err(Unguardable::Refused),
            Truth::Maybe if may_quote(namespace) => found = ways_past(rule, replay).iter().fold(found, with_one_of),
            Truth::Maybe | Truth::No => {}
        }
    }
    let is_needed = |guard: &&Guard| !found.iter().any(|wider| wider != *guard && wider.0.is_subset(&guard.0));
    let needed: Vec<Guard> = found.iter().filter(is_needed).cloned().collect();
    if needed.is_empty() { Err(otherwise) } else { Ok(needed) }
}

fn with_one_of(guards: BTreeSet<Guard>, terms: &BTreeSet<Term>) -> BTreeSet<Guard> {
    if terms.is_empty() || guards.len() * terms.len() > MAX_ALTERNATIVES {
        return guards;
    }
    let with = |guard: &Guard, term: &Term| Guard(guard.0.iter().chain([term]).cloned().collect());
    guards.iter().flat_map(|guard| terms.iter().map(move |term| with(guard, term))).collect()
}

/// A request that got past a DENY rule meets a term of each set. Sets that no `when` can express are left out.
fn ways_past(rule: &Rule, replay: &Replay<'_>) -> BTreeSet<BTreeSet<Term>> {
    let may_hold = |entry: &&Vec<Condition>| entry.iter().all(|it| replay.holds(Action::Deny, it) != Truth::No);
    let no_conditions = Vec::new();
    let [sources, operations] = [&rule.from, &rule.to].map(|entries| match entries.is_empty() {
        true => vec![&no_conditions],
        false => entries.iter().filter(may_hold).collect(),
    });
    let pairs = sources.iter().flat_map(|source| operations.iter().map(move |operation| (source, operation)));
    let ways = pairs.take(MAX_ALTERNATIVES).filter_map(|(source, operation)| {
        let conditions = source.iter().chain(operation.iter()).chain(&rule.when);
        conditions.filter(|it| replay.holds(Action::Deny, it) == Truth::Maybe).map(opposite).collect()
    });
    ways.collect()
}

fn opposite(condition: &Condition) -> Option<Term> {
    let key = match &condition.attribute {
        Attribute::RequestPrincipal => "request.auth.principal",
        Attribute::SourceIp => "source.ip",
        Attribute::RemoteIp => "remote.ip",
        other if other.is_path() || other.is_host() => return None,
        _ => &condition.field,
    };
    let values = condition.values.iter().map(ToString::to_string).collect();
    Some(Term { place: Place::When, field: key.to_owned(), negated: !condition.negated, values })
}

fn guards_of_rule(rule: &Rule, replay: &Replay<'_>) -> Vec<Guard> {
    let one_of = |place, entries: &[Vec<Condition>]| match entries {
        [] => BTreeSet::from([Vec::new()]),
        _ => entries.iter().filter_map(|entry| terms(place, entry, replay)).collect(),
    };
    let (sources, operations) = (one_of(Place::Source, &rule.from), one_of(Place::Operation, &rule.to));
    let Some(when) = terms(Place::When, &rule.when, replay) else { return Vec::new() };
    let pairs = sources.iter().flat_map(|source| operations.iter().map(move |operation| (source, operation)));
    pairs
        .take(MAX_ALLOW_ALTERNATIVES + 1)
        .map(|(source, operation)| Guard(source.iter().chain(operation).chain(&when).cloned().collect()))
        .collect()
}

/// Those of `conditions` that the suggested rule does not imply. `None` if the call fails one.
fn terms(place: Place, conditions: &[Condition], replay: &Replay<'_>) -> Option<Vec<Term>> {
    let mut terms = Vec::new();
    for condition in conditions {
        let is_path = condition.attribute == Attribute::Path;
        // A template may take in an excepted path, and an address may be used by a caller that has an identity.
        let is_implied = !(is_path && condition.negated)
            && (replay.call.caller.is_some() || !condition.attribute.is_peer_identity());
        match replay.holds(Action::Allow, condition) {
            Truth::No => return None,
            Truth::Yes if is_implied => continue,
            Truth::Yes | Truth::Maybe => {}
        }
        let mut values = Vec::from_iter(condition.values.iter().map(ToString::to_string));
        if let Some(start) = replay.call.path.as_deref().filter(|_| is_path && !condition.negated) {
            values.retain(|pattern| may_start_with(pattern, start));
        }
        if values.is_empty() {
            return None;
        }
        terms.push(Term { place, field: condition.field.clone(), negated: condition.negated, values });
    }
    Some(terms)
}

fn may_start_with(pattern: &str, start: &str) -> bool {
    let literal = match (pattern.split_once('{'), Pattern::of(pattern)) {
        (Some((literal, _)), _) | (None, Pattern::Prefix(literal)) => literal,
        (None, Pattern::Exact(path)) => return path.starts_with(start),
        (None, Pattern::Suffix(_) | Pattern::Present) => "",
    };
    literal.starts_with(start) || start.starts_with(literal)
}
