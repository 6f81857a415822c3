//! A quick, one-sided test of whether some rules match all that others do.

use std::collections::HashSet;

use super::{Attribute, Condition, Rule, Value};
use crate::Pattern;

/// How many conditions and values one question may look at before the answer is "not shown".
const BUDGET: usize = 5_000_000;
/// For the memory that it takes.
const STEPS_PER_CLAUSE: usize = 20;
/// Splitting recurses once for each condition.
const LONGEST_SPLIT_CLAUSE: usize = 64;
/// From this many pairs on, equal values are found by hashing.
const MANY_PAIRS: usize = 256;

struct Budget(usize);

impl Budget {
    /// Once it has run out, it stays so.
    fn spend(&mut self, steps: usize) -> bool {
        self.0 = self.0.saturating_sub(steps);
        self.0 > 0
    }
}

/// Conditions that all hold.
type Clause<'a> = Vec<&'a Condition>;

/// True only if every request that one of `narrow` matches is matched by one of `wide`. False means "not shown".
pub fn covers(wide: &[&Rule], narrow: &[&Rule]) -> bool {
    let mut budget = Budget(BUDGET);
    let (Some(wide), Some(narrow)) = (clauses(wide, &mut budget), clauses(narrow, &mut budget)) else {
        return false;
    };
    let verbatim: HashSet<_> = wide.iter().map(meaning).collect();
    narrow.iter().all(|clause| verbatim.contains(&meaning(clause)) || is_covered(&wide, clause, &mut budget))
}

fn clauses<'a>(rules: &[&'a Rule], budget: &mut Budget) -> Option<Vec<Clause<'a>>> {
    const ANY: &[Vec<Condition>] = &[Vec::new()];
    let entries = |list: &'a [Vec<Condition>]| if list.is_empty() { ANY } else { list };
    let mut all = Vec::new();
    for rule in rules {
        for from in entries(&rule.from) {
            for to in entries(&rule.to) {
                let clause: Clause<'_> = from.iter().chain(to).chain(&rule.when).collect();
                let values: usize = clause.iter().map(|condition| condition.values.len()).sum();
                budget.spend(STEPS_PER_CLAUSE + values).then(|| all.push(clause))?;
            }
        }
    }
    Some(all)
}

fn meaning<'a>(clause: &Clause<'a>) -> Vec<(&'a Attribute, bool, &'a [Value])> {
    clause.iter().map(|condition| (&condition.attribute, condition.negated, &condition.values[..])).collect()
}

fn is_covered(wide: &[Clause<'_>], clause: &[&Condition], budget: &mut Budget) -> bool {
    if !budget.spend(wide.len() + clause.len()) {
        return false;
    }
    for wider in wide {
        if wider
            .iter()
            .all(|wanted| budget.spend(clause.len()) && clause.iter().any(|given| implies(given, wanted, budget)))
        {
            return true;
        }
    }
    // A list of values may have been spread over several rules.
    let list = clause.iter().position(|condition| !condition.negated && condition.values.len() > 1);
    let Some(index) = list.filter(|_| clause.len() <= LONGEST_SPLIT_CLAUSE) else { return false };
    let mut single = clause[index].clone();
    budget.spend(single.values.len())
        && std::mem::take(&mut single.values).into_iter().all(|value| {
            single.values = vec![value];
            let mut narrowed = clause.to_vec();
            narrowed[index] = &single;
            is_covered(wide, &narrowed, budget)
        })
}

fn implies(given: &Condition, wanted: &Condition, budget: &mut Budget) -> bool {
    let (inner, outer) = if given.negated { (&wanted.values, &given.values) } else { (&given.values, &wanted.values) };
    if given.attribute != wanted.attribute || given.negated != wanted.negated {
        return false;
    }
    let is_long = inner.len() > 1 && inner.len() * outer.len() >= MANY_PAIRS;
    let verbatim: Option<HashSet<&Value>> =
        (is_long && budget.spend(inner.len() + outer.len())).then(|| outer.iter().collect());
    inner.iter().all(|value| {
        verbatim.as_ref().is_some_and(|verbatim| verbatim.contains(value))
            || (budget.spend(outer.len()) && outer.iter().any(|wider| includes(&given.attribute, wider, value)))
    })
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
