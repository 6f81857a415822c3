//! How rustls is told to check the other end of a handshake.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::verify_server_name;
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{CertificateError, DigitallySignedStruct, DistinguishedName, Error, SignatureScheme};
use webpki::KeyUsage;

use crate::paths::{Paths, tls_error};
use crate::revocation::RevocationLists;
use crate::x509;

fn algorithms() -> WebPkiSupportedAlgorithms {
    x509::crypto().signature_verification_algorithms
}

/// For rbacd's own certificate.
#[derive(Debug)]
pub struct ServerVerifier {
    pub paths: Arc<Paths>,
    pub lists: Option<Arc<RevocationLists>>,
}

impl ServerCertVerifier for ServerVerifier {
    /// A CA without a list passes, since the caller's copy of the lists may be older than rbacd's CA.
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.paths.verify(leaf, intermediates, KeyUsage::server_auth(), now).map_err(tls_error)?;
        verify_server_name(&ParsedCertificate::try_from(leaf)?, name)?;
        let is_revoked = |certificate| self.lists.as_ref().is_some_and(|lists| lists.revokes(certificate));
        if [leaf].into_iter().chain(intermediates).any(is_revoked) {
            return Err(CertificateError::Revoked.into());
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &algorithms())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &algorithms())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        algorithms().supported_schemes()
    }
}

/// Lets a client show no certificate, but not one of another root. It does not look at the revocation lists.
#[derive(Debug)]
pub struct ClientVerifier {
    paths: Arc<Paths>,
    root_names: Vec<DistinguishedName>,
}

impl ClientVerifier {
    pub fn new(paths: Arc<Paths>) -> Self {
        let roots = paths.roots.iter().filter_map(|root| x509::parse(root).ok());
        let root_names = roots.map(|root| root.subject().as_raw().to_vec().into()).collect();
        Self { paths, root_names }
    }
}

impl ClientCertVerifier for ClientVerifier {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &self.root_names
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.paths.verify(leaf, intermediates, KeyUsage::client_auth(), now).map_err(tls_error)?;
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &algorithms())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &algorithms())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        algorithms().supported_schemes()
    }
}
