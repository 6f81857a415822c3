//! Filters as canonical proto JSON.

use envoy_types::pb::envoy::config::core::v3::TypedExtensionConfig;
use prost::{Message, Name};
use prost_reflect::{DescriptorPool, DynamicMessage};
use serde_json::Value;

const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/filters.bin"));

/// A fault in rbacd itself: no input causes it.
#[derive(Debug, thiserror::Error)]
#[error("cannot print the filters: {0}")]
pub struct RenderError(Box<dyn std::error::Error + Send + Sync>);

pub(crate) fn filters(filters: &[TypedExtensionConfig]) -> Result<Value, RenderError> {
    let convert = || {
        let pool = DescriptorPool::decode(DESCRIPTORS)?;
        let descriptor =
            pool.get_message_by_name(&TypedExtensionConfig::full_name()).ok_or("a descriptor is missing")?;
        let decode =
            |filter: &TypedExtensionConfig| DynamicMessage::decode(descriptor.clone(), &*filter.encode_to_vec());
        let mut json = serde_json::to_value(filters.iter().map(decode).collect::<Result<Vec<_>, _>>()?)?;
        json.sort_all_objects();
        Ok(json)
    };
    convert().map_err(RenderError)
}
