//! Makes a resource's bytes unique without changing its meaning.
//!
//! Envoy skips a filter or secret whose hash equals that of the last one it was sent, even if it rejected that one,
//! and acknowledges it. A new stream does not know what that was. The salt goes in a field that the hash covers but
//! that has no effect, and is added by appending: protobuf merges concatenated messages.

use envoy_types::pb::{
    envoy::{
        config::core::v3::{GrpcService, HeaderValue, TypedExtensionConfig, data_source::Specifier},
        extensions::{
            common::matching::v3::ExtensionWithMatcher,
            filters::network::{ext_authz::v3::ExtAuthz, rbac::v3::Rbac},
            transport_sockets::tls::v3::{Secret, secret::Type},
        },
    },
    google::protobuf::Duration,
};
use prost::{DecodeError, Message, Name};

use crate::proto::{data_source, number};

pub fn salted_filter(body: &[u8], salt: u64) -> Result<Vec<u8>, DecodeError> {
    let mut filter = TypedExtensionConfig::decode(body)?;
    let config = filter.typed_config.get_or_insert_default();
    let addition = if config.type_url == ExtensionWithMatcher::type_url() {
        let label = TypedExtensionConfig { name: format!("composite-{salt:x}"), typed_config: None };
        ExtensionWithMatcher { extension_config: Some(label), ..Default::default() }.encode_to_vec()
    } else if config.type_url == ExtAuthz::type_url() {
        let label = HeaderValue { key: "x-rbacd-salt".to_owned(), value: format!("{salt:x}"), ..Default::default() };
        let grpc_service = Some(GrpcService { initial_metadata: vec![label], ..Default::default() });
        ExtAuthz { grpc_service, ..Default::default() }.encode_to_vec()
    } else {
        // Envoy rounds this down to whole milliseconds.
        let delay_deny = Some(Duration { seconds: 0, nanos: (salt % 999_999) as i32 + 1 });
        Rbac { delay_deny, ..Default::default() }.encode_to_vec()
    };
    config.value.extend(addition);
    Ok(filter.encode_to_vec())
}

pub fn salted_secret(body: &[u8], salt: u64) -> Result<Vec<u8>, DecodeError> {
    let mut secret = Secret::decode(body)?;
    match &mut secret.r#type {
        // The key is not encrypted, so no password is asked for.
        Some(Type::TlsCertificate(certificate)) => {
            certificate.password = Some(data_source(Specifier::InlineString(format!("{salt:x}"))));
        }
        // The default is 100, which no real chain comes near.
        Some(Type::ValidationContext(context)) => context.max_verify_depth = number(100 + (salt % 30_000) as u32),
        _ => {}
    }
    Ok(secret.encode_to_vec())
}
