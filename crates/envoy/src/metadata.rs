//! Where filters leave their results for later filters and for access logs.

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

/// The filter state of a connection that has come out of a tunnel: the URI in the tunnel's certificate, where the tunnel
/// comes from, and the address that it is for. The `original_dst` listener filter reads the last two.
pub const CALLER: &str = "rbacd.caller";
pub const SOURCE: &str = "envoy.filters.listener.original_dst.remote_ip";
pub const DESTINATION: &str = "envoy.filters.listener.original_dst.local_ip";
/// `CALLER` as a format string.
pub const TUNNELLED_CALLER: &str = "%FILTER_STATE(rbacd.caller:PLAIN)%";

/// How `ext_authz` reaches its authorizer from a tunnel.
pub mod informer {
    /// Of the listener, and of the cluster that leads to it.
    pub const NAME: &str = "rbacd-informer";
    pub const CALLER_HEADER: &str = "x-rbacd-caller";
    pub const AUTHORIZER_HEADER: &str = "x-rbacd-authorizer";
}
