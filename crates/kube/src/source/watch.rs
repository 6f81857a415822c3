//! Starts the tasks that follow a cluster, and joins what they find into calls of the sink.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use rbacd_policy::{Change, Diagnostic};
use rbacd_sources::{CatchUpError, FileWatch, Files, Sink, Source, SourceHealth, SourceState};
use tokio::{
    sync::{mpsc, watch},
    time::sleep,
};
use tokio_util::sync::CancellationToken;

use super::{
    KubeOptions, Search, Statuses,
    api::Api,
    catch_up::catch_up,
    claims::catch_up_on,
    mirror::{Mirror, Update},
    reflector::Reflector,
    resource::Resource,
};
use crate::Cluster;

const PROBE_INTERVAL: Duration = Duration::from_secs(1);
const QUEUE_LENGTH: usize = 1024;

#[derive(Clone)]
pub struct ClusterWatch {
    api: Api,
    resources: Vec<Resource>,
    mirror: watch::Receiver<Mirror>,
    mesh_file: Option<FileWatch>,
    pub statuses: Arc<Statuses>,
}

impl ClusterWatch {
    /// Returns at once and retries without end, on the current Tokio runtime. The sink's first call is the complete
    /// load. Fails only for a faulty mesh configuration file.
    pub fn start(
        cluster: &Cluster,
        options: KubeOptions,
        sink: Sink,
        stop: CancellationToken,
    ) -> Result<Self, Vec<Diagnostic>> {
        let (api, resources) = (Api::new(cluster), Resource::all(&options));
        let gate = Arc::new(Gate { sink, held: Mutex::new(Some(Vec::new())) });
        let watch_file = |path| {
            let gate = gate.clone();
            let files = Files { mesh_config: Some(path), ..Files::default() };
            FileWatch::start(files, Arc::new(move |changes| gate.send_mesh(changes)), stop.clone())
        };
        let mesh_file = options.mesh_config.map(watch_file).transpose()?;

        let (updates, received) = mpsc::channel(QUEUE_LENGTH);
        let (recovered, recoveries) = watch::channel(());
        for (index, resource) in resources.iter().cloned().enumerate() {
            let (api, updates, recoveries) = (api.clone(), updates.clone(), recoveries.clone());
            let reflector = Reflector { api, resource, index, updates, recoveries };
            tokio::spawn(stop.clone().run_until_cancelled_owned(reflector.run()));
        }
        tokio::spawn(stop.clone().run_until_cancelled_owned(probe(api.clone(), updates, recovered)));
        let (shared, mirror) = watch::channel(Mirror::new(&resources));
        let statuses = Arc::new(Statuses::new(api.clone(), resources.clone()));
        tokio::spawn(stop.run_until_cancelled_owned(forward(received, shared, gate, statuses.clone())));
        Ok(Self { api, resources, mirror, mesh_file, statuses })
    }

    /// Returns once the sink has had whichever Pod or Service has the address.
    pub async fn catch_up_on(&self, search: Search) -> Result<(), CatchUpError> {
        catch_up_on(&self.api, &self.resources, self.mirror.clone(), search).await
    }
}

#[async_trait::async_trait]
impl Source for ClusterWatch {
    fn health(&self) -> SourceHealth {
        let mut health = self.mirror.borrow().health();
        if let Some(file) = self.mesh_file.as_ref().map(FileWatch::health) {
            let of_cluster = std::mem::take(&mut health.diagnostics);
            health.set_diagnostics(file.diagnostics.iter().chain(&of_cluster));
            if health.state == SourceState::Healthy {
                (health.state, health.message, health.since) = (file.state, file.message, file.since.max(health.since));
            }
        }
        health
    }

    async fn catch_up(&self, namespaces: &[String]) -> Result<(), CatchUpError> {
        if let Some(file) = &self.mesh_file {
            file.catch_up(&[]).await?;
        }
        catch_up(&self.api, &self.resources, self.mirror.clone(), namespaces).await
    }
}

/// Keeps a mesh configuration file from the sink until the cluster's first load, whose part it is.
struct Gate {
    sink: Sink,
    held: Mutex<Option<Vec<Change>>>,
}

impl Gate {
    fn send_mesh(&self, changes: Vec<Change>) {
        match &mut *self.held.lock() {
            Some(held) => *held = changes,
            None => (self.sink)(changes),
        }
    }

    fn send_cluster(&self, mut changes: Vec<Change>) {
        let mut held = self.held.lock();
        changes.extend(held.take().into_iter().flatten());
        (self.sink)(changes);
    }
}

/// A lone event goes out at once. Those that arrive meanwhile go out together.
async fn forward(
    mut received: mpsc::Receiver<Update>,
    mirror: watch::Sender<Mirror>,
    gate: Arc<Gate>,
    statuses: Arc<Statuses>,
) {
    let mut updates = Vec::new();
    while received.recv_many(&mut updates, QUEUE_LENGTH).await > 0 {
        updates.iter_mut().for_each(|update| statuses.observe(update));
        let mut changes = None;
        mirror.send_if_modified(|mirror| {
            updates.drain(..).for_each(|update| mirror.apply(update));
            changes = mirror.begin_delivery();
            false
        });
        // Outside the lock, since the sink may take locks whose holders ask for the health.
        if let Some(changes) = changes {
            gate.send_cluster(changes);
        }
        mirror.send_modify(Mirror::end_delivery);
    }
}

/// A watch on a hung server looks just like a watch on a quiet cluster.
async fn probe(api: Api, updates: mpsc::Sender<Update>, recovered: watch::Sender<()>) {
    let mut last = Ok(());
    loop {
        sleep(PROBE_INTERVAL).await;
        let result = api.probe().await;
        if result != last {
            if result.is_ok() {
                recovered.send_replace(());
            }
            last = result.clone();
            let _ = updates.send(Update::Probe(result)).await;
        }
    }
}
