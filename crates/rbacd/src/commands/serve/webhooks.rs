//! The flags of `serve` for the admission webhooks.

use std::net::SocketAddr;

use anyhow::Result;
use rbacd_sidecar::inject::{Injector, Resources};
use tokio::net::TcpListener;

use crate::listen::listen;

#[derive(clap::Args)]
#[group(id = "webhooks")]
pub struct Args {
    /// Where to serve the webhooks that validate policies and inject sidecars, which call the first --server-name
    #[arg(long, value_name = "ADDR", requires_all = ["tls_xds_addr", "sidecar_image"])]
    webhook_addr: Option<SocketAddr>,
    /// The image of the injected containers, with rbacd, envoy and nft on its PATH
    #[arg(long, value_name = "IMAGE", requires = "webhook_addr")]
    sidecar_image: Option<String>,
    /// When the kubelet pulls that image
    #[arg(long, value_name = "POLICY", default_value = "IfNotPresent", value_parser = ["Always", "IfNotPresent", "Never"])]
    sidecar_image_pull_policy: String,
    /// A Secret for pulling that image, in each injected namespace; may be repeated
    #[arg(long, value_name = "NAME")]
    sidecar_image_pull_secret: Vec<String>,
    /// The CPU that a sidecar requests
    #[arg(long, value_name = "QUANTITY", default_value = "50m")]
    sidecar_cpu_request: String,
    /// The memory that a sidecar requests
    #[arg(long, value_name = "QUANTITY", default_value = "64Mi")]
    sidecar_memory_request: String,
    /// The most CPU that a sidecar may use
    #[arg(long, value_name = "QUANTITY", default_value = "2")]
    sidecar_cpu_limit: String,
    /// The most memory that a sidecar may use
    #[arg(long, value_name = "QUANTITY", default_value = "1Gi")]
    sidecar_memory_limit: String,
}

impl Args {
    /// Injected sidecars will reach rbacd as `server_name` on `xds_port`.
    pub fn bind(self, server_name: &str, xds_port: u16, revision: &str) -> Result<Option<(TcpListener, Injector)>> {
        let (Some(address), Some(image)) = (self.webhook_addr, self.sidecar_image) else { return Ok(None) };
        let injector = Injector {
            image,
            image_pull_policy: self.sidecar_image_pull_policy,
            image_pull_secrets: self.sidecar_image_pull_secret,
            server_name: server_name.to_owned(),
            xds_port,
            revision: revision.to_owned(),
            resources: Resources {
                cpu_request: self.sidecar_cpu_request,
                memory_request: self.sidecar_memory_request,
                cpu_limit: self.sidecar_cpu_limit,
                memory_limit: self.sidecar_memory_limit,
            },
        };
        Ok(Some((listen(address, "--webhook-addr")?, injector)))
    }
}
