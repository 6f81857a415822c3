//! One way to a status API.

use std::time::Duration;

use anyhow::{Error, Result, anyhow, bail};
use rbacd_identity::TrustBundle;
use rbacd_kube::Relay;
use reqwest::{ClientBuilder, Method, RequestBuilder, Response, Url, header::HeaderValue, redirect::Policy};
use tokio::time::timeout;

use crate::TOKEN_HEADER;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(90);

#[derive(Clone)]
pub struct Endpoint {
    http: reqwest::Client,
    pub base: Url,
    relay: Option<Relay>,
    token: Option<HeaderValue>,
}

impl Endpoint {
    /// Trusts the system's roots.
    pub fn direct(base: Url) -> Result<Self> {
        Self::new(base, reqwest::Client::builder())
    }

    pub fn in_mesh(base: Url, trust: &TrustBundle) -> Result<Self> {
        Self::new(base, reqwest::Client::builder().tls_backend_preconfigured(trust.client_config()?))
    }

    /// Trusts no certificate.
    pub fn plaintext(base: Url) -> Result<Self> {
        Self::new(base, reqwest::Client::builder().tls_certs_only([]))
    }

    fn new(base: Url, builder: ClientBuilder) -> Result<Self> {
        rbacd_sources::install_crypto_provider();
        Ok(Self { http: builder.no_proxy().redirect(Policy::none()).build()?, base, relay: None, token: None })
    }

    pub fn relayed(relay: Relay, namespace: &str) -> Result<Self> {
        let base = format!("https://rbacd.{namespace}.svc").parse()?;
        Ok(Self { relay: Some(relay), ..Self::plaintext(base)? })
    }

    pub fn with_token(self, token: &str) -> Result<Self> {
        let mut token = HeaderValue::from_str(token)?;
        token.set_sensitive(true);
        Ok(Self { token: Some(token), ..self })
    }

    pub fn request(&self, method: Method, route: &str) -> Result<RequestBuilder> {
        let request = self.http.request(method, self.base.join(route)?).timeout(REQUEST_TIMEOUT);
        Ok(self.token.iter().fold(request, |request, token| request.header(TOKEN_HEADER, token)))
    }

    /// Any status but a success is an error.
    pub async fn send(&self, request: RequestBuilder) -> Result<Response> {
        let response = match &self.relay {
            Some(relay) => timeout(REQUEST_TIMEOUT, send_through(relay, request.build()?)).await?,
            None => request.send().await.map_err(Error::new),
        };
        let response = response.map_err(|cause| {
            let (base, cause) = (&self.base, cause.root_cause());
            anyhow!("cannot reach rbacd at {base}: {cause}; is it running, and is that its address?")
        })?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let body = response.text().await?;
        let json: serde_json::Value = serde_json::from_str(&body).unwrap_or_default();
        match json["message"].as_str().filter(|_| self.relay.is_some()) {
            Some(message) => bail!("Kubernetes answered {status}: {message}"),
            None => bail!("rbacd answered {status}: {}", json["error"].as_str().unwrap_or(body.trim())),
        }
    }
}

async fn send_through(relay: &Relay, request: reqwest::Request) -> Result<Response> {
    let body = request.body().and_then(reqwest::Body::as_bytes).unwrap_or_default().to_vec();
    let mut relayed = http::Request::builder().method(request.method()).uri(request.url().as_str()).body(body)?;
    *relayed.headers_mut() = request.headers().clone();
    Ok(relay.send(relayed).await?.into())
}
