//! The public keys that tokens are checked against.

use std::{sync::Arc, time::Duration};

use serde_json::Value;

/// Where rbacd fetches a key set.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct KeySource {
    pub url: String,
    /// `url` is an OpenID discovery document, whose `jwks_uri` names the keys.
    pub discovery: bool,
    pub timeout: Duration,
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

/// Checks that `text` is a JWKS document, and tells whether it holds private or symmetric keys.
pub fn check_key_set(text: &str) -> Result<bool, String> {
    let document: Value = serde_json::from_str(text).map_err(|error| format!("it is not JSON: {error}"))?;
    let keys = document["keys"].as_array().ok_or("it has no `keys` array")?;
    if !keys.iter().all(|key| key["kty"].is_string()) {
        return Err("one of its keys has no `kty`".to_owned());
    }
    Ok(keys.iter().any(|key| key.get("d").is_some() || key["kty"] == "oct"))
}
