//! Fetches an application's metrics for Prometheus, which has no identity and so cannot pass policy.
//!
//! This is a way around policy, and is kept narrow. The application gets a GET of the one URL that its Pod declares.
//! Of the caller's request only a few headers reach it, none of which can name another method, host or path.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    num::NonZeroU16,
    str::FromStr,
    sync::Arc,
};

use anyhow::{Result, anyhow};
use axum::{
    Router,
    body::Body,
    extract::State,
    http::{HeaderMap, HeaderName, StatusCode},
    response::{IntoResponse, Response},
    routing::get,
};
use reqwest::{Url, redirect};
use serde::{Deserialize, Serialize};

use crate::application::{self, Application};

/// Where the agent serves the metrics, on its status port.
pub(crate) const ROUTE: &str = "/app-metrics";
const REQUEST_HEADERS: [&str; 5] =
    ["accept", "accept-encoding", "authorization", "user-agent", "x-prometheus-scrape-timeout-seconds"];
const RESPONSE_HEADERS: [&str; 2] = ["content-type", "content-encoding"];

/// What injection hands to the agent, as the JSON of `--scrape`.
#[derive(Clone, Serialize, Deserialize)]
pub struct Scrape {
    pub(crate) port: NonZeroU16,
    pub(crate) path: String,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) params: BTreeMap<String, String>,
}

impl Scrape {
    /// The route to add to the agent's status server. Needs the process's default rustls provider.
    pub fn router(self, pod_ip: IpAddr) -> Result<Router> {
        let mut url: Url = application::url("http", SocketAddr::new(pod_ip, self.port.get()), &self.path).parse()?;
        if !self.params.is_empty() {
            url.query_pairs_mut().extend_pairs(&self.params);
        }
        // Many frameworks send `/metrics` on to `/metrics/`. Any other redirect would open another path.
        let (origin, with_slash) = (url.origin(), format!("{}/", url.path()));
        let redirects = redirect::Policy::custom(move |attempt| {
            let adds_slash = attempt.url().origin() == origin && attempt.url().path() == with_slash;
            if adds_slash && attempt.previous().len() == 1 { attempt.follow() } else { attempt.stop() }
        });
        let http = Application { pod_ip }.http_client().redirect(redirects).build()?;
        Ok(Router::new().route(ROUTE, get(answer)).with_state(Arc::new((http, url))))
    }
}

impl FromStr for Scrape {
    type Err = anyhow::Error;

    fn from_str(json: &str) -> Result<Self> {
        serde_json::from_str(json).map_err(|error| anyhow!("not a port and path of metrics: {error}"))
    }
}

async fn answer(State(state): State<Arc<(reqwest::Client, Url)>>, headers: HeaderMap) -> Response {
    let (http, url) = &*state;
    // A query may hold a credential, so errors go without their URL.
    let sent = http.get(url.clone()).headers(only(&REQUEST_HEADERS, &headers)).send().await;
    match sent.map_err(reqwest::Error::without_url) {
        Ok(response) if response.status().is_success() => {
            let headers = only(&RESPONSE_HEADERS, response.headers());
            (response.status(), headers, Body::new(reqwest::Body::from(response))).into_response()
        }
        Ok(response) if response.status().is_redirection() => {
            tracing::warn!("the application redirects a scrape; put the final path in prometheus.io/path");
            StatusCode::BAD_GATEWAY.into_response()
        }
        // An error page may tell more than the metrics do.
        Ok(response) => response.status().into_response(),
        Err(cause) => {
            tracing::warn!(cause = format!("{:#}", anyhow!(cause)), "the application failed a scrape");
            StatusCode::BAD_GATEWAY.into_response()
        }
    }
}

fn only(names: &[&str], headers: &HeaderMap) -> HeaderMap {
    let is_listed = |name: &HeaderName| names.contains(&name.as_str());
    headers.iter().filter(|(name, _)| is_listed(name)).map(|(name, value)| (name.clone(), value.clone())).collect()
}
