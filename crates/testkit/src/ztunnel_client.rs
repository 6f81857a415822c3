//! A client that asks as ztunnel does, and enforces nothing.

use std::net::SocketAddr;

use envoy_types::pb::envoy::config::core::v3::Node;
use envoy_types::pb::envoy::service::discovery::v3::aggregated_discovery_service_client::AggregatedDiscoveryServiceClient;
use envoy_types::pb::envoy::service::discovery::v3::{DeltaDiscoveryRequest, DeltaDiscoveryResponse};
use envoy_types::pb::google::protobuf::{Struct, Value, value::Kind};
use futures::channel::mpsc::{UnboundedSender, unbounded};
use prost::Message;
use rcgen::{CertificateParams, KeyPair};
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint};
use tonic::{Request, Status, Streaming};
use tonic_prost::ProstCodec;

use crate::Identity;

const CREATE_CERTIFICATE: &str = "/istio.v1.auth.IstioCertificateService/CreateCertificate";
const TYPES: [&str; 2] = ["type.googleapis.com/istio.workload.Address", ZtunnelStream::AUTHORIZATION];

#[derive(Message)]
struct CertificateRequest {
    #[prost(string, tag = "1")]
    csr: String,
    #[prost(message, optional, tag = "4")]
    metadata: Option<Struct>,
}

#[derive(Message)]
struct CertificateResponse {
    #[prost(string, repeated, tag = "1")]
    chain: Vec<String>,
}

pub struct ZtunnelClient {
    channel: Channel,
    token: Option<String>,
}

pub struct ZtunnelStream {
    requests: UnboundedSender<DeltaDiscoveryRequest>,
    responses: Streaming<DeltaDiscoveryResponse>,
}

impl ZtunnelClient {
    pub async fn plaintext(server: SocketAddr) -> Self {
        let endpoint = Endpoint::from_shared(format!("http://{server}")).expect("an address");
        Self { channel: endpoint.connect().await.expect("an ADS server"), token: None }
    }

    /// A real ztunnel shows a token, and no certificate.
    pub async fn tls(server: SocketAddr, name: &str, roots: &str, token: Option<&str>, own: Option<&Identity>) -> Self {
        let tls = ClientTlsConfig::new().domain_name(name).ca_certificate(Certificate::from_pem(roots));
        let own = own.map(|own| tonic::transport::Identity::from_pem(&own.cert_chain, &own.key));
        let endpoint = Endpoint::from_shared(format!("https://{server}")).expect("an address");
        let endpoint = endpoint.tls_config(own.into_iter().fold(tls, ClientTlsConfig::identity)).expect("roots");
        Self { channel: endpoint.connect().await.expect("a TLS server"), token: token.map(|it| it.trim().to_owned()) }
    }

    /// Has a new key signed for a SPIFFE URI.
    pub async fn certificate(&self, uri: &str) -> Result<Identity, Status> {
        let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).expect("a key");
        let csr = CertificateParams::default().serialize_request(&key).and_then(|it| it.pem()).expect("a request");
        let request = self.request(CertificateRequest { csr, metadata: Some(texts(&[("ImpersonatedIdentity", uri)])) });
        let mut client = tonic::client::Grpc::new(self.channel.clone());
        client.ready().await.expect("an open connection");
        let path = http::uri::PathAndQuery::from_static(CREATE_CERTIFICATE);
        let answer = client.unary(request, path, ProstCodec::<_, CertificateResponse>::default()).await?;
        let mut chain = answer.into_inner().chain;
        let root_cert = chain.pop().expect("the roots");
        Ok(Identity { cert_chain: chain.concat(), key: key.serialize_pem(), root_cert })
    }

    /// As the Pod `namespace/name`. ztunnel leaves `cluster` empty.
    pub async fn stream(&self, pod: &str, node: &str, cluster: &str) -> Result<ZtunnelStream, Status> {
        let (namespace, name) = pod.split_once('/').expect("NAMESPACE/NAME");
        let node = Node {
            id: format!("ztunnel~127.0.0.1~{name}.{namespace}~{namespace}.svc.cluster.local"),
            cluster: cluster.to_owned(),
            metadata: Some(texts(&[("NAME", name), ("NAMESPACE", namespace), ("NODE_NAME", node)])),
            ..Node::default()
        };
        let (requests, sent) = unbounded();
        for url in TYPES {
            let first = DeltaDiscoveryRequest { node: Some(node.clone()), type_url: url.into(), ..Default::default() };
            requests.unbounded_send(first).expect("an open channel");
        }
        let mut client = AggregatedDiscoveryServiceClient::new(self.channel.clone());
        let responses = client.delta_aggregated_resources(self.request(sent)).await?.into_inner();
        Ok(ZtunnelStream { requests, responses })
    }

    fn request<T>(&self, message: T) -> Request<T> {
        let mut request = Request::new(message);
        if let Some(token) = &self.token {
            request.metadata_mut().insert("authorization", format!("Bearer {token}").parse().expect("a token"));
        }
        request
    }
}

impl ZtunnelStream {
    pub const AUTHORIZATION: &str = "type.googleapis.com/istio.security.Authorization";

    /// The next response, which it acknowledges.
    pub async fn accept(&mut self) -> Result<DeltaDiscoveryResponse, Status> {
        let response = self.responses.message().await?.ok_or_else(|| Status::unavailable("the stream has ended"))?;
        let (type_url, response_nonce) = (response.type_url.clone(), response.nonce.clone());
        // If it has ended, the next read says why.
        self.requests.unbounded_send(DeltaDiscoveryRequest { type_url, response_nonce, ..Default::default() }).ok();
        Ok(response)
    }

    /// Acknowledges all that comes until `work` is done.
    pub async fn accept_during<T>(&mut self, work: impl Future<Output = T>) -> T {
        let mut work = std::pin::pin!(work);
        loop {
            tokio::select! {
                done = &mut work => return done,
                response = self.accept() => drop(response.expect("an open stream")),
            }
        }
    }
}

fn texts(fields: &[(&str, &str)]) -> Struct {
    let text = |text: &str| Value { kind: Some(Kind::StringValue(text.to_owned())) };
    Struct { fields: fields.iter().map(|(key, value)| ((*key).to_owned(), text(value))).collect() }
}
