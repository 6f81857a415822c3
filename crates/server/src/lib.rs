//! The transports: gRPC for proxies, HTTP for people and replicas, and the admission webhooks.

mod access_log;
mod ads;
mod archive;
mod background;
mod counts;
mod departures;
mod error;
mod fleet;
mod grpc;
mod http;
mod journal;
mod metrics;
mod ports;
mod ranges;
mod refusals;
mod replicas;
mod standalone;
mod view;
mod webhooks;

pub use ads::{TlsAdsOptions, serve_ads, serve_istio_reports, serve_tls_ads};
pub use archive::writer::keep_evidence;
pub use counts::{CountStore, keeper::keep_counts};
pub use fleet::Fleet;
pub use grpc::{Grpc, Streams};
pub use http::{serve_api, serve_health, serve_tls_api};
pub use journal::Journal;
pub use metrics::Metrics;
pub use ranges::Laggard;
pub use replicas::Replicas;
pub use view::{Access, Backend};
pub use webhooks::{Move, serve_webhooks};
