//! What decides access in a mesh, and the rights that give a subject a hold on it.

use rbacd_policy::Name;

use crate::{
    Access, Means,
    access::POLICY_RESOURCES,
    holdings::{Holding, Holdings, Right, covers, names},
    takeover::MAKES_CONTAINERS,
};

const WRITES: [&str; 5] = ["create", "update", "patch", "delete", "deletecollection"];
/// The answers to `patch` and `deletecollection` hold the Secret. `create` and `update` put another CA in its place.
const DISCLOSES: [&str; 7] = ["get", "list", "watch", "create", "update", "patch", "deletecollection"];
/// Such a request names no object, so a rule with `resourceNames` never allows it.
const UNNAMED: [&str; 2] = ["create", "deletecollection"];

#[derive(Clone, Copy, Debug)]
pub enum Asset<'a> {
    Policies,
    MeshConfig(&'a Name),
    Ca { namespace: &'a str, secrets: &'a [&'a str] },
}

impl Asset<'_> {
    /// What one identity can do to it without becoming another.
    pub(crate) fn accesses(&self, held: &Holdings<'_>) -> Vec<Access> {
        match *self {
            Self::Policies => to_policies(held),
            Self::MeshConfig(map) => to_objects(held, &map.namespace, "configmaps", &[&map.name], &WRITES),
            Self::Ca { namespace, secrets } => {
                [to_objects(held, namespace, "secrets", secrets, &DISCLOSES), by_mounting(held, namespace, secrets)]
                    .concat()
            }
        }
    }

    /// Nothing is left to look for once a subject has this.
    pub(crate) fn is_wholly_in(&self, access: &Access) -> bool {
        let has_any = |verbs: &[&str]| verbs.iter().any(|verb| access.verbs.contains(verb));
        match self {
            Self::Policies => {
                let is_unlimited = access.namespace.is_none() && access.resource_names.is_empty();
                is_unlimited && access.has_every_verb() && access.has_every_resource()
            }
            Self::MeshConfig(_) => has_any(&["update", "patch"]),
            Self::Ca { secrets, .. } => access.resource_names == **secrets && has_any(&["get", "list", "watch"]),
        }
    }
}

fn to_policies(held: &Holdings<'_>) -> Vec<Access> {
    let mut writes = Vec::new();
    for holding in &held.0 {
        for rule in holding.grant.rules {
            let allows =
                |verbs: &[&str], resource: &str| Right { verbs, group: "security.istio.io", resource }.is_in(rule);
            let resources: Vec<_> = POLICY_RESOURCES.into_iter().filter(|resource| allows(&WRITES, resource)).collect();
            let Some(first) = resources.first() else { continue };
            writes.push(Access {
                namespace: holding.grant.scope.map(str::to_owned),
                verbs: WRITES.into_iter().filter(|verb| allows(&[verb], first)).collect(),
                resources,
                resource_names: names(rule).to_vec(),
                grant: holding.grant.origin.clone(),
                steps: holding.steps.clone(),
            });
        }
    }
    writes
}

fn holds_in(holding: &Holding<'_>, namespace: &str) -> bool {
    holding.grant.scope.is_none_or(|scope| scope == namespace)
}

fn to_objects(
    held: &Holdings<'_>,
    namespace: &str,
    resource: &'static str,
    objects: &[&str],
    verbs: &[&'static str],
) -> Vec<Access> {
    let mut found = Vec::new();
    for (holding, rule) in held.with(Right { verbs, group: "", resource }) {
        let allows = |verb: &&str| {
            Right { verbs: &[verb], group: "", resource }.is_in(rule)
                && (names(rule).is_empty() || !UNNAMED.contains(verb))
        };
        let access = Access {
            namespace: Some(namespace.to_owned()),
            resources: vec![resource],
            verbs: verbs.iter().copied().filter(allows).collect(),
            resource_names: objects.iter().filter(|name| covers(rule, name)).map(ToString::to_string).collect(),
            grant: holding.grant.origin.clone(),
            steps: holding.steps.clone(),
        };
        if holds_in(holding, namespace) && !access.verbs.is_empty() && !access.resource_names.is_empty() {
            found.push(access);
        }
    }
    found
}

/// This needs no account that may read them.
fn by_mounting(held: &Holdings<'_>, namespace: &str, secrets: &[&str]) -> Vec<Access> {
    let mut found = Vec::new();
    for right in MAKES_CONTAINERS {
        for (holding, _) in held.with(right).filter(|(holding, _)| holds_in(holding, namespace)) {
            found.push(Access {
                namespace: Some(namespace.to_owned()),
                resources: vec!["secrets"],
                verbs: vec!["get"],
                resource_names: secrets.iter().map(ToString::to_string).collect(),
                grant: "the kubelet, which gives a container any Secret of its namespace".to_owned(),
                steps: holding.then(Means::Pod, format!("use {} to run a container in {namespace}", right.resource)),
            });
        }
    }
    found
}
