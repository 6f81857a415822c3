//! Requests to a running rbacd's status API.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use reqwest::{RequestBuilder, Url};
use serde::{Serialize, de::DeserializeOwned};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(90);

/// The flags that say which rbacd to ask.
#[derive(clap::Args, Clone, Debug)]
pub struct Server {
    /// The address of rbacd's HTTP API
    #[arg(long, value_name = "URL", env = "RBACD_SERVER", default_value = "http://127.0.0.1:15014", value_parser = parse_url)]
    server: Url,
}

pub struct Client {
    http: reqwest::Client,
    base: Url,
}

impl Server {
    pub async fn connect(&self) -> Result<Client> {
        Client::new(self.server.clone())
    }
}

/// Takes the `HOST:PORT` that `serve --http-addr` was given, too.
pub fn parse_url(text: &str) -> Result<Url, String> {
    let url = if text.contains("://") { text.parse() } else { format!("http://{text}").parse() };
    url.map_err(|error| format!("{error}; write it like http://127.0.0.1:15014"))
}

impl Client {
    pub fn new(base: Url) -> Result<Self> {
        rbacd_sources::install_crypto_provider();
        let http = reqwest::Client::builder().timeout(REQUEST_TIMEOUT).no_proxy().build()?;
        Ok(Self { http, base })
    }

    pub async fn get<T: DeserializeOwned>(&self, route: &str, query: &impl Serialize) -> Result<T> {
        self.send(self.http.get(self.base.join(route)?).query(query)).await
    }

    pub async fn post<T: DeserializeOwned>(&self, route: &str, body: &impl Serialize) -> Result<T> {
        self.send(self.http.post(self.base.join(route)?).json(body)).await
    }

    async fn send<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T> {
        let response = request.send().await.map_err(|error| {
            let cause = anyhow!(error);
            anyhow!(
                "cannot reach rbacd at {}: {}; is it running, and is --server right?",
                self.base,
                cause.root_cause()
            )
        })?;
        let status = response.status();
        if !status.is_success() {
            let body = response.text().await?;
            let json: serde_json::Value = serde_json::from_str(&body).unwrap_or_default();
            bail!("rbacd answered {status}: {}", json["error"].as_str().unwrap_or(body.trim()));
        }
        response.json().await.with_context(|| format!("the answer of {} is not rbacd's", self.base))
    }
}
