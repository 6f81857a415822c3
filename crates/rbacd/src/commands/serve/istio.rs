//! The flags of `serve` for running beside istiod.

use std::{net::SocketAddr, path::PathBuf};

use anyhow::Result;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use rbacd_envoy::HostPort;
use rbacd_identity::Istiod;
use rbacd_kube::IstioMode;
use rbacd_runtime::Istio;

use crate::{listen::listen, selection::parse_namespace};

#[derive(clap::Args)]
#[group(id = "beside_istio")]
pub struct Args {
    /// With --kube, run beside istiod: only watch its mesh, or also run sidecars under its CA
    #[arg(long, value_name = "MODE", group = "certified", conflicts_with = "files")]
    #[arg(requires_all = ["server_names", "reports_addr", "istio_token_file"])]
    #[arg(value_parser = PossibleValuesParser::new(["watch", "move"]).try_map(|mode| mode.parse::<IstioMode>()))]
    istio: Option<IstioMode>,
    /// Where istiod runs
    #[arg(long, value_name = "NS", default_value = "istio-system", value_parser = parse_namespace)]
    istio_namespace: String,
    /// istiod's revision
    #[arg(long, value_name = "NAME", default_value = "default")]
    istio_revision: String,
    /// The CA of Istio's sidecars, which signs the certificate for --reports-addr
    #[arg(long, value_name = "HOST:PORT", default_value = "istiod.istio-system.svc:15012")]
    istio_ca_addr: HostPort,
    /// A ServiceAccount token for that CA, with the audience istio-ca
    #[arg(long, value_name = "FILE", requires = "istio")]
    istio_token_file: Option<PathBuf>,
    /// Where Istio's sidecars send their access logs, over mTLS
    #[arg(long, value_name = "ADDR", requires = "istio")]
    reports_addr: Option<SocketAddr>,
}

impl Args {
    pub fn bind(self) -> Result<Option<Istio>> {
        let Self { istio: Some(mode), istio_token_file: Some(token_file), reports_addr: Some(address), .. } = self
        else {
            return Ok(None);
        };
        let ca = Istiod { address: self.istio_ca_addr.to_string(), server_name: self.istio_ca_addr.host, token_file };
        let reports = listen(address, "--reports-addr")?;
        Ok(Some(Istio { mode, namespace: self.istio_namespace, revision: self.istio_revision, ca, reports }))
    }
}
