//! The gRPC ports.

use std::{sync::Arc, time::Duration};

use rbacd_identity::{Authority, TlsHandshake};
use rbacd_ports::{Limits, Plaintext, Protocol};
use tokio::net::TcpListener;
use tonic::service::Routes;

use super::{Admission, Ads, delegation::NodeDelegation, quota};
use crate::{Grpc, access_log, counts, ports};

/// A larger fleet waits in the kernel's queue, and its handshakes end no later for that.
const TLS_LIMITS: Limits = Limits {
    protocol: Protocol::Grpc,
    connections: 2048,
    // Envoy itself gives up on a handshake after that long.
    grace: Duration::from_secs(5),
    head: Duration::from_secs(30),
    ..Limits::HTTP
};
/// Room for a whole fleet, which may share one busy machine and be slow to speak.
const PLAINTEXT_LIMITS: Limits = Limits { connections: 10_240, head: Duration::from_secs(60), ..TLS_LIMITS };

/// Serves plaintext ADS and the access log service until the control plane stops.
pub async fn serve_ads(grpc: Arc<Grpc>, listener: TcpListener) {
    let (port, stop) = (ports::open(listener, PLAINTEXT_LIMITS, &grpc.metrics), grpc.stop.clone());
    let routes = Routes::new(access_log::service(grpc.clone(), Admission::Open))
        .add_service(counts::service::service(grpc.clone(), Admission::Open))
        .add_service(Ads { grpc, admission: Admission::Open });
    port.serve(Plaintext, routes.into_axum_router(), stop).await;
}

#[derive(Clone, Debug)]
pub struct TlsAdsOptions {
    pub certificate_ttl: Duration,
    /// Of ADS streams. Access log streams are counted apart, so that they cannot keep policy from a proxy.
    pub max_streams_per_identity: usize,
}

/// Serves the certificate services to anyone, ADS and the access log service to those who show a certificate, and ADS
/// to a ztunnel that shows its token, until the control plane stops.
pub async fn serve_tls_ads(
    grpc: Arc<Grpc>,
    listener: TcpListener,
    tls: TlsHandshake,
    authority: Authority,
    options: TlsAdsOptions,
) {
    let (port, stop) = (ports::open(listener, TLS_LIMITS, &grpc.metrics), grpc.stop.clone());
    let delegation = Arc::new(NodeDelegation(grpc.fleet.index.clone()));
    let certificates = authority.certificate_service(options.certificate_ttl, delegation);
    let authority = Arc::new(authority);
    let admission =
        || Admission::Certified(authority.clone(), quota::StreamQuota::new(options.max_streams_per_identity));
    let routes = certificates
        .add_service(access_log::service(grpc.clone(), admission()))
        .add_service(counts::service::service(grpc.clone(), admission()))
        .add_service(Ads { grpc, admission: admission() });
    port.serve(tls.identifying_workloads(), routes.into_axum_router(), stop).await;
}

/// Serves the access log service to Istio's sidecars, whose certificates `tls` checks, until the control plane stops.
pub async fn serve_istio_reports(
    grpc: Arc<Grpc>,
    listener: TcpListener,
    tls: impl Future<Output = TlsHandshake>,
    authority: Authority,
    max_streams_per_identity: usize,
) {
    let (port, stop) = (ports::open(listener, TLS_LIMITS, &grpc.metrics), grpc.stop.clone());
    let admission = Admission::Certified(Arc::new(authority), quota::StreamQuota::new(max_streams_per_identity));
    let routes = Routes::new(access_log::service_for_istio(grpc, admission));
    if let Some(tls) = stop.run_until_cancelled(tls).await {
        port.serve(tls, routes.into_axum_router(), stop).await;
    }
}
