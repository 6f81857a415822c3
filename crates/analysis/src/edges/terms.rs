//! What the rules still ask of a request, once its caller and its port are known.

use std::collections::BTreeSet;

use rbacd_policy::{Action, Attribute, Condition, Evaluation, Hop, Matcher, Name, Profile, Rule, Transport};

use crate::text::listed;

const MAX_VALUES: usize = 4;
const HIDDEN: &str = "what a mesh-wide rule describes";

#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Grant {
    pub terms: Vec<String>,
    pub rules: BTreeSet<(Name, usize)>,
}

impl Grant {
    /// `evaluation` is of a request of that caller which passes.
    pub fn of(profile: &Profile, port: u16, evaluation: &Evaluation<'_>, may_quote: impl Fn(&str) -> bool) -> Self {
        let mut grant = Self::default();
        if profile.unguarded.contains(port) {
            return grant;
        }
        for (action, opening) in
            [(Action::Allow, "only"), (Action::Deny, "not"), (Action::Custom, "the authorizer decides")]
        {
            let opening = match (action, profile.hop, &profile.authorizer) {
                (Action::Custom, Hop::Ztunnel, None) => continue,
                (Action::Custom, Hop::Ztunnel, Some(_)) => "not",
                _ => opening,
            };
            let mut phrases = BTreeSet::new();
            for policy in profile.policies.iter().filter(|policy| policy.action == action && !policy.dry_run) {
                for (index, rule) in policy.rules.iter().enumerate() {
                    let Some(rest) = rest_of(rule, action, &evaluation.matcher) else { continue };
                    let is_quotable = may_quote(&policy.meta.name.namespace);
                    if action == Action::Allow && is_quotable {
                        grant.rules.insert((policy.meta.name.clone(), index));
                    }
                    phrases.insert(if is_quotable || rest.is_empty() { rest } else { HIDDEN.to_owned() });
                }
            }
            match (phrases.contains(""), action) {
                (true, Action::Custom) => grant.terms.push(opening.to_owned()),
                (false, _) if !phrases.is_empty() => {
                    grant.terms.push(format!("{opening} {}", listed(&Vec::from_iter(phrases), MAX_VALUES, " or ")));
                }
                _ => {}
            }
        }
        if evaluation.transport == Transport::Http && !profile.required_token_groups().is_empty() {
            grant.terms.push("only with a token".to_owned());
        }
        grant
    }
}

/// `None` if the rule cannot match, and empty if it always does.
fn rest_of(rule: &Rule, action: Action, matcher: &Matcher<'_>) -> Option<String> {
    if rule.when.iter().any(|it| matcher.is_dropped(it)) {
        return None;
    }
    let is_unchecked = |it: &Condition| matcher.hop() == Hop::Ztunnel && matcher.holds(action, it).is_none();
    let is_settled =
        |it: &Condition| it.attribute.is_peer_identity() || it.attribute == Attribute::Port || is_unchecked(it);
    let can_hold = |entry: &&Vec<Condition>| {
        entry.iter().all(|it| !is_settled(it) || matcher.holds(action, it) != Some(false))
            && (entry.is_empty() || !entry.iter().all(|it| matcher.is_dropped(it)))
    };
    let rest = |entry: &Vec<Condition>| describe(entry.iter().filter(|it| !is_settled(it) && !takes_anything(it)));
    let mut parts = Vec::new();
    for entries in [&rule.from[..], &rule.to[..], std::slice::from_ref(&rule.when)] {
        let choices = Vec::from_iter(entries.iter().filter(can_hold).map(rest));
        if choices.is_empty() && !entries.is_empty() {
            return None;
        }
        if !choices.is_empty() && !choices.iter().any(String::is_empty) {
            parts.push(listed(&choices, MAX_VALUES, " or "));
        }
    }
    (!matcher.is_void(action, rule)).then(|| parts.join(" and "))
}

fn takes_anything(condition: &Condition) -> bool {
    let is_always_there = matches!(condition.attribute, Attribute::Method | Attribute::Path | Attribute::Host);
    is_always_there && !condition.negated && condition.texts().any(|text| text == "*")
}

/// Such as `GET, POST /orders/*`, or `notHosts a.example`.
fn describe<'a>(conditions: impl Iterator<Item = &'a Condition>) -> String {
    let mut conditions = Vec::from_iter(conditions);
    conditions.sort_by_key(|it| (it.attribute != Attribute::Method, it.attribute != Attribute::Path));
    let phrase = |condition: &Condition| {
        let values = listed(&condition.values, MAX_VALUES, ", ");
        match condition.attribute {
            Attribute::Method | Attribute::Path if !condition.negated => values,
            _ if condition.negated && !condition.field.starts_with("not") => {
                format!("{} not {values}", condition.field)
            }
            _ => format!("{} {values}", condition.field),
        }
    };
    Vec::from_iter(conditions.into_iter().map(phrase)).join(" ")
}
