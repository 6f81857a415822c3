//! The address from which a sidecar reaches its application over IPv6.

use std::{
    fs,
    io::{self, ErrorKind, Read},
    net::UdpSocket,
};

use rbacd_policy::well_known::SIDECAR_SOURCE_V6;
use socket2::{Domain, Socket, Type};

const AF_INET6: u8 = 10;
const AF_NETLINK: i32 = 16;
const RTM_NEWADDR: u16 = 20;
/// `NLM_F_REQUEST`, `NLM_F_ACK`, `NLM_F_REPLACE` and `NLM_F_CREATE`.
const REQUEST_FLAGS: u16 = 0x1 | 0x4 | 0x100 | 0x400;
const IFA_F_NODAD: u8 = 2;
const IFA_LOCAL: u16 = 2;
/// The same in every network namespace.
const LOOPBACK_INDEX: u32 = 1;

/// Whether capture has prepared this network namespace for IPv6.
pub fn has_ipv6() -> bool {
    UdpSocket::bind((SIDECAR_SOURCE_V6, 0)).is_ok()
}

/// A Pod with only loopback and link-local addresses is left alone, or resolvers would take it to have IPv6.
pub(super) fn prepare() -> io::Result<()> {
    let addresses = match fs::read_to_string("/proc/net/if_inet6") {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        text => text?,
    };
    let is_routable = |line: &str| !matches!(line.split_whitespace().nth(3), Some("10" | "20"));
    if addresses.lines().any(is_routable) { add_source_address() } else { Ok(()) }
}

/// `ip address replace ::6/128 dev lo nodad`, for an image that has no `ip`.
fn add_source_address() -> io::Result<()> {
    let address = [&[AF_INET6, 128, IFA_F_NODAD, 0][..], &LOOPBACK_INDEX.to_ne_bytes()].concat();
    let attribute = [&20u16.to_ne_bytes()[..], &IFA_LOCAL.to_ne_bytes(), &SIDECAR_SOURCE_V6.octets()].concat();
    let header = [&44u32.to_ne_bytes()[..], &RTM_NEWADDR.to_ne_bytes(), &REQUEST_FLAGS.to_ne_bytes(), &[0; 8]].concat();
    let mut kernel = Socket::new(Domain::from(AF_NETLINK), Type::DGRAM, None)?;
    kernel.send(&[header, address, attribute].concat())?;
    // A header, and then zero or a negated errno.
    let mut answer = [0; 20];
    kernel.read_exact(&mut answer)?;
    let [.., a, b, c, d] = answer;
    match i32::from_ne_bytes([a, b, c, d]) {
        0 => Ok(()),
        code => Err(io::Error::from_raw_os_error(-code)),
    }
}
