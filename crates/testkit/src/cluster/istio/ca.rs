//! Both ends of Istio's certificate service.

use std::convert::Infallible;
use std::future::ready;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::task::{Context, Poll};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use futures::future::BoxFuture;
use http::uri::PathAndQuery;
use serde_json::{Value, json};
use tonic::body::Body;
use tonic::server::NamedService;
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint, Identity, Server, ServerTlsConfig};
use tonic::{Request, Response, Status};
use tonic_prost::ProstCodec;
use tower::Service;

use crate::{OpensslCa, eventually};

pub const NAMESPACE: &str = "istio-system";
/// istiod's, on the node.
pub const ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 244, 0, 250);
pub const PORT: u16 = 15012;
pub const AUDIENCE: &str = "istio-ca";
const HOST: &str = "istiod.istio-system.svc";

#[derive(prost::Message)]
struct SigningRequest {
    #[prost(string, tag = "1")]
    csr: String,
}

#[derive(prost::Message)]
struct Signed {
    /// The root is last.
    #[prost(string, repeated, tag = "1")]
    cert_chain: Vec<String>,
}

/// The PEM chain for a PEM signing request.
pub async fn request(csr: &str, token: &str, roots: &str) -> String {
    let tls = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(roots)).domain_name(HOST);
    let endpoint = Endpoint::from_shared(format!("https://{ADDRESS}:{PORT}")).and_then(|it| it.tls_config(tls));
    let endpoint = endpoint.expect("an address and roots");
    let mut client =
        tonic::client::Grpc::new(eventually("Istio's CA listens", async || endpoint.connect().await).await);
    client.ready().await.expect("a connection to Istio's CA");
    let mut request = Request::new(SigningRequest { csr: csr.to_owned() });
    request.metadata_mut().insert("authorization", format!("Bearer {token}").parse().expect("a token"));
    let method = PathAndQuery::from_static("/istio.v1.auth.IstioCertificateService/CreateCertificate");
    let signed = client.unary(request, method, ProstCodec::<SigningRequest, Signed>::default()).await;
    signed.expect("a certificate from Istio's CA").into_inner().cert_chain.concat()
}

/// Signs for the account that a token names, for as long as the test runs.
pub fn serve(ca: OpensslCa) {
    let own = ca.issue_server(HOST);
    let tls = ServerTlsConfig::new().identity(Identity::from_pem(own.cert_chain, own.key));
    let router = Server::builder().tls_config(tls).expect("a certificate and its key").add_service(Signer(ca.into()));
    tokio::spawn(router.serve(SocketAddr::from((ADDRESS, PORT))));
}

#[derive(Clone)]
struct Signer(Arc<OpensslCa>);

impl Signer {
    fn sign(&self, request: &Request<SigningRequest>) -> Option<Response<Signed>> {
        let claims = request.metadata().get("authorization")?.to_str().ok()?.split('.').nth(1)?;
        let claims: Value = serde_json::from_slice(&URL_SAFE_NO_PAD.decode(claims).ok()?).ok()?;
        let subject = claims["sub"].as_str().filter(|_| claims["aud"] == json!([AUDIENCE]))?;
        let (namespace, account) = subject.strip_prefix("system:serviceaccount:")?.split_once(':')?;
        let leaf = self.0.sign_request(&request.get_ref().csr, &format!("cluster.local/ns/{namespace}/sa/{account}"));
        Some(Response::new(Signed { cert_chain: vec![leaf, self.0.certificate()] }))
    }
}

impl NamedService for Signer {
    const NAME: &str = "istio.v1.auth.IstioCertificateService";
}

impl Service<http::Request<Body>> for Signer {
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        let signer = self.clone();
        let sign = tower::service_fn(move |request: Request<SigningRequest>| {
            ready(signer.sign(&request).ok_or_else(|| Status::unauthenticated("no token for this CA")))
        });
        let mut server = tonic::server::Grpc::new(ProstCodec::<Signed, SigningRequest>::default());
        Box::pin(async move { Ok(server.unary(sign, request).await) })
    }
}
