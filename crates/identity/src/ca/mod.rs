//! A signing key with its chain and roots, as a Secret or a folder stores them.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use rcgen::ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, IsCa, KeyUsagePurpose, PublicKeyData, SanType,
    SerialNumber,
};
use rustls::pki_types::{ServerName, UnixTime};
use webpki::KeyUsage;

use self::issuer::Issuer;
use crate::SpiffeId;
use crate::bundle::TrustBundle;
use crate::revocation::{self, RevocationLists};
use crate::x509::{self, Certificate};

mod algorithms;
#[cfg(test)]
mod constraint_tests;
mod issuer;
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
    issuer: Issuer,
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
        let issuer = read(files, layout.key, |text| Issuer::new(x509::read_key(text)?, &signing))?;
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

    /// It has no name, so that it suits any name constraint.
    fn trial(&self) -> Result<Vec<Certificate>> {
        let mut params = self.leaf(CLOCK_SKEW)?;
        params.extended_key_usages = vec![ClientAuth];
        self.sign(&params, &x509::new_key()?)
    }

    /// Fails if the CA's name constraints keep it from signing for that mesh.
    pub fn check_trust_domain(&self, trust_domain: &str) -> Result<()> {
        let id = SpiffeId::new(trust_domain, "default", "default")?;
        self.sign_identity(&id, &x509::new_key()?, CLOCK_SKEW).map(drop)
    }

    pub fn is_trusted_by(&self, bundle: &TrustBundle) -> bool {
        !self.is_revoked && self.trial().is_ok_and(|chain| bundle.verify(&chain).is_ok())
    }

    fn tried_out(self, layout: &Layout) -> Result<Self> {
        let trial = self.trial()?;
        if let Err(error) = self.verify(&trial, KeyUsage::client_auth()) {
            let Layout { certificate, chain, roots, .. } = layout;
            ensure!(
                error != webpki::Error::NameConstraintViolation,
                "a CA in {chain} breaks a name constraint above it, or one is on directory names, which is not supported"
            );
            algorithms::check(&self.intermediates, self.bundle.roots())?;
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
        self.sign_identity(id, key, ttl)
    }

    fn sign_identity(&self, id: &SpiffeId, key: &impl PublicKeyData, ttl: Duration) -> Result<Vec<Certificate>> {
        let mut params = self.leaf(ttl)?;
        params.subject_alt_names = vec![SanType::URI(id.to_string().try_into()?)];
        params.extended_key_usages = vec![ServerAuth, ClientAuth];
        let chain = self.sign(&params, key)?;
        ensure!(
            self.is_within_constraints(&chain),
            "the CA's name constraints do not permit {id}; a URI constraint must name the trust domain, without spiffe://"
        );
        Ok(chain)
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
        let chain = self.sign(&params, key)?;
        ensure!(self.is_within_constraints(&chain), "the CA's name constraints do not permit {}", names.join(" with "));
        Ok(chain)
    }

    fn is_within_constraints(&self, chain: &[Certificate]) -> bool {
        self.verify(chain, KeyUsage::server_auth()) != Err(webpki::Error::NameConstraintViolation)
    }

    /// `chain` is one that this CA has signed.
    fn verify(&self, chain: &[Certificate], usage: KeyUsage) -> Result<(), webpki::Error> {
        self.bundle.paths.verify(&chain[0], &chain[1..], usage, UnixTime::now())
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
        let leaf = self.issuer.sign(params, key).context("cannot sign")?;
        Ok([leaf].into_iter().chain(self.intermediates.iter().cloned()).collect())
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
