//! The CA, and every port that serves under its certificate.

use std::sync::Arc;

use anyhow::Result;
use futures::FutureExt;
use rbacd_identity::{CaMetrics, TlsHandshake};
use rbacd_kube::{Aggregation, FrontProxy, keep_ca_bundle, publish_trust_bundle, start_authority};
use rbacd_server::{Backend, Grpc, serve_tls_ads, serve_tls_api, serve_webhooks};
use tokio::{sync::watch, task::JoinSet};

use crate::{Kubernetes, Tls, spawn, trust};

/// The server is ready once the CA is loaded.
pub async fn serve(
    kube: Kubernetes,
    tls: Tls,
    backend: Arc<Backend>,
    grpc: Arc<Grpc>,
    is_ready: watch::Sender<bool>,
) -> Result<()> {
    let (Kubernetes { cluster, namespace, .. }, stop, metrics) = (kube, &backend.stop, CaMetrics::default());
    metrics.register(&mut backend.metrics.registry());
    let api = tls.api.map(|listener| (listener, FrontProxy::watch(&cluster, stop.clone())));
    let load = async {
        let domains = trust::domains(&grpc.fleet.index).await;
        start_authority(&cluster, &namespace, domains, metrics, stop.clone()).await
    };
    let Some(loaded) = stop.run_until_cancelled(load).await.filter(|_| !stop.is_cancelled()) else { return Ok(()) };
    let authority = loaded?;
    let certificate = authority.serving_certificate(&tls.server_names)?;
    spawn(stop, trust::follow(grpc.fleet.clone(), authority.published()));
    spawn(stop, publish_trust_bundle(cluster.clone(), namespace.clone(), authority.published()));
    tracing::info!(xds = %tls.ads.local_addr()?, "listening with TLS");
    is_ready.send_replace(true);

    let handshake = TlsHandshake::new(certificate);
    let mut servers: JoinSet<Result<()>> = JoinSet::new();
    if let Some((listener, injector)) = tls.webhooks {
        spawn(stop, keep_ca_bundle(cluster.clone(), authority.trust_bundle()));
        servers.spawn(serve_webhooks(backend.clone(), listener, handshake.clone(), injector).map(Ok));
    }
    if let Some((listener, front_proxy)) = api {
        let aggregation = Aggregation::new(&cluster, &namespace, authority.trust_bundle(), front_proxy);
        servers.spawn(serve_tls_api(backend.clone(), listener, handshake.clone(), aggregation).map(Ok));
    }
    servers.spawn(serve_tls_ads(grpc, tls.ads, handshake, authority, tls.ads_options).map(Ok));
    while let Some(ended) = servers.join_next().await {
        ended??;
    }
    Ok(())
}
