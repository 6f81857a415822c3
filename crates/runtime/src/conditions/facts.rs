//! What the status of a policy says.

use jiff::Timestamp;
use rbacd_policy::Meta;
use rbacd_status::{Tally, UnprotectedWorkload, describe_unconfirmable};
use serde_json::{Value, json};

use super::followers::Unasked;

const NAMED_LAGGARDS: usize = 5;
const NAMED_UNPROTECTED: usize = 3;
const QUOTED_DIAGNOSTICS: usize = 3;
const QUOTED_NARROWINGS: usize = 8;
const MAX_MESSAGE_CHARS: usize = 2_000;

pub(super) struct Facts<'a> {
    pub meta: &'a Meta,
    pub is_dry_run: bool,
    pub tally: &'a Tally,
    pub unasked: Option<Unasked>,
    /// A sentence for each rule that a ztunnel enforces otherwise than it is written.
    pub narrowings: Vec<String>,
    /// A sentence for each target that has no waypoint.
    pub unguarded_targets: Vec<String>,
}

struct Condition {
    kind: &'static str,
    status: &'static str,
    reason: &'static str,
    message: String,
}

impl Facts<'_> {
    /// Whether nothing is under way that would change the status again. A standalone proxy may be about to connect.
    pub fn is_settled(&self) -> bool {
        self.tally.lagging == 0 && self.tally.unprotected.is_empty() && self.unasked.is_none()
    }

    /// The members of the status to write, or `None` if `stored` says it all.
    pub fn update(&self, stored: &Value, now: Timestamp) -> Option<Value> {
        let before = stored["conditions"].as_array().map_or(&[][..], Vec::as_slice);
        let mut conditions = before.to_vec();
        for Condition { kind, status, reason, message } in [self.accepted(), self.enforced()] {
            let place = conditions.iter().position(|condition| condition["type"] == kind);
            let unchanged = place.map(|place| &conditions[place]).filter(|old| old["status"] == status);
            let since = unchanged.and_then(|old| old["lastTransitionTime"].as_str());
            let condition = json!({
                "type": kind,
                "status": status,
                "reason": reason,
                "message": message.chars().take(MAX_MESSAGE_CHARS).collect::<String>(),
                // kubectl ignores it unless it is a number.
                "observedGeneration": self.meta.generation,
                "lastTransitionTime": since.map_or_else(|| format!("{now:.0}"), str::to_owned),
            });
            match place {
                Some(place) => conditions[place] = condition,
                None => conditions.push(condition),
            }
        }
        (conditions != before || stored["observedGeneration"].as_i64() != self.meta.generation)
            .then(|| json!({"observedGeneration": self.meta.generation, "conditions": conditions}))
    }

    fn accepted(&self) -> Condition {
        let is_valid = self.meta.is_valid();
        let (status, reason, opening) = match is_valid {
            true => ("True", "Valid", "the policy is valid"),
            false if self.tally.unconfirmable > 0 => {
                ("False", "Invalid", "the policy is invalid, and fails closed only on rbacd's proxies")
            }
            false => ("False", "Invalid", "the policy is invalid and fails closed"),
        };
        let found = self.meta.diagnostics.iter().filter(|found| is_valid || found.is_error());
        let remarks = found.take(QUOTED_DIAGNOSTICS).map(|found| format!("; {} [{}]", found.message, found.code));
        Condition { kind: "Accepted", status, reason, message: opening.to_owned() + &remarks.collect::<String>() }
    }

    fn enforced(&self) -> Condition {
        let Tally { enforcing, by_ztunnel, lagging, laggards, unprotected, unconfirmable } = self.tally;
        let (status, reason) = match () {
            () if !self.meta.is_valid() => ("False", "Invalid"),
            () if *lagging > 0 => ("False", "Lagging"),
            () if self.unasked.is_some() => ("Unknown", "ReplicaUnreachable"),
            // Only now, since that replica may have the workload's proxy.
            () if !unprotected.is_empty() => ("False", "Unprotected"),
            () if !self.unguarded_targets.is_empty() => ("False", "NoWaypoint"),
            () if *enforcing == 0 && *unconfirmable > 0 => ("Unknown", "NotConfirmable"),
            () if *enforcing == 0 => ("False", "NoProxies"),
            () if self.is_dry_run => ("True", "DryRun"),
            () if *by_ztunnel > 0 && !self.narrowings.is_empty() => ("True", "Narrowed"),
            () => ("True", "Enforced"),
        };
        let verb = match (self.is_dry_run, self.meta.is_valid()) {
            (true, _) => "hold it as a dry run",
            (false, true) => "enforce it",
            (false, false) => "fail closed on it",
        };
        let mut message = format!("{enforcing} of {} proxies {verb}", enforcing + lagging);
        // Whoever reads a root policy may have no right to the other namespaces that it reaches.
        let own = laggards.iter().filter(|(workload, _)| workload.namespace == self.meta.name.namespace);
        let named: Vec<String> =
            own.take(NAMED_LAGGARDS).map(|(workload, state)| format!("{workload} ({state})")).collect();
        message += &match (named.len(), laggards.len() - named.len()) {
            (0, 0) => String::new(),
            (0, _) => "; `rbacd wait` names those that lag".to_owned(),
            (_, 0) => format!("; lagging: {}", named.join(", ")),
            (_, more) => format!("; lagging: {} and {more} more", named.join(", ")),
        };
        match &self.unasked {
            Some(Unasked::Replica(replica)) => message += &format!("; replica {replica} could not be asked"),
            Some(Unasked::LeasesNotRead) => message += "; the Leases that name the replicas have not been read",
            None => {}
        }
        if *unconfirmable > 0 {
            message += &format!("; {}", describe_unconfirmable(*unconfirmable));
        }
        message.extend(self.unguarded_targets.iter().map(|sentence| format!("; {sentence}")));
        if *by_ztunnel > 0 {
            message += &format!("; {by_ztunnel} through ztunnel{}", self.at_ztunnel());
        }
        Condition { kind: "Enforced", status, reason, message: message + &self.gaps() }
    }

    fn at_ztunnel(&self) -> String {
        if self.is_dry_run {
            return ", which has no dry run and reports nothing".to_owned();
        }
        let mut text: String = self.narrowings.iter().take(QUOTED_NARROWINGS).map(|it| format!("; {it}")).collect();
        if let more @ 1.. = self.narrowings.len().saturating_sub(QUOTED_NARROWINGS) {
            text += &format!("; and {more} more, which `rbacd validate` names");
        }
        text
    }

    /// Like laggards, only those of the policy's own namespace are named.
    fn gaps(&self) -> String {
        let all = &self.tally.unprotected;
        let own = all.iter().filter(|(workload, _)| workload.namespace == self.meta.name.namespace);
        let named = own.take(NAMED_UNPROTECTED).map(|(name, gap)| format!(". {}", UnprotectedWorkload::new(name, gap)));
        let mut sentences: Vec<String> = named.collect();
        if all.len() > sentences.len() {
            sentences.push(format!(". Unprotected workloads: {} in all, which `rbacd status` names", all.len()));
        }
        sentences.concat()
    }
}

/// The members to write for a policy that is now another revision's. `None` if `stored` claims nothing.
pub(super) fn withdrawn(stored: &Value, now: Timestamp) -> Option<Value> {
    let mut conditions = stored["conditions"].as_array()?.clone();
    let enforced = conditions.iter_mut().find(|it| it["type"] == "Enforced" && it["reason"] != "OtherRevision")?;
    *enforced = json!({
        "type": "Enforced",
        "status": "Unknown",
        "reason": "OtherRevision",
        "message": "it is labelled for another revision, so the rbacd that enforced it no longer does",
        "observedGeneration": enforced["observedGeneration"],
        "lastTransitionTime": format!("{now:.0}"),
    });
    Some(json!({"conditions": conditions}))
}

#[cfg(test)]
mod tests {
    use rbacd_policy::{Gap, Name, Unprotected, read_document};
    use rbacd_status::ProxyState;

    use super::*;

    fn update(tally: &Tally, unasked: Option<&str>, stored: &Value, second: i64) -> Option<Value> {
        let policy = json!({"apiVersion": "security.istio.io/v1", "kind": "AuthorizationPolicy", "spec": {},
            "metadata": {"name": "a", "namespace": "shop", "generation": 3}});
        let (object, _) = read_document(&policy.into(), None).objects.remove(0);
        let unasked = unasked.map(|replica| Unasked::Replica(replica.to_owned()));
        let (meta, narrowings) = (object.meta().unwrap(), Vec::new());
        let facts = Facts { meta, is_dry_run: false, tally, unasked, narrowings, unguarded_targets: Vec::new() };
        facts.update(stored, Timestamp::from_second(second).unwrap())
    }

    fn enforced(tally: &Tally, unasked: Option<&str>) -> Value {
        update(tally, unasked, &Value::Null, 0).unwrap()["conditions"][1].take()
    }

    fn enforcing(enforcing: usize) -> Tally {
        Tally { enforcing, ..Tally::default() }
    }

    #[test]
    fn only_laggards_of_the_own_namespace_are_named() {
        let laggards = [Name::new("shop", "x"), Name::new("bank", "y")].map(|name| (name, ProxyState::Stale)).into();
        let condition = enforced(&Tally { enforcing: 1, lagging: 2, laggards, ..Tally::default() }, None);
        assert_eq!(condition["status"], "False");
        assert_eq!(condition["message"], "1 of 3 proxies enforce it; lagging: shop/x (STALE) and 1 more");
    }

    #[test]
    fn only_unprotected_workloads_of_the_own_namespace_are_named() {
        let gap = Unprotected { gap: Gap::ExcludedPort, ports: vec![9090] };
        let unprotected = [Name::new("shop", "x"), Name::new("bank", "y")].map(|name| (name, gap.clone())).into();
        let condition = enforced(&Tally { unprotected, ..enforcing(2) }, None);
        assert_eq!([&condition["status"], &condition["reason"]], ["False", "Unprotected"]);
        let message = condition["message"].as_str().unwrap();
        assert!(message.contains("shop/x is unprotected on port 9090") && message.contains("2 in all"), "{message}");
        assert!(!message.contains("bank"), "{message}");
    }

    #[test]
    fn istios_proxies_neither_hold_it_up_nor_make_it_true() {
        assert_eq!(enforced(&Tally { unconfirmable: 3, ..enforcing(1) }, None)["status"], "True");
        let alone = enforced(&Tally { unconfirmable: 3, ..enforcing(0) }, None);
        assert_eq!([&alone["status"], &alone["reason"]], ["Unknown", "NotConfirmable"]);
    }

    #[test]
    fn a_policy_without_proxies_is_not_enforced() {
        assert_eq!(enforced(&enforcing(0), None)["reason"], "NoProxies");
    }

    #[test]
    fn a_replica_that_cannot_be_asked_makes_it_unknown() {
        assert_eq!(enforced(&enforcing(2), Some("b"))["status"], "Unknown");
    }

    #[test]
    fn the_same_facts_are_not_written_again() {
        let stored = update(&enforcing(2), None, &Value::Null, 0).unwrap();
        assert_eq!(update(&enforcing(2), None, &stored, 60), None);
    }

    #[test]
    fn the_transition_time_moves_only_with_the_status() {
        let stored = update(&enforcing(2), None, &Value::Null, 0).unwrap();
        let since =
            |count| update(&enforcing(count), None, &stored, 60).unwrap()["conditions"][1]["lastTransitionTime"].take();
        assert_eq!([since(3), since(0)], ["1970-01-01T00:00:00Z", "1970-01-01T00:01:00Z"]);
    }
}
