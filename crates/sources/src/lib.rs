//! Reads and watches files and JWKS endpoints, and turns what they hold into changes to a
//! catalog. A source that fails keeps its last good state and says so in its health.

// For the recorder, which the tests of the cluster's source share.
#[cfg(test)]
extern crate self as rbacd_sources;

mod files;
mod health;
mod keys;
mod loaded;
#[cfg(test)]
mod recorder;
mod source;

use std::{error::Error, iter::successors, sync::Arc};

pub use files::{Exclude, FileWatch, Files, Keeps, Kept, STDIN_NAME, holds_mesh_config, read_files, read_text};
pub use health::{SourceHealth, SourceKind, SourceState, log_new};
pub use keys::{KEY_FETCH_HEADER, KeyFetcher, KeyHealth, KeyRecords, KeyState, KeyStore, RecordFolder, StoreError};
pub use loaded::Loaded;
use rbacd_policy::Change;
pub use source::{CatchUpError, Source};

/// Takes changes, cheaply and from any thread. One call is one atomic change.
pub type Sink = Arc<dyn Fn(Vec<Change>) + Send + Sync>;

/// Makes ring the provider of all TLS in this process, unless it has one.
#[allow(deprecated, reason = "ring has no post-quantum key exchange, but it is the provider that this build has")]
pub fn install_crypto_provider() {
    let mut provider = rustls::crypto::ring::default_provider();
    // ring's first choice is P-384, which is slow and which rbacd's own ports do not take.
    provider.kx_groups.sort_by_key(|group| group.name() != rustls::NamedGroup::X25519);
    let _ = provider.install_default();
}

/// HTTP clients wrap the one error that means something, such as "connection refused", in several that do not.
pub fn root_cause(error: &(dyn Error + 'static)) -> String {
    successors(Some(error), |error| (*error).source()).last().unwrap_or(error).to_string()
}
