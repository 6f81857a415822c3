//! The routes and types of the HTTP API, and its client.

mod client;
mod counts;
mod evidence;
mod history;
mod proxies;
mod questions;
mod replicas;
pub mod routes;
mod versions;

pub use client::Client;
pub use counts::{OwnCounts, UnusedAnswer, UnusedQuestion};
pub use evidence::{DecisionFilter, DecisionList, DryRunQuestion, Gathered, MAX_DECISIONS, SuggestQuestion};
pub use history::{ComparisonQuestion, HistoryAnswer, HistoryQuestion, RevisionComparison, RollbackPlan};
pub use proxies::{
    ProxyFilter, ProxyList, RolloutAnswer, RolloutQuestion, SyncFilter, SyncResource, SyncStatus, Unasked,
};
pub use questions::{CallersQuestion, DiffAnswer, DiffQuestion, NameQuestion, ValidateQuestion, Validation};
pub use replicas::{ADDRESSEE_HEADER, KEY_HEADER, OwnProxies, OwnProxiesQuestion, OwnRanges, Refusals, Sender};
use serde::{Deserialize, Serialize};
pub use versions::{NoQuestion, Versions};

/// Carries a token through the API server's proxy, which removes `Authorization`.
pub const TOKEN_HEADER: &str = "x-rbacd-token";

/// The body of a refusal.
#[derive(Serialize, Deserialize)]
pub struct ErrorBody {
    pub error: String,
}
