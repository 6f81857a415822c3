//! ADS and the status API around the index.

mod ads;
mod api;
mod control;
mod metrics;

pub use ads::{serve_ads, serve_tls_ads};
pub use api::{ProxyFilter, ProxyList, RolloutAnswer, RolloutQuestion, serve_api};
pub use control::Control;
