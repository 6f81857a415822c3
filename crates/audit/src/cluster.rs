//! A cluster's RBAC objects, indexed by subject.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::LazyLock,
};

use k8s_openapi::{
    api::rbac::v1::{self as rbac, ClusterRole, ClusterRoleBinding, PolicyRule, Role, RoleBinding, RoleRef},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use rbacd_policy::Name;

use crate::Subject;

pub(crate) static EVERYTHING: LazyLock<[PolicyRule; 1]> = LazyLock::new(|| {
    let any = || vec!["*".to_owned()];
    [PolicyRule { api_groups: Some(any()), resources: Some(any()), verbs: any(), ..PolicyRule::default() }]
});

#[derive(Debug, Default)]
pub struct Cluster {
    pub roles: Vec<Role>,
    pub cluster_roles: Vec<ClusterRole>,
    pub role_bindings: Vec<RoleBinding>,
    pub cluster_role_bindings: Vec<ClusterRoleBinding>,
    pub accounts: BTreeSet<Name>,
    pub namespaces: BTreeSet<String>,
}

/// A namespace, or `None` for the whole cluster.
pub(crate) type Scope<'a> = Option<&'a str>;

/// Rules that hold in a scope.
#[derive(Clone, Debug)]
pub(crate) struct Grant<'a> {
    pub scope: Scope<'a>,
    pub rules: &'a [PolicyRule],
    /// Where they come from, for people to read.
    pub origin: String,
    pub is_built_in: bool,
}

pub(crate) struct Index<'a> {
    pub cluster: &'a Cluster,
    /// A ClusterRole has no namespace.
    pub roles: BTreeMap<(Scope<'a>, &'a str), &'a [PolicyRule]>,
    pub grants: BTreeMap<Subject, Vec<Grant<'a>>>,
}

impl<'a> Index<'a> {
    pub fn new(cluster: &'a Cluster) -> Self {
        let roles = (cluster.roles.iter().map(|role| (&role.metadata, &role.rules)))
            .chain(cluster.cluster_roles.iter().map(|role| (&role.metadata, &role.rules)))
            .map(|(meta, rules)| ((meta.namespace.as_deref(), name(meta)), rules.as_deref().unwrap_or_default()));
        let mut index = Self { cluster, roles: roles.collect(), grants: BTreeMap::new() };
        let origin = "the API server's own rule".to_owned();
        let masters = Grant { scope: None, rules: &*EVERYTHING, origin, is_built_in: true };
        for binding in &cluster.cluster_role_bindings {
            index.bind(&binding.metadata, &binding.role_ref, binding.subjects.as_deref().unwrap_or_default());
        }
        for binding in &cluster.role_bindings {
            index.bind(&binding.metadata, &binding.role_ref, binding.subjects.as_deref().unwrap_or_default());
        }
        index.grants.insert(Subject::masters(), vec![masters]);
        index
    }

    fn bind(&mut self, binding: &'a ObjectMeta, role: &'a RoleRef, subjects: &[rbac::Subject]) {
        let scope = binding.namespace.as_deref();
        let Some(&rules) = self.roles.get(&(scope.filter(|_| role.kind == "Role"), &role.name)) else { return };
        let origin = match scope {
            Some(namespace) => format!("RoleBinding {namespace}/{} to {} {}", name(binding), role.kind, role.name),
            None => format!("ClusterRoleBinding {} to {} {}", name(binding), role.kind, role.name),
        };
        // A tenant can label a binding too, but only in the tenant's namespace.
        let is_built_in = scope.is_none_or(|namespace| ["kube-system", "kube-public"].contains(&namespace))
            && binding.labels.as_ref().is_some_and(|labels| labels.contains_key("kubernetes.io/bootstrapping"));
        for subject in subjects.iter().filter_map(|subject| Subject::bound(subject, scope)) {
            self.grants.entry(subject).or_default().push(Grant { scope, rules, origin: origin.clone(), is_built_in });
        }
    }
}

fn name(meta: &ObjectMeta) -> &str {
    meta.name.as_deref().unwrap_or_default()
}
