//! Builds the parts of the server once and joins them, and runs the loops of the leader.
//!
//! ```text
//! source ─ ranges ─ index ─┬─ gRPC ─ proxies
//!    keys ◄────────────────┼─ journal ─ conditions
//!                          └─ history
//! ```

mod arrivals;
mod balance;
mod conditions;
mod history;
mod lookups;
mod options;
mod ranges;
mod secure;
mod trust;
mod waypoints;

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use futures::FutureExt;
use history::{Checkpointing, Recorder};
use jiff::{SignedDuration, Timestamp};
pub use options::{Input, Istio, Kubernetes, Options, Tls};
use ranges::Ranges;
use rbacd_envoy::EnvoyPlane;
use rbacd_index::{Index, SharedIndex};
use rbacd_kube::{
    ClusterWatch, Departures, EvidenceStore, HistoryStore, Member, Replica, Reviews, Statuses, hold_leases, key_store,
};
use rbacd_policy::{Diagnostic, Kind};
pub use rbacd_server::TlsAdsOptions;
use rbacd_server::{
    Access, Backend, CountStore, Fleet, Grpc, Journal, Metrics, Replicas, keep_counts, keep_evidence, serve_ads,
    serve_api, serve_health,
};
use rbacd_sources::{FileWatch, KeyFetcher, KeyStore, RecordFolder, Sink, Source};
use rbacd_ztunnel::ZtunnelPlane;
use tokio::{sync::watch, task::JoinSet};
use tokio_util::sync::CancellationToken;

/// How long a workload's HTTP filters wait for a new key set before they go out refusing its tokens. At start the
/// wait is longer, because proxies still hold good keys from before.
const KEY_GRACE: Duration = Duration::from_secs(1);
const KEY_GRACE_AT_START: Duration = Duration::from_secs(10);
const EXPIRY_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
#[error("not starting, because the input has errors; `rbacd validate` shows them in place")]
pub struct InvalidInput(pub Vec<Diagnostic>);

pub struct Running {
    /// Where the source puts its changes.
    pub sink: Sink,
    /// They end after `stop`, or with a fault that must stop the server.
    pub servers: JoinSet<Result<()>>,
}

/// Streams end and background work stops when `stop` is cancelled.
pub fn start(options: Options, version: &'static str, stop: &CancellationToken) -> Result<Running, InvalidInput> {
    let Options { input, revision, retention, insecure, cluster_ranges, ambient, ads, api } = options;
    let kube = if let Input::Kubernetes(kube) = &input { Some(kube) } else { None };
    let accept_described_workloads = kube.is_none();
    let options = rbacd_index::Options { revision, accept_described_workloads, retention };
    let mut index = Index::new(options, Arc::new(EnvoyPlane::default()));
    if let Some(account) = ambient {
        index = index.with_ambient(account).with_plane(Arc::new(ZtunnelPlane::default()));
    }
    let types = Vec::from_iter(index.planes().flat_map(|plane| plane.resource_types()).copied());
    let (index, metrics) = (SharedIndex::new(index), Arc::new(Metrics::new(&types)));
    let ranges = Ranges::start(&index, kube.map(|kube| &kube.cluster), &cluster_ranges, stop);
    let arrivals = ranges.arrivals.clone();
    let sink: Sink = Arc::new(move |changes| ranges.apply(changes));
    let journal = start_journal(&index, stop);
    let keys = start_keys(&input, &index, &sink, stop);
    let history = kube.filter(|kube| kube.keeps_history).map(|kube| HistoryStore::new(&kube.cluster, &kube.namespace));
    let recorder = history.clone().map(|store| Recorder::new(&index, store));
    let (mut source, statuses) = start_source(&input, &index, sink.clone(), stop.clone()).map_err(InvalidInput)?;
    if let Some(recorder) = &recorder {
        source = Arc::new(Checkpointing(source, recorder.clone()));
    }

    let access = match kube {
        _ if insecure => Access::Open,
        Some(kube) => Access::Kubernetes(Reviews::new(&kube.cluster)),
        None => Access::LoopbackOnly,
    };
    let replicas = Replicas::new(kube.map(|it| it.replica_name.clone()), version);
    let fleet = Arc::new(Fleet::new(index, journal, replicas, source));
    arrivals.into_iter().for_each(|arrivals| spawn(stop, arrivals.run(fleet.clone())));
    let (is_ready, ready) = watch::channel(false);
    let backend = Arc::new(Backend { fleet: fleet.clone(), keys, history, access, metrics, ready, stop: stop.clone() });
    let grpc = Arc::new(Grpc { fleet, metrics: backend.metrics.clone(), streams: Arc::default(), stop: stop.clone() });

    let mut servers = JoinSet::new();
    match ads {
        Some(_) => servers.spawn(serve_api(backend.clone(), api).map(Ok)),
        None => servers.spawn(serve_health(backend.clone(), api).map(Ok)),
    };
    servers.spawn(keep_counts(&grpc, count_store(&input)).map(Ok));
    let mut tls = None;
    if let (Input::Kubernetes(mut kube), Some(statuses)) = (input, statuses) {
        let leading = watch::Sender::new(false);
        if !kube.only_watches() {
            spawn(stop, conditions::write(grpc.fleet.clone(), statuses, leading.subscribe()));
        }
        recorder.into_iter().for_each(|recorder| spawn(stop, recorder.run(leading.subscribe())));
        if let Some(waypoints) = waypoints::controller(&kube, grpc.fleet.index.catalog().revision()) {
            spawn(stop, while_leading(leading.subscribe(), move || waypoints.clone().keep()));
        }
        servers.spawn(join_replicas(&kube, &backend, &grpc, retention, leading).map(Ok));
        let records = EvidenceStore::new(&kube.cluster, &kube.namespace, kube.address);
        servers.spawn(keep_evidence(&grpc, records, until_ready(backend.ready.clone())).map(Ok));
        tls = kube.tls.take().map(|tls| (*kube, tls));
    }
    if let Some((kube, tls)) = tls {
        servers.spawn(secure::serve(kube, tls, backend.clone(), grpc.clone(), is_ready));
        // Served before the CA is loaded, a proxy would be told to drop its revocation lists.
        let ready = stop.clone().run_until_cancelled_owned(until_ready(backend.ready.clone()));
        if let Some(ads) = ads {
            servers.spawn(ready.then(|_| serve_ads(grpc, ads)).map(Ok));
        }
    } else {
        let index = grpc.fleet.index.clone();
        spawn(stop, async move { index.until_loaded().map(|()| is_ready.send_replace(true)).await });
        if let Some(ads) = ads {
            servers.spawn(serve_ads(grpc, ads).map(Ok));
        }
    }
    Ok(Running { sink, servers })
}

fn spawn(stop: &CancellationToken, work: impl Future<Output: Send> + Send + 'static) {
    tokio::spawn(stop.clone().run_until_cancelled_owned(work));
}

async fn until_ready(mut ready: watch::Receiver<bool>) {
    if ready.wait_for(|is_ready| *is_ready).await.is_err() {
        std::future::pending().await
    }
}

/// Runs `term` for as long as this replica leads, each time that it does.
async fn while_leading<Term: Future>(mut leading: watch::Receiver<bool>, term: impl Fn() -> Term) {
    while leading.wait_for(|leads| *leads).await.is_ok() {
        tokio::select! {
            _ = term() => {}
            _ = leading.wait_for(|leads| !leads) => {}
        }
    }
}

fn start_journal(index: &Arc<SharedIndex>, stop: &CancellationToken) -> Arc<Journal> {
    let (journal, index) = (Arc::new(Journal::default()), index.clone());
    let (of_edits, of_expiries) = (journal.clone(), journal.clone());
    index.subscribe(move |applied| of_edits.note(applied));
    spawn(stop, async move {
        loop {
            tokio::time::sleep(EXPIRY_INTERVAL).await;
            let workloads = index.write().expire(Timestamp::now());
            workloads.iter().for_each(|workload| of_expiries.mark(Some(workload)));
        }
    });
    journal
}

fn start_keys(input: &Input, index: &SharedIndex, sink: &Sink, stop: &CancellationToken) -> KeyFetcher {
    let store = match input {
        Input::Kubernetes(kube) => Some(key_store(&kube.cluster, &kube.namespace)),
        Input::Files { state_dir, .. } => state_dir.clone().map(KeyStore::in_folder),
    };
    let keys = KeyFetcher::new(sink.clone(), store, stop.clone());
    let fetcher = keys.clone();
    index.subscribe(move |applied| {
        if applied.edits.iter().any(|edit| edit.key.kind == Kind::RequestAuthentication) {
            fetcher.want(applied.catalog.key_sources(), if applied.is_first { KEY_GRACE_AT_START } else { KEY_GRACE });
        }
    });
    keys
}

fn count_store(input: &Input) -> Option<CountStore> {
    match input {
        Input::Kubernetes(kube) => Some(CountStore::Kubernetes(
            EvidenceStore::new(&kube.cluster, &kube.namespace, kube.address).for_counts().into(),
        )),
        // Servers of other files share the default folder, and may have policies of the same names.
        Input::Files { files, state_dir } => {
            let absolute = files.paths.iter().flat_map(std::path::absolute);
            let mut paths = Vec::from_iter(absolute.map(|path| path.components().as_path().display().to_string()));
            paths.sort();
            let source = rbacd_kube::fingerprint(&paths.join("\n"));
            Some(CountStore::Folder(RecordFolder(state_dir.as_ref()?.join(format!("counts-{source:.16}")))))
        }
    }
}

type Started = (Arc<dyn Source>, Option<Arc<Statuses>>);

fn start_source(
    input: &Input,
    index: &Arc<SharedIndex>,
    sink: Sink,
    stop: CancellationToken,
) -> Result<Started, Vec<Diagnostic>> {
    match input {
        Input::Files { files, .. } => Ok((Arc::new(FileWatch::start(files.clone(), sink, stop)?), None)),
        Input::Kubernetes(kube) => {
            let queued = index.write().start_lookups();
            let watch = Arc::new(ClusterWatch::start(&kube.cluster, kube.source.clone(), sink, stop.clone())?);
            spawn(&stop, lookups::run(index.clone(), watch.clone(), queued));
            Ok((watch.clone(), Some(watch.statuses.clone())))
        }
    }
}

/// Takes part until the server stops, and then gives its Leases up.
fn join_replicas(
    kube: &Kubernetes,
    backend: &Backend,
    grpc: &Arc<Grpc>,
    retention: SignedDuration,
    leading: watch::Sender<bool>,
) -> impl Future<Output = ()> + use<> {
    let (replicas, streams) = (&grpc.fleet.replicas, grpc.streams.clone());
    let mut own = Member::new(kube.replica_name.clone(), kube.address, &replicas.key);
    own.version = Some(replicas.own_version.to_owned());
    if !own.advertised {
        replicas.trust(None);
    }
    spawn(&grpc.stop, balance::run(grpc.clone()));
    let (ready, streams) = (until_ready(backend.ready.clone()).boxed(), Box::new(move || streams.count()));
    let (fleet, departures) = (grpc.fleet.clone(), Departures { departed: replicas.departed.clone(), retention });
    let standalone = Box::new(move || fleet.standalone_proxies());
    let replica = Replica { own, ready, streams, standalone, departures, others: replicas.others.clone(), leading };
    hold_leases(&kube.cluster, &kube.namespace, replica, grpc.stop.clone())
}
