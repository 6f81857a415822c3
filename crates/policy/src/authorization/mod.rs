//! AuthorizationPolicy.

mod attribute;
mod coverage;
mod read;
mod read_rule;

pub use attribute::{Attribute, Value};
pub use coverage::covers;
pub(crate) use read::SPEC;
use serde::{Deserialize, Serialize};

use crate::{Attachment, Meta, Position};

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, strum::Display, strum::EnumString,
)]
#[serde(rename_all = "UPPERCASE")]
#[strum(serialize_all = "UPPERCASE")]
pub enum Action {
    Custom,
    Audit,
    Deny,
    Allow,
}

/// How to treat dry-run policies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DryRun {
    Ignore,
    Enforce,
}

#[derive(Clone, Debug, PartialEq)]
pub struct AuthorizationPolicy {
    pub meta: Meta,
    pub attachment: Attachment,
    pub action: Action,
    pub dry_run: bool,
    /// The extension provider of a CUSTOM policy; otherwise empty.
    pub provider: String,
    pub rules: Vec<Rule>,
    /// An estimate, for one filter chain.
    pub(crate) compiled_bytes: usize,
    is_built_in: bool,
}

impl AuthorizationPolicy {
    /// rbacd made it, to fail closed.
    pub fn is_built_in(&self) -> bool {
        self.is_built_in
    }

    /// Istio's name for a rule, which Envoy logs and counts.
    pub fn rule_name(&self, index: usize) -> String {
        let name = &self.meta.name;
        let plain = format!("ns[{}]-policy[{}]-rule[{index}]", name.namespace, name.name);
        match self.action {
            Action::Custom => format!("istio-ext-authz-{}-{plain}", self.provider),
            _ => plain,
        }
    }

    /// No verdict depends on it. A CUSTOM policy has no dry run, and denies instead.
    pub(crate) fn is_shadow(&self) -> bool {
        self.dry_run && self.action != Action::Custom
    }

    /// It is an ALLOW policy with an empty rule.
    pub fn allows_everything(&self) -> bool {
        self.action == Action::Allow && self.rules.iter().any(|it| !it.incomplete && it.conditions().next().is_none())
    }

    /// The name of a CUSTOM rule that is enforced as a DENY because its provider cannot be asked.
    pub fn refusing_rule_name(&self, index: usize) -> String {
        self.rule_name(index) + "-deny-due-to-bad-CUSTOM-action"
    }
}

/// Matches if any `from` entry, any `to` entry and all of `when` hold. An empty list holds.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rule {
    pub from: Vec<Vec<Condition>>,
    pub to: Vec<Vec<Condition>>,
    pub when: Vec<Condition>,
    /// Some part could not be read and is left out. Such a rule allows nothing; for other actions the rest decides.
    pub incomplete: bool,
    /// Of its text, wherever it stands in its policy.
    pub digest: u64,
    pub position: Option<Position>,
}

impl Rule {
    pub fn conditions(&self) -> impl Iterator<Item = &Condition> {
        self.from.iter().chain(&self.to).flatten().chain(&self.when)
    }

    /// Whether it matches only callers that have such an attribute, like an identity or a token.
    pub fn requires(&self, is_wanted: impl Fn(&Attribute) -> bool) -> bool {
        let asks = |conditions: &Vec<Condition>| conditions.iter().any(|it| !it.negated && is_wanted(&it.attribute));
        asks(&self.when) || (!self.from.is_empty() && self.from.iter().all(asks))
    }
}

/// Holds if the attribute fits any of the values, or with `negated` none.
#[derive(Clone, Debug, PartialEq)]
pub struct Condition {
    pub attribute: Attribute,
    pub negated: bool,
    /// Never empty.
    pub values: Vec<Value>,
    /// The field or `when` key as written.
    pub field: String,
    pub position: Option<Position>,
}

impl Condition {
    pub fn texts(&self) -> impl Iterator<Item = &str> {
        self.values.iter().filter_map(Value::text)
    }

    pub fn ports(&self) -> impl Iterator<Item = u16> {
        self.values.iter().filter_map(|value| if let Value::Port(port) = value { Some(*port) } else { None })
    }
}
