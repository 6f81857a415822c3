//! Who a workload is: the certificate authority, the checks before it signs, and the agent that asks it.
//!
//! ```text
//! agent ── token + CSR ──► certificate service ── TokenReview ──► Kubernetes
//!   │ files                        │ signs with
//! Envoy ── mTLS ──► TlsListener ── Authority ◄── Secret ──► trust bundle ──► a ConfigMap in each namespace
//! ```
//!
//! No type here that holds a key or a token implements `Debug`, and no error quotes one.

mod agent;
mod authority;
mod bundle;
mod ca;
mod cert_dir;
mod front_proxy;
mod lab;
mod refusal;
mod revocation;
mod server_verifier;
mod spiffe;
mod tls;
mod token;
mod x509;

mod proto {
    tonic::include_proto!("rbacd.identity.v1");
}

pub use agent::{Agent, Enrolment, Launch, WorkDir, drain_seconds, run_envoy};
pub use authority::{Authority, CaMetrics, Published};
pub use bundle::TrustBundle;
pub use front_proxy::FrontProxy;
pub use lab::LabCa;
pub use refusal::{Reason, Refusal};
pub use spiffe::{SpiffeId, TrustDomains};
pub use tls::{ServingCertificate, TlsConnection, TlsListener, TlsPeer};
pub use token::review_token;
