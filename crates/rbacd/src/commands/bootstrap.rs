use std::{
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    process::ExitCode,
};

use anyhow::{Context, Result, bail};
use rbacd_envoy::{Bootstrap, Exposure, HostPort, NodeDescription, Role, XdsProtocol};
use rbacd_policy::{Name, WorkloadRef};

use crate::output;

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// The workload that the proxy protects
    #[arg(long, value_name = "NS/[KIND/]NAME", value_parser = parse_workload)]
    workload: Name,
    /// Where rbacd serves ADS
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:15010")]
    xds_addr: HostPort,
    /// Where Envoy serves its admin interface
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:15000")]
    admin_addr: SocketAddr,
    /// Listen on ADDR:PORT for a port of the workload; may be repeated. Without it, add your own listeners
    #[arg(long, value_name = "ADDR:PORT=WORKLOAD_PORT")]
    listen: Vec<Exposure>,
    /// Run as the waypoint whose Pod the workload is, with port 15008 of this address
    #[arg(long, value_name = "IP", conflicts_with_all = ["listen", "app_host", "labels"], requires = "cert_dir")]
    waypoint: Option<IpAddr>,
    /// Where the application runs
    #[arg(long, value_name = "HOST", default_value = "127.0.0.1")]
    app_host: String,
    /// A folder with cert-chain.pem, key.pem and root-cert.pem; without it the proxy is plaintext only
    #[arg(long, value_name = "DIR")]
    cert_dir: Option<PathBuf>,
    /// A label of a workload that rbacd's files do not have; may be repeated
    #[arg(long = "label", value_name = "KEY=VALUE", value_parser = parse_label)]
    labels: Vec<(String, String)>,
    /// With --label, how many proxies in front may be believed about the client's address
    #[arg(long, value_name = "N", requires = "labels")]
    trusted_hops: Option<u32>,
    /// The proxy's name in status [default: the workload and the admin address]
    #[arg(long)]
    id: Option<String>,
    /// The variant of ADS
    #[arg(long, value_enum, default_value_t = Variant::Delta)]
    xds_protocol: Variant,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Variant {
    Delta,
    /// State of the world
    Sotw,
}

pub fn run(args: Args) -> Result<ExitCode> {
    output::print_json(&args.build()?.to_json())?;
    Ok(ExitCode::SUCCESS)
}

impl Args {
    pub fn build(self) -> Result<Bootstrap> {
        let role = match self.waypoint {
            Some(address) => Role::Waypoint { address },
            None if self.listen.is_empty() => Role::OwnListeners,
            None => Role::Standalone { listen: self.listen, app_host: self.app_host },
        };
        // Envoy may be started from another folder.
        let cert_dir = self.cert_dir.map(std::path::absolute).transpose().context("--cert-dir is not a usable path")?;
        let node = NodeDescription {
            cert_dir: cert_dir.map(|folder| folder.display().to_string()),
            labels: (!self.labels.is_empty()).then(|| self.labels.into_iter().collect()),
            trusted_hops: self.trusted_hops,
            ..NodeDescription::new(self.workload, role)
        };
        node.check().map_err(output::usage)?;
        let mut bootstrap = Bootstrap::new(node, self.xds_addr, self.admin_addr);
        bootstrap.id = self.id.unwrap_or(bootstrap.id);
        bootstrap.protocol = match self.xds_protocol {
            Variant::Delta => XdsProtocol::Delta,
            Variant::Sotw => XdsProtocol::StateOfTheWorld,
        };
        Ok(bootstrap)
    }
}

/// Nobody is asked, so the first part is always the namespace.
fn parse_workload(text: &str) -> Result<Name> {
    text.parse::<WorkloadRef>()?.literal().context("write it with its namespace, such as shop/orders")
}

/// A label that Kubernetes would refuse, such as `a=b,c=d`, would match no selector and so escape its policies.
fn parse_label(text: &str) -> Result<(String, String)> {
    let is_plain = |part: &str, extra: &str| part.chars().all(|c| c.is_ascii_alphanumeric() || extra.contains(c));
    match text.split_once('=') {
        Some((key, value)) if !key.is_empty() && is_plain(key, "-_./") && is_plain(value, "-_.") => {
            Ok((key.into(), value.into()))
        }
        _ => bail!("write one label, such as app=payments, and repeat --label for more"),
    }
}
