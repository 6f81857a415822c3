//! The flags of `serve` for running as one of several.

use std::net::{IpAddr, SocketAddr};

use anyhow::Result;
use rbacd_kube::Address;
use tokio::net::TcpListener;

use crate::listen::listen;

#[derive(clap::Args)]
#[group(id = "replicas")]
pub struct Args {
    /// Where to serve the status API over TLS, to other replicas, the API server and callers with a Kubernetes token
    #[arg(long, value_name = "ADDR", requires = "certified")]
    tls_http_addr: Option<SocketAddr>,
    /// The address at which other replicas reach the port of --tls-http-addr
    #[arg(long, value_name = "IP", requires = "tls_http_addr")]
    advertise_ip: Option<IpAddr>,
    /// With --kube, a name that no other replica has [default: the host's name and --http-addr]
    #[arg(long, value_name = "NAME", conflicts_with = "files", value_parser = replica_name)]
    replica_name: Option<String>,
}

impl Args {
    pub fn name(&self, http_addr: SocketAddr) -> String {
        self.replica_name.clone().unwrap_or_else(|| {
            let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
            format!("{}/{http_addr}", host.trim().escape_default())
        })
    }

    pub fn bind(&self, http_addr: SocketAddr) -> Result<(Address, Option<TcpListener>)> {
        let Some(tls_http_addr) = self.tls_http_addr else { return Ok((Address::Plaintext(http_addr), None)) };
        let listener = listen(tls_http_addr, "--tls-http-addr")?;
        let port = listener.local_addr()?.port();
        let address = self.advertise_ip.map_or(Address::Plaintext(http_addr), |ip| Address::Tls((ip, port).into()));
        Ok((address, Some(listener)))
    }
}

fn replica_name(text: &str) -> Result<String, &'static str> {
    let is_legal = (1..=253).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_graphic());
    is_legal.then(|| text.to_owned()).ok_or("write 1 to 253 ASCII characters without spaces")
}
