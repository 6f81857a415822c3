//! Warnings about rules that decide no request, on whatever workload their policy selects.

use std::collections::{BTreeMap, BTreeSet};

use rbacd_policy::{
    Action, Attribute, AuthorizationPolicy, Catalog, Code, Diagnostic, Labels, Name, PathNormalization, Position, Rule,
    selects,
};

use super::{
    DEFAULT_BUDGET,
    engine::{Budget, Decided, Formulas, Space, Term, Triggers, View},
};
use crate::is_abandoned;

/// For all policies together, so that `validate` stays quick on any input. Rules past it get no warning.
const TOTAL_BUDGET: u64 = DEFAULT_BUDGET / 4;
/// What each rule adds to that, which keeps the time linear.
const BUDGET_PER_RULE: u64 = 800;
/// The most that one rule may take from the others.
const RULE_BUDGET: u64 = DEFAULT_BUDGET / 100;
/// For reading a rule into formulas.
const STEPS_PER_VALUE: usize = 8;
/// So many of the rules that match a request are tried for one that covers a rule alone.
const MAX_TRIED: usize = 8;
const MAX_NAMED: usize = 3;

pub type IdleRules = BTreeMap<Name, Vec<(Option<Position>, Diagnostic)>>;

/// Rules that match nothing, that other rules make needless, or that allow only what a DENY refuses.
/// With `only`, the policies that share that one's selector are checked, and no others.
pub fn idle_rules(catalog: &Catalog, only: Option<&Name>) -> IdleRules {
    let mut by_namespace: BTreeMap<&str, BTreeMap<&Labels, Vec<&AuthorizationPolicy>>> = BTreeMap::new();
    let mut targeted = Vec::new();
    // One namespace's admission must not wait for the grouping of another's policies.
    let bears = |namespace: &str| {
        only.is_none_or(|name| *name.namespace == *namespace) || namespace == catalog.mesh().root_namespace
    };
    for policy in catalog.policies().filter(|policy| bears(&policy.meta.name.namespace) && policy.meta.is_valid()) {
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
        let wider = (root.into_iter().chain([namespace]).filter_map(|namespace| by_namespace.get(namespace)).flatten())
            .filter(|(selector, others)| selects(selector, &attachment.selector) && !std::ptr::eq(*others, group))
            .flat_map(|(_, others)| others.iter().copied())
            .filter(|other| {
                !other.dry_run && (other.action == Action::Deny || *other.meta.name.namespace == *namespace)
            });
        left += BUDGET_PER_RULE * group.iter().map(|policy| policy.rules.len() as u64).sum::<u64>();
        let wider = Vec::from_iter(wider);
        let conditions = wider.iter().flat_map(|policy| &policy.rules).flat_map(Rule::conditions);
        let reading = conditions.map(|condition| (STEPS_PER_VALUE * condition.values.len()) as u64).sum();
        let Some(budget) = left.checked_sub(reading).filter(|_| !is_abandoned()) else { break };
        left = Check::new(catalog, &wider, group, Budget(budget)).map_or(0, |check| check.run(&mut found));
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
    /// Its policy has an empty ALLOW rule.
    is_open: bool,
}

struct Check<'a> {
    space: Space,
    entries: Vec<Entry<'a>>,
    /// Of all entries, with all but the DENY rules left out.
    denying: Triggers,
    /// The same for the ALLOW rules.
    allowing: Triggers,
}

impl<'a> Check<'a> {
    fn new(
        catalog: &Catalog,
        wider: &[&'a AuthorizationPolicy],
        group: &[&'a AuthorizationPolicy],
        budget: Budget,
    ) -> Decided<Self> {
        let mut formulas = Formulas::new();
        let view = View::of_any_workload(&mut formulas, catalog.mesh(), catalog.stated_verdicts().unwrap_or_default());
        let mut entries = Vec::new();
        for (at, policy) in wider.iter().chain(group).copied().enumerate() {
            let (is_own, is_open) = (at >= wider.len(), policy.allows_everything());
            for (index, rule) in policy.rules.iter().enumerate().filter(|(_, rule)| is_understood(rule)) {
                let matches = view.matches(&mut formulas, policy.action, rule);
                entries.push(Entry { policy, index, matches, is_own, is_open });
            }
        }
        // The mesh may be configured otherwise than `validate` was told, and no normalising admits the most paths.
        let mut space = Space::new(formulas, catalog.mesh(), PathNormalization::None, budget)?;
        let [denying, allowing] = [Action::Deny, Action::Allow].map(|action| {
            let matches = |it: &Entry<'_>| if it.policy.action == action { it.matches } else { Term::FALSE };
            space.index(&Vec::from_iter(entries.iter().map(matches)))
        });
        Ok(Self { space, entries, denying, allowing })
    }

    /// Goes backwards and forgets each rule that it warns of, so that of two equal rules the first stays.
    /// Gives the steps that are left.
    fn run(mut self, found: &mut IdleRules) -> u64 {
        let mut left = self.space.budget().0;
        for at in (0..self.entries.len()).rev() {
            let entry = self.entries[at];
            if !entry.is_own || left == 0 || is_abandoned() {
                break;
            }
            self.entries[at].matches = Term::FALSE;
            // The first search also pays for the indexes.
            let granted = left.min(RULE_BUDGET + 32 * self.entries.len() as u64);
            *self.space.budget() = Budget(granted);
            let warning = self.fault_of(&entry).unwrap_or_default();
            left -= granted - self.space.budget().0;
            let Some(warning) = warning else {
                self.entries[at] = entry;
                continue;
            };
            let position = entry.policy.rules[entry.index].position;
            found.entry(entry.policy.meta.name.clone()).or_default().push((position, warning));
        }
        left
    }

    fn fault_of(&mut self, entry: &Entry<'_>) -> Decided<Option<Diagnostic>> {
        let (policy, index, requests) = (entry.policy, entry.index, entry.matches);
        if self.space.is_empty(requests)? {
            let message = format!("no request can meet all the conditions of rule[{index}], so it never matches");
            let remedy = "one entry's fields and all of `when` must hold at once; put alternatives in separate entries";
            return Ok(Some(Diagnostic::warning(Code::UnreachableRule, message, remedy)));
        }
        // A needless ALLOW rule hints at another that is too wide. Refusing twice does no harm.
        if policy.action != Action::Allow {
            return Ok(None);
        }
        if let Some(rules) = self.covering(requests, Action::Deny, |other| !other.policy.dry_run)? {
            let message = format!("all that rule[{index}] allows is denied first, by {rules}");
            let remedy = "DENY is decided before ALLOW; make the exception in the DENY rule";
            return Ok(Some(Diagnostic::warning(Code::OverruledAllow, message, remedy)));
        }
        // Another namespace has other owners, a dry run is meant to overlap, and `empty-rule` judges the rest.
        let is_peer = |other: &Entry<'_>| {
            !other.is_open
                && other.policy.meta.name.namespace == policy.meta.name.namespace
                && (std::ptr::eq(other.policy, policy) || !(other.policy.dry_run || policy.dry_run))
        };
        let Some(rules) = self.covering(requests, Action::Allow, is_peer)? else { return Ok(None) };
        let message = format!("all that rule[{index}] matches is already matched by {rules}");
        let remedy = "remove it, or narrow the other rule if that is wider than meant";
        Ok(Some(Diagnostic::warning(Code::RedundantRule, message, remedy)))
    }

    /// The names of rules that together match all of `requests`, if there are such.
    fn covering(
        &mut self,
        requests: Term,
        action: Action,
        counts: impl Fn(&Entry<'_>) -> bool,
    ) -> Decided<Option<String>> {
        let Self { space, entries, .. } = self;
        let index = if action == Action::Deny { &self.denying } else { &self.allowing };
        let matches = |at: usize| Some(&entries[at]).filter(|it| counts(it)).map(|it| it.matches);
        let name = |at: usize| format!("rule[{}] of {}", entries[at].index, entries[at].policy.meta.name);
        // Only rules that match some request which is still left are ever looked at.
        let (mut left, mut used, mut candidates) = (requests, BTreeSet::new(), BTreeSet::new());
        while !space.is_empty(left)? {
            let matching = space.holding(index, if used.is_empty() { MAX_TRIED } else { 1 }, matches);
            let Some(first) = matching.first() else { return Ok(None) };
            used.insert(*first);
            candidates.extend(matching);
            space.budget().spend(used.len())?;
            left = space.all(used.iter().map(|at| !entries[*at].matches).chain([requests]));
        }
        for at in candidates {
            let beyond = space.all([requests, !entries[at].matches]);
            if space.is_empty(beyond)? {
                return Ok(Some(name(at)));
            }
        }
        let mut names = Vec::from_iter(used.into_iter().map(name));
        let more = names.split_off(names.len().min(MAX_NAMED)).len();
        Ok(Some(names.join(" and ") + &if more > 0 { format!(" and {more} more") } else { String::new() }))
    }
}
