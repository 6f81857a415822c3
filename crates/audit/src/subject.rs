//! Whom a binding names.

use k8s_openapi::api::rbac::v1 as rbac;
use rbacd_policy::Name;
use serde::Serialize;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::Display)]
#[serde(tag = "kind", content = "name")]
pub enum Subject {
    #[strum(to_string = "Group {0}")]
    Group(String),
    #[strum(to_string = "User {0}")]
    User(String),
    #[serde(rename = "ServiceAccount")]
    #[strum(to_string = "ServiceAccount {0}")]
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
