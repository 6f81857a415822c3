//! ADS and the status API around the index.

mod access_log;
mod ads;
mod api;
mod control;
mod history;
mod metrics;
mod policy_status;
mod ranges;
mod replicas;
mod trust;
mod webhooks;

pub use ads::{TlsAdsOptions, serve_ads, serve_tls_ads};
pub use api::{AGGREGATED_PREFIX, Access, REGISTRATION_ROUTE, TOKEN_HEADER, serve_tls_api};
pub use api::{DecisionFilter, DecisionList, DryRunQuestion, Gathered, MAX_DECISIONS, SuggestQuestion};
pub use api::{HistoryAnswer, HistoryQuestion, RollbackPlan};
pub use api::{ProxyFilter, ProxyList, RolloutAnswer, RolloutQuestion, serve_api};
pub use control::Control;
pub use policy_status::write_policy_status;
pub use ranges::discover_ranges;
pub use replicas::{Unasked, join_replicas};
pub use webhooks::serve_webhooks;
