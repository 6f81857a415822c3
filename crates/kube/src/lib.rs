//! Every call to Kubernetes. Each part starts from a [`Cluster`], and each request has one of its deadlines.

mod aggregation;
mod audit;
mod authority;
mod ca_bundle;
mod cluster;
mod evidence;
mod front_proxy;
mod history;
mod installation;
mod key_sets;
mod leases;
mod manifests;
mod ranges;
#[cfg(test)]
#[path = "../../sources/src/recorder.rs"]
mod recorder;
mod reviews;
mod rollback;
mod source;
mod telemetry;
mod token;
mod waypoints;
mod webhooks;

pub use aggregation::{API_GROUP, API_SERVICE, Aggregation, RegistrationError};
pub use audit::{ListError, read_access, read_streams};
pub use authority::{
    CA_SECRETS, ISTIO_CA_SECRETS, Readers, Signer, follow_istio_trust, publish_trust_bundle, start_authority,
};
pub use ca_bundle::keep_ca_bundle;
pub use cluster::{Cluster, Error};
pub use evidence::{EvidenceEntry, EvidenceStore};
pub use front_proxy::FrontProxy;
pub use history::{HistoryError, HistoryStore};
pub use installation::{Installation, IstioMode, Relay};
pub use key_sets::key_store;
pub use leases::{Address, Departed, Departures, Member, RENEWAL_INTERVAL, Replica, StandaloneProxies, hold_leases};
pub use manifests::{ManifestError, Wanted, read_config_map, read_manifests};
pub use ranges::follow_ranges;
pub use reviews::{Reviews, User};
pub use rollback::{RollbackError, RollbackWriter};
pub use source::{
    ClusterWatch, KubeOptions, ReadError, Search, Statuses, StoredStatus, WriteFault, read_cluster, read_pods,
};
pub use telemetry::{read_mesh_config_text, read_telemetries};
pub use waypoints::Waypoints;
pub use webhooks::{Webhook, injection_webhooks, offer_invalid_policy, validation_webhooks};

/// SHA-256, in hex.
pub fn fingerprint(secret: &str) -> String {
    let digest = ring::digest::digest(&ring::digest::SHA256, secret.as_bytes());
    digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}
