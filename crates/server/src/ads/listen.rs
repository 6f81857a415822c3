//! The two gRPC ports.

use std::{sync::Arc, time::Duration};

use rbacd_identity::{Authority, TlsListener};
use tokio::net::TcpListener;
use tonic::transport::{Server, server::TcpIncoming};

use super::{Admission, Ads, quota};
use crate::{Grpc, access_log};

/// Pings are nearly all that an idle fleet costs.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(45);
const KEEPALIVE_TIMEOUT: Duration = Duration::from_secs(10);

/// Serves plaintext ADS and the access log service until the control plane stops.
pub async fn serve_ads(grpc: Arc<Grpc>, listener: TcpListener) -> Result<(), tonic::transport::Error> {
    let stopped = grpc.stop.clone().cancelled_owned();
    grpc_server()
        .add_service(access_log::service(grpc.clone(), Admission::Open))
        .add_service(Ads { grpc, admission: Admission::Open })
        .serve_with_incoming_shutdown(TcpIncoming::from(listener).with_nodelay(Some(true)), stopped)
        .await
}

#[derive(Clone, Debug)]
pub struct TlsAdsOptions {
    pub certificate_ttl: Duration,
    /// Of ADS streams. Access log streams are counted apart, so that they cannot keep policy from a proxy.
    pub max_streams_per_identity: usize,
}

/// Serves the certificate service to anyone, and ADS and the access log service to those who show a certificate,
/// until the control plane stops.
pub async fn serve_tls_ads(
    grpc: Arc<Grpc>,
    listener: TlsListener,
    authority: Authority,
    options: TlsAdsOptions,
) -> Result<(), tonic::transport::Error> {
    let stopped = grpc.stop.clone().cancelled_owned();
    let (certificates, authority) = (authority.certificate_service(options.certificate_ttl), Arc::new(authority));
    let admission =
        || Admission::Certified(authority.clone(), quota::StreamQuota::new(options.max_streams_per_identity));
    grpc_server()
        .add_routes(certificates)
        .add_service(access_log::service(grpc.clone(), admission()))
        .add_service(Ads { grpc, admission: admission() })
        .serve_with_incoming_shutdown(listener.into_stream(), stopped)
        .await
}

fn grpc_server() -> Server {
    Server::builder()
        .http2_keepalive_interval(Some(KEEPALIVE_INTERVAL))
        .http2_keepalive_timeout(Some(KEEPALIVE_TIMEOUT))
        .max_concurrent_streams(64)
}
