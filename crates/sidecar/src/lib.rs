//! What turns a Pod into a member of the mesh: the sidecar, the agent that runs its Envoy, the firewall rules that
//! lead traffic through it, and a way for the kubelet's probes around it.

pub mod agent;
pub mod capture;
pub mod inject;
pub mod probes;

use std::net::Ipv4Addr;

/// Runs the agent and Envoy. Its connections are not captured again.
const PROXY_UID: u32 = 1337;
const OUTBOUND_PORT: u16 = 15001;
const INBOUND_PORT: u16 = 15006;
/// The agent's readiness and the forwarded probes. Never captured.
const STATUS_PORT: u16 = 15021;
/// The source address with which the sidecar reaches its own application.
const SIDECAR_SOURCE: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 6);
