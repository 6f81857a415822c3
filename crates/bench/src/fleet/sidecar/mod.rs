//! A simulated sidecar: one connection with a delta ADS stream, on which it accepts everything.

mod contents;
mod holdings;
mod node;

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use anyhow::{Context, Error, Result, anyhow, bail};
use envoy_types::pb::envoy::service::discovery::v3::{
    DeltaDiscoveryRequest, DeltaDiscoveryResponse,
    aggregated_discovery_service_client::AggregatedDiscoveryServiceClient,
};
use parking_lot::Mutex;
use tokio::{
    runtime::Handle,
    sync::{Notify, SetOnce},
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;
use tonic::transport::Identity;

pub use self::node::node;
use self::{
    contents::{Kind, Parser},
    holdings::Holdings,
};
use super::{PATIENCE, arrivals::Arrivals, link::Link, world::Pod};

/// As in the bootstrap.
const FIRST_BACKOFF: Duration = Duration::from_millis(250);
const LONGEST_BACKOFF: Duration = Duration::from_secs(3);

/// What all sidecars share.
pub struct Commons {
    pub link: Link,
    pub arrivals: Arrivals,
    /// The first wrong thing that any of them was sent.
    pub fault: SetOnce<Error>,
    resources: AtomicU64,
    broken_streams: AtomicU64,
    parser: Parser,
}

impl Commons {
    pub fn new(link: Link) -> Self {
        let (arrivals, fault, resources, broken_streams, parser) = Default::default();
        Self { link, arrivals, fault, resources, broken_streams, parser }
    }

    /// Ends `work` as soon as a sidecar is sent something wrong.
    pub async fn guard<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            fault = self.fault.wait() => Err(anyhow!("{fault:#}")),
            outcome = work => outcome,
        }
    }

    /// How many resources were sent or withdrawn so far.
    pub fn resources(&self) -> u64 {
        self.resources.load(Ordering::Relaxed)
    }

    /// How many connections failed or were ended by rbacd so far.
    pub fn broken_streams(&self) -> u64 {
        self.broken_streams.load(Ordering::Relaxed)
    }
}

/// It runs until it is dropped.
pub struct Sidecar {
    pub pod: Pod,
    state: Arc<State>,
    _task: AbortOnDropHandle<()>,
}

struct State {
    pod: Pod,
    commons: Arc<Commons>,
    identity: Mutex<Option<Identity>>,
    configured: SetOnce<()>,
    hang_up: Notify,
    last_error: Mutex<String>,
}

impl Sidecar {
    pub fn start(pod: Pod, identity: Option<Identity>, commons: Arc<Commons>, runtime: &Handle) -> Self {
        let (configured, hang_up, last_error) = Default::default();
        let state = Arc::new(State { pod, commons, identity: identity.into(), configured, hang_up, last_error });
        Self { pod, _task: AbortOnDropHandle::new(runtime.spawn(state.clone().run())), state }
    }

    /// Waits until it has held its listeners and all that they refer to.
    pub async fn configured(&self) -> Result<()> {
        timeout(PATIENCE, self.state.configured.wait()).await.copied().map_err(|_| {
            let (Pod { app, .. }, error) = (self.pod, self.state.last_error.lock());
            anyhow!("{}/{} is not configured after {PATIENCE:?}. {error}", app.namespace_name(), self.pod.name())
        })
    }

    /// It is used from the next connection on.
    pub fn set_identity(&self, identity: Identity) {
        *self.state.identity.lock() = Some(identity);
    }

    pub fn reconnect(&self) {
        self.state.hang_up.notify_one();
    }
}

impl State {
    async fn run(self: Arc<Self>) {
        let (mut holdings, mut backoff) = (Holdings::default(), FIRST_BACKOFF);
        loop {
            tokio::select! {
                Err(error) = self.stream(&mut holdings, &mut backoff) => {
                    self.commons.broken_streams.fetch_add(1, Ordering::Relaxed);
                    *self.last_error.lock() = format!("Its last stream ended with: {error:#}");
                }
                () = self.hang_up.notified() => {}
            }
            sleep(backoff.mul_f64(rand::random())).await;
            backoff = LONGEST_BACKOFF.min(backoff * 2);
        }
    }

    async fn stream(&self, holdings: &mut Holdings, backoff: &mut Duration) -> Result<()> {
        let identity = self.identity.lock().clone();
        let channel = self.commons.link.connect(self.pod, identity).await?;
        let mut client = AggregatedDiscoveryServiceClient::new(channel).max_decoding_message_size(usize::MAX);
        let (requests, outgoing) = futures::channel::mpsc::unbounded();
        let mut node = Some(node::node(self.pod));
        for greeting in holdings.greetings() {
            requests.unbounded_send(DeltaDiscoveryRequest { node: node.take(), ..greeting })?;
        }
        let mut responses = client.delta_aggregated_resources(outgoing).await?.into_inner();
        loop {
            let response = responses.message().await?.context("rbacd closed the stream")?;
            *backoff = FIRST_BACKOFF;
            match self.accept(response, holdings) {
                Ok(answers) => {
                    for answer in answers {
                        requests.unbounded_send(answer)?;
                    }
                }
                Err(fault) => _ = self.commons.fault.set(fault),
            }
        }
    }

    fn accept(&self, response: DeltaDiscoveryResponse, holdings: &mut Holdings) -> Result<Vec<DeltaDiscoveryRequest>> {
        let (Self { pod, commons, .. }, type_url) = (self, response.type_url);
        let kind = Kind::ALL.into_iter().find(|kind| kind.type_url() == type_url);
        let kind = kind.with_context(|| format!("rbacd sent {type_url}, which nobody asked for"))?;
        let count = response.resources.len() + response.removed_resources.len();
        commons.resources.fetch_add(count as u64, Ordering::Relaxed);
        for resource in response.resources {
            let contents = commons.parser.parse(kind, resource.resource.unwrap_or_default().value)?;
            if let Some(foreign) = contents.markers.iter().find(|marker| !marker.scope.selects(pod.app)) {
                let (namespace, name, scope) = (pod.app.namespace_name(), pod.name(), foreign.scope);
                bail!("WRONG RULE: {namespace}/{name} got a rule for {scope:?} in {}", resource.name);
            }
            commons.arrivals.record(&contents.markers, pod.id);
            holdings.insert((kind, resource.name), resource.version, contents);
        }
        response.removed_resources.into_iter().for_each(|name| holdings.remove(&(kind, name)));
        let answers = holdings.acknowledge(kind, response.nonce);
        if !self.configured.initialized() && holdings.is_complete() {
            _ = self.configured.set(());
        }
        Ok(answers)
    }
}
