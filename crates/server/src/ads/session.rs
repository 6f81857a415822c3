//! One proxy's stream, from its first request to its end.

use std::{
    future::poll_fn,
    sync::{Arc, LazyLock},
    task::Poll,
};

use jiff::Timestamp;
use rbacd_index::{Connection, DataPlane, Proxy};
use rbacd_turns::FairPermits;
use rbacd_xds::Response;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tonic::Status;

use super::{
    framing::Requests,
    wire::{self, Wire},
};
use crate::{
    Grpc,
    background::{half_the_cores, in_turn},
    error::ApiError,
    metrics::Limit,
};

/// Very large configurations take turns on half the cores, and one namespace's never keep another's waiting.
static HEAVY_TURNS: LazyLock<FairPermits> = LazyLock::new(|| FairPermits::new(half_the_cores(), 1));

/// Marks its proxy as disconnected however the stream ends.
pub struct Session {
    grpc: Arc<Grpc>,
    plane: Arc<dyn DataPlane>,
    pub proxy: Arc<Proxy>,
    end: CancellationToken,
}

impl Session {
    pub fn start(grpc: Arc<Grpc>, plane: Arc<dyn DataPlane>, connection: Connection) -> Self {
        let proxy = grpc.fleet.index.write().connect(connection, Timestamp::now());
        match proxy.refusal() {
            Some(reason) => tracing::warn!(proxy = proxy.id(), reason, "a proxy connected that is not served"),
            None => tracing::debug!(proxy = proxy.id(), "a proxy connected"),
        }
        grpc.fleet.journal.mark(proxy.workload());
        grpc.fleet.journal.mark_node(proxy.node());
        let end = grpc.stop.child_token();
        grpc.streams.open.lock().insert(proxy.serial(), end.clone());
        Self { end, grpc, plane, proxy }
    }

    /// `None` once the proxy has closed its side.
    pub async fn next_response<R: Wire>(&self, requests: &mut Requests) -> Result<Option<Response>, Status> {
        loop {
            tokio::select! {
                biased;
                request = requests.next::<R>() => match request? {
                    Some(request) => self.receive(request).await?,
                    None => return Ok(None),
                },
                response = self.response() => {
                    let response = response?;
                    if !response.resources.is_empty() || !response.removed.is_empty() {
                        self.grpc.metrics.pushes.get_or_create(&[("type", response.kind.service)]).inc();
                    }
                    return wire::salted(&*self.plane, response).map(Some);
                }
                () = self.end.cancelled() => return Err(Status::unavailable("this rbacd is stopping or rebalancing")),
            }
        }
    }

    pub async fn receive(&self, request: impl Wire) -> Result<(), Status> {
        // We serve no other types, and an empty answer would tell the proxy that they do not exist.
        let Some(request) = request.into_request(&*self.plane) else { return Ok(()) };
        let kind = request.kind;
        let receive = |proxy: &Proxy| proxy.receive(request, Timestamp::now());
        let received = if self.proxy.is_heavy() { self.in_turn(receive).await? } else { receive(&self.proxy) };
        let received = received.map_err(|error| self.grpc.metrics.refuse(Limit::Subscriptions, error))?;
        if !received.unsupplied.is_empty() {
            self.grpc.fleet.index.write().watch(&self.proxy, &received.unsupplied);
        }
        self.grpc.fleet.journal.mark(self.proxy.workload());
        received.wards.iter().for_each(|ward| self.grpc.fleet.journal.mark(Some(ward)));
        if let Some(reason) = received.nack {
            self.grpc.metrics.nacks.get_or_create(&[("type", kind.service)]).inc();
            let (proxy, reason) = (self.proxy.id(), &*reason);
            tracing::warn!(proxy, r#type = kind.service, reason, "a proxy rejected its configuration");
        }
        if let Some(delay) = received.caught_up_after {
            self.grpc.metrics.change_to_ack.observe(delay.as_secs_f64());
        }
        Ok(())
    }

    /// Loses nothing if it is cancelled.
    async fn response(&self) -> Result<Response, Status> {
        loop {
            if self.proxy.is_heavy() {
                self.in_turn(|proxy| proxy.compile(Timestamp::now())).await?;
                // If its bytes are unchanged, no ACK will tell that it has caught up.
                self.grpc.fleet.journal.mark(self.proxy.workload());
            }
            match futures::poll!(poll_fn(|context| self.proxy.poll_response(context, Timestamp::now()))) {
                Poll::Ready(response) => return Ok(response),
                Poll::Pending => futures::pending!(),
            }
        }
    }

    /// In a task of its own, because a stream that nobody reads would never give its turn back.
    async fn in_turn<T: Send + 'static>(&self, work: impl FnOnce(&Proxy) -> T + Send + 'static) -> Result<T, Status> {
        let proxy = self.proxy.clone();
        let task = tokio::spawn(async move {
            let turn = HEAVY_TURNS.acquire(proxy.workload().map_or("", |name| &name.namespace)).await;
            in_turn(turn, move || work(&proxy)).await
        });
        let done = AbortOnDropHandle::new(task).await.map_err(|error| Status::internal(error.to_string()))?;
        done.map_err(|ApiError(_, reason)| Status::internal(reason))
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.grpc.fleet.index.write().disconnect(&self.proxy, Timestamp::now());
        self.grpc.streams.open.lock().remove(&self.proxy.serial());
        self.grpc.fleet.journal.mark(self.proxy.workload());
        self.grpc.fleet.journal.mark_node(self.proxy.node());
        tracing::debug!(proxy = self.proxy.id(), "a proxy disconnected");
    }
}
