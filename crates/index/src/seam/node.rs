use std::{any::Any, error::Error, time::Duration};

use bytes::Bytes;
use rbacd_counts::Counting;
use rbacd_evidence::{Kind, Report};
use rbacd_policy::{Name, ServedProfiles, Transport, Workload};
use serde::{Deserialize, Serialize};

/// The access log in which a proxy reports its open streams. Any other holds decisions.
pub const STREAM_LOG: &str = "rbacd-streams";
/// Names the workload that a proxy's counters are for.
pub const WORKLOAD_HEADER: &str = "x-rbacd-workload";

pub type PlaneError = Box<dyn Error + Send + Sync>;

/// What a proxy says about itself, on its ADS stream and on its access logs.
pub trait Description: Any + Send + Sync {
    /// The workload that it runs as, and is listed under.
    fn workload(&self) -> &Name;

    /// Its own account of that workload, for a source that does not have it.
    fn described_workload(&self) -> Option<Workload>;

    /// The Node for whose Pods it enforces, in place of its own workload.
    fn node(&self) -> Option<&str> {
        None
    }

    /// As status shows it.
    fn kind(&self) -> &'static str;

    fn drain_time_seconds(&self) -> Option<u32>;

    /// Of the rbacd that started it.
    fn agent_version(&self) -> Option<&str> {
        None
    }

    fn counting(&self) -> Counting;

    fn decision_reader(&self) -> Box<dyn DecisionReader>;

    fn stream_judge(&self, profiles: ServedProfiles) -> Box<dyn StreamJudge>;
}

pub trait DecisionReader: Send + Sync {
    /// Tells at little cost whose room an entry takes.
    fn kind(&self, transport: Transport, entry: &Bytes) -> Kind;

    fn read(&self, transport: Transport, entry: Bytes) -> Option<Report>;
}

/// Decides the entries of [`STREAM_LOG`] again.
pub trait StreamJudge: Send {
    fn profiles(&self) -> &ServedProfiles;

    /// May compile, and so take long.
    fn refused(&mut self, entry: Bytes) -> Option<RefusedStream>;
}

/// An open stream that the current policies refuse. It holds nothing of the request, so it may pass between replicas.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RefusedStream {
    /// The name of the resource that admitted it.
    pub filter: String,
    /// The version of the resource that refuses it.
    pub refused_by: String,
    pub age: Duration,
}
