use std::{path::PathBuf, process::ExitCode, time::Duration};

use anyhow::{Result, ensure};
use rbacd_identity::{LabCa, SpiffeId};

use crate::output::{self, usage};

/// Renewal starts at 40% of the life, and the agent looks at the clock once a second.
const SHORTEST_TTL: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Args {
    /// The ServiceAccount to certify. Without it, only the root is made
    #[arg(value_name = "NS/SA", requires = "cert_dir")]
    account: Option<String>,
    /// Where to write cert-chain.pem, key.pem and root-cert.pem, replacing earlier ones
    #[arg(long, value_name = "DIR", requires = "account")]
    cert_dir: Option<PathBuf>,
    /// The CA's folder. A root is made there if it is missing or empty
    #[arg(long, value_name = "DIR")]
    ca_dir: PathBuf,
    /// The first part of the identity
    #[arg(long, value_name = "DOMAIN", default_value = "cluster.local")]
    trust_domain: String,
    /// How long the certificate is valid
    #[arg(long, value_name = "DURATION", default_value = "30d", value_parser = ttl)]
    ttl: Duration,
}

pub fn ttl(text: &str) -> Result<Duration> {
    let ttl = humantime::parse_duration(text)?;
    ensure!(ttl >= SHORTEST_TTL, "a certificate lives for at least {SHORTEST_TTL:?}");
    Ok(ttl)
}

pub fn run(args: Args) -> Result<ExitCode> {
    let account = args.account.as_deref().unwrap_or("default/default");
    let (namespace, name) =
        account.split_once('/').ok_or_else(|| usage(format!("{account:?} is not NS/SA, such as shop/orders")))?;
    let id = SpiffeId::new(&args.trust_domain, namespace, name).map_err(usage)?;

    let ca = LabCa::open(&args.ca_dir, &args.trust_domain)?;
    let ca_dir = output::escape(&args.ca_dir.display().to_string());
    output::note(format_args!("{} in {ca_dir}\n", if ca.is_new() { "made a root" } else { "using the CA" }));
    if let Some(cert_dir) = &args.cert_dir {
        let expiry = ca.issue(&id, args.ttl, cert_dir)?;
        output::print(format_args!("{id} is valid until {}\n", humantime::format_rfc3339_seconds(expiry)))?;
    }
    Ok(ExitCode::SUCCESS)
}
