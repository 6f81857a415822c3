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
        (Value::Text(outer), Value::Text(inner)) => (Pattern::of(outer), Pattern::of(inner)),
        _ => return false,
    };
    match attribute {
        Attribute::Principal | Attribute::Sni => match (outer, inner) {
            (Pattern::Present, _) => true,
            (_, Pattern::Exact(value)) => outer.matches(value),
            (Pattern::Prefix(outer), Pattern::Prefix(inner)) => inner.starts_with(outer),
            (Pattern::Suffix(outer), Pattern::Suffix(inner)) => inner.ends_with(outer),
            _ => false,
        },
        Attribute::Namespace | Attribute::TrustDomain => match (outer, inner) {
            (Pattern::Present, _) => true,
            (_, Pattern::Exact(value)) => !value.contains(['*', '/']) && outer.matches(value),
            _ => false,
        },
        _ => false,
    }
}
