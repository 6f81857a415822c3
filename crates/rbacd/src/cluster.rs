//! The flags that choose a cluster, as kubectl's do.

use std::path::PathBuf;

use anyhow::Result;
use clap::builder::ArgPredicate;
use rbacd_kube::Cluster;

/// For a command's `--kube`. Otherwise naming a cluster could get the answer of another source.
pub const IMPLIES_KUBE: [(&str, ArgPredicate, &str); 2] =
    [("context", ArgPredicate::IsPresent, "true"), ("kubeconfig", ArgPredicate::IsPresent, "true")];

#[derive(clap::Args, Clone, Debug)]
pub struct ClusterFlags {
    /// The kubeconfig's context to use; implies --kube [default: the current one]
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
    /// The kubeconfig to use; implies --kube [default: $KUBECONFIG, or ~/.kube/config]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
}

impl ClusterFlags {
    pub async fn open(&self) -> Result<Cluster> {
        Ok(Cluster::choose(self.kubeconfig.as_deref(), self.context.clone()).await?)
    }

    pub async fn namespace(&self) -> Result<String> {
        Ok(self.open().await?.default_namespace().to_owned())
    }
}
