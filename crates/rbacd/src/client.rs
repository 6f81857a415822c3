//! Requests to a running rbacd's status API.

mod cluster;
mod endpoint;

use anyhow::{Context, Result};
use cluster::Cluster;
use endpoint::Endpoint;
use reqwest::{Method, RequestBuilder, Url};
use serde::{Serialize, de::DeserializeOwned};
use tokio::sync::Mutex;

/// The flags that say which rbacd to ask.
#[derive(clap::Args, Clone, Debug)]
pub struct Server {
    /// The address of rbacd's HTTP API
    #[arg(long, value_name = "URL", env = "RBACD_SERVER", default_value = "http://127.0.0.1:15014", value_parser = parse_url)]
    server: Url,
    /// In place of --server, ask the rbacd in the cluster of the usual kubeconfig
    #[arg(long)]
    kube: bool,
    /// With --kube, where rbacd runs [default: where the chart is installed, or else istio-system]
    #[arg(long, value_name = "NAMESPACE", requires = "kube")]
    rbacd_namespace: Option<String>,
}

pub struct Client(Way);

enum Way {
    Fixed(Endpoint),
    /// With the endpoint that last worked. Replicas come and go, and tokens expire.
    Found(Cluster, Mutex<Option<Endpoint>>),
}

impl Server {
    pub async fn connect(&self) -> Result<Client> {
        if !self.kube {
            return Client::new(self.server.clone());
        }
        Ok(Client(Way::Found(Cluster::open(self.rbacd_namespace.clone()).await?, Mutex::default())))
    }
}

/// Takes the `HOST:PORT` that `serve --http-addr` was given, too.
pub fn parse_url(text: &str) -> Result<Url, String> {
    let url = if text.contains("://") { text.parse() } else { format!("http://{text}").parse() };
    url.map_err(|error| format!("{error}; write it like http://127.0.0.1:15014"))
}

impl Client {
    pub fn new(base: Url) -> Result<Self> {
        Ok(Self(Way::Fixed(Endpoint::direct(base, None)?)))
    }

    pub async fn get<T: DeserializeOwned>(&self, route: &str, query: &impl Serialize) -> Result<T> {
        self.send(Method::GET, route, |request| request.query(query)).await
    }

    pub async fn post<T: DeserializeOwned>(&self, route: &str, body: &impl Serialize) -> Result<T> {
        self.send(Method::POST, route, |request| request.json(body)).await
    }

    async fn send<T: DeserializeOwned>(
        &self,
        method: Method,
        route: &str,
        complete: impl FnOnce(RequestBuilder) -> RequestBuilder,
    ) -> Result<T> {
        let endpoint = match &self.0 {
            Way::Fixed(endpoint) => endpoint.clone(),
            Way::Found(cluster, last) => match last.lock().await.take() {
                Some(endpoint) => endpoint,
                None => cluster.find().await?,
            },
        };
        let response = endpoint.send(complete(endpoint.request(method, route)?)).await?;
        let answer =
            response.json().await.with_context(|| format!("the answer of {} is not rbacd's", endpoint.base()))?;
        if let Way::Found(_, last) = &self.0 {
            *last.lock().await = Some(endpoint);
        }
        Ok(answer)
    }
}
