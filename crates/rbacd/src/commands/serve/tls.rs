//! The CA, and every port that serves under its certificate.

use std::{net::SocketAddr, num::NonZeroUsize, sync::Arc, time::Duration};

use anyhow::Result;
use futures::TryFutureExt;
use rbacd_identity::{CaMetrics, TlsListener};
use rbacd_kube::{Aggregation, Cluster, FrontProxy, keep_ca_bundle, publish_trust_bundle, start_authority};
use rbacd_server::{Control, TlsAdsOptions, serve_tls_ads, serve_tls_api, serve_webhooks};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::{listen, replicas::TlsPort, webhooks};
use crate::commands::{agent::server_name, cert::ttl};

#[derive(clap::Args)]
#[group(id = "tls")]
pub struct Args {
    /// With --kube, be the mesh's CA, and serve certificates and ADS over TLS here
    #[arg(long, value_name = "ADDR", conflicts_with = "files", requires = "server_names")]
    tls_xds_addr: Option<SocketAddr>,
    /// A DNS name or IP address for rbacd's own certificate; may be repeated
    #[arg(long = "server-name", value_name = "NAME", value_parser = server_name, requires = "tls_xds_addr")]
    server_names: Vec<String>,
    /// How long a workload's certificate is valid
    #[arg(long, value_name = "DURATION", default_value = "24h", value_parser = ttl)]
    workload_cert_ttl: Duration,
    /// How many proxies of one ServiceAccount this replica serves at once
    #[arg(long, value_name = "COUNT", default_value = "10000")]
    max_streams_per_identity: NonZeroUsize,
    #[command(flatten)]
    webhooks: webhooks::Args,
}

impl Args {
    /// Takes the ports now, so that a clash stops the start. The result loads the CA and then serves them.
    pub fn bind(
        self,
        cluster: &Cluster,
        namespace: &str,
        revision: &str,
        api: Option<TlsPort>,
        control: &Arc<Control>,
        stop: &CancellationToken,
    ) -> Result<Option<impl Future<Output = Result<()>> + use<>>> {
        let Some(xds_addr) = self.tls_xds_addr else { return Ok(None) };
        let ads = listen(xds_addr, "--tls-xds-addr")?;
        let webhooks = self.webhooks.bind(&self.server_names[0], ads.local_addr()?.port(), revision)?;
        let (cluster, namespace, control, stop) =
            (cluster.clone(), namespace.to_owned(), control.clone(), stop.clone());
        let starting = control.hold_readiness();
        Ok(Some(async move {
            let metrics = CaMetrics::default();
            control.register_metrics_of(&metrics);
            let front_proxy = api.as_ref().map(|_| FrontProxy::watch(&cluster, stop.clone()));
            let load = async {
                start_authority(&cluster, &namespace, control.trust_domains().await, metrics, stop.clone()).await
            };
            let Some(loaded) = stop.run_until_cancelled(load).await.filter(|_| !stop.is_cancelled()) else {
                return Ok(());
            };
            let authority = loaded?;
            let advertised = api.as_ref().and_then(|api| api.advertised_ip).map(|ip| ip.to_string());
            let names: Vec<String> = self.server_names.into_iter().chain(advertised).collect();
            let certificate = authority.serving_certificate(&names)?;
            control.follow_trust(authority.published());
            let publishing = publish_trust_bundle(cluster.clone(), namespace.clone(), authority.published());
            tokio::spawn(stop.clone().run_until_cancelled_owned(publishing));
            tracing::info!(xds = %ads.local_addr()?, "listening with TLS");
            drop(starting);

            let mut servers: JoinSet<Result<()>> = JoinSet::new();
            if let Some((listener, injector)) = webhooks {
                let (listener, bundle) = (TlsListener::new(listener, certificate.clone()), authority.trust_bundle());
                tokio::spawn(stop.clone().run_until_cancelled_owned(keep_ca_bundle(cluster.clone(), bundle)));
                servers.spawn(serve_webhooks(control.clone(), listener, injector).err_into());
            }
            if let Some((TlsPort { listener, .. }, front_proxy)) = api.zip(front_proxy) {
                let listener = TlsListener::new(listener, certificate.clone());
                let aggregation = Aggregation::new(&cluster, &namespace, authority.trust_bundle(), front_proxy);
                servers.spawn(serve_tls_api(control.clone(), listener, aggregation).err_into());
            }
            let ads = TlsListener::new(ads, certificate).identifying_workloads();
            let mut options = TlsAdsOptions::default();
            options.certificate_ttl = self.workload_cert_ttl;
            options.max_streams_per_identity = self.max_streams_per_identity.get();
            servers.spawn(serve_tls_ads(control, ads, authority, options).err_into());
            while let Some(ended) = servers.join_next().await {
                ended??;
            }
            Ok(())
        }))
    }
}
