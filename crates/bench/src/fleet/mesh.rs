//! A seeded cluster, an rbacd, and a connected sidecar for each Pod.

use std::{
    collections::HashMap,
    path::Path,
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{runtime::Handle, sync::oneshot};
use tonic::transport::Identity;

use super::{
    cluster::Cluster,
    concurrently,
    edits::Fleet,
    link::Link,
    replica::Replica,
    sidecar::{Commons, Sidecar},
    world::{App, Pod, Shape},
};

/// For Pods that come and go, signing requests and the API.
const SPARE_FILES: u64 = 2000;

pub struct Mesh {
    pub shape: Shape,
    /// By Pod id.
    pub sidecars: Vec<Sidecar>,
    pub commons: Arc<Commons>,
    pub replica: Replica,
    pub cluster: Cluster,
    /// From the first connection until the last sidecar was configured.
    pub time_to_connect: Duration,
    identities: HashMap<App, Identity>,
    /// The one thread of every tenth sidecar.
    freezable: Handle,
}

/// Dropping it thaws them.
pub struct Frozen {
    _thaw: mpsc::Sender<()>,
}

impl Mesh {
    pub async fn start(binary: &Path, shape: Shape, freezable: &Handle) -> Result<Self> {
        raise_file_limit(shape)?;
        let cluster = Cluster::start(shape).await?;
        eprintln!("starting rbacd");
        let replica = Replica::start(binary, &cluster).await;
        let commons = Arc::new(Commons::new(Link::new(replica.tls_address(), &cluster.trust_bundle().await?)));
        let enrol = async |pod: Pod| Ok((pod.app, commons.link.enrol(pod, &cluster.token(pod).await?).await?.0));
        let identities = concurrently("certificates", shape.pods().step_by(shape.pods_per_app), enrol).await?;
        let mut mesh = Self {
            shape,
            sidecars: Vec::new(),
            commons,
            replica,
            cluster,
            time_to_connect: Duration::ZERO,
            identities: identities.into_iter().collect(),
            freezable: freezable.clone(),
        };
        eprintln!("connecting {} proxies", shape.pod_count());
        let start = Instant::now();
        mesh.sidecars = shape.pods().map(|pod| mesh.start_sidecar(pod)).collect();
        mesh.guard(async {
            for sidecar in &mesh.sidecars {
                sidecar.configured().await?;
            }
            Ok(())
        })
        .await?;
        mesh.time_to_connect = start.elapsed();
        mesh.guard(mesh.replica.await_synced(shape.pod_count())).await?;
        Ok(mesh)
    }

    pub fn start_sidecar(&self, pod: Pod) -> Sidecar {
        let runtime = if is_freezable(pod) { &self.freezable } else { &Handle::current() };
        Sidecar::start(pod, Some(self.identities[&pod.app].clone()), self.commons.clone(), runtime)
    }

    pub async fn guard<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.commons.guard(work).await.inspect_err(|_| self.replica.show_end_of_log())
    }

    pub fn fleet(&self) -> Fleet<'_> {
        Fleet { shape: self.shape, cluster: &self.cluster, commons: &self.commons, sidecars: &self.sidecars }
    }

    /// Blocks the thread of every tenth sidecar, so that not even its socket is read.
    pub async fn freeze(&self) -> Result<Frozen> {
        let ((thaw, thawed), (tell, is_frozen)) = (mpsc::channel(), oneshot::channel());
        self.freezable.spawn(async move {
            _ = tell.send(());
            _ = thawed.recv();
        });
        is_frozen.await?;
        Ok(Frozen { _thaw: thaw })
    }
}

pub fn is_freezable(pod: Pod) -> bool {
    pod.id % 10 == 9
}

pub fn raise_file_limit(shape: Shape) -> Result<()> {
    let needed = shape.pod_count() as u64 + SPARE_FILES;
    let maximum = getrlimit(Resource::Nofile).maximum;
    ensure!(
        maximum.is_none_or(|limit| limit >= needed),
        "this needs {needed} open files: raise the hard limit (`ulimit -Hn`), or use fewer proxies"
    );
    Ok(setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?)
}
