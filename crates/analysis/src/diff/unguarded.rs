//! The ports of a workload that no proxy guards.

use std::fmt;

use rbacd_policy::{Enforcer, Gap, Profile};
use serde::Serialize;

use super::summary::port_list;

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Unguarded {
    pub gap: Gap,
    pub cause: &'static str,
    pub remedy: &'static str,
    /// It is every port but `ports`.
    pub all_but: bool,
    pub ports: Vec<u16>,
}

impl Unguarded {
    /// `profile` is the effective one.
    pub fn of(enforcer: Enforcer, profile: &Profile) -> Option<Self> {
        let gap = if let Enforcer::None(gap) = enforcer { gap } else { Gap::ExcludedPort };
        let (all_but, ports) = (profile.unguarded.all_but, profile.unguarded.listed.iter().copied().collect());
        (!profile.unguarded.is_empty()).then(|| Self { gap, cause: gap.cause(), remedy: gap.remedy(), all_but, ports })
    }
}

impl fmt::Display for Unguarded {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let listed = port_list(&self.ports.iter().copied().map(Some).collect());
        let ports = match self.all_but {
            true if self.ports.is_empty() => "every port".to_owned(),
            true => format!("all but {listed}"),
            false => listed,
        };
        write!(out, "unprotected on {ports}: {}; {}", self.cause, self.remedy)
    }
}
