//! Warnings about rules that decide no request, on whatever workload their policy selects.

use std::collections::BTreeMap;

use rbacd_policy::{
    Action, Attribute, AuthorizationPolicy, Catalog, Code, Diagnostic, Labels, Name, PathNormalization, Position, Rule,
};

use super::{
    DEFAULT_BUDGET,
    engine::{Budget, Decided, Formulas, Set, Space, Term, View},
};

/// For all policies together, so that `validate` stays quick on any input. Rules past it get no warning.
const TOTAL_BUDGET: u64 = 2 * DEFAULT_BUDGET;
const GROUP_BUDGET: u64 = DEFAULT_BUDGET / 4;
const MAX_NAMED: usize = 3;

pub type IdleRules = BTreeMap<Name, Vec<(Option<Position>, Diagnostic)>>;

/// Rules that match nothing, that other rules make needless, or that allow only what a DENY refuses.
/// With `only`, the policies that share that one's selector are checked, and no others.
pub fn idle_rules(catalog: &Catalog, only: Option<&Name>) -> IdleRules {
    let mut by_namespace: BTreeMap<&str, BTreeMap<&Labels, Vec<&AuthorizationPolicy>>> = BTreeMap::new();
    let mut targeted = Vec::new();
    for policy in catalog.policies().filter(|policy| policy.meta.is_valid()) {
        if policy.attachment.targets.is_empty() {
            let selectors = by_namespace.entry(&policy.meta.name.namespace).or_default();
            selectors.entry(&policy.attachment.selector).or_default().push(policy);
        } else {
            targeted.push(vec![&**policy]);
        }
    }
    let (mut found, mut left) = (IdleRules::new(), TOTAL_BUDGET);
    let is_wanted =
        |group: &&Vec<&AuthorizationPolicy>| only.is_none_or(|name| group.iter().any(|it| it.meta.name == *name));
    for group in by_namespace.values().flat_map(BTreeMap::values).chain(&targeted).filter(is_wanted) {
        let (namespace, attachment) = (&*group[0].meta.name.namespace, &group[0].attachment);
        let root = Some(catalog.mesh().root_namespace.as_str()).filter(|root| *root != namespace);
        let is_wider =
            |selector: &Labels| selector.iter().all(|(key, value)| attachment.selector.get(key) == Some(value));
        let wider = (root.into_iter().chain([namespace]).filter_map(|namespace| by_namespace.get(namespace)).flatten())
            .filter(|(selector, others)| is_wider(selector) && !std::ptr::eq(*others, group))
            .flat_map(|(_, others)| others.iter().copied())
            .filter(|other| {
                !other.dry_run && (other.action == Action::Deny || *other.meta.name.namespace == *namespace)
            });
        let budget = left.min(GROUP_BUDGET);
        let mut check = Check::new(catalog, wider.chain(group.iter().copied()), group, Budget(budget));
        let unspent = check.as_mut().map_or(0, |check| {
            check.run(&mut found).ok();
            check.space.budget.0
        });
        left -= budget - unspent;
        if left == 0 {
            break;
        }
    }
    found
}

/// Metadata may come from filters in the user's own listeners.
fn is_understood(rule: &Rule) -> bool {
    !rule.incomplete && !rule.conditions().any(|condition| matches!(condition.attribute, Attribute::Metadata { .. }))
}

#[derive(Clone, Copy)]
struct Entry<'a> {
    policy: &'a AuthorizationPolicy,
    index: usize,
    matches: Term,
    /// Its policy is of the group being checked, not just one that applies wherever the group does.
    is_own: bool,
}

struct Check<'a> {
    space: Space,
    entries: Vec<Entry<'a>>,
}

impl<'a> Check<'a> {
    fn new(
        catalog: &Catalog,
        policies: impl Iterator<Item = &'a AuthorizationPolicy>,
        group: &[&AuthorizationPolicy],
        budget: Budget,
    ) -> Decided<Self> {
        let mut formulas = Formulas::new();
        let view = View::of_any_workload(&mut formulas, catalog.mesh(), catalog.stated_verdicts().unwrap_or_default());
        let mut entries = Vec::new();
        for policy in policies {
            let is_own = group.iter().any(|own| std::ptr::eq(*own, policy));
            for (index, rule) in policy.rules.iter().enumerate().filter(|(_, rule)| is_understood(rule)) {
                let matches = view.matches(&mut formulas, policy.action, rule);
                entries.push(Entry { policy, index, matches, is_own });
            }
        }
        // The mesh may be configured otherwise than `validate` was told, and no normalising admits the most paths.
        Ok(Self { space: Space::new(formulas, PathNormalization::None, budget)?, entries })
    }

    /// Goes backwards and forgets each rule that it warns of, so that of two equal rules the first stays.
    fn run(&mut self, found: &mut IdleRules) -> Decided<()> {
        for at in (0..self.entries.len()).rev() {
            let entry = self.entries[at];
            if !entry.is_own {
                break;
            }
            self.entries[at].matches = Term::FALSE;
            let Some(warning) = self.fault_of(&entry)? else {
                self.entries[at] = entry;
                continue;
            };
            let position = entry.policy.rules[entry.index].position;
            found.entry(entry.policy.meta.name.clone()).or_default().push((position, warning));
        }
        Ok(())
    }

    fn fault_of(&mut self, entry: &Entry<'_>) -> Decided<Option<Diagnostic>> {
        let (policy, index, requests) = (entry.policy, entry.index, self.space.set(entry.matches));
        if self.space.is_empty(requests)? {
            let message = format!("no request can meet all the conditions of rule[{index}], so it never matches");
            let remedy = "one entry's fields and all of `when` must hold at once; put alternatives in separate entries";
            return Ok(Some(Diagnostic::warning(Code::UnreachableRule, message, remedy)));
        }
        // A needless ALLOW rule hints at another that is too wide. Refusing twice does no harm.
        if policy.action != Action::Allow {
            return Ok(None);
        }
        let denies = |other: &AuthorizationPolicy| other.action == Action::Deny && !other.dry_run;
        if let Some(rules) = self.covering(requests, denies)? {
            let message = format!("all that rule[{index}] allows is denied first, by {rules}");
            let remedy = "DENY is decided before ALLOW; make the exception in the DENY rule";
            return Ok(Some(Diagnostic::warning(Code::OverruledAllow, message, remedy)));
        }
        // Another namespace has other owners, a dry run is meant to overlap, and `empty-rule` judges the rest.
        let is_peer = |other: &AuthorizationPolicy| {
            !other.allows_everything()
                && (other.action, &other.meta.name.namespace) == (Action::Allow, &policy.meta.name.namespace)
                && (std::ptr::eq(other, policy) || !(other.dry_run || policy.dry_run))
        };
        let Some(rules) = self.covering(requests, is_peer)? else { return Ok(None) };
        let message = format!("all that rule[{index}] matches is already matched by {rules}");
        let remedy = "remove it, or narrow the other rule if that is wider than meant";
        Ok(Some(Diagnostic::warning(Code::RedundantRule, message, remedy)))
    }

    /// The names of rules that together match all of `requests`, if there are such.
    fn covering(
        &mut self,
        mut requests: Set,
        counts: impl Fn(&AuthorizationPolicy) -> bool,
    ) -> Decided<Option<String>> {
        let others: Vec<&Entry<'_>> = self.entries.iter().filter(|entry| counts(entry.policy)).collect();
        // The union is built by halves, and most halves are remembered from the rule before.
        let sets: Vec<Set> = self
            .entries
            .iter()
            .map(|it| if counts(it.policy) { self.space.set(it.matches) } else { Set::EMPTY })
            .collect();
        let all = self.space.union(&sets)?;
        let uncovered = self.space.minus(requests, all)?;
        if !self.space.is_empty(uncovered)? {
            return Ok(None);
        }
        let (whole, mut names) = (requests, Vec::new());
        for other in others {
            let (matched, name) =
                (self.space.set(other.matches), format!("rule[{}] of {}", other.index, other.policy.meta.name));
            let beyond = self.space.minus(whole, matched)?;
            if self.space.is_empty(beyond)? {
                return Ok(Some(name));
            }
            let shared = self.space.and(requests, matched)?;
            if !self.space.is_empty(shared)? {
                requests = self.space.minus(requests, matched)?;
                names.push(name);
            }
        }
        let more = names.split_off(names.len().min(MAX_NAMED)).len();
        Ok(Some(names.join(" and ") + &if more > 0 { format!(" and {more} more") } else { String::new() }))
    }
}
