//! The flags that say which rbacd to ask.

use anyhow::Result;
use clap::builder::ArgPredicate;
use rbacd_api::{Client, NameQuestion, routes};
use rbacd_kube::{Cluster, Installation};
use rbacd_policy::{Name, WorkloadRef};
use reqwest::Url;

use crate::{
    cluster::{ClusterFlags, IMPLIES_KUBE},
    output,
};

#[derive(clap::Args, Clone, Debug)]
pub struct Server {
    /// The address of rbacd's HTTP API
    #[arg(long, value_name = "URL", env = "RBACD_SERVER", default_value = "http://127.0.0.1:15014", value_parser = parse_url)]
    server: Url,
    /// In place of --server, ask the rbacd in the cluster of the usual kubeconfig
    #[arg(long, default_value_ifs = IMPLIES_KUBE, default_value_if("rbacd_namespace", ArgPredicate::IsPresent, "true"))]
    kube: bool,
    #[command(flatten)]
    pub cluster: ClusterFlags,
    /// Where rbacd runs; implies --kube [default: where the chart is installed, or else istio-system]
    #[arg(long, value_name = "NAMESPACE")]
    rbacd_namespace: Option<String>,
}

impl Server {
    pub async fn connect(&self) -> Result<Client> {
        if self.kube {
            Ok(Client::in_cluster(self.cluster.open().await?, self.rbacd_namespace.clone()).await)
        } else {
            Client::new(self.server.clone())
        }
    }

    /// `None` without `--kube`.
    pub async fn installation(&self) -> Result<Option<(Cluster, Installation)>> {
        if !self.kube {
            return Ok(None);
        }
        let cluster = self.cluster.open().await?;
        Ok(Some((cluster.clone(), Installation::find(cluster, self.rbacd_namespace.clone()).await)))
    }

    /// The one that `-n` gave, or else the context's.
    pub async fn namespace(&self, given: Option<&String>) -> Result<String> {
        match given {
            Some(given) => Ok(given.clone()),
            None if self.kube => self.cluster.namespace().await,
            None => self.cluster.namespace().await.map_err(|_| output::usage("name the namespace, with -n")),
        }
    }

    /// `namespace` is the one that `-n` gave.
    pub async fn workload(&self, client: &Client, workload: &WorkloadRef, namespace: Option<&String>) -> Result<Name> {
        let namespace = match workload.literal() {
            Some(name) if workload.has_namespace() => name.namespace.to_string(),
            // It may be a namespace that is called like a kind, which needs no kubeconfig.
            Some(_) => self.namespace(namespace).await.unwrap_or_else(|_| "default".to_owned()),
            None => self.namespace(namespace).await?,
        };
        workload_name(client, workload, namespace).await
    }
}

/// `namespace` is for a workload that names none.
pub async fn workload_name(client: &Client, workload: &WorkloadRef, namespace: String) -> Result<Name> {
    if !workload.has_kind() {
        return Ok(workload.name_in(&namespace));
    }
    client.ask(&routes::WORKLOAD_NAME, &NameQuestion { workload: workload.clone(), namespace }).await
}

/// Takes the `HOST:PORT` that `serve --http-addr` was given, too.
pub fn parse_url(text: &str) -> Result<Url> {
    let url = if text.contains("://") { text.parse() } else { format!("http://{text}").parse() };
    url.map_err(|error| anyhow::anyhow!("{error}; write it like http://127.0.0.1:15014"))
}
