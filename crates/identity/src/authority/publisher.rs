//! Keeps the trust bundle in a ConfigMap wherever a sidecar may mount it.
//!
//! Every replica does this. They write the same content, and only where it differs, so they need no leader.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::time::Duration;

use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt};
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, Pod};
use k8s_openapi::serde::de::DeserializeOwned;
use kube::api::{ObjectMeta, PartialObjectMeta, PostParams};
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, Resource, ResourceExt};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::published::{Contents, Published};

const NAME: &str = Published::CONFIG_MAP;
const CONCURRENT_WRITES: usize = 8;
const WRITE_TIMEOUT: Duration = Duration::from_secs(10);
/// After writing, so that two writers who disagree cannot flood the API server.
const PAUSE: Duration = Duration::from_millis(500);
const RETRY: Duration = Duration::from_secs(5);

pub async fn run(client: Client, own_namespace: String, mut bundle: watch::Receiver<Published>) {
    let all = watcher::Config::default;
    let mut namespaces = Mirror::new(&client, all(), |namespace: PartialObjectMeta<Namespace>| {
        let labels = namespace.labels();
        let is_injected = labels.get("istio-injection").is_some_and(|value| value == "enabled");
        namespace.metadata.deletion_timestamp.is_none().then(|| is_injected || labels.contains_key("istio.io/rev"))
    });
    let mut sidecars = Mirror::new(&client, all(), |pod: PartialObjectMeta<Pod>| {
        pod.annotations().contains_key("sidecar.istio.io/status").then_some(())
    });
    let mut published = Mirror::new(&client, all().fields(&format!("metadata.name={NAME}")), Some::<ConfigMap>);
    let mut must_retry = false;
    loop {
        tokio::select! {
            () = namespaces.changed() => {}
            () = sidecars.changed() => {}
            () = published.changed() => {}
            Ok(()) = bundle.changed() => {}
            () = sleep(RETRY), if must_retry => {}
        }
        namespaces.catch_up();
        sidecars.catch_up();
        published.catch_up();
        if !published.is_loaded {
            continue;
        }
        let contents = bundle.borrow_and_update().contents();
        let with_sidecars: BTreeSet<_> = sidecars.objects.keys().map(|(namespace, _)| namespace).collect();
        let mut writes = Vec::new();
        for ((_, namespace), is_labelled) in &namespaces.objects {
            let existing = published.objects.get(&(namespace.clone(), NAME.to_owned()));
            // A copy that is no longer needed is kept current too: a VM's tooling may read it.
            let is_due = match existing {
                Some(map) => !contents.are_in(map),
                None => *is_labelled || *namespace == own_namespace || with_sidecars.contains(namespace),
            };
            if is_due {
                writes.push(write(&client, namespace, existing, &contents).boxed());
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
async fn write(client: &Client, namespace: &str, existing: Option<&ConfigMap>, contents: &Contents) -> bool {
    let (api, params) = (Api::namespaced(client.clone(), namespace), PostParams::default());
    let mut map = existing.cloned().unwrap_or_else(|| ConfigMap {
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
    let cause = match timeout(WRITE_TIMEOUT, request).await {
        Ok(Ok(_)) => return true,
        // Another replica was faster, and the watch will say what it wrote.
        Ok(Err(kube::Error::Api(status))) if status.is_already_exists() || status.is_conflict() => return true,
        Ok(Err(error)) => error.to_string(),
        Err(elapsed) => elapsed.to_string(),
    };
    tracing::warn!("cannot publish the trust bundle as ConfigMap {namespace}/{NAME}: {cause}");
    false
}

type Objects<V> = BTreeMap<(String, String), V>;

/// What matters about the objects of one kind, by namespace and name.
struct Mirror<K, V> {
    events: BoxStream<'static, watcher::Result<Event<K>>>,
    /// `None` leaves an object out.
    digest: fn(K) -> Option<V>,
    objects: Objects<V>,
    relisted: Objects<V>,
    is_loaded: bool,
}

impl<K, V: PartialEq> Mirror<K, V>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
{
    fn new(client: &Client, config: watcher::Config, digest: fn(K) -> Option<V>) -> Self {
        let events = watcher::watcher(Api::all(client.clone()), config).default_backoff().boxed();
        Self { events, digest, objects: Objects::new(), relisted: Objects::new(), is_loaded: false }
    }

    /// Safe to cancel.
    async fn changed(&mut self) {
        while let Some(event) = self.events.next().await {
            match event.map(|event| self.apply(event)) {
                Ok(true) => return,
                Ok(false) => {}
                Err(error) => tracing::warn!("cannot watch {} to publish the trust bundle: {error}", K::plural(&())),
            }
        }
        std::future::pending().await
    }

    fn catch_up(&mut self) {
        while self.changed().now_or_never().is_some() {}
    }

    /// Whether `objects` may have changed.
    fn apply(&mut self, event: Event<K>) -> bool {
        let key = |object: &K| (object.namespace().unwrap_or_default(), object.name_any());
        match event {
            Event::Init => self.relisted.clear(),
            Event::InitApply(object) => {
                let key = key(&object);
                self.relisted.extend((self.digest)(object).map(|value| (key, value)));
            }
            Event::InitDone => {
                (self.objects, self.is_loaded) = (std::mem::take(&mut self.relisted), true);
                return true;
            }
            Event::Apply(object) => {
                let (key, value) = (key(&object), (self.digest)(object));
                let is_change = self.objects.remove(&key) != value;
                self.objects.extend(value.map(|value| (key, value)));
                return is_change;
            }
            Event::Delete(object) => return self.objects.remove(&key(&object)).is_some(),
        }
        false
    }
}
