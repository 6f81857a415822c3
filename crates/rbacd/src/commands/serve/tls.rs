//! The flags of `serve` for the CA.

use std::{net::SocketAddr, num::NonZeroUsize, time::Duration};

use anyhow::Result;
use clap::ArgGroup;
use rbacd_kube::{Address, IstioMode};
use rbacd_runtime::{Tls, TlsAdsOptions};
use tokio::net::TcpListener;

use super::{istio, webhooks};
use crate::{
    commands::{agent::server_name, cert::ttl},
    listen::listen,
    output,
};

#[derive(clap::Args)]
#[group(id = "tls")]
#[command(group = ArgGroup::new("certified").multiple(true))]
pub struct Args {
    /// With --kube, be the mesh's CA, and serve certificates and ADS over TLS here
    #[arg(long, value_name = "ADDR", group = "certified", conflicts_with = "files", requires = "server_names")]
    #[arg(required_if_eq("istio", "move"))]
    tls_xds_addr: Option<SocketAddr>,
    /// A DNS name or IP address for rbacd's own certificate; may be repeated
    #[arg(long = "server-name", value_name = "NAME", value_parser = server_name, requires = "certified")]
    server_names: Vec<String>,
    /// How long a workload's certificate is valid
    #[arg(long, value_name = "DURATION", default_value = "24h", value_parser = ttl)]
    workload_cert_ttl: Duration,
    /// How many proxies of one ServiceAccount this replica serves at once
    #[arg(long, value_name = "COUNT", default_value = "10000")]
    max_streams_per_identity: NonZeroUsize,
    #[command(flatten)]
    webhooks: webhooks::Args,
    #[command(flatten)]
    istio: istio::Args,
}

impl Args {
    pub fn bind(self, revision: &str, api: Option<TcpListener>, address: Address) -> Result<Option<Tls>> {
        let (mut server_names, istio) = (self.server_names, self.istio.bind()?);
        let (ads, webhooks) = match (self.tls_xds_addr, istio.as_ref().map(|istio| istio.mode)) {
            (None, None) => return Ok(None),
            (None, Some(_)) => (None, None),
            (Some(_), Some(IstioMode::Watch)) => return Err(output::usage("--istio watch serves no --tls-xds-addr")),
            (Some(xds_addr), _) => {
                let ads = listen(xds_addr, "--tls-xds-addr")?;
                let webhooks = self.webhooks.bind(&server_names[0], ads.local_addr()?.port(), revision)?;
                (Some(ads), webhooks)
            }
        };
        if let Address::Tls(advertised) = address {
            server_names.push(advertised.ip().to_string());
        }
        let ads_options = TlsAdsOptions {
            certificate_ttl: self.workload_cert_ttl,
            max_streams_per_identity: self.max_streams_per_identity.get(),
        };
        Ok(Some(Tls { server_names, ads, ads_options, api, webhooks, istio }))
    }
}
