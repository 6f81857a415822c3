//! One attempt to get a key set.

use std::{sync::Arc, time::Duration};

use rbacd_policy::{KeySource, Keys, check_key_set};
use rbacd_turns::FairPermits;
use reqwest::{Client, StatusCode, redirect::Policy};
use serde_json::Value;
use tokio::{sync::OnceCell, time::timeout};
use url::Url;

use super::{
    demand::Demand,
    guard::{ForbiddenUrl, Guard, TURN},
};
use crate::{install_crypto_provider, root_cause};

/// Marks each fetch, redirected or not. A tenant chooses the URL, so rbacd's API refuses a request that has it.
pub const KEY_FETCH_HEADER: &str = "rbacd-key-fetch";

/// Each may hold a thread for its name lookup, and Tokio has 512 of those.
const SHARED_FETCHES: usize = 128;
const RESERVED_FETCHES: usize = 256;
pub(super) const FETCHES_PER_NAMESPACE: usize = 16;
const MAX_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_REDIRECTS: usize = 5;

#[derive(Debug, PartialEq, thiserror::Error)]
pub(super) enum FetchError {
    #[error("the first fetch has not finished")]
    Pending,
    #[error("it is not a URL: {0}")]
    Url(#[from] url::ParseError),
    #[error(transparent)]
    Forbidden(#[from] ForbiddenUrl),
    #[error("{0}")]
    Http(String),
    #[error("no answer within {0:?}")]
    Timeout(Duration),
    #[error("the server answers {0}")]
    Status(StatusCode),
    #[error("the answer is larger than {} KiB, which is all the room that its namespace has for it", .0 >> 10)]
    TooLarge(usize),
    #[error("the answer is not UTF-8")]
    NotText,
    #[error("the answer is no key set: {0}")]
    NoKeySet(String),
    #[error("the discovery document has no `jwks_uri`")]
    NoJwksUri,
    #[error("its `jwks_uri` failed: {0}")]
    JwksUri(Box<Self>),
}

pub(super) struct Downloader {
    guard: Guard,
    /// Built at the first need, since that reads the system's certificates.
    client: OnceCell<Client>,
    turns: FairPermits,
}

impl Downloader {
    pub fn new(guard: Guard) -> Self {
        let turns = FairPermits::new(SHARED_FETCHES, RESERVED_FETCHES).at_most(FETCHES_PER_NAMESPACE);
        Self { guard, client: OnceCell::new(), turns }
    }

    pub async fn keys(&self, source: &KeySource, demand: &Demand) -> Result<Keys, FetchError> {
        let client = self.client.get_or_try_init(async || self.build_client()).await?;
        let turn = Arc::new(demand.turn(&self.turns).await);
        TURN.scope(turn, self.fetch(client, source, demand.max_bytes())).await
    }

    async fn fetch(&self, client: &Client, source: &KeySource, max_bytes: usize) -> Result<Keys, FetchError> {
        let limit = source.timeout.min(MAX_TIMEOUT);
        let get = async |url: &str| {
            timeout(limit, self.get(client, url, max_bytes)).await.map_err(|_| FetchError::Timeout(limit))?
        };
        let mut text = get(&source.url).await?;
        if source.discovery {
            let document: Value = serde_json::from_str(&text).unwrap_or_default();
            let url = document["jwks_uri"].as_str().ok_or(FetchError::NoJwksUri)?;
            text = get(url).await.map_err(|cause| FetchError::JwksUri(cause.into()))?;
        }
        check_key_set(&text).map_err(|cause| FetchError::NoKeySet(cause.to_string()))?;
        // An issuer that has withdrawn every key must not have its old ones kept, and Envoy rejects an empty set.
        let is_empty = serde_json::from_str(&text).is_ok_and(|set: Value| set["keys"][0].is_null());
        Ok(if is_empty { Keys::Unavailable } else { Keys::Known(text.into()) })
    }

    async fn get(&self, client: &Client, url: &str, max_bytes: usize) -> Result<String, FetchError> {
        let url = Url::parse(url)?;
        self.guard.check_url(&url)?;
        // The URL may hold credentials.
        let cause = |error: reqwest::Error| FetchError::Http(root_cause(&error.without_url()));
        let mut response = client.get(url).header(KEY_FETCH_HEADER, "1").send().await.map_err(cause)?;
        if !response.status().is_success() {
            return Err(FetchError::Status(response.status()));
        }
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(cause)? {
            body.extend_from_slice(&chunk);
            if body.len() > max_bytes {
                return Err(FetchError::TooLarge(max_bytes));
            }
        }
        String::from_utf8(body).map_err(|_| FetchError::NotText)
    }

    fn build_client(&self) -> Result<Client, FetchError> {
        install_crypto_provider();
        let guard = self.guard;
        let builder = || {
            let redirects = Policy::custom(move |attempt| match guard.check_url(attempt.url()) {
                Ok(()) if attempt.previous().len() > MAX_REDIRECTS => attempt.error("there are too many redirects"),
                Ok(()) => attempt.follow(),
                Err(refusal) => attempt.error(refusal),
            });
            Client::builder()
                // A proxy would resolve names itself, out of the guard's sight.
                .no_proxy()
                .dns_resolver(guard)
                .redirect(redirects)
                .referer(false)
                .pool_max_idle_per_host(0)
                .user_agent(concat!("rbacd/", env!("CARGO_PKG_VERSION")))
        };
        let without_roots = |error: reqwest::Error| {
            tracing::warn!("no https key set can be fetched; set SSL_CERT_FILE: {}", root_cause(&error));
            builder().tls_certs_only([]).build()
        };
        builder().build().or_else(without_roots).map_err(|error| FetchError::Http(root_cause(&error)))
    }
}
