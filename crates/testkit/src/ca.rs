use std::net::IpAddr;

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, KeyUsagePurpose, PKCS_ECDSA_P256_SHA256, SanType,
};
use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use time::{Duration, OffsetDateTime};

use crate::Folder;

/// A certificate authority for one test.
pub struct Ca {
    issuer: CertifiedIssuer<'static, KeyPair>,
}

/// A certificate, its key and the roots that its holder trusts, all as PEM.
#[derive(Clone, Debug)]
pub struct Identity {
    pub cert_chain: String,
    pub key: String,
    pub root_cert: String,
}

impl Ca {
    pub fn new() -> Self {
        let mut params = params_valid_now();
        params.distinguished_name.push(DnType::CommonName, format!("test CA {:08x}", rand::random::<u32>()));
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        Self { issuer: CertifiedIssuer::self_signed(params, p256_key()).expect("a CA certificate") }
    }

    pub fn root_cert(&self) -> String {
        self.issuer.pem()
    }

    /// An identity for a principal as policies spell it, such as `cluster.local/ns/shop/sa/orders`.
    pub fn issue(&self, principal: &str) -> Identity {
        self.issue_for(&[&format!("spiffe://{principal}")])
    }

    /// An identity with these SANs, each a URI, an IP address or a DNS name.
    pub fn issue_for(&self, names: &[&str]) -> Identity {
        self.issue_with_subject("", names)
    }

    /// The subject is `common_name`, or empty if that is.
    pub fn issue_with_subject(&self, common_name: &str, names: &[&str]) -> Identity {
        let mut params = params_valid_now();
        if !common_name.is_empty() {
            params.distinguished_name.push(DnType::CommonName, common_name);
        }
        params.subject_alt_names = names.iter().map(|name| subject_alt_name(name)).collect();
        self.sign(params)
    }

    /// An identity that Kubernetes takes for this user's.
    pub fn issue_user(&self, name: &str) -> Identity {
        let mut params = params_valid_now();
        params.distinguished_name.push(rcgen::DnType::CommonName, name);
        self.sign(params)
    }

    fn sign(&self, mut params: CertificateParams) -> Identity {
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        params.use_authority_key_identifier_extension = true;
        let key = p256_key();
        let certificate = params.signed_by(&key, &self.issuer).expect("a signed certificate");
        Identity { cert_chain: certificate.pem(), key: key.serialize_pem(), root_cert: self.root_cert() }
    }
}

impl Default for Ca {
    fn default() -> Self {
        Self::new()
    }
}

impl Identity {
    /// Writes the three files of a `--cert-dir`, each by rename.
    pub fn write_to(&self, folder: &Folder) {
        folder.write("root-cert.pem", &self.root_cert);
        folder.write("key.pem", &self.key);
        folder.write("cert-chain.pem", &self.cert_chain);
    }

    pub(crate) fn certificates(&self) -> Vec<CertificateDer<'static>> {
        parse_certificates(&self.cert_chain)
    }

    pub(crate) fn roots(&self) -> RootCertStore {
        let mut roots = RootCertStore::empty();
        for root in parse_certificates(&self.root_cert) {
            roots.add(root).expect("a usable root certificate");
        }
        roots
    }
}

/// Envoy's TLS client refuses the curve that rcgen would choose.
pub(crate) fn p256_key() -> KeyPair {
    KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256).expect("a P-256 key")
}

fn params_valid_now() -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.not_before = OffsetDateTime::now_utc() - Duration::HOUR;
    params.not_after = OffsetDateTime::now_utc() + Duration::WEEK;
    params
}

fn subject_alt_name(name: &str) -> SanType {
    let ascii = || name.try_into().expect("an ASCII SAN");
    match name.parse::<IpAddr>() {
        Ok(ip) => SanType::IpAddress(ip),
        Err(_) if name.contains("://") => SanType::URI(ascii()),
        Err(_) => SanType::DnsName(ascii()),
    }
}

fn parse_certificates(pem: &str) -> Vec<CertificateDer<'static>> {
    CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<_, _>>().expect("PEM certificates")
}
