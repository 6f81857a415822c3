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
            file::v3::{FileAccessLog, file_access_log::AccessLogFormat},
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
use rbacd_policy::Transport;

use super::checkpoint::REFUSAL;
use crate::{
    Layout,
    bootstrap::XDS_CLUSTER,
    filter::{
        gate::{REFUSE, key},
        matcher::metadata,
        rbac::filter_name,
    },
    proto::{duration, flag, pack, text_format},
    stream_notes::STAMP,
};

/// How often an open TCP connection or HTTP stream is reported. Otherwise one that never closes would never be seen.
pub const REPORT_INTERVAL: Duration = Duration::from_secs(5);
/// The tag in that log with a stream's age in milliseconds. The entry's own times are by the proxy's clock.
pub const AGE_TAG: &str = "age";

pub fn logs(layout: &Layout, transport: Transport) -> Vec<AccessLog> {
    let streams = (transport == Transport::Http).then(open_streams);
    [decisions(transport)].into_iter().chain(streams).chain(file(layout, transport)).collect()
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
fn open_streams() -> AccessLog {
    let periodic = LogTypeFilter { types: vec![AccessLogType::DownstreamPeriodic.into()], exclude: false };
    let age = CustomTag { tag: AGE_TAG.to_owned(), r#type: Some(custom_tag::Type::Value("%DURATION%".to_owned())) };
    to_rbacd(STREAM_LOG, vec![age], Transport::Http, When::LogTypeFilter(periodic))
}

fn decisions(transport: Transport) -> AccessLog {
    let reasons = [
        has_metadata("envoy.common", "access_log_hint", MatchPattern::BoolMatch(true)),
        When::ResponseFlagFilter(ResponseFlagFilter { flags: vec!["UAEX".to_owned()] }),
        is_refused(transport),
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
    to_rbacd("rbacd", Vec::new(), transport, when)
}

fn has_ended() -> When {
    let types = vec![AccessLogType::TcpPeriodic.into(), AccessLogType::DownstreamPeriodic.into()];
    When::LogTypeFilter(LogTypeFilter { types, exclude: true })
}

fn is_refused(transport: Transport) -> When {
    if transport == Transport::Tcp {
        // The gate speaks for a caller that never sends.
        return expression(&format!(
            "connection.termination_details.startsWith('rbac_')||filter_state['{}']==b'{REFUSE}'||\
             '{}' in filter_state||upstream.transport_failure_reason=='{REFUSAL}'",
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

fn file(layout: &Layout, transport: Transport) -> Option<AccessLog> {
    let path = Some(layout.mesh.access_log_file.clone()).filter(|path| !path.is_empty())?;
    let request = match transport {
        Transport::Http => {
            "method=%REQ(:METHOD)% path=%PATH(NQ:PATH)% status=%RESPONSE_CODE% details=%RESPONSE_CODE_DETAILS%"
        }
        Transport::Tcp => "details=%CONNECTION_TERMINATION_DETAILS%",
    };
    let dry_run = |action: &str, key: &str| {
        format!("%DYNAMIC_METADATA({}:istio_dry_run_{action}_shadow_{key})%", filter_name(transport))
    };
    let line = format!(
        "%START_TIME% caller=%DOWNSTREAM_PEER_URI_SAN% source=%DOWNSTREAM_DIRECT_REMOTE_ADDRESS% \
         destination=%DOWNSTREAM_LOCAL_ADDRESS% {request} dry_run_deny={} dry_run_allow={}\n",
        dry_run("deny", "effective_policy_id"),
        dry_run("allow", "engine_result"),
    );
    let log = FileAccessLog { path, access_log_format: Some(AccessLogFormat::LogFormat(text_format(&line))) };
    Some(AccessLog {
        name: "envoy.access_loggers.file".to_owned(),
        config_type: Some(ConfigType::TypedConfig(pack(&log))),
        filter: Some(only(has_ended())),
    })
}
