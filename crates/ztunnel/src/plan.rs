//! What ztunnel is to enforce for the Pods that one set of policies selects.

use std::sync::{Arc, OnceLock};

use rbacd_index::Target;
use rbacd_policy::{Excess, Profile};
use rbacd_status::PolicyRevision;

use crate::rules::Rules;

pub(crate) struct Plan {
    pub profile: Profile,
    policies: Arc<[PolicyRevision]>,
    rules: OnceLock<Rules>,
}

impl Plan {
    pub fn new(profile: Profile) -> Self {
        let policies = profile.resources().map(|(kind, meta)| PolicyRevision::new(kind, meta)).collect();
        Self { profile, policies, rules: OnceLock::new() }
    }

    /// The first call compiles, so make it outside the index's lock.
    pub fn rules(&self) -> &Rules {
        self.rules.get_or_init(|| Rules::new(&self.profile.connection_rules()))
    }
}

impl Target for Plan {
    fn policies(&self) -> &Arc<[PolicyRevision]> {
        &self.policies
    }

    fn excess(&self) -> Option<&Excess> {
        self.profile.excess.as_deref()
    }

    fn caveat(&self) -> Option<String> {
        let (kind, meta) = self.profile.resources().find(|(_, meta)| !meta.is_valid())?;
        Some(format!("{kind} {} is invalid and fails closed", meta.name))
    }

    fn is_heavy(&self) -> bool {
        false
    }
}
