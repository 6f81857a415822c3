//! An explanation as data. It is the output of `explain -o json` and the body of `POST /v1/explain`.

use std::{net::IpAddr, sync::Arc};

use rbacd_policy::{
    Action, AuthorizationPolicy, Decision, Diagnostic, Gap, MtlsMode, Name, Protocol, RuleRef, StageKind, Transport,
    Via,
};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Explanation {
    #[serde(flatten)]
    pub verdict: Verdict,
    pub workload: Name,
    /// Who guards the port: `rbacd`, `istio`, `ztunnel` or `none`. Empty from a server that does not say.
    #[serde(default)]
    pub enforcer: String,
    pub unprotected: Option<Unguarded>,
    /// The route that the request takes, if the workload has a waypoint.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub via: Option<Via>,
    /// If that route has one. `request` and the stages are then the waypoint's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub waypoint: Option<WaypointHop>,
    pub request: RequestSummary,
    /// The security resources that its waypoint applies, and those that select the workload.
    pub policies: Vec<Resource>,
    /// The verdict if every dry-run policy were enforced. `None` if none selects the workload.
    pub dry_run: Option<Verdict>,
    pub notes: Vec<String>,
    /// Errors that may bear on the verdict.
    pub diagnostics: Vec<Diagnostic>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Verdict {
    pub decision: Decision,
    pub reason: String,
    /// The rule that refused or allowed the request, if a rule did.
    pub rule: Option<RulePlace>,
    /// For a request that no ALLOW rule matches.
    pub nearest: Option<NearMiss>,
    /// For such a request too.
    pub unselected: Option<Unselected>,
    pub stages: Vec<Step>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct WaypointHop {
    pub name: Name,
    pub workload_port: u16,
    /// The identity with which it calls the workload.
    pub from: Option<String>,
    /// The verdict of the workload's own enforcer, if the request gets that far.
    pub second_hop: Option<Verdict>,
}

/// Why no proxy guards a port.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Unguarded {
    pub gap: Gap,
    pub cause: String,
    pub remedy: String,
}

/// An ALLOW rule that matches the request, in a policy that misses the workload by one label.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Unselected {
    pub rule: RulePlace,
    /// The selector's label, as `key=value`.
    pub expected: String,
    /// The workload's label of that key or that value.
    pub actual: Option<String>,
}

/// The request with its defaults filled in, and the port that it meets.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RequestSummary {
    pub port: u16,
    pub protocol: Protocol,
    pub mtls_mode: MtlsMode,
    pub transport: Transport,
    pub from: Option<String>,
    pub source_ip: IpAddr,
    pub method: Option<String>,
    pub path: Option<String>,
    pub host: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Resource {
    pub kind: String,
    pub name: String,
    pub action: Option<Action>,
    pub dry_run: bool,
    pub valid: bool,
    pub file: Option<Arc<str>>,
    pub line: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Step {
    pub stage: StageKind,
    pub outcome: StepOutcome,
    pub detail: String,
    pub rule: Option<RulePlace>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum StepOutcome {
    Pass,
    Ask,
    Refuse,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RulePlace {
    /// `namespace/name`.
    pub policy: String,
    pub action: Action,
    pub index: usize,
    /// As Envoy logs it.
    pub name: String,
    pub file: Option<Arc<str>>,
    pub line: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NearMiss {
    pub rule: RulePlace,
    /// The rule has a part that could not be read, so it allows nothing whatever its other fields say.
    pub invalid: bool,
    pub failed: Vec<Mismatch>,
}

/// A field of a rule that the request does not satisfy.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mismatch {
    pub field: String,
    /// The request must fit none of `expected`.
    pub negated: bool,
    pub expected: Vec<String>,
    /// `None` if the request has no such attribute.
    pub actual: Option<String>,
    /// The cause, where comparing `expected` and `actual` does not show it.
    pub hint: Option<String>,
    pub line: Option<u32>,
}

impl RulePlace {
    pub fn new(policy: &AuthorizationPolicy, index: usize) -> Self {
        Self {
            policy: policy.meta.name.to_string(),
            action: policy.action,
            index,
            name: policy.rule_name(index),
            file: policy.meta.file.clone(),
            line: policy.rules[index].position.map(|position| position.line),
        }
    }

    pub(crate) fn of(rule: &RuleRef<'_>) -> Self {
        Self { name: rule.name.clone(), ..Self::new(rule.policy, rule.index) }
    }
}
