//! Where RBAC filters leave their results for later filters and for access logs.

use rbacd_policy::Transport;

/// Of the filter that tries the ALLOW rules as from the peer's own address.
pub const PEER_PREFIX: &str = "peer_";

/// Also the namespace of the metadata that every RBAC filter writes, whatever its name.
pub fn filter_name(transport: Transport) -> &'static str {
    match transport {
        Transport::Http => "envoy.filters.http.rbac",
        Transport::Tcp => "envoy.filters.network.rbac",
    }
}
