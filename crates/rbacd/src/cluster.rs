//! The flags that choose a cluster, as kubectl's do.

use std::{ffi::OsStr, path::PathBuf};

use anyhow::{Error, Result};
use clap::builder::ArgPredicate;
use rbacd_api::{Client, routes::READY};
use rbacd_kube::{Cluster, ReadError};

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

    /// The cluster's rbacd, for someone whose reading of the cluster ended in `error` for want of permission.
    /// `has_own_settings` tells of flags that rbacd's answer would ignore.
    pub async fn rbacd_after(&self, error: Error, has_own_settings: bool) -> Result<Client> {
        if !error.downcast_ref().is_some_and(ReadError::is_forbidden) {
            return Err(error);
        }
        if has_own_settings {
            let flags = "--mesh-config, --mesh-config-map, --revision, --verdicts and --budget";
            return Err(error.context(format!("rbacd can answer for your namespaces, but only without {flags}")));
        }
        let client = Client::in_cluster(self.open().await?, None).await;
        match client.text(READY).await {
            Ok(_) => Ok(client),
            Err(fault) => Err(fault.context(format!("{error}, and rbacd cannot answer for your namespaces"))),
        }
    }

    pub fn for_kubectl(&self) -> impl Iterator<Item = &OsStr> {
        let context = self.context.iter().flat_map(|name| [OsStr::new("--context"), name.as_ref()]);
        context.chain(self.kubeconfig.iter().flat_map(|file| [OsStr::new("--kubeconfig"), file.as_ref()]))
    }

    pub async fn namespace(&self) -> Result<String> {
        Ok(self.open().await?.default_namespace().to_owned())
    }
}
