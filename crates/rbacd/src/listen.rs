//! The sockets of the long-running commands.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
};

use anyhow::{Context, Result};
use rustix::io::Errno;
use socket2::SockRef;
use tokio::net::{TcpListener, TcpSocket};

/// A whole fleet reconnects at once. The kernel caps this at `net.core.somaxconn`.
const BACKLOG: u32 = 65_535;

/// `[::]` stands for every address of both families, or of IPv4 where the kernel has no other.
pub fn listen(address: SocketAddr, flag: &str) -> Result<TcpListener> {
    let bound = bind(address).or_else(|error| match Errno::from_io_error(&error) {
        Some(Errno::AFNOSUPPORT) if address.ip() == Ipv6Addr::UNSPECIFIED => {
            bind((Ipv4Addr::UNSPECIFIED, address.port()).into())
        }
        _ => Err(error),
    });
    bound.with_context(|| format!("cannot listen on {address} (set another with {flag})"))
}

fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    if address.is_ipv6() {
        SockRef::from(&socket).set_only_v6(false)?;
    }
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}
