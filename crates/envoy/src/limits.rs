//! What ends a silent connection, and how large headers may be.

use std::time::Duration;

use envoy_types::pb::envoy::config::core::v3::{Http2ProtocolOptions, HttpProtocolOptions, TcpKeepalive};
use rbacd_policy::ConnectionSettings;

use crate::proto::{duration, number};

const MAX_HEADER_COUNT: u32 = 1_000;
/// Without keepalive, only this finds a dead caller.
const FALLBACK_IDLE_TIMEOUT: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Limits {
    /// Zero never ends.
    pub tcp_idle_timeout: Duration,
    http_idle_timeout: Duration,
    pub headers_kib: u16,
    listens_with_keepalive: bool,
}

impl Limits {
    pub fn new(stated: ConnectionSettings, listens_with_keepalive: bool) -> Self {
        let idle_timeout = if listens_with_keepalive { Duration::ZERO } else { FALLBACK_IDLE_TIMEOUT };
        Self {
            tcp_idle_timeout: stated.tcp_idle_timeout.unwrap_or(idle_timeout),
            http_idle_timeout: stated.http_idle_timeout.unwrap_or(idle_timeout),
            headers_kib: stated.headers_kib(),
            listens_with_keepalive,
        }
    }

    pub fn listener_keepalive(&self) -> Option<TcpKeepalive> {
        self.listens_with_keepalive.then(keepalive)
    }

    pub fn toward_callers(&self) -> HttpProtocolOptions {
        HttpProtocolOptions {
            idle_timeout: duration(self.http_idle_timeout),
            max_headers_count: number(MAX_HEADER_COUNT),
            ..Default::default()
        }
    }

    pub fn toward_application(&self) -> HttpProtocolOptions {
        HttpProtocolOptions {
            max_response_headers_kb: number(self.headers_kib),
            max_headers_count: number(MAX_HEADER_COUNT),
            ..Default::default()
        }
    }

    /// HTTP/2 also limits each header, to 64 KiB unless told more, and to 256 KiB at most.
    pub fn http2(&self) -> Http2ProtocolOptions {
        let max_header_field_size_kb = number(self.headers_kib.min(256)).filter(|_| self.headers_kib > 64);
        Http2ProtocolOptions { max_header_field_size_kb, ..Default::default() }
    }
}

/// The first probe comes before cloud gateways forget a connection, and a peer has five minutes to answer one.
pub fn keepalive() -> TcpKeepalive {
    TcpKeepalive {
        keepalive_time: number(180_u32),
        keepalive_interval: number(30_u32),
        keepalive_probes: number(10_u32),
    }
}

/// Tunnels share a connection. With Envoy's own windows, two that stall would hold up all others.
pub fn tunnel_options() -> Http2ProtocolOptions {
    Http2ProtocolOptions {
        initial_stream_window_size: number(1_u32 << 20),
        initial_connection_window_size: number(1_u32 << 30),
        ..Default::default()
    }
}
