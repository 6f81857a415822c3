//! ADS and the status API around the index.

mod ads;
mod api;
mod control;
mod metrics;
mod webhooks;

pub use ads::{serve_ads, serve_tls_ads};
pub use api::{ProxyFilter, ProxyList, RolloutAnswer, RolloutQuestion, serve_api};
pub use control::Control;
pub use webhooks::serve_webhooks;
