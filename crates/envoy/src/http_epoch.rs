//! An HTTP chain under the name of a later epoch.

use envoy_types::pb::envoy::config::core::v3::TypedExtensionConfig;
use prost::{DecodeError, Message};

use crate::{Encoded, FilterName};

/// `body` is an encoded filter resource.
pub fn renamed_filter(body: &[u8], name: &FilterName) -> Result<Encoded, DecodeError> {
    let filter = TypedExtensionConfig { name: name.to_string(), ..TypedExtensionConfig::decode(body)? };
    Ok(Encoded::new(&filter.name, &filter))
}
