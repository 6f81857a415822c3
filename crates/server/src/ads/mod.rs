//! The gRPC side of ADS: a thin shell around each proxy's state machine.

mod admission;
mod framing;
mod wire;

mod pb {
    #![allow(clippy::all)]
    tonic::include_proto!("envoy.service.discovery.v3");
}

use std::{
    convert::Infallible,
    future::{Ready, poll_fn, ready},
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

pub(crate) use admission::Admission;
use framing::Requests;
use jiff::Timestamp;
use rbacd_identity::{Authority, TlsListener};
use rbacd_index::Proxy;
use tokio::{net::TcpListener, time::timeout};
use tokio_util::sync::CancellationToken;
use tonic::{
    Request, Status,
    body::Body,
    server::NamedService,
    transport::{Server, server::TcpIncoming},
};
use tower::Service;
use wire::Wire;
pub(crate) use wire::read_hello;

use crate::{Control, access_log};

const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(20);
const KEEPALIVE_TIMEOUT: Duration = Duration::from_secs(10);
pub(crate) const HELLO_TIMEOUT: Duration = Duration::from_secs(60);

/// Serves plaintext ADS and the access log service until the control plane stops.
pub async fn serve_ads(control: Arc<Control>, listener: TcpListener) -> Result<(), tonic::transport::Error> {
    let stopped = control.stop.clone().cancelled_owned();
    grpc_server()
        .add_service(access_log::service(control.clone(), Admission::Open))
        .add_service(Ads { control, admission: Admission::Open })
        .serve_with_incoming_shutdown(TcpIncoming::from(listener).with_nodelay(Some(true)), stopped)
        .await
}

/// Serves the certificate service to anyone, and ADS and the access log service to those who show a certificate,
/// until the control plane stops.
pub async fn serve_tls_ads(
    control: Arc<Control>,
    listener: TlsListener,
    authority: Authority,
    certificate_ttl: Duration,
) -> Result<(), tonic::transport::Error> {
    let stopped = control.stop.clone().cancelled_owned();
    let (certificates, admission) =
        (authority.certificate_service(certificate_ttl), Admission::Certified(authority.into()));
    grpc_server()
        .add_routes(certificates)
        .add_service(access_log::service(control.clone(), admission.clone()))
        .add_service(Ads { control, admission })
        .serve_with_incoming_shutdown(listener.into_stream(), stopped)
        .await
}

fn grpc_server() -> Server {
    Server::builder()
        .http2_keepalive_interval(Some(KEEPALIVE_INTERVAL))
        .http2_keepalive_timeout(Some(KEEPALIVE_TIMEOUT))
        .max_concurrent_streams(64)
}

#[derive(Clone)]
struct Ads {
    control: Arc<Control>,
    admission: Admission,
}

impl NamedService for Ads {
    const NAME: &str = "envoy.service.discovery.v3.AggregatedDiscoveryService";
}

impl Service<http::Request<Body>> for Ads {
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = Ready<Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        let opened = match request.uri().path().rsplit('/').next() {
            Some("StreamAggregatedResources") => self.open::<pb::DiscoveryRequest>(Request::from_http(request)),
            Some("DeltaAggregatedResources") => self.open::<pb::DeltaDiscoveryRequest>(Request::from_http(request)),
            _ => Err(Status::unimplemented("ADS has no such method")),
        };
        ready(Ok(opened.unwrap_or_else(Status::into_http)))
    }
}

impl Ads {
    /// The stream runs only while the transport polls it, so a proxy that does not read has nothing queued for it.
    fn open<R: Wire>(&self, request: Request<Body>) -> Result<http::Response<Body>, Status> {
        let peer = self.admission.peer(&request)?;
        let (control, admission, mut requests) =
            (self.control.clone(), self.admission.clone(), Requests::new(request.into_inner()));
        Ok(framing::response(async_stream::try_stream! {
            let first = timeout(HELLO_TIMEOUT, requests.next::<R>()).await.map_err(|_| Status::deadline_exceeded("no request came"))?;
            let mut first = first?.ok_or_else(|| Status::invalid_argument("no request came"))?;
            let (address, hello) = (peer.address, first.hello(peer)?);
            admission.check_namespace(&hello)?;
            let session = Session::start(control, hello);
            admission.count_impostor(&session.proxy, address);
            session.receive(first)?;
            while let Some(response) = session.next_response::<R>(&mut requests).await? {
                yield R::response_message(response);
            }
        }))
    }
}

/// Marks its proxy as disconnected however the stream ends.
struct Session {
    control: Arc<Control>,
    proxy: Arc<Proxy>,
    number: u64,
    end: CancellationToken,
}

impl Session {
    fn start(control: Arc<Control>, hello: rbacd_index::Hello) -> Self {
        let proxy = control.index.write().connect(hello, Timestamp::now());
        match proxy.refusal() {
            Some(reason) => tracing::warn!(proxy = proxy.id(), reason, "a proxy connected that is not served"),
            None => tracing::debug!(proxy = proxy.id(), "a proxy connected"),
        }
        control.journal.mark(proxy.workload());
        let end = control.stop.child_token();
        Self { number: control.streams.add(end.clone()), end, control, proxy }
    }

    /// `None` once the proxy has closed its side.
    async fn next_response<R: Wire>(&self, requests: &mut Requests) -> Result<Option<rbacd_xds::Response>, Status> {
        loop {
            tokio::select! {
                biased;
                request = requests.next::<R>() => match request? {
                    Some(request) => self.receive(request)?,
                    None => return Ok(None),
                },
                response = poll_fn(|context| self.proxy.poll_response(context, Timestamp::now())) => {
                    if !response.resources.is_empty() || !response.removed.is_empty() {
                        self.control.metrics.count_push(response.kind);
                    }
                    return wire::salted(response).map(Some);
                }
                () = self.end.cancelled() => return Err(Status::unavailable("this rbacd is stopping or rebalancing")),
            }
        }
    }

    fn receive(&self, request: impl Wire) -> Result<(), Status> {
        // We serve no other types, and an empty answer would tell the proxy that they do not exist.
        let Some(request) = request.into_request() else { return Ok(()) };
        let kind = request.kind;
        let outcome = self
            .proxy
            .receive(request, Timestamp::now())
            .map_err(|error| Status::resource_exhausted(error.to_string()))?;
        if outcome.wants_destinations {
            self.control.index.write().watch_destinations(&self.proxy);
        }
        self.control.journal.mark(self.proxy.workload());
        if let Some(reason) = outcome.rejection {
            self.control.metrics.count_rejection(kind);
            tracing::warn!(
                proxy = self.proxy.id(),
                r#type = kind.service(),
                reason = &*reason,
                "a proxy rejected its configuration"
            );
        }
        if let Some(delay) = outcome.caught_up_after {
            self.control.metrics.change_to_ack.observe(delay.as_secs_f64());
        }
        Ok(())
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.control.index.write().disconnect(&self.proxy, Timestamp::now());
        self.control.streams.remove(self.number);
        self.control.journal.mark_departure(self.proxy.workload());
        tracing::debug!(proxy = self.proxy.id(), "a proxy disconnected");
    }
}
