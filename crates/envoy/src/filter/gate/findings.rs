//! Reads what the gate found from the filter state in an access log entry.

use super::key;

/// Follows the names that one expression gives, each of which ends in a space.
pub(super) const END: &str = ";";

/// Each rule is the first in name order that matched, as RBAC would name it.
#[derive(Debug, Default)]
pub struct GateFindings {
    pub is_refused: bool,
    pub custom: Option<String>,
    pub audit: Option<String>,
    pub deny: Option<String>,
    pub dry_run_deny: Option<String>,
    pub has_dry_run_allow: bool,
    pub dry_run_allow: Option<String>,
}

impl GateFindings {
    /// `state` gives the text under a key.
    pub fn read(state: impl Fn(&str) -> Option<String>) -> Self {
        let first = |key| Some(state(key)?.trim_start_matches(END).split_once(' ')?.0.to_owned());
        Self {
            is_refused: state(key::VERDICT).is_some_and(|verdict| verdict == super::REFUSE),
            custom: first(key::CUSTOM),
            audit: first(key::AUDIT),
            deny: first(key::DENY),
            dry_run_deny: first(key::DRY_RUN_DENY),
            has_dry_run_allow: state(key::DRY_RUN_ALLOW).is_some(),
            dry_run_allow: first(key::DRY_RUN_ALLOW),
        }
    }
}
