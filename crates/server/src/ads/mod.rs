//! The gRPC side of ADS: a thin shell around each proxy's state machine.

mod admission;
mod delegation;
mod framing;
mod listen;
mod quota;
mod session;
mod wire;

pub(crate) mod pb {
    #![allow(clippy::all)]
    tonic::include_proto!("envoy.service.discovery.v3");
}

use std::{
    convert::Infallible,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

pub(crate) use admission::Admission;
use admission::Caller;
use framing::{MAX_REQUEST_BYTES, MAX_ZTUNNEL_REQUEST_BYTES, Requests};
use futures::{FutureExt, future::BoxFuture};
pub use listen::{TlsAdsOptions, serve_ads, serve_istio_reports, serve_tls_ads};
use rbacd_ports::Call;
use session::Session;
use tokio::time::timeout;
use tonic::{Request, Status, body::Body, server::NamedService};
use tower::Service;
use wire::Wire;

use crate::{Grpc, metrics::Limit};

pub(crate) const FIRST_MESSAGE_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone)]
struct Ads {
    grpc: Arc<Grpc>,
    admission: Admission,
}

impl NamedService for Ads {
    const NAME: &str = "envoy.service.discovery.v3.AggregatedDiscoveryService";
}

impl Service<http::Request<Body>> for Ads {
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        let ads = self.clone();
        let answer = async move {
            let opened = match request.uri().path().rsplit('/').next() {
                Some("StreamAggregatedResources") => ads.open::<pb::DiscoveryRequest>(request).await,
                Some("DeltaAggregatedResources") => ads.open::<pb::DeltaDiscoveryRequest>(request).await,
                _ => Err(Status::unimplemented("ADS has no such method")),
            };
            Ok(opened.unwrap_or_else(Status::into_http))
        };
        answer.boxed()
    }
}

impl Ads {
    /// The stream runs only while the transport polls it, so a proxy that does not read has nothing queued for it.
    async fn open<R: Wire>(self, request: http::Request<Body>) -> Result<http::Response<Body>, Status> {
        let (head, body) = request.into_parts();
        let request = Request::from_http(http::Request::from_parts(head, ()));
        // The proxy's counters share the connection, so Envoy would open its next stream on it.
        request.extensions().get::<Call>().inspect(|call| call.retire_connection());
        let caller = self.admission.caller(&request, &self.grpc.fleet.index).await?;
        let permit = self.admission.permit_for(&caller, &self.grpc.metrics)?;
        let max_bytes = if caller.is_ztunnel() { MAX_ZTUNNEL_REQUEST_BYTES } else { MAX_REQUEST_BYTES };
        let mut requests = Requests::new(body, max_bytes, self.grpc.metrics.refusals(Limit::AdsRequestSize));
        Ok(framing::response(async_stream::try_stream! {
            let _permit = permit;
            // Boxed, so that an open stream keeps no room for it.
            let session = Box::pin(self.start::<R>(caller, &mut requests)).await?;
            while let Some(response) = session.next_response::<R>(&mut requests).await? {
                yield R::response_message(response);
            }
        }))
    }

    async fn start<R: Wire>(self, caller: Caller, requests: &mut Requests) -> Result<Session, Status> {
        let first = timeout(FIRST_MESSAGE_TIMEOUT, requests.next::<R>()).await;
        let first = first.map_err(|_| Status::deadline_exceeded("no request came"))??;
        let mut first = first.ok_or_else(|| Status::invalid_argument("no request came"))?;
        let node = first.take_node().ok_or_else(|| Status::invalid_argument("the first request has no node"))?;
        let plane = self.grpc.fleet.index.read().plane_for(&node.id).clone();
        let (address, connection) =
            (caller.peer.address, wire::connection(&*plane, node, R::IS_DELTA, caller.peer.clone()));
        self.admission.check_ztunnel(&caller, &connection)?;
        self.admission.check_namespace(&connection)?;
        let session = Session::start(self.grpc, plane, connection);
        self.admission.count_impostor(&session.proxy, address);
        session.receive(first).await?;
        Ok(session)
    }
}
