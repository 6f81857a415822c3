//! The other identities that an identity can act as.

use std::collections::BTreeMap;

use rbacd_policy::Name;

use crate::{
    Means, Step, Subject,
    cluster::{Index, Scope},
    holdings::{Holdings, PUT, Right, covers},
};

const fn core(verbs: &'static [&'static str], resource: &'static str) -> Right<'static> {
    Right { verbs, group: "", resource }
}

const fn controller(group: &'static str, resource: &'static str) -> Right<'static> {
    Right { verbs: PUT, group, resource }
}

/// Each runs a container of the holder's choice, with any account and any Secret of the namespace.
pub(crate) const MAKES_CONTAINERS: [Right<'static>; 9] = [
    core(PUT, "pods"),
    core(&["update", "patch"], "pods/ephemeralcontainers"),
    core(PUT, "replicationcontrollers"),
    controller("apps", "deployments"),
    controller("apps", "replicasets"),
    controller("apps", "statefulsets"),
    controller("apps", "daemonsets"),
    controller("batch", "jobs"),
    controller("batch", "cronjobs"),
];

/// Each runs code in a container that is there, with the token of its account. The last is the kubelet's own API.
const ENTERS_CONTAINERS: [Right<'static>; 3] = [
    core(&["create", "get"], "pods/exec"),
    core(&["create", "get"], "pods/attach"),
    core(&["create", "get"], "nodes/proxy"),
];

pub(crate) type Takeovers = BTreeMap<Subject, Vec<Step>>;

pub(crate) fn takeovers(index: &Index<'_>, held: &Holdings<'_>) -> Takeovers {
    let mut found = Takeovers::new();
    impersonations(index, held, &mut found);
    let mut through = |right: Right<'_>, means, action: &str, needs: Option<Right<'_>>| {
        for (holding, rule) in held.with(right) {
            let scope = holding.grant.scope;
            // Nodes are in no namespace.
            if scope.is_some() && right.resource.starts_with("nodes") {
                continue;
            }
            let scopes = needs.map_or([scope].into(), |needed| held.within(scope, needed));
            for account in scopes.into_iter().flat_map(|scope| accounts(index, scope)) {
                // An account that is bound but absent can be impersonated, or created.
                let is_usable = means == Means::Impersonate
                    || index.cluster.accounts.contains(account)
                    || !held.within(Some(&account.namespace), core(&["create"], "serviceaccounts")).is_empty();
                if is_usable && (!right.resource.starts_with("serviceaccounts") || covers(rule, &account.name)) {
                    let steps = || holding.then(means, format!("{action} ServiceAccount {account}"));
                    found.entry(Subject::Account(account.clone())).or_insert_with(steps);
                }
            }
        }
    };
    through(core(&["impersonate"], "serviceaccounts"), Means::Impersonate, "impersonate", None);
    through(core(&["create"], "serviceaccounts/token"), Means::Token, "create a token for", None);
    for right in MAKES_CONTAINERS.into_iter().chain(ENTERS_CONTAINERS) {
        through(right, Means::Pod, &format!("use {} to run as", right.resource), None);
    }
    let reading = core(&["get", "list", "watch"], "secrets");
    through(core(&["create"], "secrets"), Means::Token, "create and read a token Secret of", Some(reading));
    found
}

/// Users and groups belong to no namespace, so only a cluster-wide grant reaches them.
fn impersonations(index: &Index<'_>, held: &Holdings<'_>, found: &mut Takeovers) {
    let impersonating =
        |resource| held.with(core(&["impersonate"], resource)).filter(|(holding, _)| holding.grant.scope.is_none());
    // A request that impersonates a group must impersonate a user too.
    let has_user = impersonating("users").next().is_some()
        || held.with(core(&["impersonate"], "serviceaccounts")).next().is_some();
    for resource in ["users", "groups"].into_iter().filter(|_| has_user) {
        for (holding, rule) in impersonating(resource) {
            for subject in index.grants.keys() {
                if let ("users", Subject::User(name)) | ("groups", Subject::Group(name)) = (resource, subject)
                    && covers(rule, name)
                {
                    let steps = || holding.then(Means::Impersonate, format!("impersonate {subject}"));
                    found.entry(subject.clone()).or_insert_with(steps);
                }
            }
        }
    }
}

/// Those that exist, and those that a binding names. One may come twice.
fn accounts<'i>(index: &'i Index<'_>, scope: Scope<'i>) -> impl Iterator<Item = &'i Name> {
    let first = Name::new(scope.unwrap_or_default(), "");
    let is_in_scope = move |account: &&Name| scope.is_none_or(|namespace| *account.namespace == *namespace);
    let bound = index.grants.range(Subject::Account(first.clone())..).filter_map(|(subject, _)| match subject {
        Subject::Account(name) => Some(name),
        _ => None,
    });
    index.cluster.accounts.range(first..).take_while(is_in_scope).chain(bound.take_while(is_in_scope))
}
