//! How rbacd's own certificate is checked: as rustls does, and then against the revocation lists.

use std::sync::Arc;

use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{CertificateError, DigitallySignedStruct, Error, SignatureScheme};

use crate::revocation::RevocationLists;

#[derive(Debug)]
pub struct ServerVerifier {
    pub paths: Arc<WebPkiServerVerifier>,
    pub lists: Option<Arc<RevocationLists>>,
}

impl ServerCertVerifier for ServerVerifier {
    /// A CA without a list passes, since the caller's copy of the lists may be older than rbacd's CA.
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let verified = self.paths.verify_server_cert(leaf, intermediates, name, ocsp, now)?;
        let is_revoked = |certificate| self.lists.as_ref().is_some_and(|lists| lists.revokes(certificate));
        if [leaf].into_iter().chain(intermediates).any(is_revoked) {
            return Err(CertificateError::Revoked.into());
        }
        Ok(verified)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.paths.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.paths.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.paths.supported_verify_schemes()
    }
}
