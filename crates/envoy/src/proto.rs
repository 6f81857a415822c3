//! Short ways to write the protobuf values that every module needs.

use std::time::Duration;

use envoy_types::pb::{
    envoy::{
        config::core::v3::{
            Address, AggregatedConfigSource, ApiVersion, CidrRange, ConfigSource, DataSource, ExtensionConfigSource,
            HeaderValue, HeaderValueOption, SocketAddress, SubstitutionFormatString, TypedExtensionConfig, address,
            config_source::ConfigSourceSpecifier, data_source::Specifier, header_value_option::HeaderAppendAction,
            socket_address::PortSpecifier, substitution_format_string::Format,
        },
        extensions::filters::common::set_filter_state::v3::{FilterStateValue, filter_state_value},
        r#type::matcher::v3::{RegexMatcher, StringMatcher, string_matcher::MatchPattern},
    },
    google::protobuf::{self, Any, BoolValue, Struct, UInt32Value, value::Kind},
    xds,
};
use ipnet::IpNet;
use prost::{Message, Name};
use rbacd_policy::Pattern;
use rbacd_xds::Resource;
use serde_json::Value;

pub fn resource(name: &str, message: &impl Message) -> Resource {
    Resource::new(name, message.encode_to_vec())
}

pub fn pack<M: Name>(message: &M) -> Any {
    Any { type_url: M::type_url(), value: message.encode_to_vec() }
}

pub fn named(name: &str, config: Any) -> TypedExtensionConfig {
    TypedExtensionConfig { name: name.to_owned(), typed_config: Some(config) }
}

pub fn extension<M: Name>(name: &str, message: &M) -> TypedExtensionConfig {
    named(name, pack(message))
}

/// The twin of `extension` that the generic matcher takes.
pub fn matcher_extension<M: Name>(name: &str, message: &M) -> xds::core::v3::TypedExtensionConfig {
    xds::core::v3::TypedExtensionConfig { name: name.to_owned(), typed_config: Some(pack(message)) }
}

pub fn duration(span: Duration) -> Option<protobuf::Duration> {
    Some(protobuf::Duration { seconds: span.as_secs() as i64, nanos: span.subsec_nanos() as i32 })
}

pub fn flag(value: bool) -> Option<BoolValue> {
    Some(BoolValue { value })
}

pub fn number(value: impl Into<u32>) -> Option<UInt32Value> {
    Some(UInt32Value { value: value.into() })
}

pub fn socket_address(host: impl ToString, port: u16) -> Option<Address> {
    let port_specifier = Some(PortSpecifier::PortValue(port.into()));
    let socket = SocketAddress { address: host.to_string(), port_specifier, ..Default::default() };
    Some(Address { address: Some(address::Address::SocketAddress(socket)) })
}

pub fn cidr(range: &IpNet) -> CidrRange {
    CidrRange { address_prefix: range.addr().to_string(), prefix_len: number(range.prefix_len()) }
}

pub fn data_source(specifier: Specifier) -> DataSource {
    DataSource { specifier: Some(specifier), ..Default::default() }
}

pub fn text_format(text: &str) -> SubstitutionFormatString {
    let format = Some(Format::TextFormatSource(data_source(Specifier::InlineString(text.to_owned()))));
    SubstitutionFormatString { format, ..Default::default() }
}

/// With one field only, since more would be encoded in no fixed order.
pub fn single_field(key: &str, text: &str) -> Struct {
    Struct { fields: [(key.to_owned(), protobuf::Value { kind: Some(Kind::StringValue(text.to_owned())) })].into() }
}

/// ADS, waiting without end: a listener must not open before its filters have come.
pub fn from_ads() -> Option<ConfigSource> {
    Some(ConfigSource {
        config_source_specifier: Some(ConfigSourceSpecifier::Ads(AggregatedConfigSource {})),
        initial_fetch_timeout: duration(Duration::ZERO),
        resource_api_version: ApiVersion::V3.into(),
        ..Default::default()
    })
}

/// It has no default configuration, so a missing filter refuses everything.
pub fn discovery(type_urls: Vec<String>) -> ExtensionConfigSource {
    ExtensionConfigSource { config_source: from_ads(), type_urls, ..Default::default() }
}

pub fn set_header(name: &str, format: &str, action: HeaderAppendAction) -> HeaderValueOption {
    let header = HeaderValue { key: name.to_owned(), value: format.to_owned(), ..Default::default() };
    HeaderValueOption { header: Some(header), append_action: action.into(), ..Default::default() }
}

pub fn filter_state(key: &str, format: &str) -> FilterStateValue {
    FilterStateValue {
        key: Some(filter_state_value::Key::ObjectKey(key.to_owned())),
        value: Some(filter_state_value::Value::FormatString(text_format(format))),
        ..Default::default()
    }
}

fn string_matcher(pattern: MatchPattern) -> StringMatcher {
    StringMatcher { match_pattern: Some(pattern), ignore_case: false }
}

pub fn regex(regex: String) -> StringMatcher {
    string_matcher(MatchPattern::SafeRegex(RegexMatcher { regex, ..Default::default() }))
}

/// The regex crate's escaping also covers `-`, which would make our bytes differ from Istio's.
pub fn regex_literal(text: &str) -> String {
    text.chars().flat_map(|c| r"\.+*?()|[]{}^$".contains(c).then_some('\\').into_iter().chain([c])).collect()
}

pub fn containing(text: &str) -> StringMatcher {
    string_matcher(MatchPattern::Contains(text.to_owned()))
}

pub fn matching(pattern: Pattern<'_>) -> StringMatcher {
    match pattern {
        Pattern::Present => regex(".+".to_owned()),
        Pattern::Suffix(text) => string_matcher(MatchPattern::Suffix(text.to_owned())),
        Pattern::Prefix(text) => string_matcher(MatchPattern::Prefix(text.to_owned())),
        Pattern::Exact(text) => string_matcher(MatchPattern::Exact(text.to_owned())),
    }
}

pub fn to_json(value: protobuf::Value) -> Value {
    match value.kind {
        None | Some(Kind::NullValue(_)) => Value::Null,
        Some(Kind::NumberValue(number)) if number.fract() == 0.0 => (number as i64).into(),
        Some(Kind::NumberValue(number)) => number.into(),
        Some(Kind::StringValue(text)) => text.into(),
        Some(Kind::BoolValue(flag)) => flag.into(),
        Some(Kind::StructValue(map)) => map.fields.into_iter().map(|(key, value)| (key, to_json(value))).collect(),
        Some(Kind::ListValue(list)) => list.values.into_iter().map(to_json).collect(),
    }
}
