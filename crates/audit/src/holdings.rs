//! The rules that one identity holds, and those that it can give itself.

use std::collections::BTreeSet;

use k8s_openapi::api::rbac::v1::PolicyRule;

use crate::{
    Means, Step, Subject,
    cluster::{EVERYTHING, Grant, Index, Scope},
};

const RBAC: &str = "rbac.authorization.k8s.io";
pub(crate) const PUT: &[&str] = &["create", "update", "patch"];

pub(crate) struct Holding<'a> {
    pub grant: Grant<'a>,
    /// How the identity gets it. Empty if a binding gives it.
    pub steps: Vec<Step>,
}

pub(crate) struct Holdings<'a>(pub Vec<Holding<'a>>);

/// Any of `verbs` on a resource.
#[derive(Clone, Copy)]
pub(crate) struct Right<'a> {
    pub verbs: &'a [&'a str],
    pub group: &'a str,
    pub resource: &'a str,
}

impl Right<'_> {
    /// On the objects that the rule names, or on all if it names none.
    pub fn is_in(&self, rule: &PolicyRule) -> bool {
        let has = |list: &[String], wanted: &str| list.iter().any(|item| item == "*" || item == wanted);
        let resources = rule.resources.as_deref().unwrap_or_default();
        let on_any_parent = |(_, sub)| resources.iter().any(|item| item.strip_prefix("*/") == Some(sub));
        self.verbs.iter().any(|verb| has(&rule.verbs, verb))
            && has(rule.api_groups.as_deref().unwrap_or_default(), self.group)
            && (has(resources, self.resource) || self.resource.split_once('/').is_some_and(on_any_parent))
    }
}

pub(crate) fn names(rule: &PolicyRule) -> &[String] {
    rule.resource_names.as_deref().unwrap_or_default()
}

pub(crate) fn covers(rule: &PolicyRule, name: &str) -> bool {
    names(rule).is_empty() || names(rule).iter().any(|named| named == name)
}

impl Holding<'_> {
    /// The steps that end with using this holding.
    pub fn then(&self, means: Means, action: String) -> Vec<Step> {
        self.steps.iter().cloned().chain([Step { means, action, grant: self.grant.origin.clone() }]).collect()
    }
}

impl<'a> Holdings<'a> {
    /// Of one user with all its groups.
    pub fn of(index: &Index<'a>, identity: &[Subject]) -> Self {
        let grants = identity.iter().filter_map(|subject| index.grants.get(subject)).flatten();
        let mut held = Self(grants.map(|grant| Holding { grant: grant.clone(), steps: Vec::new() }).collect());
        loop {
            let count = held.0.len();
            for gained in held.by_escalating().into_iter().chain(held.by_binding(index)) {
                if !held.0.iter().any(|holding| includes(&holding.grant, &gained.grant)) {
                    held.0.push(gained);
                }
            }
            if held.0.len() == count {
                return held;
            }
        }
    }

    pub fn with(&self, right: Right<'_>) -> impl Iterator<Item = (&Holding<'a>, &'a PolicyRule)> {
        let rules = self.0.iter().flat_map(|holding| holding.grant.rules.iter().map(move |rule| (holding, rule)));
        rules.filter(move |(_, rule)| right.is_in(rule))
    }

    /// The parts of `scope` in which it has `right`.
    pub fn within(&self, scope: Scope<'a>, right: Right<'_>) -> BTreeSet<Scope<'a>> {
        let shared = |own: Scope<'a>| (own.is_none() || scope.is_none() || own == scope).then_some(own.or(scope));
        self.with(right).filter_map(|(holding, _)| shared(holding.grant.scope)).collect()
    }

    /// Whoever may escalate and write a role can put any rule in it.
    fn by_escalating(&self) -> Vec<Holding<'a>> {
        let mut gained = Vec::new();
        for (resource, kind) in [("clusterroles", "ClusterRole"), ("roles", "Role")] {
            let right = |verbs| Right { verbs, group: RBAC, resource };
            for (holding, _) in self.with(right(&["escalate"])) {
                let scopes = self.within(holding.grant.scope, right(PUT));
                for scope in scopes.into_iter().filter(|scope| scope.is_none() || kind == "Role") {
                    let steps = holding.then(Means::Escalate, format!("add any rule to a {kind}"));
                    gained.push(acquired(scope, &*EVERYTHING, format!("that {kind}"), steps));
                }
            }
        }
        gained
    }

    /// Whoever may bind a role and write a binding can have that role.
    fn by_binding(&self, index: &Index<'a>) -> Vec<Holding<'a>> {
        let mut gained = Vec::new();
        for (resource, kind) in [("clusterroles", "ClusterRole"), ("roles", "Role")] {
            for (holding, rule) in self.with(Right { verbs: &["bind"], group: RBAC, resource }) {
                let writable = |resource| self.within(holding.grant.scope, Right { verbs: PUT, group: RBAC, resource });
                let mut scopes = writable("rolebindings");
                scopes.extend(writable("clusterrolebindings").into_iter().filter(Option::is_none));
                let mut gain = |scope, rules, role: String| {
                    let steps = holding.then(Means::Bind, format!("bind {role}"));
                    gained.push(acquired(scope, rules, role, steps));
                };
                for scope in scopes {
                    if kind == "ClusterRole" && names(rule).is_empty() {
                        gain(scope, &*EVERYTHING, "any ClusterRole".to_owned());
                        continue;
                    }
                    for (&(home, name), &rules) in index.roles.iter().filter(|((_, name), _)| covers(rule, name)) {
                        match (kind, home) {
                            ("ClusterRole", None) => gain(scope, rules, format!("ClusterRole {name}")),
                            ("Role", Some(namespace)) if scope.is_none() || scope == home => {
                                gain(home, rules, format!("Role {namespace}/{name}"));
                            }
                            _ => {}
                        }
                    }
                }
            }
        }
        gained
    }
}

fn acquired<'a>(scope: Scope<'a>, rules: &'a [PolicyRule], origin: String, steps: Vec<Step>) -> Holding<'a> {
    Holding { grant: Grant { scope, rules, origin, is_built_in: false }, steps }
}

fn includes(held: &Grant<'_>, other: &Grant<'_>) -> bool {
    (held.scope.is_none() || held.scope == other.scope)
        && (held.rules == other.rules || held.rules.contains(&EVERYTHING[0]))
}
