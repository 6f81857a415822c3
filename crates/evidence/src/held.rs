//! The stamp by which a report tells which policies its proxy held. It is compiled into the filters beside the rules.

use std::{str, sync::Arc};

use rbacd_policy::{Action, AuthorizationPolicy, Profile, Rule};
use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

/// Every report carries the stamp. Policies past this many get no evidence.
const MAX_POLICIES: usize = 100;
const MAX_BYTES: usize = 1_000;
const DENIES_BY_DEFAULT: &str = "closed";
const ALLOWS_BY_DEFAULT: &str = "open";

/// Whether an ALLOW policy was enforced, and a mark for each dry-run policy, as in `open.5f0c21aa.9be41d07`.
/// Records hold it, so a release that marks policies otherwise outdates all stored evidence.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Held(Arc<str>);

impl Held {
    /// `None` if the profile has no dry-run policy.
    pub fn of(profile: &Profile) -> Option<Self> {
        let tried =
            profile.policies.iter().filter(|it| it.dry_run && matches!(it.action, Action::Allow | Action::Deny));
        let marks: Vec<String> = tried.take(MAX_POLICIES).map(|policy| mark(policy, profile)).collect();
        let default = if profile.denies_by_default() { DENIES_BY_DEFAULT } else { ALLOWS_BY_DEFAULT };
        (!marks.is_empty()).then(|| Self(format!("{default}.{}", marks.join(".")).into()))
    }

    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let text = str::from_utf8(bytes).ok().filter(|text| text.len() <= MAX_BYTES)?;
        [DENIES_BY_DEFAULT, ALLOWS_BY_DEFAULT].contains(&text.split_once('.')?.0).then(|| Self(text.into()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub(crate) fn denies_by_default(&self) -> bool {
        self.0.starts_with(DENIES_BY_DEFAULT)
    }

    pub(crate) fn has(&self, mark: &str) -> bool {
        self.0.split('.').any(|held| held == mark)
    }
}

/// Stands for one version of a policy. What a rule about tokens matches also depends on how those are checked.
pub(crate) fn mark(policy: &AuthorizationPolicy, profile: &Profile) -> String {
    let mut version = format!("{} {}", policy.meta.name, policy.meta.digest);
    if policy.rules.iter().flat_map(Rule::conditions).any(|condition| condition.attribute.is_token()) {
        version.extend(profile.request_authentications.iter().map(|it| &*it.meta.digest));
    }
    digest(&SHA256, version.as_bytes()).as_ref().iter().take(4).map(|byte| format!("{byte:02x}")).collect()
}
