//! The answers, in the shape that `-o json` prints.

use std::collections::BTreeMap;

use rbacd_policy::{Decision, Name, Request};
use serde::{Serialize, Serializer};
use serde_json::{Map, Value, json};

#[derive(Clone, Debug, Default, Serialize)]
pub struct Diff {
    pub changes: Vec<Change>,
    pub unknown: Vec<Unknown>,
    pub notices: Vec<Notice>,
    /// How many workloads were compared.
    pub compared: usize,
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
    /// The deciding rule, or else what the deciding stage says.
    pub before_reason: String,
    pub after_reason: String,
    /// The example's port stands for every port that no Service or policy names.
    pub other_ports: bool,
    pub request: Example,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Effect {
    Gain,
    Loss,
    /// Refused before and after, with different answers.
    Refusal,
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
