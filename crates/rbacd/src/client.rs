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
    /// With the endpoint that was last found. Replicas come and go, and tokens and the aggregated API expire.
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
        Ok(Self(Way::Fixed(Endpoint::direct(base)?)))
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
        complete: impl Fn(RequestBuilder) -> RequestBuilder,
    ) -> Result<T> {
        let ask = async |endpoint: &Endpoint| -> Result<T> {
            let response = endpoint.send(complete(endpoint.request(method.clone(), route)?)).await?;
            response.json().await.with_context(|| format!("the answer of {} is not rbacd's", endpoint.base()))
        };
        let (cluster, last) = match &self.0 {
            Way::Fixed(endpoint) => return ask(endpoint).await,
            Way::Found(cluster, last) => (cluster, last),
        };
        // No route changes anything, so a request that fails on the old way can be repeated on a new one.
        let known = last.lock().await.clone();
        if let Some(endpoint) = known
            && let Ok(answer) = ask(&endpoint).await
        {
            return Ok(answer);
        }
        let endpoint = cluster.find().await?;
        *last.lock().await = Some(endpoint.clone());
        ask(&endpoint).await
    }
}
