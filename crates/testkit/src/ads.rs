//! An ADS client for requests that no Envoy would send.

use std::net::SocketAddr;

use envoy_types::pb::envoy::config::core::v3::Node;
use envoy_types::pb::envoy::service::discovery::v3::DeltaDiscoveryRequest;
use envoy_types::pb::envoy::service::discovery::v3::aggregated_discovery_service_client::AggregatedDiscoveryServiceClient;
use futures::stream::{self, StreamExt};
use tonic::Status;

use crate::wait::in_time;

/// Subscribes to each batch of clusters in a request of its own, and returns the message that ends the stream.
pub async fn refusal_of_clusters(server: SocketAddr, node_id: &str, batches: Vec<Vec<String>>) -> String {
    let node = Node { id: node_id.to_owned(), ..Node::default() };
    let requests = stream::iter(batches).map(move |names| DeltaDiscoveryRequest {
        node: Some(node.clone()),
        type_url: "type.googleapis.com/envoy.config.cluster.v3.Cluster".to_owned(),
        resource_names_subscribe: names,
        ..DeltaDiscoveryRequest::default()
    });
    let mut client =
        AggregatedDiscoveryServiceClient::connect(format!("http://{server}")).await.expect("an ADS server");
    let read_to_the_end = async {
        let mut responses = client.delta_aggregated_resources(requests.chain(stream::pending())).await?.into_inner();
        while responses.message().await?.is_some() {}
        Ok::<_, Status>(())
    };
    in_time("the end of the stream", read_to_the_end).await.expect_err("a refusal").message().to_owned()
}

/// Opens a stream on a connection of its own and sends nothing. It stays open until the value is dropped.
pub async fn silent_stream(server: SocketAddr) -> Result<impl Sized, String> {
    let mut client =
        AggregatedDiscoveryServiceClient::connect(format!("http://{server}")).await.expect("an ADS server");
    let opened = in_time("a stream", client.delta_aggregated_resources(stream::pending())).await;
    opened.map(|responses| (client, responses)).map_err(|status| status.message().to_owned())
}
