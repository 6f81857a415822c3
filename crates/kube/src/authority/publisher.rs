//! Keeps the trust bundle in a ConfigMap wherever a sidecar or ztunnel may mount it.
//!
//! Every replica does this. They write the same content, and only where it differs, so they need no leader.

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::future::ready;
use std::sync::Arc;
use std::time::Duration;

use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt, TryStreamExt};
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, Pod};
use kube::api::{ObjectMeta, PartialObjectMeta, PostParams};
use kube::runtime::WatchStreamExt;
use kube::runtime::reflector::{self, ObjectRef, Store};
use kube::runtime::watcher::{self, Event};
use kube::{Resource, ResourceExt};
use rbacd_identity::Published;
use rbacd_policy::well_known::{NAMESPACE_INJECTION, REVISION, SIDECAR_STATUS, ZTUNNEL_OWNER};
use rbacd_policy::{Labels, Sidecar};
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tokio::time::sleep;

use super::published::{CONFIG_MAP as NAME, Contents};
use crate::cluster::{Cluster, Error, ROUTINE, within};
use crate::waypoints::is_waypoint_pod;

const CONCURRENT_WRITES: usize = 8;
/// After writing, so that two writers who disagree cannot flood the API server.
const PAUSE: Duration = Duration::from_millis(500);
const RETRY: Duration = Duration::from_secs(5);

/// The namespaces that get the bundle, besides rbacd's own.
#[derive(PartialEq)]
pub enum Readers {
    /// Those that ask for any sidecar, or have one of rbacd's.
    Mesh,
    /// Those that ask for a sidecar of this revision, or have one of rbacd's.
    Revision(String),
    Nobody,
}

impl Readers {
    fn ask_with(&self, labels: &Labels) -> bool {
        match self {
            Self::Mesh => {
                labels.get(NAMESPACE_INJECTION).is_some_and(|value| value == "enabled") || labels.contains_key(REVISION)
            }
            Self::Revision(revision) => labels.get(REVISION) == Some(revision),
            Self::Nobody => false,
        }
    }
}

pub async fn publish_trust_bundle(
    cluster: Cluster,
    own_namespace: String,
    readers: Readers,
    mut bundle: watch::Receiver<Published>,
) {
    let all = watcher::Config::default;
    let (namespaces, of_namespaces) = reflect(&cluster, all(), |mut namespace: PartialObjectMeta<Namespace>| {
        let ObjectMeta { name, labels, deletion_timestamp, .. } = namespace.metadata;
        namespace.metadata = ObjectMeta { name, labels, ..ObjectMeta::default() };
        deletion_timestamp.is_none().then_some(namespace)
    });
    let (sidecars, of_sidecars) = reflect(&cluster, all(), |mut pod: PartialObjectMeta<Pod>| {
        let is_ambient_proxy = pod.labels().contains_key(ZTUNNEL_OWNER) || is_waypoint_pod(pod.labels());
        let ObjectMeta { name, namespace, annotations, .. } = pod.metadata;
        pod.metadata = ObjectMeta { name, namespace, ..ObjectMeta::default() };
        (is_ambient_proxy || !Sidecar::read(annotations?.get(SIDECAR_STATUS)?).is_istio).then_some(pod)
    });
    let (published, of_published) =
        reflect(&cluster, all().fields(&format!("metadata.name={NAME}")), Some::<ConfigMap>);
    let (mut changes, mut must_retry) = (stream::select_all([of_namespaces, of_sidecars, of_published]), false);
    loop {
        tokio::select! {
            _ = changes.next() => {}
            Ok(()) = bundle.changed() => {}
            () = sleep(RETRY), if must_retry => {}
        }
        while let Some(Some(())) = changes.next().now_or_never() {}
        if published.wait_until_ready().now_or_never().is_none() {
            continue;
        }
        let contents = Contents::of(&bundle.borrow_and_update());
        let sidecars = sidecars.state();
        let with_sidecars: BTreeSet<_> = sidecars.iter().filter_map(|pod| pod.metadata.namespace.as_ref()).collect();
        let mut writes = Vec::new();
        for namespace in namespaces.state() {
            let (name, is_labelled) = (namespace.name_any(), readers.ask_with(namespace.labels()));
            if readers == Readers::Nobody && name != own_namespace {
                continue;
            }
            let existing = published.get(&ObjectRef::new(NAME).within(&name));
            // A copy that is no longer needed is kept current too: a VM's tooling may read it.
            let is_due = match &existing {
                Some(map) => !contents.are_in(map),
                None => is_labelled || name == own_namespace || with_sidecars.contains(&name),
            };
            if is_due {
                writes.push(write(&cluster, name, existing, &contents).boxed());
            }
        }
        let outcomes: Vec<bool> = stream::iter(writes).buffer_unordered(CONCURRENT_WRITES).collect().await;
        must_retry = outcomes.contains(&false);
        if !outcomes.is_empty() {
            sleep(PAUSE).await;
        }
    }
}

/// Whether there is no need to try again before the next event.
async fn write(cluster: &Cluster, namespace: String, existing: Option<Arc<ConfigMap>>, contents: &Contents) -> bool {
    let (api, params) = (cluster.namespaced(&namespace), PostParams::default());
    let mut map = existing.as_deref().cloned().unwrap_or_else(|| ConfigMap {
        metadata: ObjectMeta {
            name: Some(NAME.to_owned()),
            labels: Some([("app.kubernetes.io/managed-by".to_owned(), "rbacd".to_owned())].into()),
            ..ObjectMeta::default()
        },
        ..ConfigMap::default()
    });
    contents.write_to(&mut map);
    let request = async {
        if existing.is_some() { api.replace(NAME, &params, &map).await } else { api.create(&params, &map).await }
    };
    match within(ROUTINE, request).await {
        // After a conflict, the watch says what the faster replica wrote.
        Ok(_) | Err(Error::Status { code: 409, .. }) => true,
        Err(error) => {
            tracing::warn!("cannot publish the trust bundle as ConfigMap {namespace}/{NAME}: {error}");
            false
        }
    }
}

/// Keeps what `digest` leaves of each object, while the stream is polled. That yields when kept metadata changes.
fn reflect<K>(
    cluster: &Cluster,
    config: watcher::Config,
    digest: fn(K) -> Option<K>,
) -> (Store<K>, BoxStream<'static, ()>)
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + Sync + 'static,
{
    let (store, writer) = reflector::store();
    let known = store.clone();
    let news = move |event| match event {
        Event::InitApply(object) => digest(object).map(Event::InitApply),
        Event::Apply(object) => match (known.get(&ObjectRef::from_obj(&object)), digest(object)) {
            (old, Some(new)) => (old.as_deref().map(K::meta) != Some(new.meta())).then_some(Event::Apply(new)),
            (old, None) => old.as_deref().cloned().map(Event::Delete),
        },
        Event::Delete(object) => known.get(&ObjectRef::from_obj(&object)).map(|_| Event::Delete(object)),
        Event::Init | Event::InitDone => Some(event),
    };
    let events = watcher::watcher(cluster.all(), config).default_backoff();
    let changes =
        events.try_filter_map(move |event| ready(Ok(news(event)))).reflect(writer).filter_map(async |event| {
            let warn =
                |error: &_| tracing::warn!("cannot watch {} to publish the trust bundle: {error}", K::plural(&()));
            matches!(event.inspect_err(warn), Ok(Event::InitDone | Event::Apply(_) | Event::Delete(_))).then_some(())
        });
    (store, changes.boxed())
}
