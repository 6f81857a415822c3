//! istio-agent's secret discovery service, from which istiod's listeners and clusters take their certificates.

use std::future::ready;
use std::net::SocketAddr;
use std::sync::Arc;

use envoy_types::pb::envoy::config::core::v3::{DataSource, data_source::Specifier};
use envoy_types::pb::envoy::extensions::transport_sockets::tls::v3::{
    CertificateValidationContext, Secret, TlsCertificate, secret,
};
use envoy_types::pb::envoy::service::discovery::v3::{
    DeltaDiscoveryRequest, DeltaDiscoveryResponse, DiscoveryRequest, DiscoveryResponse,
};
use envoy_types::pb::envoy::service::secret::v3::secret_discovery_service_server::{
    SecretDiscoveryService, SecretDiscoveryServiceServer,
};
use envoy_types::pb::google::protobuf::Any;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use hyper::body::Incoming;
use prost::Message;
use tonic::{Request, Response, Status, Streaming};
use tower::ServiceExt;

use crate::Identity;
use crate::apps::listener::{Listener, serve_http};

pub async fn serve(address: SocketAddr, identity: Identity) -> Listener {
    let service = SecretDiscoveryServiceServer::new(Secrets(identity.into()));
    let answer = move |request: http::Request<Incoming>| {
        let call = service.clone().oneshot(request);
        async move { call.await.unwrap_or_else(|never| match never {}) }
    };
    Listener::start(address, move |stream| serve_http(stream, answer.clone())).await
}

struct Secrets(Arc<Identity>);

fn answer(identity: &Identity, request: DiscoveryRequest) -> DiscoveryResponse {
    let inline =
        |pem: &String| Some(DataSource { specifier: Some(Specifier::InlineString(pem.clone())), ..Default::default() });
    let secret = |name: String| {
        let kind = if name == "ROOTCA" {
            let trusted_ca = inline(&identity.root_cert);
            secret::Type::ValidationContext(CertificateValidationContext { trusted_ca, ..Default::default() })
        } else {
            let (certificate_chain, private_key) = (inline(&identity.cert_chain), inline(&identity.key));
            secret::Type::TlsCertificate(TlsCertificate { certificate_chain, private_key, ..Default::default() })
        };
        Any { type_url: request.type_url.clone(), value: Secret { name, r#type: Some(kind) }.encode_to_vec() }
    };
    let resources = request.resource_names.iter().cloned().map(secret).collect();
    DiscoveryResponse { resources, type_url: request.type_url, nonce: "1".to_owned(), ..Default::default() }
}

#[tonic::async_trait]
impl SecretDiscoveryService for Secrets {
    type DeltaSecretsStream = BoxStream<'static, Result<DeltaDiscoveryResponse, Status>>;
    type StreamSecretsStream = BoxStream<'static, Result<DiscoveryResponse, Status>>;

    async fn stream_secrets(
        &self,
        requests: Request<Streaming<DiscoveryRequest>>,
    ) -> Result<Response<Self::StreamSecretsStream>, Status> {
        let identity = self.0.clone();
        let new = requests.into_inner().try_filter(|request| ready(request.response_nonce.is_empty()));
        Ok(Response::new(new.map_ok(move |request| answer(&identity, request)).boxed()))
    }

    async fn delta_secrets(
        &self,
        _: Request<Streaming<DeltaDiscoveryRequest>>,
    ) -> Result<Response<Self::DeltaSecretsStream>, Status> {
        Err(Status::unimplemented("istiod's listeners do not ask so"))
    }

    async fn fetch_secrets(&self, _: Request<DiscoveryRequest>) -> Result<Response<DiscoveryResponse>, Status> {
        Err(Status::unimplemented("istiod's listeners do not ask so"))
    }
}
