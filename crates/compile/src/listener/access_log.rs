//! The access log that the mesh configuration's `accessLogFile` turns on.

use envoy_types::pb::envoy::{
    config::accesslog::v3::{AccessLog, access_log::ConfigType},
    extensions::access_loggers::file::v3::{FileAccessLog, file_access_log::AccessLogFormat},
};
use rbacd_policy::Transport;

use crate::{
    Layout,
    filter::rbac::filter_name,
    proto::{pack, text_format},
};

pub fn logs(layout: &Layout, transport: Transport) -> Vec<AccessLog> {
    let path = layout.mesh.access_log_file.clone();
    if path.is_empty() {
        return Vec::new();
    }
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
    vec![AccessLog {
        name: "envoy.access_loggers.file".to_owned(),
        config_type: Some(ConfigType::TypedConfig(pack(&log))),
        filter: None,
    }]
}
