//! The flags that say where policies come from.

use std::path::PathBuf;

use anyhow::{Error, Result};
use clap::ArgGroup;
use rbacd_api::Client;
use rbacd_kube::{KubeOptions, read_cluster};
use rbacd_policy::Name;
use rbacd_sources::{Exclude, Files, Loaded};

use crate::{
    cluster::{ClusterFlags, IMPLIES_KUBE},
    diagnostics::{self, Reported},
    revision::Revision,
    selection::parse_namespace,
};

/// The flags of every command that reads manifests.
#[derive(clap::Args, Clone, Debug)]
pub struct ManifestFlags {
    /// The namespace of manifests and workloads that name none [default: default; with --kube, the context's]
    #[arg(short, long, value_name = "NS", value_parser = parse_namespace)]
    pub namespace: Option<String>,
    /// Leave a name or path out of folders, such as charts or 'ci/**/*.json'; may be repeated
    #[arg(long, value_name = "GLOB")]
    exclude: Vec<Exclude>,
}

impl ManifestFlags {
    pub fn files(&self, paths: &[PathBuf], mesh_config: Option<&PathBuf>) -> Files {
        let Self { namespace, exclude } = self.clone();
        Files { paths: paths.to_vec(), mesh_config: mesh_config.cloned(), namespace, exclude }
    }
}

/// A command with a further source of its own adds that flag to the group `source`, in conflict with the others.
#[derive(clap::Args, Clone, Debug)]
#[command(group = ArgGroup::new("source").required(true).multiple(true).args(["context", "kubeconfig"]))]
pub struct Input {
    /// A file, a folder (read recursively, or rendered if it has a kustomization) or `-` for standard input; may be repeated
    #[arg(short = 'f', long = "file", value_name = "PATH", group = "source")]
    #[arg(conflicts_with_all = ["kube", "context", "kubeconfig"])]
    pub files: Vec<PathBuf>,
    #[command(flatten)]
    pub manifests: ManifestFlags,
    /// Read the cluster of the usual kubeconfig, or of the Pod's own account
    #[arg(long, group = "source", default_value_ifs = IMPLIES_KUBE)]
    pub kube: bool,
    #[command(flatten)]
    pub cluster: ClusterFlags,
    /// Istio's MeshConfig: bare, or in its ConfigMap, Helm values, an IstioOperator or a rendered installation
    #[arg(long, value_name = "FILE")]
    pub mesh_config: Option<PathBuf>,
    /// With --kube and without --mesh-config, the ConfigMap that holds the MeshConfig [default: that of the cluster's rbacd, or istio-system/istio]
    #[arg(long, value_name = "NS/NAME")]
    pub mesh_config_map: Option<Name>,
    #[command(flatten)]
    pub revision: Revision,
}

impl Input {
    /// Faults in what was read are diagnostics of the result. A cluster that cannot be read is an error.
    pub async fn read(&self) -> Result<Loaded> {
        if self.kube {
            let cluster = self.cluster.open().await?;
            let options = self.revision.follow_installation(&cluster, self.kube_options()).await?;
            return Ok(read_cluster(&cluster, &options).await?);
        }
        let mut loaded = self.files().read();
        let first = self.files.first().filter(|path| path.is_file() || path.is_dir());
        loaded.refuse_if_empty(first.map(|path| path.to_string_lossy().into()));
        Ok(loaded)
    }

    /// `read`, for a command that answers a question. It ends on input that is empty or unrendered.
    pub async fn load(&self) -> Result<Loaded> {
        let loaded = self.read().await?;
        if loaded.is_unusable() {
            diagnostics::report(&loaded);
            return Err(Reported.into());
        }
        Ok(loaded)
    }

    /// See `ClusterFlags::rbacd_after`.
    pub async fn rbacd_after(&self, error: Error, has_own_settings: bool) -> Result<Client> {
        let has_own_mesh = self.mesh_config.is_some() || self.mesh_config_map.is_some() || self.revision.is_given();
        self.cluster.rbacd_after(error, has_own_settings || has_own_mesh).await
    }

    /// That of a workload that names none.
    pub async fn namespace(&self) -> Result<String> {
        match &self.manifests.namespace {
            Some(given) => Ok(given.clone()),
            None if self.kube => self.cluster.namespace().await,
            None => Ok("default".to_owned()),
        }
    }

    pub fn files(&self) -> Files {
        self.manifests.files(&self.files, self.mesh_config.as_ref())
    }

    pub fn kube_options(&self) -> KubeOptions {
        KubeOptions {
            mesh_config: self.mesh_config.clone(),
            mesh_config_map: self.mesh_config_map.clone(),
            ambient: false,
        }
    }
}
