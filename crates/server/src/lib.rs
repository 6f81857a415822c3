//! ADS and the status API around the index.

mod ads;
mod api;
mod control;
mod metrics;
#[allow(dead_code, reason = "nothing joins the replicas yet")]
mod replicas;
mod webhooks;

pub use ads::{serve_ads, serve_tls_ads};
pub use api::{Access, Reviews, STATUS_AUDIENCE, TOKEN_HEADER, serve_tls_api};
pub use api::{ProxyFilter, ProxyList, RolloutAnswer, RolloutQuestion, serve_api};
pub use control::Control;
pub use replicas::Unasked;
pub use webhooks::serve_webhooks;
