//! The flags that say which rbacd to ask.

use anyhow::Result;
use rbacd_api::Client;
use reqwest::Url;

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

impl Server {
    pub async fn connect(&self) -> Result<Client> {
        if self.kube {
            Client::in_cluster(self.rbacd_namespace.clone()).await
        } else {
            Client::new(self.server.clone())
        }
    }
}

/// Takes the `HOST:PORT` that `serve --http-addr` was given, too.
pub fn parse_url(text: &str) -> Result<Url> {
    let url = if text.contains("://") { text.parse() } else { format!("http://{text}").parse() };
    url.map_err(|error| anyhow::anyhow!("{error}; write it like http://127.0.0.1:15014"))
}
