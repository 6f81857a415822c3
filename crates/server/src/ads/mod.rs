//! The gRPC side of ADS: a thin shell around each proxy's state machine.

mod admission;
mod framing;
mod quota;
mod session;
mod wire;

mod pb {
    #![allow(clippy::all)]
    tonic::include_proto!("envoy.service.discovery.v3");
}

use std::{
    convert::Infallible,
    future::{Ready, ready},
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

pub(crate) use admission::Admission;
use framing::Requests;
use rbacd_identity::{Authority, TlsListener};
use session::Session;
use tokio::{net::TcpListener, time::timeout};
use tonic::{
    Request, Status,
    body::Body,
    server::NamedService,
    transport::{Server, server::TcpIncoming},
};
use tower::Service;
use wire::Wire;
pub(crate) use wire::{read_hello, to_json};

use crate::{Control, access_log, metrics::Limit};

/// Pings are nearly all that an idle fleet costs.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(45);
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

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TlsAdsOptions {
    pub certificate_ttl: Duration,
    /// Of ADS streams. Access log streams are counted apart, so that they cannot keep policy from a proxy.
    pub max_streams_per_identity: usize,
}

impl Default for TlsAdsOptions {
    fn default() -> Self {
        Self { certificate_ttl: Duration::from_hours(24), max_streams_per_identity: 10_000 }
    }
}

/// Serves the certificate service to anyone, and ADS and the access log service to those who show a certificate,
/// until the control plane stops.
pub async fn serve_tls_ads(
    control: Arc<Control>,
    listener: TlsListener,
    authority: Authority,
    options: TlsAdsOptions,
) -> Result<(), tonic::transport::Error> {
    let stopped = control.stop.clone().cancelled_owned();
    let (certificates, authority) = (authority.certificate_service(options.certificate_ttl), Arc::new(authority));
    let admission =
        || Admission::Certified(authority.clone(), quota::StreamQuota::new(options.max_streams_per_identity));
    grpc_server()
        .add_routes(certificates)
        .add_service(access_log::service(control.clone(), admission()))
        .add_service(Ads { control, admission: admission() })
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
        let seat = self.admission.seat(&peer, &self.control.metrics)?;
        let (control, admission) = (self.control.clone(), self.admission.clone());
        let mut requests = Requests::new(request.into_inner(), control.metrics.refusals(Limit::AdsRequestSize));
        Ok(framing::response(async_stream::try_stream! {
            let _seat = seat;
            let first = timeout(HELLO_TIMEOUT, requests.next::<R>()).await.map_err(|_| Status::deadline_exceeded("no request came"))?;
            let mut first = first?.ok_or_else(|| Status::invalid_argument("no request came"))?;
            let (address, hello) = (peer.address, first.hello(peer)?);
            admission.check_namespace(&hello)?;
            let session = Session::start(control, hello);
            admission.count_impostor(&session.proxy, address);
            session.receive(first).await?;
            while let Some(response) = session.next_response::<R>(&mut requests).await? {
                yield R::response_message(response);
            }
        }))
    }
}
