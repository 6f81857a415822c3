//! What one grant lets a subject do.

use serde::Serialize;

use crate::Step;

pub(crate) const POLICY_RESOURCES: [&str; 3] =
    ["authorizationpolicies", "peerauthentications", "requestauthentications"];

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Access {
    /// `None` stands for every namespace.
    pub namespace: Option<String>,
    pub resources: Vec<&'static str>,
    pub verbs: Vec<&'static str>,
    /// Empty for objects of any name.
    pub resource_names: Vec<String>,
    /// The binding and role that allow it.
    pub grant: String,
    /// What the subject must do first. Empty if the API server allows it as things are.
    pub steps: Vec<Step>,
}

impl Access {
    pub fn has_every_verb(&self) -> bool {
        ["create", "update", "patch", "delete"].iter().all(|verb| self.verbs.contains(verb))
    }

    pub fn has_every_resource(&self) -> bool {
        self.resources == POLICY_RESOURCES
    }

    pub(crate) fn includes(&self, other: &Self) -> bool {
        (self.namespace.is_none() || self.namespace == other.namespace)
            && other.resources.iter().all(|resource| self.resources.contains(resource))
            && (self.has_every_verb() || other.verbs.iter().all(|verb| self.verbs.contains(verb)))
            && (self.resource_names.is_empty() || self.resource_names == other.resource_names)
    }
}
