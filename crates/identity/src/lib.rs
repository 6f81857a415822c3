//! Who a workload is: the certificate authority, the checks before it signs, and the client that asks it.
//!
//! ```text
//! agent ── token + CSR ──► certificate service ──► TokenVerifier
//!   │ files                        │ signs with
//! Envoy ── mTLS ──► TlsHandshake ─ Authority ──► trust bundle
//! ```
//!
//! No type here that holds a key or a token implements `Debug`, and no error quotes one.

mod authority;
mod bundle;
mod ca;
mod cert_dir;
mod credentials;
mod enrolment;
mod istiod;
mod lab;
mod paths;
mod refusal;
mod revocation;
mod shared_trust;
mod spiffe;
mod tls;
mod token_turns;
mod uri_constraints;
mod verifiers;
mod x509;

mod proto {
    tonic::include_proto!("rbacd.identity.v1");

    pub mod istio {
        tonic::include_proto!("istio.v1.auth");
    }
}

pub use authority::{Authority, CaMetrics, Delegation, Published, TokenHolder, TokenVerifier};
pub use bundle::TrustBundle;
pub use ca::{Ca, CaFiles};
pub use credentials::Credentials;
pub use enrolment::Enrolment;
pub use istiod::Istiod;
pub use lab::LabCa;
pub use refusal::{Reason, Refusal};
pub use shared_trust::Distrust;
pub use spiffe::{SpiffeId, TrustDomains};
pub use tls::{ClientRoots, ServingCertificate, TlsConnection, TlsHandshake, TlsPeer};
pub use token_turns::TokenTurns;
pub use x509::{Certificate, common_name, crypto};
