//! Evidence as rows for people.

use std::cmp::Reverse;

use rbacd_policy::Name;
use serde::{Deserialize, Serialize};

use crate::{Call, CallOutcome, Evidence, Tally, evidence::summed};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Decided {
    pub workload: Name,
    #[serde(flatten)]
    pub call: Call,
    pub outcome: CallOutcome,
    /// `None` where the outcome is due to no rule matching, or to a token.
    pub rule: Option<String>,
    pub audit_rule: Option<String>,
    #[serde(flatten)]
    pub tally: Tally,
}

/// The last seen come first.
pub fn decisions(evidence: &Evidence) -> Vec<Decided> {
    let records = evidence.files.iter().flat_map(|file| {
        file.records
            .iter()
            .map(|(seen, tally)| ((&file.workload, &seen.call, seen.outcome(), &seen.audit_rule), *tally))
    });
    let rows = summed(records).into_iter().map(|((workload, call, (outcome, rule), audit_rule), tally)| Decided {
        workload: workload.clone(),
        call: call.clone(),
        outcome,
        rule: rule.cloned(),
        audit_rule: audit_rule.clone(),
        tally: tally.at_least_one(),
    });
    let mut rows: Vec<Decided> = rows.collect();
    rows.sort_by_key(|row| Reverse(row.tally.last_seen));
    rows
}
