//! A quick, one-sided test of whether some rules match all that others do.

use std::collections::HashSet;

use super::{Attribute, Condition, Rule, Value};
use crate::Pattern;

/// How many pairs of clauses one question may compare before the answer is "not shown".
const BUDGET: usize = 200_000;

/// Conditions that all hold.
type Clause<'a> = Vec<&'a Condition>;

/// True only if every request that one of `narrow` matches is matched by one of `wide`. False means "not shown".
pub fn covers(wide: &[&Rule], narrow: &[&Rule]) -> bool {
    let mut budget = BUDGET;
    let (Some(wide), Some(narrow)) = (clauses(wide, &mut budget), clauses(narrow, &mut budget)) else {
        return false;
    };
    let verbatim: HashSet<_> = wide.iter().map(meaning).collect();
    narrow.iter().all(|clause| verbatim.contains(&meaning(clause)) || is_covered(&wide, clause, &mut budget))
}

fn clauses<'a>(rules: &[&'a Rule], budget: &mut usize) -> Option<Vec<Clause<'a>>> {
    const ANY: &[Vec<Condition>] = &[Vec::new()];
    let entries = |list: &'a [Vec<Condition>]| if list.is_empty() { ANY } else { list };
    let mut all = Vec::new();
    for rule in rules {
        for from in entries(&rule.from) {
            for to in entries(&rule.to) {
                *budget = budget.checked_sub(1)?;
                all.push(from.iter().chain(to).chain(&rule.when).collect());
            }
        }
    }
    Some(all)
}

fn meaning<'a>(clause: &Clause<'a>) -> Vec<(&'a Attribute, bool, &'a [Value])> {
    clause.iter().map(|condition| (&condition.attribute, condition.negated, &condition.values[..])).collect()
}

fn is_covered(wide: &[Clause<'_>], clause: &[&Condition], budget: &mut usize) -> bool {
    let Some(left) = budget.checked_sub(wide.len() + 1) else { return false };
    *budget = left;
    if wide.iter().any(|wider| wider.iter().all(|wanted| clause.iter().any(|given| implies(given, wanted)))) {
        return true;
    }
    // A list of values may have been spread over several rules.
    let Some(index) = clause.iter().position(|condition| !condition.negated && condition.values.len() > 1) else {
        return false;
    };
    clause[index].values.iter().all(|value| {
        let single = Condition { values: vec![value.clone()], ..clause[index].clone() };
        let mut narrowed = clause.to_vec();
        narrowed[index] = &single;
        is_covered(wide, &narrowed, budget)
    })
}

fn implies(given: &Condition, wanted: &Condition) -> bool {
    let (inner, outer) = if given.negated { (wanted, given) } else { (given, wanted) };
    given.attribute == wanted.attribute
        && given.negated == wanted.negated
        && inner.values.iter().all(|value| outer.values.iter().any(|wider| includes(&given.attribute, wider, value)))
}

fn includes(attribute: &Attribute, outer: &Value, inner: &Value) -> bool {
    let (outer, inner) = match (outer, inner) {
        _ if outer == inner => return true,
        (Value::Range(outer), Value::Range(inner)) => return outer.contains(inner),
        (Value::Text(outer), Value::Text(inner)) => (outer.as_str(), inner.as_str()),
        _ => return false,
    };
    match attribute {
        Attribute::Principal => outer == "*" || principal_includes(outer, inner),
        Attribute::Sni => pattern_includes(outer, inner),
        Attribute::Namespace => outer == "*" || (!inner.contains(['*', '/']) && pattern_includes(outer, inner)),
        // A plain domain may stand for aliases that a pattern does not fit.
        Attribute::TrustDomain => outer == "*",
        _ => false,
    }
}

/// Holds under any trust domain aliases, which replace the first part of some principals and not of others.
fn principal_includes(outer: &str, inner: &str) -> bool {
    fn replaceable_domain(principal: &str) -> Option<&str> {
        let (domain, rest) = principal.split_once('/')?;
        (domain != "*" && rest.matches('/').count() == 3).then_some(domain)
    }
    match (replaceable_domain(outer), replaceable_domain(inner)) {
        (None, Some(domain)) => {
            outer.starts_with('*') && !inner.contains('*') && pattern_includes(outer, &inner[domain.len()..])
        }
        (outer_domain, inner_domain) => outer_domain == inner_domain && pattern_includes(outer, inner),
    }
}

fn pattern_includes(outer: &str, inner: &str) -> bool {
    match (Pattern::of(outer), Pattern::of(inner)) {
        (Pattern::Present, _) => true,
        (outer, Pattern::Exact(value)) => outer.matches(value),
        (Pattern::Prefix(outer), Pattern::Prefix(inner)) => inner.starts_with(outer),
        (Pattern::Suffix(outer), Pattern::Suffix(inner)) => inner.ends_with(outer),
        _ => false,
    }
}
