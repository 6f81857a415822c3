//! The flags that say where policies come from.

use std::path::PathBuf;

use anyhow::Result;
use clap::ArgGroup;
use rbacd_kube::{Cluster, KubeOptions, read_cluster};
use rbacd_policy::Name;
use rbacd_sources::{Loaded, read_files};

/// A command with a further source of its own adds that flag to the group `source`.
#[derive(clap::Args, Clone, Debug)]
#[command(group = ArgGroup::new("source").required(true))]
pub struct Input {
    /// A file, a folder (read recursively) or `-` for standard input; may be repeated
    #[arg(short = 'f', long = "file", value_name = "PATH", group = "source")]
    pub files: Vec<PathBuf>,
    /// Read the cluster of the usual kubeconfig, or of the Pod's own account
    #[arg(long, group = "source")]
    pub kube: bool,
    /// Istio's MeshConfig: bare, or in its ConfigMap, Helm values or an IstioOperator
    #[arg(long, value_name = "FILE")]
    pub mesh_config: Option<PathBuf>,
    /// With --kube and without --mesh-config, the ConfigMap that holds the MeshConfig [default: istio-system/istio, if it exists]
    #[arg(long, value_name = "NS/NAME")]
    pub mesh_config_map: Option<Name>,
    /// Leave out resources whose istio.io/rev label names another revision; "" reads all
    #[arg(long, default_value = "default")]
    pub revision: String,
}

impl Input {
    /// Faults in what was read are diagnostics of the result. A cluster that cannot be read is an error.
    pub async fn load(&self) -> Result<Loaded> {
        if !self.kube {
            return Ok(read_files(&self.files, self.mesh_config.as_deref()));
        }
        Ok(read_cluster(&Cluster::infer().await?, &self.kube_options()).await?)
    }

    pub fn kube_options(&self) -> KubeOptions {
        KubeOptions { mesh_config: self.mesh_config.clone(), mesh_config_map: self.mesh_config_map.clone() }
    }
}
