//! Names the algorithm for which a CA is refused.

use anyhow::{Result, ensure};
use x509_parser::der_parser::Oid;
use x509_parser::objects::{oid_registry, oid2sn};
use x509_parser::oid_registry::OID_KEY_TYPE_EC_PUBLIC_KEY;
use x509_parser::prelude::X509Certificate;
use x509_parser::public_key::PublicKey;

use crate::x509::{self, Certificate};

/// RSA-PSS is not here, since it passes only with a salt as long as the hash.
const SIGNATURES: [&str; 6] = [
    "ecdsa-with-SHA256",
    "ecdsa-with-SHA384",
    "sha256WithRSAEncryption",
    "sha384WithRSAEncryption",
    "sha512WithRSAEncryption",
    "ed25519",
];

#[derive(derive_more::Display)]
pub enum KeyKind {
    #[display("RSA of {_0} bits")]
    Rsa(usize),
    #[display("{_0}")]
    Named(String),
}

impl KeyKind {
    pub fn of(certificate: &X509Certificate) -> Self {
        let key = certificate.public_key();
        if let Ok(PublicKey::RSA(rsa)) = key.parsed() {
            return Self::Rsa(rsa.key_size());
        }
        if key.algorithm.algorithm != OID_KEY_TYPE_EC_PUBLIC_KEY {
            return Self::Named(name_of(&key.algorithm.algorithm));
        }
        let curve = key.algorithm.parameters.as_ref().and_then(|curve| curve.as_oid().ok());
        Self::Named(curve.map_or_else(|| "a curve with explicit parameters".to_owned(), |curve| name_of(&curve)))
    }

    fn can_be_verified(&self) -> bool {
        match self {
            Self::Rsa(bits) => (2048..=8192).contains(bits),
            Self::Named(name) => ["P-256", "P-384", "ed25519"].contains(&name.as_str()),
        }
    }
}

fn name_of(oid: &Oid) -> String {
    let number = oid.to_id_string();
    let name = match number.as_str() {
        "1.2.840.10045.3.1.7" => "P-256",
        "1.3.132.0.34" => "P-384",
        "1.3.132.0.35" => "P-521",
        "1.3.132.0.10" => "secp256k1",
        other => oid2sn(oid, oid_registry()).unwrap_or(other),
    };
    name.to_owned()
}

/// Fails if one of `intermediates` is signed in a way that cannot be verified. A root's own signature is never looked at.
pub fn check(intermediates: &[Certificate], roots: &[Certificate]) -> Result<()> {
    let issuers = intermediates.iter().chain(roots).map(|der| x509::parse(der)).collect::<Result<Vec<_>>>()?;
    for certificate in &issuers[..intermediates.len()] {
        for issuer in issuers.iter().filter(|issuer| issuer.subject() == certificate.issuer()) {
            let (name, kind) = (issuer.subject().to_string(), KeyKind::of(issuer));
            let supported = "P-256, P-384, or RSA of 2048 to 8192 bits";
            ensure!(kind.can_be_verified(), "the key of {name:?} is {kind}, which is not supported; use {supported}");
        }
        let (name, signature) =
            (certificate.subject().to_string(), name_of(&certificate.signature_algorithm.algorithm));
        ensure!(
            SIGNATURES.contains(&signature.as_str()),
            "{name:?} is signed with {signature}, which is not supported; use ECDSA or RSA PKCS #1 with SHA-256 or SHA-384"
        );
    }
    Ok(())
}
