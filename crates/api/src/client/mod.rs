//! Requests to a running rbacd's status API.

mod discovery;
mod endpoint;

use anyhow::{Context, Result};
use endpoint::Endpoint;
use rbacd_kube::{Cluster, Installation};
use reqwest::{Method, Url};
use serde::{Serialize, de::DeserializeOwned};
use tokio::sync::Mutex;

use crate::routes::Route;

pub struct Client(Way);

enum Way {
    Fixed(Endpoint),
    /// With the endpoint that was last found. Replicas come and go, and tokens and the aggregated API expire.
    Found(Box<Installation>, Mutex<Option<Endpoint>>),
}

impl Client {
    pub fn new(base: Url) -> Result<Self> {
        Ok(Self(Way::Fixed(Endpoint::direct(base)?)))
    }

    /// For the rbacd in `namespace`, or else where the chart is installed.
    pub async fn in_cluster(cluster: Cluster, namespace: Option<String>) -> Self {
        Self(Way::Found(Installation::find(cluster, namespace).await.into(), Mutex::default()))
    }

    pub async fn ask<Q: Serialize, T: DeserializeOwned>(&self, route: &Route<Q, T>, question: &Q) -> Result<T> {
        let ask = async |endpoint: &Endpoint| -> Result<T> {
            let response =
                endpoint.send(route.put(question, endpoint.request(route.method.clone(), route.path)?)).await?;
            response.json().await.with_context(|| format!("the answer of {} is not rbacd's", endpoint.base))
        };
        self.on_endpoint(ask).await
    }

    /// For a route that answers in plain text.
    pub async fn text(&self, route: &str) -> Result<String> {
        let get =
            async |endpoint: &Endpoint| Ok(endpoint.send(endpoint.request(Method::GET, route)?).await?.text().await?);
        self.on_endpoint(get).await
    }

    async fn on_endpoint<T>(&self, ask: impl AsyncFn(&Endpoint) -> Result<T>) -> Result<T> {
        let (installation, last) = match &self.0 {
            Way::Fixed(endpoint) => return ask(endpoint).await,
            Way::Found(installation, last) => (installation, last),
        };
        // No route changes anything, so a request that fails on the old way can be repeated on a new one.
        let known = last.lock().await.clone();
        if let Some(endpoint) = known
            && let Ok(answer) = ask(&endpoint).await
        {
            return Ok(answer);
        }
        let endpoint = discovery::find(installation).await?;
        *last.lock().await = Some(endpoint.clone());
        ask(&endpoint).await
    }
}
