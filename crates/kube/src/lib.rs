//! Every call to Kubernetes. Each part starts from a [`Cluster`], and each request has one of its deadlines.

mod aggregation;
mod ca_bundle;
mod cluster;
mod history;
mod key_sets;
mod leases;
mod ranges;
#[cfg(test)]
#[path = "../../sources/src/recorder.rs"]
mod recorder;
mod reviews;
mod source;

pub use aggregation::{API_GROUP, API_SERVICE, Aggregation, RegistrationError};
pub use ca_bundle::keep_ca_bundle;
pub use cluster::{Cluster, Error};
pub use history::{HistoryError, HistoryStore};
pub use key_sets::key_store;
pub use leases::{Address, Member, RENEWAL_INTERVAL, Replica, hold_leases, replica_urls};
pub use ranges::follow_ranges;
pub use reviews::{Reviews, STATUS_AUDIENCE, User};
pub use source::{ClusterWatch, KubeOptions, ReadError, Statuses, StoredStatus, WriteFault, read_cluster};

/// SHA-256, in hex.
pub fn fingerprint(secret: &str) -> String {
    let digest = ring::digest::digest(&ring::digest::SHA256, secret.as_bytes());
    digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}
