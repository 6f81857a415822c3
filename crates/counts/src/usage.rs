//! Sorts rules into the unused, the used, and those of which that is not known.

use jiff::{SignedDuration, Timestamp};
use rbacd_policy::{AuthorizationPolicy, Name};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{BlindSpots, RuleCount};

/// For so long after traffic that may have been a rule's, the rule is not called unused.
const DOUBT: SignedDuration = SignedDuration::from_hours(1);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    /// The unused ones.
    pub rules: Vec<RuleUse>,
    pub used: Vec<RuleUse>,
    /// No use of them was seen, but one may have gone unseen.
    pub unknown: Vec<RuleUse>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RuleUse {
    /// As Envoy names it.
    pub rule: String,
    pub policy: Name,
    pub index: usize,
    /// HTTP requests, and TCP connections that have ended.
    pub requests: u64,
    pub last_used: Option<Timestamp>,
    /// Since then every use has been seen. `None` while some would not be.
    pub counted_since: Option<Timestamp>,
    pub counted_seconds: Option<i64>,
    /// Why it is among the unknown.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

/// How to judge counts.
pub struct Review<'a> {
    pub spots: &'a BlindSpots,
    /// With one, a use before it does not count, and counting must have run for all of it.
    pub period: Option<SignedDuration>,
    pub now: Timestamp,
    /// Whether the reader may know of a namespace.
    pub shows: &'a dyn Fn(&str) -> bool,
}

impl Usage {
    /// Adds a policy's rules; policies come in the order of their names. `fault` says why `counts` may be incomplete.
    pub fn add(
        &mut self,
        review: &Review<'_>,
        policy: &AuthorizationPolicy,
        counts: &[RuleCount],
        fault: Option<&str>,
    ) {
        let Review { spots, period, now, shows } = *review;
        let is_within = |time: Timestamp| period.is_none_or(|period| now.duration_since(time) < period);
        for (index, (rule, count)) in policy.rules.iter().zip(counts).enumerate() {
            let invalid = (!policy.meta.is_valid()).then_some("its policy has errors; `rbacd validate` shows them");
            let unseen = invalid.or(fault).map(str::to_owned).or_else(|| spots.reason(&policy.meta.name, rule, shows));
            let since = count.since().filter(|_| unseen.is_none());
            let mut found = RuleUse {
                rule: policy.rule_name(index),
                policy: policy.meta.name.clone(),
                index,
                requests: count.requests.saturating_add(count.unsaved),
                last_used: count.last_used,
                counted_since: since,
                counted_seconds: since.map(|since| now.duration_since(since).as_secs().max(0)),
                reason: None,
            };
            if count.last_used.is_some_and(is_within) {
                self.used.push(found);
                continue;
            }
            let is_doubted = count.doubt.is_some_and(|time| now.duration_since(time) < DOUBT && is_within(time));
            found.reason = unseen.or_else(|| {
                let reason = match since {
                    None => "no proxy has counted it yet",
                    Some(_) if is_doubted => {
                        "traffic that was counted under an earlier version of the rules may be its own"
                    }
                    Some(since) if period.is_some() && is_within(since) => "it has not been counted for that long",
                    Some(_) => return None,
                };
                Some(reason.to_owned())
            });
            if found.reason.is_some() { self.unknown.push(found) } else { self.rules.push(found) }
        }
    }

    /// The manifest of `policy` without its unused rules, if it has any.
    pub fn tightened(&self, policy: &AuthorizationPolicy) -> Option<Value> {
        let meta = &policy.meta;
        let first = self.rules.partition_point(|rule| rule.policy < meta.name);
        let unused = Vec::from_iter(self.rules[first..].iter().take_while(|rule| rule.policy == meta.name));
        if unused.is_empty() {
            return None;
        }
        let mut spec: Value = serde_json::from_str(&meta.spec).ok()?;
        // An empty list allows nothing, and unlike an absent one it replaces the stored list however that was applied.
        let rules = spec.get_mut("rules")?.as_array_mut()?;
        let mut indices = 0..;
        rules.retain(|_| {
            indices.next().is_some_and(|index| unused.binary_search_by_key(&index, |it| it.index).is_err())
        });
        let mut metadata = json!({"name": meta.name.name, "namespace": meta.name.namespace});
        for (key, entries) in [("labels", &meta.labels), ("annotations", &meta.annotations)] {
            if !entries.is_empty() {
                metadata[key] = json!(entries);
            }
        }
        Some(
            json!({"apiVersion": "security.istio.io/v1", "kind": "AuthorizationPolicy", "metadata": metadata, "spec": spec}),
        )
    }
}
