//! The certificate services: rbacd's own for agents, and Istio's for ztunnel.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::{ConnectInfo, State};
use axum::middleware::{self, Next};
use parking_lot::Mutex;
use rbacd_ports::Call;
use tonic::service::Routes;
use tonic::{Code, Request, Response, Status};

use super::quota::Quota;
use crate::proto::certificate_service_server::{CertificateService, CertificateServiceServer};
use crate::proto::istio::istio_certificate_service_server::{IstioCertificateService, IstioCertificateServiceServer};
use crate::proto::istio::{CertificateRequest, CertificateResponse};
use crate::proto::{SignRequest, SignResponse};
use crate::{Authority, Ca, Certificate, Delegation, Reason, Refusal, SpiffeId, TlsPeer, TokenHolder, x509};

const MAX_REQUEST_BYTES: usize = 16 * 1024;
const WANTED_IDENTITY: &str = "ImpersonatedIdentity";

struct Signer {
    authority: Authority,
    ttl: Duration,
    delegation: Arc<dyn Delegation>,
    quota: Mutex<Quota>,
}

impl Authority {
    /// The gRPC services that sign workloads' keys. They must be served over TLS.
    pub fn certificate_service(&self, ttl: Duration, delegation: Arc<dyn Delegation>) -> Routes {
        let quota = Mutex::new(Quota::new(Instant::now()));
        let signer = Arc::new(Signer { authority: self.clone(), ttl, delegation, quota });
        let own = CertificateServiceServer::from_arc(signer.clone()).max_decoding_message_size(MAX_REQUEST_BYTES);
        let istio = IstioCertificateServiceServer::from_arc(signer).max_decoding_message_size(MAX_REQUEST_BYTES);
        let routes = Routes::new(own).add_service(istio);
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
    async fn own_chain(&self, request: &Request<SignRequest>) -> Result<SignResponse, Refusal> {
        let holder = self.authority.identify(request.metadata(), caller(request)).await?;
        let (chain, _) = self.sign_for(holder, request, &request.get_ref().csr)?;
        Ok(SignResponse { certificate_chain: x509::to_pem(&chain) })
    }

    async fn delegated_chain(&self, request: &Request<CertificateRequest>) -> Result<CertificateResponse, Refusal> {
        let holder = self.authority.identify(request.metadata(), caller(request)).await?;
        let CertificateRequest { csr, metadata, .. } = request.get_ref();
        let named = metadata.as_ref().and_then(|metadata| metadata.fields.get(WANTED_IDENTITY));
        let id: SpiffeId = named.and_then(|value| value.text.parse().ok()).ok_or_else(|| {
            Refusal::new(Reason::BadRequest, format!("the request has no SPIFFE identity in {WANTED_IDENTITY}"))
        })?;
        let own_domain = self.authority.trust_domains.borrow().own.clone();
        if !SpiffeId::new(&own_domain, id.namespace(), id.service_account()).is_ok_and(|own| own == id) {
            return Err(Refusal::new(Reason::OtherWorkload, format!("{id} is not of the trust domain {own_domain}")));
        }
        self.delegation.check(&holder, &id)?;
        let der = x509::read_blocks(csr.as_bytes(), "CERTIFICATE REQUEST").unwrap_or_default().pop();
        // Each identity has a share of its own, so that one tenant's Pods cannot use up a whole node's.
        let (chain, ca) = self.sign_for(TokenHolder { id, ..holder }, request, &der.unwrap_or_default())?;
        let singly = chain.chunks(1).map(x509::to_pem);
        Ok(CertificateResponse { cert_chain: singly.chain([ca.bundle.to_pem()]).collect() })
    }

    /// Also returns the CA that signed.
    fn sign_for<T>(
        &self,
        holder: TokenHolder,
        request: &Request<T>,
        csr: &[u8],
    ) -> Result<(Vec<Certificate>, Arc<Ca>), Refusal> {
        self.quota.lock().charge(&holder, Instant::now())?;
        if let Some(call) = request.extensions().get::<Call>() {
            call.vouch();
        }
        let id = holder.id;
        let key = x509::requested_key(csr)
            .map_err(|error| Refusal::new(Reason::BadRequest, format!("the signing request is unusable: {error}")))?;
        let ca = self.authority.ca.borrow().clone();
        let chain = ca.sign_workload(&id, &key, self.ttl);
        let chain = chain.map_err(|error| Refusal::new(Reason::Unavailable, format!("{error:#}")))?;
        self.authority.metrics.issued();
        tracing::debug!(%id, "signed a certificate");
        Ok((chain, ca))
    }
}

fn caller<T>(request: &Request<T>) -> Option<SocketAddr> {
    request.extensions().get::<ConnectInfo<TlsPeer>>().map(|peer| peer.address)
}

#[tonic::async_trait]
impl CertificateService for Signer {
    async fn sign(&self, request: Request<SignRequest>) -> Result<Response<SignResponse>, Status> {
        let answer = self.own_chain(&request).await;
        Ok(Response::new(answer.map_err(|refusal| self.authority.refuse(caller(&request), refusal))?))
    }
}

#[tonic::async_trait]
impl IstioCertificateService for Signer {
    async fn create_certificate(
        &self,
        request: Request<CertificateRequest>,
    ) -> Result<Response<CertificateResponse>, Status> {
        let answer = self.delegated_chain(&request).await;
        Ok(Response::new(answer.map_err(|refusal| self.authority.refuse(caller(&request), refusal))?))
    }
}
