//! The certificate service.

use std::time::{Duration, Instant};

use axum::extract::State;
use axum::middleware::{self, Next};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tonic::service::Routes;
use tonic::{Code, Request, Response, Status};

use super::quota::Quota;
use crate::proto::certificate_service_server::{CertificateService, CertificateServiceServer};
use crate::proto::{SignRequest, SignResponse};
use crate::{Authority, Reason, Refusal, TlsPeer, x509};

const MAX_REQUEST_BYTES: usize = 16 * 1024;
/// Anyone who reaches the port can cause a TokenReview, so the load on the API server is bounded.
const MAX_CONCURRENT_REVIEWS: usize = 64;

struct Signer {
    authority: Authority,
    ttl: Duration,
    reviews: Semaphore,
    quota: Mutex<Quota>,
}

impl Authority {
    /// The gRPC service that signs workloads' keys. It must be served over TLS.
    pub fn certificate_service(&self, ttl: Duration) -> Routes {
        let (reviews, quota) = (Semaphore::new(MAX_CONCURRENT_REVIEWS), Mutex::new(Quota::new(Instant::now())));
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
    let caller = request.extensions().get::<TlsPeer>().map(|peer| peer.address);
    let response = next.run(request).await;
    if Status::from_header_map(response.headers()).is_none_or(|status| status.code() != Code::OutOfRange) {
        return response;
    }
    let refusal = Refusal::new(Reason::TooLarge, format!("a signing request has at most {MAX_REQUEST_BYTES} bytes"));
    Status::from(authority.refuse(caller, refusal)).into_http()
}

impl Signer {
    async fn chain_for(&self, request: &Request<SignRequest>) -> Result<String, Refusal> {
        let Authority { tokens, trust_domains, ca, metrics, .. } = &self.authority;
        let permit = self.reviews.try_acquire();
        let _permit = permit.map_err(|_| Refusal::new(Reason::Overloaded, "too many requests at once; try again"))?;
        let header = request.metadata().get("authorization").and_then(|value| value.to_str().ok());
        let token = header.and_then(|value| value.strip_prefix("Bearer ")).unwrap_or_default();
        let trust_domain = trust_domains.borrow().own.clone();
        let holder = tokens.identify(token, &trust_domain).await?;
        self.quota.lock().charge(&holder, Instant::now())?;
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
        let caller = request.extensions().get::<TlsPeer>().map(|peer| peer.address);
        let chain = self.chain_for(&request).await.map_err(|refusal| self.authority.refuse(caller, refusal))?;
        Ok(Response::new(SignResponse { certificate_chain: chain }))
    }
}
