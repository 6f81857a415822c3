//! One probe, with the kubelet's idea of success.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use http::{HeaderMap, HeaderName, HeaderValue};
use rbacd_policy::well_known::SIDECAR_SOURCE;
use reqwest::redirect;
use tokio::net::TcpSocket;
use tonic::transport::Endpoint;
use tonic_health::pb::{HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient};

use super::{Action, Header, Probe, Scheme};

const MOST_REDIRECTS: usize = 10;

pub(super) struct Prober {
    pod_ip: IpAddr,
    http: reqwest::Client,
}

impl Prober {
    pub fn new(pod_ip: IpAddr) -> reqwest::Result<Self> {
        let redirects = redirect::Policy::custom(|attempt| match attempt.previous() {
            [first, ..] if first.host() != attempt.url().host() => attempt.stop(),
            earlier if earlier.len() >= MOST_REDIRECTS => attempt.error("too many redirects"),
            _ => attempt.follow(),
        });
        let http = reqwest::Client::builder()
            .local_address(IpAddr::from(SIDECAR_SOURCE))
            // The kubelet does not check certificates either, and the call never leaves the Pod.
            .tls_danger_accept_invalid_certs(true)
            // Applications keep probes out of their logs by this prefix.
            .user_agent("kube-probe/rbacd")
            .redirect(redirects)
            .no_proxy()
            .pool_max_idle_per_host(0)
            .build()?;
        Ok(Self { pod_ip, http })
    }

    pub async fn run(&self, probe: &Probe) -> Result<()> {
        let at = |port: &std::num::NonZeroU16| SocketAddr::new(self.pod_ip, port.get());
        let attempt = async {
            match &probe.action {
                Action::HttpGet { port, path, scheme, http_headers } => {
                    self.get(*scheme, at(port), path, http_headers).await
                }
                Action::TcpSocket { port } => connect(at(port)).await,
                Action::Grpc { port, service } => check_health(at(port), service.clone().unwrap_or_default()).await,
            }
        };
        let limit = probe.timeout_seconds.map_or(Duration::MAX, Duration::from_secs);
        tokio::time::timeout(limit, attempt).await.ok().with_context(|| format!("no answer in {limit:?}"))?
    }

    async fn get(&self, scheme: Scheme, app: SocketAddr, path: &str, declared: &[Header]) -> Result<()> {
        let scheme = match scheme {
            Scheme::Http => "http",
            Scheme::Https => "https",
        };
        let mut headers = HeaderMap::new();
        for Header { name, value } in declared {
            headers.try_append(HeaderName::try_from(name)?, HeaderValue::try_from(value)?)?;
        }
        // The slash ends the authority, whatever the path holds.
        let url = format!("{scheme}://{app}/{}", path.strip_prefix('/').unwrap_or(path));
        // A query may hold a credential, so errors go without their URL.
        let status = self.http.get(url).headers(headers).send().await.map_err(reqwest::Error::without_url)?.status();
        ensure!(status.is_success() || status.is_redirection(), "status {status}");
        Ok(())
    }
}

async fn connect(app: SocketAddr) -> Result<()> {
    let socket = TcpSocket::new_v4()?;
    socket.bind((SIDECAR_SOURCE, 0).into())?;
    socket.connect(app).await?;
    Ok(())
}

async fn check_health(app: SocketAddr, service: String) -> Result<()> {
    let endpoint = Endpoint::from_shared(format!("http://{app}"))?.local_address(Some(SIDECAR_SOURCE.into()));
    let answer = HealthClient::new(endpoint.connect().await?).check(HealthCheckRequest { service }).await?;
    let status = answer.into_inner().status();
    ensure!(status == ServingStatus::Serving, "health status {}", status.as_str_name());
    Ok(())
}
