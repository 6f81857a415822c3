//! The certificate service.

use std::net::{Ipv6Addr, SocketAddr};
use std::time::{Duration, Instant};

use axum::extract::{ConnectInfo, State};
use axum::middleware::{self, Next};
use parking_lot::Mutex;
use rbacd_ports::Call;
use tonic::service::Routes;
use tonic::{Code, Request, Response, Status};

use super::quota::Quota;
use crate::proto::certificate_service_server::{CertificateService, CertificateServiceServer};
use crate::proto::{SignRequest, SignResponse};
use crate::{Authority, Reason, Refusal, TlsPeer, TokenTurns, x509};

const MAX_REQUEST_BYTES: usize = 16 * 1024;

struct Signer {
    authority: Authority,
    ttl: Duration,
    reviews: TokenTurns,
    quota: Mutex<Quota>,
}

impl Authority {
    /// The gRPC service that signs workloads' keys. It must be served over TLS.
    pub fn certificate_service(&self, ttl: Duration) -> Routes {
        let (reviews, quota) = (TokenTurns::default(), Mutex::new(Quota::new(Instant::now())));
        let signer = Signer { authority: self.clone(), ttl, reviews, quota };
        let routes = Routes::new(CertificateServiceServer::new(signer).max_decoding_message_size(MAX_REQUEST_BYTES));
        routes.into_axum_router().route_layer(middleware::from_fn_with_state(self.clone(), count_oversized)).into()
    }
}

/// tonic refuses these by their stated length, before the signer sees them.
async fn count_oversized(
    State(authority): State<Authority>,
    request: axum::extract::Request,
    next: Next,
) -> axum::response::Response {
    let caller = request.extensions().get::<ConnectInfo<TlsPeer>>().map(|peer| peer.address);
    let response = next.run(request).await;
    if Status::from_header_map(response.headers()).is_none_or(|status| status.code() != Code::OutOfRange) {
        return response;
    }
    let refusal = Refusal::new(Reason::TooLarge, format!("a signing request has at most {MAX_REQUEST_BYTES} bytes"));
    Status::from(authority.refuse(caller, refusal)).into_http()
}

impl Signer {
    async fn chain_for(&self, request: &Request<SignRequest>, caller: Option<SocketAddr>) -> Result<String, Refusal> {
        let Authority { tokens, trust_domains, ca, metrics, .. } = &self.authority;
        let header = request.metadata().get("authorization").and_then(|value| value.to_str().ok());
        let token = header.and_then(|value| value.strip_prefix("Bearer ")).unwrap_or_default();
        let (tokens, shown, trust_domain) = (tokens.clone(), token.to_owned(), trust_domains.borrow().own.clone());
        let review = async move { tokens.identify(&shown, &trust_domain).await };
        let source = caller.map_or(Ipv6Addr::UNSPECIFIED.into(), |caller| caller.ip());
        let holder = self.reviews.review(token, source, review).await?;
        self.quota.lock().charge(&holder, Instant::now())?;
        if let Some(call) = request.extensions().get::<Call>() {
            call.vouch();
        }
        let id = holder.id;
        let key = x509::requested_key(&request.get_ref().csr)
            .map_err(|error| Refusal::new(Reason::BadRequest, format!("the signing request is unusable: {error}")))?;
        let ca = ca.borrow().clone();
        let chain = ca.sign_workload(&id, &key, self.ttl);
        let chain = chain.map_err(|error| Refusal::new(Reason::Unavailable, format!("{error:#}")))?;
        metrics.issued();
        tracing::debug!(%id, "signed a certificate");
        Ok(x509::to_pem(&chain))
    }
}

#[tonic::async_trait]
impl CertificateService for Signer {
    async fn sign(&self, request: Request<SignRequest>) -> Result<Response<SignResponse>, Status> {
        let caller = request.extensions().get::<ConnectInfo<TlsPeer>>().map(|peer| peer.address);
        let chain = self.chain_for(&request, caller).await.map_err(|refusal| self.authority.refuse(caller, refusal))?;
        Ok(Response::new(SignResponse { certificate_chain: chain }))
    }
}
