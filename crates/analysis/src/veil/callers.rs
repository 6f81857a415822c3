use std::collections::{BTreeSet, HashMap, HashSet};

use rbacd_policy::{Catalog, DryRun, Name, Profile, Workload, evaluate};
use serde_json::json;

use super::{MESH_WIDE_RULE, Veil};
use crate::{
    CallerList, CallerRow, CallersError,
    callers::list_callers_with,
    diff::{Access, Caller, Query, Unknown, who_can},
    list_callers,
};

impl Veil {
    pub fn callers(&self, name: &Name, query: &Query, budget: u64) -> Result<CallerList, CallersError> {
        let mut list = match &self.own {
            None => list_callers(&self.real, name, query, budget)?,
            Some(own) => {
                let rows = |target: &Workload, found: &[Access], budget| self.rows(own, target, query, found, budget);
                list_callers_with(&self.real, name, query, budget, rows).map_err(|fault| match fault {
                    // Its reason may quote a rule.
                    CallersError::Undecided(Unknown { workload, .. }) => {
                        let reason = format!("its rules are beyond the model, perhaps because of {MESH_WIDE_RULE}");
                        list_callers(own, name, query, budget).err().unwrap_or(Unknown { workload, reason }.into())
                    }
                    other => other,
                })?
            }
        };
        if self.real.members(name)?.iter().any(|it| self.hides_some_of(it)) {
            list.notes.push(format!("{MESH_WIDE_RULE} applies too, and may refuse some of those that a row is like"));
        }
        if !self.real.is_whole() {
            list.notes.push("callers from namespaces that you may not read are listed as identities".to_owned());
        }
        Ok(list)
    }

    /// A row for each of `found`, with an example only if the viewer's own rules give one that holds.
    fn rows(
        &self,
        own: &Catalog,
        target: &Workload,
        query: &Query,
        found: &[Access],
        budget: u64,
    ) -> Result<Vec<CallerRow>, Unknown> {
        let (routes, plain) = (self.real.routes(target), who_can(own, target, query, budget)?);
        let port_of = |access: &Access| (!access.other_ports).then_some(access.request.0.port);
        let examples: HashMap<_, _> = plain.iter().map(|it| ((&it.caller, &it.via, port_of(it)), it)).collect();
        let known_callers: HashSet<_> = plain.iter().map(|it| &it.caller).collect();
        let mut known_ports = BTreeSet::from_iter(own.routes(target).iter().flat_map(|(_, it)| it.configured_ports()));
        known_ports.extend(target.ports.iter().map(|port| port.number).chain(query.port));
        known_ports.extend(plain.iter().filter_map(port_of));

        let (mut rows, mut told) = (Vec::new(), HashSet::new());
        for access in found {
            let port = port_of(access).filter(|port| known_ports.contains(port));
            let own = examples.get(&(&access.caller, &access.via, port)).filter(|it| it.decision == access.decision);
            let example = own.and_then(|own| replayed(access.route(&routes)?, own, access));
            let shown = example.as_ref().unwrap_or(access);
            let mut row = CallerRow::from(shown);
            if shown.policy.as_ref().is_some_and(|policy| self.hides(policy)) {
                row.reason = MESH_WIDE_RULE.to_owned();
            }
            if example.is_none() {
                (row.request, row.flags) = (json!({"port": port}), "-".to_owned());
                row.other_ports = port.is_none();
            }
            if matches!(access.caller, Caller::Identity(_)) && !known_callers.contains(&access.caller) {
                row.caller = None;
            }
            if told.insert(json!(row).to_string()) {
                rows.push(row);
            }
        }
        Ok(rows)
    }
}

/// `own` with the rule that lets it through `profile`, if its decision holds there, as that of `real` is known to.
fn replayed(profile: &Profile, own: &Access, real: &Access) -> Option<Access> {
    let (decision, rule) = if own.request.0 == real.request.0 {
        (real.decision, real.policy.clone().map(|policy| (policy, real.reason.clone())))
    } else {
        let evaluation = evaluate(profile, &own.request.0, DryRun::Ignore);
        (evaluation.decision, evaluation.named_rule().map(|rule| (rule.policy.meta.name.clone(), rule.name.clone())))
    };
    let (policy, reason) = rule.unzip();
    (decision == own.decision).then(|| Access { policy, reason: reason.unwrap_or(own.reason.clone()), ..own.clone() })
}
