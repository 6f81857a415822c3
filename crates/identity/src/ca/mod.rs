//! A signing key with its chain and roots, as a Secret or a folder stores them.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use rcgen::ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, IsCa, Issuer, KeyUsagePurpose, PublicKeyData,
    SanType, SerialNumber, SignatureAlgorithm,
};
use rustls::SignatureScheme;
use rustls::pki_types::{PrivateKeyDer, ServerName};
use rustls::sign::Signer;

use crate::SpiffeId;
use crate::bundle::TrustBundle;
use crate::revocation::{self, RevocationLists};
use crate::x509::{self, Certificate};

#[cfg(test)]
mod revocation_tests;
#[cfg(test)]
mod tests;

/// File names with their contents.
pub type CaFiles = BTreeMap<String, Vec<u8>>;

struct Layout {
    certificate: &'static str,
    key: &'static str,
    chain: &'static str,
    roots: &'static str,
}

const ISTIO: Layout =
    Layout { certificate: "ca-cert.pem", key: "ca-key.pem", chain: "cert-chain.pem", roots: "root-cert.pem" };
/// A `kubernetes.io/tls` Secret, which Istio takes as `cacerts` too.
const KUBERNETES: Layout = Layout { certificate: "tls.crt", key: "tls.key", chain: "tls.crt", roots: "ca.crt" };

const FORMAT_FILE: &str = "format";
const FORMAT: &str = "1";
const ROOT_LIFETIME: Duration = Duration::from_hours(10 * 365 * 24);
/// Certificates start this much in the past, for peers whose clocks are behind.
const CLOCK_SKEW: Duration = Duration::from_mins(5);

pub struct Ca {
    issuer: Issuer<'static, CaKey>,
    /// What a peer needs between a leaf and a root.
    intermediates: Vec<Certificate>,
    pub bundle: TrustBundle,
    pub root_expiry: SystemTime,
    /// When the first certificate from the signing one up to the root expires. No leaf outlives it.
    pub expiry: SystemTime,
    /// By its own revocation lists, which are enforced all the same. It then signs for no workload.
    pub is_revoked: bool,
}

impl Ca {
    /// The files of a new self-signed root.
    pub fn generate(trust_domain: &str) -> Result<CaFiles> {
        let key = x509::new_key()?;
        let mut params = params_until(SystemTime::now() + ROOT_LIFETIME);
        params.distinguished_name.push(DnType::OrganizationName, trust_domain);
        // Two roots in one bundle are told apart by name.
        params.distinguished_name.push(DnType::CommonName, format!("rbacd root {:08x}", rand::random::<u32>()));
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let root = params.self_signed(&key)?.pem();
        let files = [
            (FORMAT_FILE, format!("{FORMAT}\n")),
            (ISTIO.key, key.serialize_pem()),
            (ISTIO.certificate, root.clone()),
            (ISTIO.chain, root.clone()),
            (ISTIO.roots, root),
        ];
        Ok(files.into_iter().map(|(name, text)| (name.to_owned(), text.into_bytes())).collect())
    }

    /// Every name that [`Ca::load`] looks at.
    pub fn file_names() -> impl Iterator<Item = &'static str> {
        let names = |layout: Layout| [layout.certificate, layout.key, layout.chain, layout.roots];
        [ISTIO, KUBERNETES].into_iter().flat_map(names).chain([FORMAT_FILE, revocation::FILE])
    }

    pub fn is_stored_in(folder: &Path) -> bool {
        folder.join(ISTIO.key).exists()
    }

    /// Succeeds only if what this CA signs leads to its own roots.
    pub fn load(files: &CaFiles) -> Result<Self> {
        if let Some(format) = files.get(FORMAT_FILE) {
            let known = format.trim_ascii() == FORMAT.as_bytes();
            ensure!(known, "its `{FORMAT_FILE}` is not {FORMAT}: run the version of rbacd that wrote it");
        }
        let is_tls_secret = files.contains_key(KUBERNETES.key) && !files.contains_key(ISTIO.key);
        let layout = if is_tls_secret { KUBERNETES } else { ISTIO };
        let bundle = read(files, layout.roots, TrustBundle::read)?;
        let mut chain = read(files, layout.certificate, x509::read_certificates)?;
        if files.get(layout.chain).is_some_and(|text| !text.trim_ascii().is_empty()) {
            for certificate in read(files, layout.chain, x509::read_certificates)? {
                if !chain.contains(&certificate) {
                    chain.push(certificate);
                }
            }
        }
        let signing = chain[0].clone();
        let parsed = x509::parse(&signing)?;
        let may_sign = parsed.key_usage().is_ok_and(|usage| usage.is_none_or(|usage| usage.value.key_cert_sign()));
        ensure!(parsed.is_ca() && may_sign, "{} is not a CA certificate that may sign others", layout.certificate);
        let key = read(files, layout.key, |text| CaKey::new(x509::read_key(text)?, &signing))?;
        let issuer = Issuer::from_ca_cert_der(&signing, key).context(layout.certificate)?;
        let chain_expiry = x509::expiry(&chain)?;
        chain.retain(|certificate| !bundle.roots().contains(certificate));
        let (root_expiry, expiry) = (chain_expiry, chain_expiry);
        let ca = Self { issuer, intermediates: chain, bundle, root_expiry, expiry, is_revoked: false };
        let ca = ca.tried_out(&layout)?;
        if files.contains_key(revocation::FILE) {
            read(files, revocation::FILE, |text| ca.with_lists(text))
        } else {
            Ok(ca)
        }
    }

    fn with_lists(self, text: &[u8]) -> Result<Self> {
        let lists = RevocationLists::read(text)?;
        lists.check_usable_for(&[&self.intermediates, self.bundle.roots()].concat())?;
        let revoked_root = self.bundle.roots().iter().any(|root| lists.revokes(root));
        ensure!(!revoked_root, "it revokes a certificate of the trust bundle; take that out of the bundle instead");
        let is_revoked = self.intermediates.iter().any(|certificate| lists.revokes(certificate));
        Ok(Self { bundle: self.bundle.with_lists(lists), is_revoked, ..self })
    }

    fn trial(&self) -> Result<Vec<Certificate>> {
        self.sign_workload(&SpiffeId::new("trial", "trial", "trial")?, &x509::new_key()?, CLOCK_SKEW)
    }

    pub fn is_trusted_by(&self, bundle: &TrustBundle) -> bool {
        self.trial().is_ok_and(|chain| bundle.verify(&chain).is_ok())
    }

    fn tried_out(self, layout: &Layout) -> Result<Self> {
        let trial = self.trial()?;
        if let Err(error) = self.bundle.verify(&trial) {
            let Layout { certificate, chain, roots, .. } = layout;
            bail!("{certificate} does not lead through {chain} to a root in {roots} ({error})");
        }
        let root = self.bundle.root_of(&trial).context("no single root vouches for the CA")?;
        let root_expiry = x509::expiry(std::slice::from_ref(root))?;
        ensure!(root_expiry > SystemTime::now(), "its root in {} has expired", layout.roots);
        Ok(Self { root_expiry, expiry: self.expiry.min(root_expiry), ..self })
    }

    /// A chain whose only name is `id`. With neither subject nor DNS name, it cannot pass as rbacd's.
    pub fn sign_workload(&self, id: &SpiffeId, key: &impl PublicKeyData, ttl: Duration) -> Result<Vec<Certificate>> {
        ensure!(!self.is_revoked, "the CA's certificate is revoked by {}", revocation::FILE);
        let mut params = self.leaf(ttl)?;
        params.subject_alt_names = vec![SanType::URI(id.to_string().try_into()?)];
        params.extended_key_usages = vec![ServerAuth, ClientAuth];
        self.sign(&params, key)
    }

    /// A chain for rbacd itself. With no SPIFFE identity, it cannot pass as a workload's.
    pub fn sign_server(&self, names: &[String], key: &impl PublicKeyData, ttl: Duration) -> Result<Vec<Certificate>> {
        ensure!(!names.is_empty(), "a serving certificate needs at least one name");
        let mut params = self.leaf(ttl)?;
        for name in names {
            params.subject_alt_names.push(match ServerName::try_from(name.as_str()) {
                Ok(ServerName::IpAddress(ip)) => SanType::IpAddress(ip.into()),
                Ok(_) => SanType::DnsName(name.as_str().try_into()?),
                Err(_) => bail!("{name:?} is neither a DNS name nor an IP address"),
            });
        }
        params.extended_key_usages = vec![ServerAuth];
        self.sign(&params, key)
    }

    fn leaf(&self, ttl: Duration) -> Result<CertificateParams> {
        let now = SystemTime::now();
        ensure!(self.expiry > now, "the CA's certificate has expired");
        let mut params = params_until(now.checked_add(ttl).map_or(self.expiry, |end| end.min(self.expiry)));
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.use_authority_key_identifier_extension = true;
        Ok(params)
    }

    fn sign(&self, params: &CertificateParams, key: &impl PublicKeyData) -> Result<Vec<Certificate>> {
        let leaf = params.signed_by(key, &self.issuer).context("cannot sign")?;
        Ok([leaf.into()].into_iter().chain(self.intermediates.iter().cloned()).collect())
    }
}

fn read<T>(files: &CaFiles, name: &'static str, parse: impl FnOnce(&[u8]) -> Result<T>) -> Result<T> {
    parse(files.get(name).with_context(|| format!("{name} is missing"))?).context(name)
}

fn params_until(end: SystemTime) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.serial_number = Some(SerialNumber::from_slice(&rand::random::<[u8; 16]>()));
    params.not_before = (SystemTime::now() - CLOCK_SKEW).into();
    params.not_after = end.into();
    params
}

/// Signs through rustls, which unlike rcgen also reads the PKCS #1 and SEC 1 keys that OpenSSL writes.
struct CaKey {
    signer: Box<dyn Signer>,
    algorithm: &'static SignatureAlgorithm,
    public_key: Vec<u8>,
}

impl CaKey {
    fn new(key: PrivateKeyDer<'static>, certificate: &Certificate) -> Result<Self> {
        const UNSUPPORTED: &str = "the key must be P-256, P-384, or RSA of 2048 to 4096 bits";
        let key = x509::crypto().key_provider.load_private_key(key).ok().context(UNSUPPORTED)?;
        let schemes = [
            (SignatureScheme::ECDSA_NISTP256_SHA256, &rcgen::PKCS_ECDSA_P256_SHA256),
            (SignatureScheme::ECDSA_NISTP384_SHA384, &rcgen::PKCS_ECDSA_P384_SHA384),
            (SignatureScheme::RSA_PKCS1_SHA256, &rcgen::PKCS_RSA_SHA256),
        ];
        let usable =
            schemes.into_iter().find_map(|(scheme, algorithm)| Some((key.choose_scheme(&[scheme])?, algorithm)));
        let (signer, algorithm) = usable.context(UNSUPPORTED)?;
        let parsed = x509::parse(certificate)?;
        let matches = key.public_key().is_some_and(|public| public.as_ref() == parsed.public_key().raw);
        ensure!(matches, "the key does not belong to the CA's certificate");
        Ok(Self { signer, algorithm, public_key: parsed.public_key().subject_public_key.data.to_vec() })
    }
}

impl PublicKeyData for CaKey {
    fn der_bytes(&self) -> &[u8] {
        &self.public_key
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        self.algorithm
    }
}

impl rcgen::SigningKey for CaKey {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rcgen::Error> {
        self.signer.sign(message).map_err(|_| rcgen::Error::RemoteKeyError)
    }
}
