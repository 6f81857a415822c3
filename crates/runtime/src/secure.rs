//! The CA, and every port that serves under its certificate.

use std::sync::Arc;

use anyhow::Result;
use futures::FutureExt;
use rbacd_identity::{CaMetrics, TlsHandshake};
use rbacd_kube::{
    Aggregation, FrontProxy, IstioMode, Readers, Signer, follow_istio_trust, keep_ca_bundle, publish_trust_bundle,
    start_authority,
};
use rbacd_server::{Backend, Grpc, Move, serve_istio_reports, serve_tls_ads, serve_tls_api, serve_webhooks};
use tokio::{sync::watch, task::JoinSet};

use crate::{Istio, Kubernetes, Tls, spawn, trust};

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
        let (signer, istios) = match &tls.istio {
            None => (Signer::Own, None),
            Some(Istio { mode: IstioMode::Watch, .. }) => (Signer::Private, None),
            Some(Istio { mode: IstioMode::Move, namespace, .. }) => {
                let istios = follow_istio_trust(&cluster, namespace, stop).await;
                (Signer::Istio(namespace.clone(), istios.clone()), Some(istios))
            }
        };
        anyhow::Ok((start_authority(&cluster, &namespace, signer, domains, metrics, stop.clone()).await?, istios))
    };
    let Some(loaded) = stop.run_until_cancelled(load).await.filter(|_| !stop.is_cancelled()) else { return Ok(()) };
    let (authority, istios) = loaded?;
    let certificate = authority.serving_certificate(&tls.server_names)?;
    spawn(stop, trust::follow(grpc.fleet.clone(), authority.published()));
    let readers = match tls.istio.as_ref().map(|istio| istio.mode) {
        None => Readers::Mesh,
        Some(IstioMode::Watch) => Readers::Nobody,
        Some(IstioMode::Move) => Readers::Revision(grpc.fleet.index.catalog().revision().to_owned()),
    };
    spawn(stop, publish_trust_bundle(cluster.clone(), namespace.clone(), readers, authority.published()));
    let xds = tls.ads.as_ref().map(|ads| ads.local_addr()).transpose()?;
    tracing::info!(xds = xds.map(tracing::field::display), "listening with TLS");
    is_ready.send_replace(true);

    let handshake = TlsHandshake::new(certificate);
    let mut servers: JoinSet<Result<()>> = JoinSet::new();
    if let Some((listener, injector)) = tls.webhooks {
        spawn(stop, keep_ca_bundle(cluster.clone(), authority.trust_bundle()));
        let moving = tls.istio.as_ref().zip(istios.clone()).map(|(istio, istios)| Move {
            distrust: authority.distrust_with(istios, &mut backend.metrics.registry()),
            istio_revision: istio.revision.clone(),
            index: grpc.fleet.index.clone(),
        });
        servers.spawn(serve_webhooks(backend.clone(), listener, handshake.clone(), injector, moving).map(Ok));
    }
    if let Some((listener, front_proxy)) = api {
        let aggregation = Aggregation::new(&cluster, &namespace, authority.trust_bundle(), front_proxy);
        servers.spawn(serve_tls_api(backend.clone(), listener, handshake.clone(), aggregation).map(Ok));
    }
    if let Some(Istio { namespace, ca, reports, .. }) = tls.istio {
        let (issuer, stop) = (authority.clone(), stop.clone());
        // Nothing else waits for istiod.
        let handshake = async move {
            let istios = match istios {
                Some(istios) => istios,
                None => follow_istio_trust(&cluster, &namespace, &stop).await,
            };
            let certificate = issuer.certificate_from(ca, istios.clone()).await;
            tracing::info!("taking the reports of Istio's sidecars");
            TlsHandshake::new(certificate).identifying_workloads_under(istios)
        };
        let most = tls.ads_options.max_streams_per_identity;
        servers.spawn(serve_istio_reports(grpc.clone(), reports, handshake, authority.clone(), most).map(Ok));
    }
    if let Some(ads) = tls.ads {
        servers.spawn(serve_tls_ads(grpc, ads, handshake, authority, tls.ads_options).map(Ok));
    }
    while let Some(ended) = servers.join_next().await {
        ended??;
    }
    Ok(())
}
