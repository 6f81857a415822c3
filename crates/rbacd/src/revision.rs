//! The flag `--revision`, and reading a cluster as its rbacd does.

use std::{ops::Deref, sync::OnceLock};

use anyhow::Result;
use rbacd_kube::{Cluster, Installation, KubeOptions};
use rbacd_policy::well_known::DEFAULT_REVISION;

#[derive(clap::Args, Clone, Debug)]
pub struct Revision {
    /// Leave out resources whose istio.io/rev label names another revision; "" reads all [default: that of the cluster's rbacd, or default]
    #[arg(long)]
    revision: Option<String>,
    #[arg(skip)]
    installed: OnceLock<String>,
}

impl Revision {
    pub fn is_given(&self) -> bool {
        self.revision.is_some()
    }

    /// Takes the revision and the MeshConfig from the installation, unless flags name them. With others, rbacd's
    /// sidecars would pass for Istio's, and another namespace for the root.
    pub async fn follow_installation(&self, cluster: &Cluster, options: KubeOptions) -> Result<KubeOptions> {
        let Installation { revision, mesh_config_map, .. } = Installation::read(cluster.clone()).await?;
        if let Some(revision) = revision {
            self.installed.get_or_init(|| revision);
        }
        Ok(KubeOptions { mesh_config_map: options.mesh_config_map.or(mesh_config_map), ..options })
    }
}

impl Deref for Revision {
    type Target = str;

    fn deref(&self) -> &str {
        self.revision.as_ref().or(self.installed.get()).map_or(DEFAULT_REVISION, String::as_str)
    }
}
