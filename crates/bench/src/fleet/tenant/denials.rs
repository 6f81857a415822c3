//! A sidecar that reports a flood of refused requests, no two alike.

use std::time::Duration;

use anyhow::{Result, bail};
use envoy_types::pb::envoy::{
    config::core::v3::{Address, SocketAddress, address, socket_address::PortSpecifier},
    data::accesslog::v3::{AccessLogCommon, HttpAccessLogEntry, HttpRequestProperties, HttpResponseProperties},
    service::accesslog::v3::{
        StreamAccessLogsMessage,
        access_log_service_client::AccessLogServiceClient,
        stream_access_logs_message::{HttpAccessLogEntries, Identifier, LogEntries},
    },
};
use futures::{StreamExt, stream};
use tokio::time::sleep;
use tonic::transport::Channel;

use crate::fleet::{sidecar::node, world::Pod};

const BATCH: u32 = 100;
const PAUSE: Duration = Duration::from_millis(100);

/// It ends only with an error.
pub async fn flood(channel: Channel, pod: Pod) -> Result<()> {
    let messages = stream::iter(0..u32::MAX / BATCH).then(move |batch| async move {
        sleep(PAUSE).await;
        let log_entry = (batch * BATCH..(batch + 1) * BATCH).map(denial).collect();
        StreamAccessLogsMessage {
            identifier: (batch == 0).then(|| Identifier { node: Some(node(pod)), log_name: "rbacd".to_owned() }),
            log_entries: Some(LogEntries::HttpLogs(HttpAccessLogEntries { log_entry })),
        }
    });
    AccessLogServiceClient::new(channel).stream_access_logs(messages).await?;
    bail!("rbacd closed the access log of {}", pod.name())
}

fn denial(number: u32) -> HttpAccessLogEntry {
    let common = AccessLogCommon {
        downstream_local_address: socket("10.0.0.1".to_owned(), 8080),
        downstream_direct_remote_address: socket(format!("10.1.{}.{}", number / 256 % 256, number % 256), 40_000),
        ..Default::default()
    };
    let request_headers = [(":method".to_owned(), "GET".to_owned())].into();
    let response_code_details = "rbac_access_denied_matched_policy[none]".to_owned();
    HttpAccessLogEntry {
        common_properties: Some(common),
        request: Some(HttpRequestProperties { path: format!("/page-{number}"), request_headers, ..Default::default() }),
        response: Some(HttpResponseProperties { response_code_details, ..Default::default() }),
        ..Default::default()
    }
}

fn socket(address: String, port: u32) -> Option<Address> {
    let socket = SocketAddress { address, port_specifier: Some(PortSpecifier::PortValue(port)), ..Default::default() };
    Some(Address { address: Some(address::Address::SocketAddress(socket)) })
}
