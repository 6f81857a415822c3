//! Makes a resource's bytes unique without changing its meaning.
//!
//! Envoy skips a filter or secret whose hash equals that of the last one it was sent, even if it rejected that one,
//! and acknowledges it. A new stream does not know what that was. The salt goes in a field that the hash covers but
//! that has no effect. It is appended, which protobuf reads as a merge, so no rules are decoded.

use envoy_types::pb::{
    envoy::{
        config::{
            core::v3::{GrpcService, HeaderValue, TypedExtensionConfig},
            rbac::v3::{
                self as rules,
                rbac::{AuditLoggingOptions, audit_logging_options::AuditLoggerConfig},
            },
        },
        extensions::{
            common::matching::v3::ExtensionWithMatcher,
            filters::{
                common::set_filter_state::v3::FilterStateValue,
                http::{
                    filter_chain::v3::FilterChainConfig,
                    jwt_authn::v3::{JwtAuthentication, JwtRequirement},
                    rbac::v3 as http,
                },
                network::{ext_authz::v3::ExtAuthz, rbac::v3 as network, set_filter_state::v3 as gate},
            },
            transport_sockets::tls::v3::{Secret, secret::Type},
        },
    },
    google::protobuf::{Any, Empty},
};
use prost::{DecodeError, Message, Name};

use crate::proto::{extension, filter_state};

/// Which rule sets an HTTP or network RBAC filter has. Adding an empty one would deny everything.
#[derive(Clone, PartialEq, Message)]
struct RuleSets {
    #[prost(message, optional, tag = "1")]
    rules: Option<Empty>,
    #[prost(message, optional, tag = "2")]
    shadow_rules: Option<Empty>,
}

pub fn salted_filter(body: &[u8], salt: u64) -> Result<Vec<u8>, DecodeError> {
    let mut filter = TypedExtensionConfig::decode(body)?;
    add_salt(filter.typed_config.get_or_insert_default(), &format!("rbacd-salt-{salt:x}"))?;
    Ok(filter.encode_to_vec())
}

fn add_salt(config: &mut Any, salt: &str) -> Result<(), DecodeError> {
    if config.type_url == FilterChainConfig::type_url() {
        let mut chain = FilterChainConfig::decode(&*config.value)?;
        let first = chain.default_filter_chain.iter_mut().flat_map(|chain| &mut chain.filters).next();
        first.map(|filter| add_salt(filter.typed_config.get_or_insert_default(), salt)).transpose()?;
        config.value = chain.encode_to_vec();
    } else if config.type_url == ExtensionWithMatcher::type_url() {
        // Envoy finds the filter inside by its type, not by its name.
        let extension_config = Some(TypedExtensionConfig { name: salt.to_owned(), typed_config: None });
        config.value.extend(ExtensionWithMatcher { extension_config, ..Default::default() }.encode_to_vec());
    } else if config.type_url == JwtAuthentication::type_url() {
        // No route refers to this requirement.
        let requirement_map = [(salt.to_owned(), JwtRequirement::default())].into();
        config.value.extend(JwtAuthentication { requirement_map, ..Default::default() }.encode_to_vec());
    } else if config.type_url == ExtAuthz::type_url() {
        let label = HeaderValue { key: "x-rbacd-salt".to_owned(), value: salt.to_owned(), ..Default::default() };
        let grpc_service = Some(GrpcService { initial_metadata: vec![label], ..Default::default() });
        config.value.extend(ExtAuthz { grpc_service, ..Default::default() }.encode_to_vec());
    } else if config.type_url == gate::Config::type_url() {
        // Nothing reads this key.
        let unread = FilterStateValue { factory_key: "envoy.string".to_owned(), ..filter_state(salt, "-") };
        config.value.extend(gate::Config { on_new_connection: vec![unread], ..Default::default() }.encode_to_vec());
    } else if [http::Rbac::type_url(), network::Rbac::type_url()].contains(&config.type_url) {
        // An optional audit logger that is never to log. A filter without rules cannot be rejected, and gets none.
        let logger = AuditLoggerConfig { audit_logger: Some(extension(salt, &Empty {})), is_optional: true };
        let options = AuditLoggingOptions { logger_configs: vec![logger], ..Default::default() };
        let salted = |_| rules::Rbac { audit_logging_options: Some(options.clone()), ..Default::default() };
        let RuleSets { rules, shadow_rules } = RuleSets::decode(&*config.value)?;
        let addition =
            http::Rbac { rules: rules.map(salted), shadow_rules: shadow_rules.map(salted), ..Default::default() };
        config.value.extend(addition.encode_to_vec());
    }
    Ok(())
}

/// Spells the watched folder's path in one of a million ways.
pub fn salted_secret(body: &[u8], salt: u64) -> Result<Vec<u8>, DecodeError> {
    let mut secret = Secret::decode(body)?;
    let watched = match &mut secret.r#type {
        Some(Type::TlsCertificate(certificate)) => certificate.watched_directory.as_mut(),
        Some(Type::ValidationContext(context)) => context.watched_directory.as_mut(),
        _ => None,
    };
    if let Some(folder) = watched {
        folder.path.extend((0..20).map(|bit| if salt >> bit & 1 == 0 { "/." } else { "//." }));
    }
    Ok(secret.encode_to_vec())
}
