//! The ALLOW rule that a refused request came closest to.

use std::cmp::Reverse;

use rbacd_policy::{Action, Attribute, AuthorizationPolicy, Condition, Hop, Matcher, Pattern, Profile, Rule};

use super::{
    answer::{Mismatch, NearMiss, RulePlace},
    credentials::shown_value,
};

/// Only the start of long values and lists is compared, which keeps ranking cheap.
const COMPARED: usize = 64;

/// How a request fares against the entries of a rule that suit it best.
#[derive(Default)]
struct Attempt<'a> {
    /// It lists the request's path, and not just any path.
    names_path: bool,
    held: usize,
    failed: Vec<&'a Condition>,
}

/// A rule that lists the path if there is one; then the fewest failed fields, the most that hold, then the most similar values.
pub(super) fn nearest_rule<'a>(
    profile: &Profile,
    policies: impl Iterator<Item = &'a AuthorizationPolicy>,
    matcher: &Matcher<'_>,
) -> Option<NearMiss> {
    nearest_known_rule(profile, policies, matcher, &|_| true)
}

/// For a request of which only a part is known. The other conditions neither hold nor fail.
pub fn nearest_known_rule<'a>(
    profile: &Profile,
    policies: impl Iterator<Item = &'a AuthorizationPolicy>,
    matcher: &Matcher<'_>,
    is_known: &dyn Fn(&Condition) -> bool,
) -> Option<NearMiss> {
    let rules = policies.flat_map(|policy| (0..policy.rules.len()).map(move |index| (policy, index)));
    let attempts: Vec<_> =
        rules.map(|(policy, index)| (policy, index, attempt(&policy.rules[index], matcher, is_known))).collect();
    let distance = |(policy, index, attempt): &(&AuthorizationPolicy, usize, Attempt<'_>)| {
        let failed = attempt.failed.len() + usize::from(policy.rules[*index].incomplete);
        (!attempt.names_path, failed, Reverse(attempt.held))
    };
    let least = attempts.iter().map(distance).min()?;
    let (policy, index, attempt) = (attempts.iter().filter(|candidate| distance(candidate) == least))
        .min_by_key(|(_, _, attempt)| Reverse(likeness(&attempt.failed, matcher)))?;
    Some(NearMiss {
        rule: RulePlace::new(policy, *index),
        invalid: policy.rules[*index].incomplete,
        failed: attempt.failed.iter().map(|condition| mismatch(profile, condition, matcher)).collect(),
    })
}

fn attempt<'a>(rule: &'a Rule, matcher: &Matcher<'_>, is_known: &dyn Fn(&Condition) -> bool) -> Attempt<'a> {
    let try_all = |conditions: &'a Vec<Condition>| {
        let outcomes = || {
            conditions
                .iter()
                .filter(|it| is_known(it))
                .map(|condition| (condition, matcher.holds(Action::Allow, condition)))
        };
        let failed: Vec<_> = outcomes().filter(|(_, holds)| *holds == Some(false)).map(|(failed, _)| failed).collect();
        let held: Vec<_> = outcomes().filter(|(_, holds)| *holds == Some(true)).map(|(held, _)| held).collect();
        Attempt { names_path: held.iter().any(|condition| lists_paths(condition)), held: held.len(), failed }
    };
    let best = |entries: &'a [Vec<Condition>]| {
        entries
            .iter()
            .map(try_all)
            .min_by_key(|entry| (!entry.names_path, entry.failed.len(), Reverse(entry.held)))
            .unwrap_or_default()
    };
    let parts = [best(&rule.from), best(&rule.to), try_all(&rule.when)];
    // On TCP, an HTTP field in any entry voids the whole rule.
    let uncheckable = rule.conditions().find(|condition| matcher.holds(Action::Allow, condition).is_none());
    Attempt {
        names_path: parts.iter().any(|part| part.names_path),
        held: parts.iter().map(|part| part.held).sum(),
        failed: parts.into_iter().flat_map(|part| part.failed).chain(uncheckable).collect(),
    }
}

fn lists_paths(condition: &Condition) -> bool {
    let is_any = || condition.values.iter().any(|value| ["*", "/*", "/{**}"].contains(&value.to_string().as_str()));
    condition.attribute == Attribute::Path && !condition.negated && !is_any()
}

/// The number of leading characters that the failed fields share with the request.
fn likeness(failed: &[&Condition], matcher: &Matcher<'_>) -> usize {
    let shared = |condition: &&Condition| {
        let actual = matcher.actual(&condition.attribute)?;
        let values = condition.values.iter().take(COMPARED).map(ToString::to_string);
        values.map(|value| value.chars().zip(actual.chars()).take_while(|(a, b)| a == b).count()).max()
    };
    failed.iter().filter_map(shared).sum()
}

fn mismatch(profile: &Profile, condition: &Condition, matcher: &Matcher<'_>) -> Mismatch {
    let actual = matcher.actual(&condition.attribute);
    Mismatch {
        field: condition.field.clone(),
        negated: condition.negated,
        expected: condition.values.iter().map(ToString::to_string).collect(),
        hint: hint(condition, actual.as_deref(), matcher).map(str::to_owned),
        actual: actual.map(|actual| shown_value(profile, &condition.attribute, &actual)),
        line: condition.position.map(|position| position.line),
    }
}

fn hint(condition: &Condition, actual: Option<&str>, matcher: &Matcher<'_>) -> Option<&'static str> {
    let attribute = &condition.attribute;
    if matcher.holds(Action::Allow, condition).is_none() {
        return Some(match matcher.hop() {
            Hop::Ztunnel => "ztunnel cannot check this field; it needs a waypoint, and a policy with targetRefs",
            Hop::Sidecar | Hop::Waypoint => "this is a TCP connection, and a rule with an HTTP field allows none",
        });
    }
    let Some(actual) = actual else {
        return match attribute {
            _ if attribute.is_peer_identity() => Some("a caller in plaintext has no identity"),
            _ if attribute.is_token() && matcher.actual(&Attribute::RequestPrincipal).is_none() => {
                Some("no token was verified")
            }
            Attribute::Metadata { .. } => Some("no filter of rbacd sets this metadata"),
            _ => None,
        };
    };
    let would_fit =
        |actual: &str| !condition.negated && condition.texts().any(|text| Pattern::of(text).matches(actual));
    match attribute {
        Attribute::Claim(_) if !actual.starts_with(['"', '[']) => Some("only strings and lists of strings match"),
        Attribute::Host if actual.rsplit_once(':').is_some_and(|(host, _)| would_fit(host)) => {
            Some("the port is part of the host")
        }
        Attribute::Header(_) if actual.split(',').any(|part| would_fit(part.trim())) => {
            Some("a header is not split at its commas")
        }
        Attribute::Path if would_fit(&actual.to_lowercase()) => Some("case matters"),
        Attribute::Path if would_fit(actual.trim_end_matches('/')) || would_fit(&format!("{actual}/")) => {
            Some("a final slash matters")
        }
        _ => None,
    }
}
