//! The answers, in the shape that `-o json` prints.

use std::collections::BTreeMap;

use rbacd_policy::{Decision, Evaluation, Name, Profile, Request, Via};
use serde::{Deserialize, Serialize, Serializer};
use serde_json::{Map, Value, json};

use super::owners::Owners;

/// A change names no more known callers than this, so that the answer grows with the workloads and not their pairs.
const MAX_KNOWN_CALLERS: usize = 50;

#[derive(Clone, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Diff {
    /// One request is decided differently.
    pub changes: Vec<Change>,
    /// Known workloads call with another identity or address, and are treated otherwise for it.
    pub caller_changes: Vec<Change>,
    pub unknown: Vec<Unknown>,
    pub notices: Vec<Notice>,
    /// How many workloads were compared.
    pub compared: usize,
    /// For the text, which is shorter for them.
    #[serde(skip)]
    pub owners: Owners,
}

/// What a gate needs of a diff.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Outcome {
    pub changes: bool,
    pub widens: bool,
    pub unknown: bool,
}

impl Diff {
    pub fn outcome(&self) -> Outcome {
        Outcome {
            changes: self.all_changes().next().is_some(),
            widens: self.all_changes().any(|change| change.effect == Effect::Gain),
            unknown: !self.unknown.is_empty(),
        }
    }

    pub fn all_changes(&self) -> impl Iterator<Item = &Change> {
        self.changes.iter().chain(&self.caller_changes)
    }
}

/// A group of requests whose decision changes for one reason.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Change {
    pub workload: Name,
    pub effect: Effect,
    pub before: Decision,
    pub after: Decision,
    /// Who sends such requests, for people to read.
    pub callers: String,
    #[serde(flatten)]
    pub known: KnownCallers,
    /// The deciding rule, or else what the deciding stage says.
    pub before_reason: String,
    pub after_reason: String,
    /// The example's port stands for every port that no Service or policy names.
    pub other_ports: bool,
    /// What the caller dials, if the workload has a waypoint. Through a Service, the example has that one's port.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub via: Option<Via>,
    pub request: Example,
    /// How the same caller's request arrived before, if otherwise.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request_before: Option<Example>,
}

/// The workloads of the input that gain or lose by a change.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize)]
pub struct KnownCallers {
    #[serde(rename = "knownCallers")]
    pub names: Vec<Name>,
    #[serde(rename = "moreKnownCallers")]
    pub more: usize,
}

impl KnownCallers {
    pub(super) fn new(mut all: Vec<&Name>) -> Self {
        all.sort_unstable();
        all.dedup();
        let names = Vec::from_iter(all.iter().take(MAX_KNOWN_CALLERS).copied().cloned());
        Self { more: all.len() - names.len(), names }
    }
}

/// The deciding rule, or else what the deciding stage says.
pub(super) fn reason(profile: &Profile, port: u16, evaluation: &Evaluation<'_>) -> String {
    let is_unruled = evaluation.decision == Decision::Allow && !profile.unguarded.contains(port);
    match (evaluation.named_rule(), evaluation.stages.last()) {
        (Some(rule), _) => rule.name.clone(),
        (None, Some(stage)) if !is_unruled => stage.detail.clone(),
        (None, _) => "no ALLOW policy applies".to_owned(),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Effect {
    Gain,
    Loss,
    /// Refused before and after, with different answers.
    Refusal,
    /// Ill-formed requests start or stop being refused as such, where their form could get round no rule.
    Syntax,
}

impl Effect {
    pub(super) fn of(before: Decision, after: Decision) -> Self {
        match after.openness().cmp(&before.openness()) {
            std::cmp::Ordering::Greater => Self::Gain,
            std::cmp::Ordering::Less => Self::Loss,
            std::cmp::Ordering::Equal => Self::Refusal,
        }
    }
}

/// A workload about which a question could not be fully answered.
#[derive(Clone, Debug, Serialize, thiserror::Error)]
#[error("cannot decide for {workload}: {reason}")]
pub struct Unknown {
    pub workload: Name,
    pub reason: String,
}

/// A consequence that single requests do not show.
#[derive(Clone, Debug, Serialize)]
pub struct Notice {
    pub code: &'static str,
    pub message: String,
    pub workloads: Vec<Name>,
}

/// A request that the evaluator has confirmed. Its JSON leaves out what is at its default.
#[derive(Clone, Debug, PartialEq)]
pub struct Example(pub Request);

impl Serialize for Example {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (request, plain) = (&self.0, Request::to_port(self.0.port));
        let http = request.http.as_ref();
        let mut headers: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
        for (name, value) in http.iter().flat_map(|http| &http.headers) {
            headers.entry(name).or_default().push(value);
        }
        let lines = |values: Vec<&str>| if let [one] = values[..] { json!(one) } else { json!(values) };
        let headers: Map<String, Value> =
            headers.into_iter().map(|(name, values)| (name.to_owned(), lines(values))).collect();
        let entries = [
            ("port", json!(request.port)),
            ("from", json!(request.principal)),
            ("sourceIp", json!((request.source_ip != plain.source_ip).then_some(request.source_ip))),
            (
                "destinationIp",
                json!((request.destination_ip != plain.destination_ip).then_some(request.destination_ip)),
            ),
            ("sni", json!((request.sni != plain.sni).then_some(&request.sni))),
            ("method", json!(http.map(|http| &http.method))),
            ("host", json!(http.map(|http| &http.host))),
            ("path", json!(http.map(|http| &http.path))),
            ("headers", json!((!headers.is_empty()).then_some(headers))),
            ("jwt", json!(http.map(|http| &http.claims))),
        ];
        serializer.collect_map(entries.into_iter().filter(|(_, value)| !value.is_null()))
    }
}
