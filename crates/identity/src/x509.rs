//! Reading and writing certificates and keys.

use std::sync::{Arc, LazyLock};
use std::time::SystemTime;

use anyhow::{Context, Result, anyhow, bail, ensure};
use pem::{EncodeConfig, LineEnding, Pem};
use rcgen::{KeyPair, PKCS_ECDSA_P256_SHA256, PublicKeyData, SubjectPublicKeyInfo};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use x509_parser::prelude::{FromDer, GeneralName, X509Certificate, X509CertificationRequest};

use crate::SpiffeId;

pub type Certificate = CertificateDer<'static>;

const CERTIFICATE_TAG: &str = "CERTIFICATE";

pub fn crypto() -> Arc<CryptoProvider> {
    #[allow(deprecated, reason = "ring is the project's one crypto library")]
    static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
        let mut provider = rustls::crypto::ring::default_provider();
        // A server picks it whenever it is offered, and a handshake then costs several times as much.
        provider.kx_groups.retain(|group| group.name() != rustls::NamedGroup::secp384r1);
        Arc::new(provider)
    });
    PROVIDER.clone()
}

/// P-256, because Envoy's default TLS client refuses a server on another curve.
pub fn new_key() -> Result<KeyPair> {
    KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256).context("cannot make a key")
}

/// The parser's own errors are dropped, because they quote the input.
fn blocks(text: &[u8]) -> Result<Vec<Pem>> {
    const BEGIN: &[u8] = b"-----BEGIN ";
    let begun = text.windows(BEGIN.len()).filter(|window| *window == BEGIN).count();
    pem::parse_many(text).ok().filter(|blocks| blocks.len() == begun).context("a PEM block is damaged or cut short")
}

/// The contents of the PEM blocks with this tag.
pub fn read_blocks(text: &[u8], tag: &str) -> Result<Vec<Vec<u8>>> {
    Ok(blocks(text)?.into_iter().filter(|block| block.tag() == tag).map(Pem::into_contents).collect())
}

pub fn write_block(tag: &str, der: &[u8]) -> String {
    pem::encode_config(&Pem::new(tag, der), EncodeConfig::new().set_line_ending(LineEnding::LF))
}

/// The certificates in PEM text, of which there must be at least one.
pub fn read_certificates(text: &[u8]) -> Result<Vec<Certificate>> {
    let certificates: Vec<Certificate> = read_blocks(text, CERTIFICATE_TAG)?.into_iter().map(Into::into).collect();
    ensure!(!certificates.is_empty(), "it holds no PEM certificate");
    certificates.iter().try_for_each(|certificate| parse(certificate).map(drop))?;
    Ok(certificates)
}

pub fn read_key(text: &[u8]) -> Result<PrivateKeyDer<'static>> {
    let block = blocks(text)?.into_iter().find(|block| block.tag().ends_with("PRIVATE KEY"));
    let key = block.and_then(|block| PrivateKeyDer::try_from(block.into_contents()).ok());
    key.context("it holds no unencrypted PEM private key")
}

pub fn to_pem(certificates: &[Certificate]) -> String {
    certificates.iter().map(|der| write_block(CERTIFICATE_TAG, der)).collect()
}

pub fn parse<'a>(der: &'a CertificateDer<'_>) -> Result<X509Certificate<'a>> {
    X509Certificate::from_der(der).map(|(_, parsed)| parsed).map_err(|_| anyhow!("a certificate is not valid X.509"))
}

/// Of several, the last, as Kubernetes has it.
pub fn common_name(der: &Certificate) -> Option<String> {
    Some(parse(der).ok()?.subject().iter_common_name().last()?.as_str().ok()?.to_owned())
}

/// When the first of these certificates expires.
pub fn expiry(chain: &[Certificate]) -> Result<SystemTime> {
    let ends = chain.iter().map(|der| Ok(parse(der)?.validity().not_after.to_datetime().into()));
    ends.collect::<Result<Vec<SystemTime>>>()?.into_iter().min().context("there is no certificate")
}

/// Among its alternative names.
pub fn uris<'a>(certificate: &X509Certificate<'a>) -> Vec<&'a str> {
    let extension = certificate.subject_alternative_name().ok().flatten();
    let names = extension.iter().flat_map(|extension| &extension.value.general_names);
    names.filter_map(|name| if let GeneralName::URI(uri) = name { Some(*uri) } else { None }).collect()
}

/// Several URIs are refused: SPIFFE forbids them, and policies would match any one of them.
pub fn spiffe_id(der: &Certificate) -> Result<SpiffeId> {
    let uris = uris(&parse(der)?);
    match uris[..] {
        [uri] => uri.parse(),
        _ => bail!("the certificate has {} URI names instead of one SPIFFE identity", uris.len()),
    }
}

/// The key of a signing request, once the request has shown that its sender holds that key.
pub fn requested_key(csr: &[u8]) -> Result<SubjectPublicKeyInfo> {
    let (_, request) = X509CertificationRequest::from_der(csr).ok().context("it is not PKCS #10 in DER")?;
    let key = SubjectPublicKeyInfo::from_der(request.certification_request_info.subject_pki.raw).ok();
    let key = key.filter(|key| key.algorithm() == &PKCS_ECDSA_P256_SHA256).context("its key is not P-256")?;
    request.verify_signature().ok().context("its signature is wrong")?;
    Ok(key)
}
