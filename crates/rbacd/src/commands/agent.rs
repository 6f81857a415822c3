use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    path::PathBuf,
    process::ExitCode,
};

use anyhow::{Context, Result};
use clap::ArgGroup;
use rbacd_envoy::{Bootstrap, Exposure, HostPort, NodeDescription, Role, XdsTls};
use rbacd_identity::Enrolment;
use rbacd_policy::{
    Name,
    well_known::{ADMIN_PORT, STATUS_PORT},
};
use rbacd_sidecar::{
    agent::{Agent, WorkDir, drain_inbound},
    capture::has_ipv6,
    probes::Probes,
    scrape::Scrape,
};
use rbacd_sources::install_crypto_provider;
use rustls::pki_types::ServerName;

use crate::{envoy, listen::listen, logging::Logging, output::usage};

const ADMIN_ADDR: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), ADMIN_PORT);
const SIDECAR_STATUS_ADDR: SocketAddr = SocketAddr::new(IpAddr::V6(Ipv6Addr::UNSPECIFIED), STATUS_PORT);

#[derive(clap::Args)]
#[command(group = ArgGroup::new("role").required(true))]
pub struct Args {
    /// The Pod or WorkloadEntry that the proxy protects
    #[arg(long, value_name = "NS/NAME")]
    workload: Name,
    /// Where rbacd serves certificates and ADS over TLS
    #[arg(long, value_name = "HOST:PORT")]
    xds_addr: HostPort,
    /// The name that rbacd's certificate must have [default: the host of --xds-addr]
    #[arg(long, value_name = "NAME", value_parser = server_name)]
    server_name: Option<String>,
    /// A token of the workload's ServiceAccount for the audience `rbacd`
    #[arg(long, value_name = "FILE")]
    token_file: PathBuf,
    /// The trusted roots, as in ConfigMap rbacd-root-cert
    #[arg(long, value_name = "FILE")]
    root_cert: PathBuf,
    /// A folder for the key, the certificate and Envoy's bootstrap
    #[arg(long, value_name = "DIR")]
    work_dir: PathBuf,
    /// Run as a sidecar, behind traffic capture
    #[arg(long, group = "role", requires = "pod_ip")]
    sidecar: bool,
    /// Run as the waypoint whose Pod the workload is, on port 15008
    #[arg(long, group = "role", conflicts_with_all = ["pod_ip", "probes", "scrape", "app_host"])]
    waypoint: bool,
    /// The address of the sidecar's Pod
    #[arg(long, value_name = "IP", conflicts_with = "listen")]
    pod_ip: Option<IpAddr>,
    /// The application's probes, as injection writes them
    #[arg(long, value_name = "JSON", conflicts_with = "listen")]
    probes: Option<Probes>,
    /// Where the application has its metrics, as injection writes it
    #[arg(long, value_name = "JSON", conflicts_with = "listen")]
    scrape: Option<Scrape>,
    /// Listen on ADDR:PORT for a port of the workload; may be repeated
    #[arg(long, value_name = "ADDR:PORT=WORKLOAD_PORT", group = "role")]
    listen: Vec<Exposure>,
    /// With --listen, where the application runs
    #[arg(long, value_name = "HOST", default_value = "127.0.0.1", conflicts_with = "sidecar")]
    app_host: String,
    /// Where to serve GET /ready and /stats/prometheus [default for a sidecar or waypoint: [::]:15021, which includes IPv4]
    #[arg(long, value_name = "ADDR")]
    status_addr: Option<SocketAddr>,
    /// Where Envoy serves its admin interface
    #[arg(long, value_name = "ADDR", default_value_t = ADMIN_ADDR)]
    admin_addr: SocketAddr,
    #[command(flatten)]
    logging: Logging,
    #[command(flatten)]
    envoy: envoy::Options,
}

pub fn server_name(text: &str) -> Result<String> {
    ServerName::try_from(text).ok().context("neither a DNS name nor an IP address")?;
    Ok(text.to_owned())
}

pub async fn run(args: Args) -> Result<ExitCode> {
    args.logging.start();
    install_crypto_provider();
    let stop = envoy::stop_on_signal()?;
    args.into_agent()?.run(stop).await.map(|()| ExitCode::SUCCESS)
}

/// A sidecar's preStop hook.
pub async fn drain() -> Result<ExitCode> {
    drain_inbound(ADMIN_ADDR).await.map(|()| ExitCode::SUCCESS)
}

impl Args {
    fn into_agent(self) -> Result<Agent> {
        let is_in_pod = self.sidecar || self.waypoint;
        let role = match (self.sidecar, self.waypoint) {
            (true, _) => Role::Sidecar,
            (_, true) => Role::Waypoint { address: Ipv4Addr::UNSPECIFIED.into() },
            _ => Role::Standalone { listen: self.listen, app_host: self.app_host },
        };
        let work_dir = WorkDir::claim(&self.work_dir)?;
        let tls = XdsTls {
            server_name: self.server_name.unwrap_or_else(|| self.xds_addr.host.clone()),
            cert_dir: work_dir.cert_dir().display().to_string(),
            secrets_dir: work_dir.path().display().to_string(),
        };
        let node = NodeDescription {
            cert_dir: Some(tls.cert_dir.clone()),
            ipv6: is_in_pod && has_ipv6(),
            ..NodeDescription::new(self.workload, role)
        };
        node.check().map_err(usage)?;
        for (name, secret) in tls.secret_files() {
            work_dir.write(&name, &format!("{secret:#}\n"))?;
        }
        let enrolment = Enrolment {
            address: self.xds_addr.to_string(),
            server_name: tls.server_name.clone(),
            token_file: self.token_file,
            root_cert_file: self.root_cert,
        };
        let bootstrap = Bootstrap { tls: Some(tls), ..Bootstrap::new(node, self.xds_addr, self.admin_addr) };
        let probes = self.probes.zip(self.pod_ip).map(|(probes, pod_ip)| probes.router(pod_ip));
        let scrape = self.scrape.zip(self.pod_ip).map(|(scrape, pod_ip)| scrape.router(pod_ip));
        let status_addr = self.status_addr.or(is_in_pod.then_some(SIDECAR_STATUS_ADDR));
        Ok(Agent {
            enrolment,
            work_dir,
            envoy: self.envoy.launch(bootstrap)?,
            status_listener: status_addr.map(|address| listen(address, "--status-addr")).transpose()?,
            status_routes: probes.transpose()?.unwrap_or_default().merge(scrape.transpose()?.unwrap_or_default()),
        })
    }
}
