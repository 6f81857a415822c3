//! The access logs: decisions and open streams to rbacd, and every request to the mesh configuration's `accessLogFile`.

use std::time::Duration;

use envoy_types::pb::envoy::{
    config::{
        accesslog::v3::{
            AccessLog, AccessLogFilter, AndFilter, ComparisonFilter, ExtensionFilter, LogTypeFilter, MetadataFilter,
            OrFilter, ResponseFlagFilter, StatusCodeFilter, access_log::ConfigType,
            access_log_filter::FilterSpecifier as When, comparison_filter::Op, extension_filter,
        },
        core::v3::{
            ApiVersion, GrpcService, RuntimeUInt32,
            grpc_service::{EnvoyGrpc, TargetSpecifier},
        },
    },
    data::accesslog::v3::AccessLogType,
    extensions::{
        access_loggers::{
            filters::cel::v3::ExpressionFilter,
            grpc::v3::{CommonGrpcAccessLogConfig, HttpGrpcAccessLogConfig, TcpGrpcAccessLogConfig},
        },
        filters::network::{
            http_connection_manager::v3::http_connection_manager::HcmAccessLogOptions,
            tcp_proxy::v3::tcp_proxy::TcpAccessLogOptions,
        },
    },
    r#type::{
        matcher::v3::{ValueMatcher, value_matcher::MatchPattern},
        tracing::v3::{CustomTag, custom_tag},
    },
};
use rbacd_index::STREAM_LOG;
use rbacd_policy::{AuthorizerProtocol, Transport};

use super::{
    checkpoint::{FAILURE, REFUSAL},
    file_log::{self, Subject},
};
use crate::{
    Layout, Via,
    bootstrap::XDS_CLUSTER,
    causes,
    filter::{
        gate::{REFUSE, key},
        matcher::metadata,
    },
    metadata::{SOURCE, TUNNELLED_CALLER},
    proto::{duration, flag, pack},
    stream_notes::STAMP,
};

/// How often an open TCP connection or HTTP stream is reported. Otherwise one that never closes would never be seen.
pub const REPORT_INTERVAL: Duration = Duration::from_secs(5);
/// The tag in that log with a stream's age in milliseconds. The entry's own times are by the proxy's clock.
pub const AGE_TAG: &str = "age";
const DECISION_LOG: &str = "rbacd";
/// The tag of a TCP entry that tells an authorizer's refusal from its failure.
pub const DETAILS_TAG: &str = "details";

/// An entry about a tunnelled connection has no TLS and no direct address, so these tell of the tunnel.
pub const CALLER_TAG: &str = "caller";
pub const SOURCE_TAG: &str = "source";
/// The name of the filter chain, which starts with its ports.
pub const CHAIN_TAG: &str = "chain";

pub fn logs(layout: &Layout, transport: Transport, via: Via) -> Vec<AccessLog> {
    let streams = (transport == Transport::Http).then(|| open_streams(via));
    let subject = if transport == Transport::Http { Subject::Request } else { Subject::Connection };
    let file = file_log::log(&layout.mesh, subject, via, only(has_ended()));
    [decisions(layout, transport, via)].into_iter().chain(streams).chain(file).collect()
}

/// For connections that are refused before any filter. They are the same for every port and mode, since a change would
/// drain the whole listener.
pub fn of_listener(layout: &Layout) -> Vec<AccessLog> {
    if layout.cert_dir.is_none() {
        return Vec::new();
    }
    let failure = "connection.transport_failure_reason";
    let failures =
        Vec::from_iter(causes::OF_HANDSHAKES.iter().map(|(part, _)| format!("{failure}.contains('{part}')")));
    let has_failed = expression(&format!("has({failure})&&({})", failures.join("||")));
    let has_no_chain = When::ResponseFlagFilter(ResponseFlagFilter { flags: vec!["NR".to_owned()] });
    let is_refused = When::OrFilter(OrFilter { filters: vec![only(has_no_chain), only(has_failed)] });
    let file = file_log::log(&layout.mesh, Subject::Handshake, Via::Socket, only(is_refused.clone()));
    [to_rbacd(DECISION_LOG, Vec::new(), Transport::Tcp, is_refused)].into_iter().chain(file).collect()
}

pub fn http_options() -> Option<HcmAccessLogOptions> {
    Some(HcmAccessLogOptions { access_log_flush_interval: duration(REPORT_INTERVAL), ..Default::default() })
}

pub fn tcp_options() -> Option<TcpAccessLogOptions> {
    Some(TcpAccessLogOptions { access_log_flush_interval: duration(REPORT_INTERVAL), ..Default::default() })
}

/// The same on every port, so that each of Envoy's workers needs one stream for HTTP and one for TCP.
fn to_rbacd(log_name: &str, custom_tags: Vec<CustomTag>, transport: Transport, when: When) -> AccessLog {
    let target = TargetSpecifier::EnvoyGrpc(EnvoyGrpc { cluster_name: XDS_CLUSTER.to_owned(), ..Default::default() });
    let gate_findings = key::LOGGED.into_iter().filter(|_| transport == Transport::Tcp);
    let common_config = Some(CommonGrpcAccessLogConfig {
        filter_state_objects_to_log: gate_findings.map(str::to_owned).collect(),
        log_name: log_name.to_owned(),
        custom_tags,
        grpc_service: Some(GrpcService { target_specifier: Some(target), ..Default::default() }),
        transport_api_version: ApiVersion::V3.into(),
        ..Default::default()
    });
    let (name, config) = match transport {
        Transport::Http => {
            // The entry's own field knows only the common methods.
            let additional_request_headers_to_log = vec![":method".to_owned()];
            let log =
                HttpGrpcAccessLogConfig { common_config, additional_request_headers_to_log, ..Default::default() };
            ("envoy.access_loggers.http_grpc", pack(&log))
        }
        Transport::Tcp => ("envoy.access_loggers.tcp_grpc", pack(&TcpGrpcAccessLogConfig { common_config })),
    };
    AccessLog { name: name.to_owned(), config_type: Some(ConfigType::TypedConfig(config)), filter: Some(only(when)) }
}

/// A log of its own has its own buffer and gRPC stream, so no flood of decisions can hide an open stream.
fn open_streams(via: Via) -> AccessLog {
    let periodic = LogTypeFilter { types: vec![AccessLogType::DownstreamPeriodic.into()], exclude: false };
    let tags = [tag(AGE_TAG, "%DURATION%")].into_iter().chain(of_tunnel(via)).collect();
    to_rbacd(STREAM_LOG, tags, Transport::Http, When::LogTypeFilter(periodic))
}

fn of_tunnel(via: Via) -> Vec<CustomTag> {
    match via {
        Via::Socket => Vec::new(),
        Via::Tunnel => vec![
            tag(CALLER_TAG, TUNNELLED_CALLER),
            tag(SOURCE_TAG, &format!("%FILTER_STATE({SOURCE}:FIELD:ip)%")),
            tag(CHAIN_TAG, "%FILTER_CHAIN_NAME%"),
        ],
    }
}

fn tag(name: &str, format: &str) -> CustomTag {
    CustomTag { tag: name.to_owned(), r#type: Some(custom_tag::Type::Value(format.to_owned())) }
}

fn decisions(layout: &Layout, transport: Transport, via: Via) -> AccessLog {
    let may_ask = transport == Transport::Tcp
        && layout.mesh.providers.iter().flat_map(|it| &it.authorizer).any(|it| it.protocol == AuthorizerProtocol::Grpc);
    let reasons = [
        has_metadata("envoy.common", "access_log_hint", MatchPattern::BoolMatch(true)),
        When::ResponseFlagFilter(ResponseFlagFilter { flags: vec!["UAEX".to_owned()] }),
        is_refused(transport, may_ask),
    ];
    let has_reason = When::OrFilter(OrFilter { filters: reasons.map(only).into() });
    // Under a dry run every request counts, open or ended, or no match could not be told from no traffic.
    let when = match transport {
        Transport::Http => {
            let is_tried = has_metadata(STAMP.0, STAMP.1, MatchPattern::PresentMatch(true));
            let is_of_interest = When::AndFilter(AndFilter { filters: vec![only(has_reason), only(has_ended())] });
            When::OrFilter(OrFilter { filters: vec![only(is_tried), only(is_of_interest)] })
        }
        // The gate notes a dry run.
        Transport::Tcp => has_reason,
    };
    to_rbacd(
        DECISION_LOG,
        may_ask.then(|| tag(DETAILS_TAG, "%RESPONSE_CODE_DETAILS%")).into_iter().chain(of_tunnel(via)).collect(),
        transport,
        when,
    )
}

fn has_ended() -> When {
    let types = vec![AccessLogType::TcpPeriodic.into(), AccessLogType::DownstreamPeriodic.into()];
    When::LogTypeFilter(LogTypeFilter { types, exclude: true })
}

fn is_refused(transport: Transport, may_ask: bool) -> When {
    if transport == Transport::Tcp {
        let or_failed =
            if may_ask { format!("||upstream.transport_failure_reason=='{FAILURE}'") } else { String::new() };
        // The gate speaks for a caller that never sends.
        return expression(&format!(
            "connection.termination_details.startsWith('rbac_')||filter_state['{}']==b'{REFUSE}'||\
             '{}' in filter_state||upstream.transport_failure_reason=='{REFUSAL}'{or_failed}",
            key::VERDICT,
            key::NOTED,
        ));
    }
    // The status comes first, so that ordinary requests do not pay for the expression.
    let value = Some(RuntimeUInt32 { default_value: 401, ..Default::default() });
    let failed =
        When::StatusCodeFilter(StatusCodeFilter { comparison: Some(ComparisonFilter { op: Op::Ge.into(), value }) });
    let by_a_filter = expression("response.code_details.startsWith('rbac_')||response.code_details.startsWith('jwt_')");
    When::AndFilter(AndFilter { filters: vec![only(failed), only(by_a_filter)] })
}

fn has_metadata(namespace: &str, key: &str, pattern: MatchPattern) -> When {
    let matcher = Some(metadata(namespace, [key], ValueMatcher { match_pattern: Some(pattern) }));
    When::MetadataFilter(MetadataFilter { matcher, match_if_key_not_found: flag(false) })
}

fn expression(text: &str) -> When {
    let config = pack(&ExpressionFilter { expression: text.to_owned(), ..Default::default() });
    When::ExtensionFilter(ExtensionFilter {
        name: "envoy.access_loggers.extension_filters.cel".to_owned(),
        config_type: Some(extension_filter::ConfigType::TypedConfig(config)),
    })
}

fn only(when: When) -> AccessLogFilter {
    AccessLogFilter { filter_specifier: Some(when) }
}
