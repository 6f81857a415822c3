//! Whom a binding names.

use std::fmt;

use k8s_openapi::api::rbac::v1 as rbac;
use rbacd_policy::Name;
use serde::{Serialize, Serializer};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    Group(String),
    User(String),
    Account(Name),
}

impl Subject {
    /// Takes `system:serviceaccount:NS:NAME` for the account that it is.
    pub fn user(name: &str) -> Self {
        match name.strip_prefix("system:serviceaccount:").and_then(|account| account.split_once(':')) {
            Some((namespace, account)) => Self::Account(Name::new(namespace, account)),
            None => Self::User(name.to_owned()),
        }
    }

    /// The API server lets this group do anything, whatever the bindings say.
    pub(crate) fn masters() -> Self {
        Self::Group("system:masters".to_owned())
    }

    /// An account without a namespace belongs to the binding's.
    pub(crate) fn bound(subject: &rbac::Subject, binding_namespace: Option<&str>) -> Option<Self> {
        let namespace = subject.namespace.as_deref().filter(|own| !own.is_empty()).or(binding_namespace);
        match subject.kind.as_str() {
            "User" => Some(Self::user(&subject.name)),
            "Group" => Some(Self::Group(subject.name.clone())),
            "ServiceAccount" => Some(Self::Account(Name::new(namespace?, &subject.name))),
            _ => None,
        }
    }

    /// The groups that it is in whichever way it signs in.
    pub(crate) fn implied_groups(&self) -> Vec<Self> {
        let (accounts, authenticated) = ("system:serviceaccounts", "system:authenticated");
        let names: &[&str] = match self {
            Self::Account(name) => &[&format!("{accounts}:{}", name.namespace), accounts, authenticated],
            Self::User(name) if name == "system:anonymous" => &["system:unauthenticated"],
            Self::Group(name) if name == authenticated || name == "system:unauthenticated" => &[],
            Self::Group(name) if name.starts_with("system:serviceaccounts:") => &[accounts, authenticated],
            Self::User(_) | Self::Group(_) => &[authenticated],
        };
        names.iter().map(|name| Self::Group((*name).to_owned())).collect()
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Group(name) => write!(f, "Group {name}"),
            Self::User(name) => write!(f, "User {name}"),
            Self::Account(name) => write!(f, "ServiceAccount {name}"),
        }
    }
}

impl Serialize for Subject {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (kind, name) = match self {
            Self::Group(name) => ("Group", name.clone()),
            Self::User(name) => ("User", name.clone()),
            Self::Account(name) => ("ServiceAccount", name.to_string()),
        };
        serializer.collect_map([("kind", kind), ("name", &name)])
    }
}
