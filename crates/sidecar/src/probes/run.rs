//! One probe, with the kubelet's idea of success.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use http::{HeaderMap, HeaderName, HeaderValue};
use reqwest::redirect;
use tokio::net::TcpSocket;
use tonic::transport::Endpoint;
use tonic_health::pb::{HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient};

use super::{Action, Header, Probe, Scheme};
use crate::application::{self, Application};

const MOST_REDIRECTS: usize = 10;

pub(super) struct Prober {
    application: Application,
    http: reqwest::Client,
}

impl Prober {
    pub fn new(application: Application) -> reqwest::Result<Self> {
        let redirects = redirect::Policy::custom(|attempt| match attempt.previous() {
            [first, ..] if first.host() != attempt.url().host() => attempt.stop(),
            earlier if earlier.len() >= MOST_REDIRECTS => attempt.error("too many redirects"),
            _ => attempt.follow(),
        });
        // Applications keep probes out of their logs by this prefix.
        let http = application.http_client().user_agent("kube-probe/rbacd").redirect(redirects).build()?;
        Ok(Self { application, http })
    }

    pub async fn run(&self, probe: &Probe) -> Result<()> {
        let at = |port: &std::num::NonZeroU16| SocketAddr::new(self.application.pod_ip, port.get());
        let source = self.application.source();
        let attempt = async {
            match &probe.action {
                Action::HttpGet { port, path, scheme, http_headers } => {
                    self.get(*scheme, at(port), path, http_headers).await
                }
                Action::TcpSocket { port } => connect(source, at(port)).await,
                Action::Grpc { port, service } => {
                    check_health(source, at(port), service.clone().unwrap_or_default()).await
                }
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
        let url = application::url(scheme, app, path);
        // A query may hold a credential, so errors go without their URL.
        let status = self.http.get(url).headers(headers).send().await.map_err(reqwest::Error::without_url)?.status();
        ensure!(status.is_success() || status.is_redirection(), "status {status}");
        Ok(())
    }
}

async fn connect(source: IpAddr, app: SocketAddr) -> Result<()> {
    let socket = if source.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.bind((source, 0).into())?;
    socket.connect(app).await?;
    Ok(())
}

async fn check_health(source: IpAddr, app: SocketAddr, service: String) -> Result<()> {
    let endpoint = Endpoint::from_shared(format!("http://{app}"))?.local_address(Some(source));
    let answer = HealthClient::new(endpoint.connect().await?).check(HealthCheckRequest { service }).await?;
    let status = answer.into_inner().status();
    ensure!(status == ServingStatus::Serving, "health status {}", status.as_str_name());
    Ok(())
}
