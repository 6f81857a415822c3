//! The answer, in the shape that `-o json` prints.

use std::collections::BTreeSet;

use rbacd_analysis::diff::Diff;
use rbacd_policy::{Name, Workload};
use serde::Serialize;

/// The notice of a diff that does not list every change.
pub(crate) const CUT_SHORT: &str = "cut-short";

#[derive(Serialize)]
pub struct Report {
    pub namespace: String,
    /// How many workloads would get rbacd's sidecar.
    pub moving: usize,
    pub findings: Vec<Finding>,
    /// From Istio's verdicts to rbacd's.
    pub verdicts: Diff,
}

impl Report {
    /// The worst that the move does.
    pub fn effect(&self) -> Option<Effect> {
        let outcome = self.verdicts.outcome();
        let may_narrow = outcome.changes || self.verdicts.notices.iter().any(|notice| notice.code == CUT_SHORT);
        let of_verdicts =
            [(outcome.widens, Effect::Opens), (outcome.unknown, Effect::Unknown), (may_narrow, Effect::Loses)];
        let of_verdicts = of_verdicts.into_iter().filter_map(|(is_so, effect)| is_so.then_some(effect));
        self.findings.iter().map(|finding| finding.effect).chain(of_verdicts).min()
    }

    pub fn can_move(&self) -> bool {
        self.effect().is_none_or(|effect| effect == Effect::Loses)
    }
}

/// The worst comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Effect {
    /// A call that fails now would pass, or one that is encrypted would not be.
    Opens,
    /// Something would stop running.
    Blocks,
    /// It may open something.
    Unknown,
    /// A behaviour ends, and opens nothing.
    Loses,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Finding {
    pub effect: Effect,
    /// Of a resource, or `MeshConfig`, `Annotation` or `File`.
    pub kind: String,
    pub name: String,
    pub message: String,
    /// Each under its owner's name.
    pub workloads: BTreeSet<Name>,
}

impl Finding {
    pub fn new(effect: Effect, kind: impl ToString, name: impl ToString, message: impl ToString) -> Self {
        let (kind, name, message) = (kind.to_string(), name.to_string(), message.to_string());
        Self { effect, kind, name, message, workloads: BTreeSet::new() }
    }

    /// `None` if there are no such Pods.
    pub(crate) fn on<'a>(self, pods: impl IntoIterator<Item = &'a Workload>) -> Option<Self> {
        let workloads = BTreeSet::from_iter(pods.into_iter().map(Workload::owner_name));
        (!workloads.is_empty()).then_some(Self { workloads, ..self })
    }
}
