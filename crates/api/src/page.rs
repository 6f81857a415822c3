//! What the page asks for, a screenful at a time. These may change with it.

use std::collections::BTreeSet;

use jiff::Timestamp;
use rbacd_analysis::diff::Example;
use rbacd_policy::{Action, Gap, Name};
use rbacd_status::ProxyState;
use serde::{Deserialize, Serialize};

use crate::Unasked;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct FleetQuestion {
    pub namespace: Option<String>,
    pub state: Option<ProxyState>,
    pub search: String,
    pub proxy_offset: usize,
    pub policy_offset: usize,
    pub gap_offset: usize,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct FleetPage {
    pub revision: u64,
    pub namespaces: BTreeSet<String>,
    pub source_fault: Option<String>,
    pub unasked: Vec<Unasked>,
    pub states: [StateCount; ProxyState::ALL.len()],
    /// The commonest reasons for the state ERROR.
    pub rejections: Vec<ReasonCount>,
    pub proxies: Slice<ProxyRow>,
    pub policies: Slice<PolicyRow>,
    pub gaps: Slice<GapRow>,
}

#[derive(Serialize)]
pub struct GapRow {
    pub workload: Name,
    /// `None` if it should have a proxy, and none is known.
    pub gap: Option<Gap>,
    pub message: String,
}

#[derive(Serialize)]
pub struct StateCount {
    pub state: ProxyState,
    pub count: usize,
}

#[derive(Serialize)]
pub struct ReasonCount {
    pub reason: String,
    pub count: usize,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ProxyRow {
    pub id: String,
    pub workload: Option<Name>,
    pub state: ProxyState,
    pub message: Option<String>,
    pub envoy_version: Option<String>,
    pub connected_since: Timestamp,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PolicyRow {
    pub kind: String,
    pub name: Name,
    pub action: Option<Action>,
    pub dry_run: bool,
    pub error: Option<String>,
    pub affected: usize,
    pub enforced: usize,
    pub unprotected: usize,
    pub unconfirmable: usize,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct GraphQuestion {
    pub namespace: Option<String>,
    pub search: String,
    pub offset: usize,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Target {
    pub workload: Name,
    pub pods: usize,
    pub callers: Vec<Edge>,
    pub more_callers: usize,
    /// Why the callers are not known.
    pub unknown: Option<String>,
    /// Why it has no proxy.
    pub gap: Option<Gap>,
}

#[derive(Serialize)]
pub struct Edge {
    #[serde(flatten)]
    pub from: Origin,
    pub ports: BTreeSet<u16>,
    /// Only if an external authorizer agrees.
    pub external: bool,
    pub example: Option<Example>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case", tag = "kind", content = "name")]
pub enum Origin {
    Plaintext,
    EveryWorkload,
    Namespace(String),
    Workload(Name),
    /// Unnamed where it might come from a policy that the viewer may not read.
    Identity(Option<String>),
}

/// A part of a long list.
#[derive(Serialize)]
pub struct Slice<T> {
    rows: Vec<T>,
    offset: usize,
    size: usize,
    total: usize,
}

impl<T> Slice<T> {
    /// Past the end, as when the list has shrunk, it is the last part.
    pub fn of(all: Vec<T>, offset: usize, size: usize) -> Self {
        let total = all.len();
        let offset = offset.min(total.saturating_sub(1) / size * size);
        Self { rows: all.into_iter().skip(offset).take(size).collect(), offset, size, total }
    }

    pub fn map<U>(self, convert: impl FnMut(T) -> U) -> Slice<U> {
        let Self { rows, offset, size, total } = self;
        Slice { rows: rows.into_iter().map(convert).collect(), offset, size, total }
    }
}
