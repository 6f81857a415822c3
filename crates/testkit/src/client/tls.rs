use std::net::Ipv4Addr;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::verify_server_cert_signed_by_trust_anchor;
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use x509_parser::extensions::GeneralName;

use super::Reply;
use crate::{Identity, web};

/// The certificate that a server presented.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServerCertificate {
    pub der: Vec<u8>,
}

impl ServerCertificate {
    pub fn uri_sans(&self) -> Vec<String> {
        let (_, certificate) = x509_parser::parse_x509_certificate(&self.der).expect("a verified certificate parses");
        let extension = certificate.subject_alternative_name().expect("a readable SAN extension");
        let names = extension.iter().flat_map(|extension| &extension.value.general_names);
        names.filter_map(|name| if let GeneralName::URI(uri) = name { Some(uri.to_string()) } else { None }).collect()
    }

    pub fn belongs_to(&self, identity: &Identity) -> bool {
        identity.certificates().first().is_some_and(|leaf| leaf.as_ref() == self.der)
    }
}

pub(super) async fn handshake(
    stream: TcpStream,
    identity: &Identity,
    sni: Option<&str>,
    alpn: Vec<Vec<u8>>,
) -> Result<(TlsStream<TcpStream>, ServerCertificate), Reply> {
    let algorithms = web::crypto().signature_verification_algorithms;
    let key = PrivateKeyDer::from_pem_slice(identity.key.as_bytes()).expect("a PEM key");
    let mut config = web::tls_builder()
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(AnyNameVerifier { roots: identity.roots(), algorithms }))
        .with_client_auth_cert(identity.certificates(), key)
        .expect("the key suits the certificate");
    config.alpn_protocols = alpn;
    // rustls sends no SNI for an IP address.
    let name = match sni {
        Some(name) => ServerName::try_from(name.to_owned()).expect("the SNI is a DNS name"),
        None => Ipv4Addr::LOCALHOST.into(),
    };
    let stream = TlsConnector::from(Arc::new(config)).connect(name, stream).await.map_err(|error| {
        match error.get_ref().and_then(|cause| cause.downcast_ref()) {
            Some(Error::InvalidCertificate(_)) => Reply::Unreachable(error.to_string()),
            _ => Reply::closed(error),
        }
    })?;
    let der = stream.get_ref().1.peer_certificates().expect("a verified server has a certificate")[0].to_vec();
    Ok((stream, ServerCertificate { der }))
}

/// Checks the chain but no host name, of which a SPIFFE certificate has none.
#[derive(Debug)]
struct AnyNameVerifier {
    roots: RootCertStore,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for AnyNameVerifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        _name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let leaf = ParsedCertificate::try_from(leaf)?;
        verify_server_cert_signed_by_trust_anchor(&leaf, &self.roots, intermediates, now, self.algorithms.all)?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
