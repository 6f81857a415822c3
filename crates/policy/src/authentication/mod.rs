//! PeerAuthentication and RequestAuthentication.

mod keys;
pub(crate) mod peer;
pub(crate) mod request;

pub use keys::{KeyDemand, KeySetError, KeySource, Keys, check_key_set};
pub use peer::{MtlsMode, PeerAuthentication};
pub use request::{JwtRule, RequestAuthentication, TokenHeader};
