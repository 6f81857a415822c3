//! The public keys that tokens are checked against.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use serde_json::Value;

/// Where rbacd fetches a key set.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct KeySource {
    pub url: String,
    /// `url` is an OpenID discovery document, whose `jwks_uri` names the keys.
    pub discovery: bool,
    pub timeout: Duration,
}

/// Who needs a key set fetched.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct KeyDemand {
    pub namespaces: BTreeSet<Arc<str>>,
    /// The most room that any of them has for it.
    pub max_bytes: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Keys {
    /// A JWKS document.
    Known(Arc<str>),
    /// The first fetch has not finished.
    Pending,
    /// Every token is refused.
    Unavailable,
}

#[derive(Debug, thiserror::Error)]
pub enum KeySetError {
    #[error("it is not JSON: {0}")]
    NotJson(serde_json::Error),
    #[error("it has no `keys` array")]
    NoKeys,
    #[error("one of its keys has no `kty`")]
    NoKeyType,
}

/// Checks that `text` is a JWKS document, and tells whether it holds private or symmetric keys.
pub fn check_key_set(text: &str) -> Result<bool, KeySetError> {
    let document: Value = serde_json::from_str(text).map_err(KeySetError::NotJson)?;
    let keys = document["keys"].as_array().ok_or(KeySetError::NoKeys)?;
    if !keys.iter().all(|key| key["kty"].is_string()) {
        return Err(KeySetError::NoKeyType);
    }
    Ok(keys.iter().any(|key| key.get("d").is_some() || key["kty"] == "oct"))
}
