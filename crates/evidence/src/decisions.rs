//! Evidence as rows for people.

use std::{cmp::Reverse, collections::BTreeMap};

use rbacd_policy::Name;
use serde::{Deserialize, Serialize};

use crate::{Call, CallOutcome, Cause, Evidence, Filter, Grouping, Tally, evidence::Counted};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Decided {
    pub workload: Name,
    /// Its Deployment or other owner, or else itself.
    pub owner: Name,
    /// For a caller with an identity, it has the address of the latest request.
    #[serde(flatten)]
    pub call: Call,
    /// Of the latest request.
    pub host: Option<String>,
    /// Earlier requests had another host or address.
    #[serde(default)]
    pub varies: bool,
    pub outcome: CallOutcome,
    pub cause: Option<Cause>,
    /// `None` where the outcome is due to no rule matching, or to a token.
    pub rule: Option<String>,
    pub audit_rule: Option<String>,
    #[serde(flatten)]
    pub tally: Tally,
}

/// The last seen come first.
pub fn decisions(evidence: &Evidence) -> Vec<Decided> {
    decisions_by(evidence, Grouping::Workload, &Filter::default())
}

/// `filter` is what `evidence` was read with. It hides rules.
pub fn decisions_by(evidence: &Evidence, grouping: Grouping, filter: &Filter) -> Vec<Decided> {
    let mut sums = BTreeMap::<_, (&Name, &Name, Counted)>::new();
    for file in &evidence.files {
        let owner = file.owner.as_ref().unwrap_or(&file.workload);
        let group = if grouping == Grouping::Owner { owner } else { &file.workload };
        for (seen, counted) in &file.records {
            let (outcome, rule) = seen.outcome();
            let rules = [rule, seen.audit_rule.as_ref()].map(|rule| rule.map(|rule| filter.shown(rule)));
            let add = |(workload, _, sum): &mut (_, _, Counted)| {
                if counted.tally.last_seen > sum.tally.last_seen {
                    *workload = &file.workload;
                }
                sum.add(counted);
            };
            let sum = sums.entry((group, &seen.call, outcome, seen.cause, rules));
            sum.and_modify(add).or_insert_with(|| (&file.workload, owner, counted.clone()));
        }
    }
    let mut rows = Vec::new();
    for ((_, call, outcome, cause, [rule, audit_rule]), (workload, owner, Counted { tally, latest, varies })) in sums {
        rows.push(Decided {
            workload: workload.clone(),
            owner: owner.clone(),
            call: Call { source_ip: call.source_ip.or(latest.address), ..call.clone() },
            host: latest.host.as_deref().map(str::to_owned),
            varies,
            outcome,
            cause,
            rule: rule.map(str::to_owned),
            audit_rule: audit_rule.map(str::to_owned),
            tally: tally.at_least_one(),
        });
    }
    rows.sort_by_key(|row| Reverse(row.tally.last_seen));
    rows
}
