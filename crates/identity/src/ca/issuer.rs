//! Signs certificates in a CA's name.

use anyhow::{Context, Result, bail, ensure};
use rcgen::{CertificateParams, KeyIdMethod, PublicKeyData, SignatureAlgorithm};
use rustls::SignatureScheme;
use rustls::pki_types::PrivateKeyDer;
use rustls::sign::Signer;
use x509_parser::extensions::ParsedExtension;

use super::algorithms;
use crate::x509::{self, Certificate};

/// In a certificate's body, after the version, the serial number and the algorithm.
const ISSUER_FIELD: usize = 3;

pub struct Issuer {
    /// The CA's subject, byte for byte. rcgen would keep only one value of an attribute that repeats.
    name: Vec<u8>,
    drafts: rcgen::Issuer<'static, DraftKey>,
    /// Of rustls, which unlike rcgen also reads the PKCS #1 and SEC 1 keys that OpenSSL writes.
    signer: Box<dyn Signer>,
}

impl Issuer {
    pub fn new(key: PrivateKeyDer<'static>, certificate: &Certificate) -> Result<Self> {
        let parsed = x509::parse(certificate)?;
        let schemes = [
            (SignatureScheme::ECDSA_NISTP256_SHA256, &rcgen::PKCS_ECDSA_P256_SHA256),
            (SignatureScheme::ECDSA_NISTP384_SHA384, &rcgen::PKCS_ECDSA_P384_SHA384),
            (SignatureScheme::RSA_PKCS1_SHA256, &rcgen::PKCS_RSA_SHA256),
        ];
        let usable = x509::crypto().key_provider.load_private_key(key).ok().and_then(|key| {
            let choose = |(scheme, algorithm)| Some((key.choose_scheme(&[scheme])?, algorithm));
            let (signer, algorithm) = schemes.into_iter().find_map(choose)?;
            Some((key, signer, algorithm))
        });
        let Some((key, signer, algorithm)) = usable else {
            let kind = algorithms::KeyKind::of(&parsed);
            bail!(
                "the key must be P-256, P-384, or RSA of 2048, 3072 or 4096 bits; the CA's certificate is for {kind}"
            );
        };
        let matches = key.public_key().is_some_and(|public| public.as_ref() == parsed.public_key().raw);
        ensure!(matches, "the key does not belong to the CA's certificate");

        let mut params = CertificateParams::default();
        for extension in parsed.extensions() {
            if let ParsedExtension::SubjectKeyIdentifier(id) = extension.parsed_extension() {
                params.key_identifier_method = KeyIdMethod::PreSpecified(id.0.to_vec());
            }
        }
        let key = DraftKey { algorithm, public_key: parsed.public_key().subject_public_key.data.to_vec() };
        Ok(Self { name: parsed.subject().as_raw().to_vec(), drafts: rcgen::Issuer::new(params, key), signer })
    }

    pub fn sign(&self, params: &CertificateParams, key: &impl PublicKeyData) -> Result<Certificate> {
        let draft = elements(params.signed_by(key, &self.drafts)?.der())?;
        let [body, algorithm, _] = &draft[..] else { bail!("a certificate does not have three parts") };
        let mut fields = elements(body)?;
        fields.get_mut(ISSUER_FIELD).context("a certificate has no issuer")?.clone_from(&self.name);
        let body = sequence(&fields);
        let signature = self.signer.sign(&body)?;
        let signature = yasna::construct_der(|writer| writer.write_bitvec_bytes(&signature, signature.len() * 8));
        Ok(sequence(&[body, algorithm.clone(), signature]).into())
    }
}

fn elements(sequence: &[u8]) -> Result<Vec<Vec<u8>>> {
    Ok(yasna::parse_der(sequence, |reader| reader.collect_sequence_of(|element| element.read_der()))?)
}

fn sequence(elements: &[Vec<u8>]) -> Vec<u8> {
    yasna::construct_der(|writer| {
        writer.write_sequence(|writer| elements.iter().for_each(|element| writer.next().write_der(element)));
    })
}

/// Describes the CA's key to rcgen, and leaves the signature empty.
struct DraftKey {
    algorithm: &'static SignatureAlgorithm,
    public_key: Vec<u8>,
}

impl PublicKeyData for DraftKey {
    fn der_bytes(&self) -> &[u8] {
        &self.public_key
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        self.algorithm
    }
}

impl rcgen::SigningKey for DraftKey {
    fn sign(&self, _: &[u8]) -> Result<Vec<u8>, rcgen::Error> {
        Ok(Vec::new())
    }
}
