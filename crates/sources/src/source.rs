//! The one handle to either kind of live source.

use std::{path::PathBuf, sync::Arc};

use rbacd_policy::Diagnostic;
use tokio_util::sync::CancellationToken;

use crate::{KubeOptions, Sink, SourceHealth, Statuses, cluster::ClusterWatch, files::FileWatch};

/// A source that keeps its sink up to date until it is stopped.
#[derive(Clone)]
pub struct Source(Arc<Watch>);

enum Watch {
    Files(FileWatch),
    Cluster(ClusterWatch),
}

impl Source {
    /// Fails if the first read has errors. Otherwise the sink has had the complete load when this returns.
    pub fn watch_files(
        paths: Vec<PathBuf>,
        mesh_config: Option<PathBuf>,
        sink: Sink,
        stop: CancellationToken,
    ) -> Result<Self, Vec<Diagnostic>> {
        Ok(Self(Arc::new(Watch::Files(FileWatch::start(paths, mesh_config, sink, stop)?))))
    }

    /// Returns at once and retries without end, on the current Tokio runtime. The sink's first call is the complete
    /// load. Fails only for a faulty mesh configuration file.
    pub fn watch_kube(
        client: kube::Client,
        options: KubeOptions,
        sink: Sink,
        stop: CancellationToken,
    ) -> Result<Self, Vec<Diagnostic>> {
        Ok(Self(Arc::new(Watch::Cluster(ClusterWatch::start(client, options, sink, stop)?))))
    }

    pub fn health(&self) -> SourceHealth {
        match &*self.0 {
            Watch::Files(files) => files.health(),
            Watch::Cluster(cluster) => cluster.health(),
        }
    }

    /// `None` for files.
    pub fn statuses(&self) -> Option<Arc<Statuses>> {
        match &*self.0 {
            Watch::Files(_) => None,
            Watch::Cluster(cluster) => Some(cluster.statuses.clone()),
        }
    }

    /// Returns once everything written to the source before this call has gone through the sink, or with the reason
    /// why it has not. No `namespaces` means all.
    pub async fn catch_up(&self, namespaces: &[String]) -> Result<(), String> {
        match &*self.0 {
            Watch::Files(files) => files.catch_up().await,
            Watch::Cluster(cluster) => cluster.catch_up(namespaces).await,
        }
    }
}
