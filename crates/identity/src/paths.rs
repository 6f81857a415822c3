//! Finds the way from a certificate to a root.
//!
//! webpki does that, but refuses every URI below a CA that has a name constraint on URIs. So it is shown each
//! certificate with its URIs masked. Signatures are still checked over the true bytes, and each path that it finds must
//! then pass [`uri_constraints`].

use anyhow::{Context, Result};
use rustls::pki_types::{
    AlgorithmIdentifier, CertificateDer, InvalidSignature, SignatureVerificationAlgorithm, TrustAnchor, UnixTime,
};
use rustls::{CertificateError, OtherError};
use webpki::{EndEntityCert, KeyUsage, VerifiedPath};
use x509_parser::prelude::X509Certificate;

use crate::uri_constraints;
use crate::x509::{self, Certificate};

const URI_TAG: u8 = 0x86;
/// A kind of name in which webpki sees no meaning.
const REGISTERED_ID_TAG: u8 = 0x88;

#[derive(Debug)]
pub struct Paths {
    pub roots: Vec<Certificate>,
    /// One for each root.
    anchors: Vec<TrustAnchor<'static>>,
}

impl Paths {
    pub fn to(roots: Vec<Certificate>) -> Result<Self> {
        let anchors = roots.iter().map(|root| webpki::anchor_from_trusted_cert(root).map(|anchor| anchor.to_owned()));
        let anchors = anchors.collect::<Result<_, _>>().context("a certificate cannot serve as a root")?;
        Ok(Self { roots, anchors })
    }

    /// Without regard to revocation.
    pub fn verify(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        usage: KeyUsage,
        now: UnixTime,
    ) -> Result<(), webpki::Error> {
        let chain = [leaf].into_iter().chain(intermediates).map(Masked::new).collect::<Option<Vec<_>>>();
        let chain = chain.ok_or(webpki::Error::BadDer)?;
        let shown: Vec<_> = chain.iter().map(|masked| CertificateDer::from(&masked.der[..])).collect();
        let supported = x509::crypto().signature_verification_algorithms.all;
        let unmasking: Vec<_> = supported.iter().map(|&algorithm| Unmasking { algorithm, chain: &chain }).collect();
        let algorithms: Vec<_> = unmasking.iter().map(|each| each as &dyn SignatureVerificationAlgorithm).collect();
        let check_uris = |path: &VerifiedPath<'_>| match self.permits_uris(path, &chain) {
            Some(true) => Ok(()),
            _ => Err(webpki::Error::NameConstraintViolation),
        };
        let leaf = EndEntityCert::try_from(&shown[0])?;
        leaf.verify_for_usage(&algorithms, &self.anchors, &shown[1..], now, usage, None, Some(&check_uris)).map(drop)
    }

    fn permits_uris(&self, path: &VerifiedPath<'_>, chain: &[Masked]) -> Option<bool> {
        let root = x509::parse(&self.roots[self.anchors.iter().position(|anchor| anchor == path.anchor())?]).ok()?;
        let mut upwards = vec![&chain[0].original];
        for shown in path.intermediate_certificates() {
            let masked = chain.iter().find(|masked| masked.der == shown.der().as_ref())?;
            upwards.push(unmask(chain, &masked.body)?);
        }
        upwards.push(&root);
        let mut uris_below: Vec<&str> = Vec::new();
        for certificate in upwards {
            if !uris_below.iter().all(|uri| uri_constraints::permit(certificate, uri)) {
                return Some(false);
            }
            uris_below.extend(x509::uris(certificate));
        }
        Some(true)
    }
}

/// What rustls and its callers tell apart.
pub fn tls_error(error: webpki::Error) -> rustls::Error {
    let fault = match error {
        webpki::Error::CertExpired { time, not_after } => CertificateError::ExpiredContext { time, not_after },
        webpki::Error::CertNotValidYet { time, not_before } => {
            CertificateError::NotValidYetContext { time, not_before }
        }
        webpki::Error::UnknownIssuer => CertificateError::UnknownIssuer,
        webpki::Error::InvalidSignatureForPublicKey => CertificateError::BadSignature,
        other => CertificateError::Other(OtherError(std::sync::Arc::new(other))),
    };
    fault.into()
}

#[derive(Debug)]
struct Masked<'a> {
    original: X509Certificate<'a>,
    der: Vec<u8>,
    /// The signed part of `der`.
    body: Vec<u8>,
}

impl<'a> Masked<'a> {
    fn new(certificate: &'a CertificateDer<'_>) -> Option<Self> {
        let (original, mut der) = (x509::parse(certificate).ok()?, certificate.to_vec());
        let offset = |part: &[u8]| part.as_ptr().addr().checked_sub(certificate.as_ptr().addr());
        for uri in x509::uris(&original) {
            let header_length = match uri.len() {
                0..128 => 2,
                128..256 => 3,
                _ => 4,
            };
            let tag = der.get_mut(offset(uri.as_bytes())?.checked_sub(header_length)?)?;
            if *tag != URI_TAG {
                return None;
            }
            *tag = REGISTERED_ID_TAG;
        }
        let signed: &[u8] = original.tbs_certificate.as_ref();
        let body = der.get(offset(signed)?..)?.get(..signed.len())?.to_vec();
        Some(Self { original, der, body })
    }
}

/// Of two that look alike when masked, the first always counts. So the leaf never borrows another's signature, and the
/// names that are checked are those that were signed.
fn unmask<'c, 'a>(chain: &'c [Masked<'a>], body: &[u8]) -> Option<&'c X509Certificate<'a>> {
    chain.iter().find(|masked| masked.body == body).map(|masked| &masked.original)
}

#[derive(Debug)]
struct Unmasking<'a> {
    algorithm: &'static dyn SignatureVerificationAlgorithm,
    chain: &'a [Masked<'a>],
}

impl SignatureVerificationAlgorithm for Unmasking<'_> {
    fn verify_signature(&self, public_key: &[u8], body: &[u8], signature: &[u8]) -> Result<(), InvalidSignature> {
        let original = unmask(self.chain, body).ok_or(InvalidSignature)?;
        self.algorithm.verify_signature(public_key, original.tbs_certificate.as_ref(), signature)
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        self.algorithm.public_key_alg_id()
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        self.algorithm.signature_alg_id()
    }
}
