//! The nftables rules that lead a Pod's TCP traffic through its sidecar.

mod ipv6;

use std::{
    collections::BTreeSet,
    io::{self, Write},
    net::IpAddr,
    num::NonZeroU16,
    process::{Command, Stdio},
};

use anyhow::{Context, Result};
use ipnet::IpNet;
use rbacd_policy::well_known::{
    INBOUND_PORT, OUTBOUND_PORT, PROXY_UID, SIDECAR_SOURCE, SIDECAR_SOURCE_V6, STATUS_PORT,
};

pub use ipv6::has_ipv6;

/// What goes around the sidecar. Rules are printed from these numbers, never from text that a user wrote.
#[derive(Clone, Debug, Default)]
pub struct Exclusions {
    pub inbound_ports: Vec<NonZeroU16>,
    pub outbound_ports: Vec<NonZeroU16>,
    pub outbound_ranges: Vec<IpNet>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot run nft; install nftables")]
    Run(#[from] io::Error),
    #[error("nft refused the rules; it needs NET_ADMIN and a kernel with nf_tables NAT for IPv4 and IPv6: {0}")]
    Refused(String),
    #[error("cannot add {SIDECAR_SOURCE_V6} to interface lo; a Pod with an IPv6 address needs IPv6 there too")]
    Ipv6(#[source] io::Error),
}

/// Reads a CIDR range, or one address.
pub fn parse_range(text: &str) -> Result<IpNet> {
    let range = text.parse::<IpNet>().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
    range.map(|range| range.trunc()).ok().context("not an address range such as 10.0.0.0/8")
}

/// Installs the rules in the current network namespace, replacing earlier ones in a single transaction.
pub fn install(exclusions: &Exclusions) -> Result<(), Error> {
    let mut nft = Command::new("nft").args(["-f", "-"]).stdin(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let written = nft.stdin.take().map(|mut input| input.write_all(ruleset(exclusions).as_bytes()));
    let output = nft.wait_with_output()?;
    if !output.status.success() {
        return Err(Error::Refused(String::from_utf8_lossy(&output.stderr).trim().to_owned()));
    }
    written.transpose()?;
    ipv6::prepare().map_err(Error::Ipv6)
}

/// The input for `nft -f`. One `inet` table covers both address families, so IPv6 cannot stay open on its own.
pub fn ruleset(exclusions: &Exclusions) -> String {
    let open_ports: BTreeSet<u16> =
        exclusions.inbound_ports.iter().map(|port| port.get()).chain([STATUS_PORT]).collect();
    let open_ports = format!("{{ {} }}", Vec::from_iter(open_ports.iter().map(u16::to_string)).join(", "));
    let direct_ports = exclusions.outbound_ports.iter().map(|port| format!("tcp dport {port}"));
    let direct_ranges = exclusions.outbound_ranges.iter().map(|range| match range.trunc() {
        IpNet::V4(range) => format!("ip daddr {range}"),
        IpNet::V6(range) => format!("ip6 daddr {range}"),
    });
    let direct: String = direct_ports.chain(direct_ranges).map(|test| format!("    {test} accept\n")).collect();
    format!(
        r#"add table inet rbacd
delete table inet rbacd
table inet rbacd {{
  chain excluded_outbound {{
{direct}  }}

  chain capture_inbound {{
    type nat hook prerouting priority -100;
    # Left for the kernel or the guard to drop. Redirected, it would reach what listens on the Pod's loopback only.
    ip daddr 127.0.0.0/8 accept
    ip6 daddr {{ ::/96, ::ffff:0:0/96 }} accept
    tcp dport {open_ports} accept
    meta l4proto tcp redirect to :{INBOUND_PORT}
  }}

  chain capture_outbound {{
    type nat hook output priority -100;
    meta l4proto != tcp accept
    ip daddr 127.0.0.0/8 accept
    ip6 daddr {{ ::1, {SIDECAR_SOURCE_V6} }} accept
    # The sidecar would not learn which link is meant.
    oif != lo ip6 daddr fe80::/10 accept
    # What leaves by lo from here on is for the Pod's own address, and meets policy like any other caller.
    oif lo tcp dport {open_ports} accept
    oif lo meta skuid {PROXY_UID} ip saddr {SIDECAR_SOURCE} accept
    oif lo meta skuid {PROXY_UID} ip6 saddr {SIDECAR_SOURCE_V6} accept
    oif lo meta skuid {PROXY_UID} meta l4proto tcp redirect to :{INBOUND_PORT}
    meta skuid {PROXY_UID} accept
    oif != lo jump excluded_outbound
    meta l4proto tcp redirect to :{OUTBOUND_PORT}
  }}

  # Refuses every new connection that capture has not seen to, such as packets that are not tracked.
  chain guard_inbound {{
    type filter hook input priority 0;
    meta l4proto != tcp accept
    tcp flags & (syn | ack) != syn accept
    tcp dport {{ {OUTBOUND_PORT}, {INBOUND_PORT} }} ct status dnat accept
    # Called directly, a listener would forward to itself without end.
    tcp dport {{ {OUTBOUND_PORT}, {INBOUND_PORT} }} reject with tcp reset
    tcp dport {open_ports} accept
    iif lo accept
    meta l4proto tcp reject with tcp reset
  }}
}}
"#
    )
}
