//! Certificate revocation lists, as `ca-crl.pem` holds them.
//!
//! rustls could check them too, but refuses the version 1 lists that OpenSSL writes by default and Envoy accepts.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use ring::digest::{SHA256, digest};
use rustls::CertificateError;
use rustls::pki_types::CertificateDer;
use x509_parser::extensions::{ParsedExtension, X509Extension};
use x509_parser::prelude::{CertificateRevocationList, FromDer, X509Certificate};

use crate::x509::{self, Certificate};

pub const FILE: &str = "ca-crl.pem";
const TAG: &str = "X509 CRL";
/// Every proxy is sent the lists, and Envoy keeps a copy for each chain and each destination.
const MAX_BYTES: usize = 128 << 10;
const CLOCK_SKEW: Duration = Duration::from_secs(10);

#[derive(Debug, PartialEq)]
pub struct RevocationLists {
    lists: BTreeSet<Vec<u8>>,
    /// The revoked serial numbers, by the name of each CA that has a list.
    revoked: BTreeMap<Vec<u8>, BTreeSet<Vec<u8>>>,
    /// When the first list runs out.
    pub expiry: Option<SystemTime>,
}

impl RevocationLists {
    pub fn read(text: &[u8]) -> Result<Self> {
        let most = MAX_BYTES >> 10;
        ensure!(text.len() <= MAX_BYTES, "it is over {most} KiB; leave out certificates that have expired");
        let lists: BTreeSet<Vec<u8>> = x509::read_blocks(text, TAG)?.into_iter().collect();
        let remedy = "convert one in DER with `openssl crl -inform DER`";
        ensure!(!lists.is_empty(), "it holds no PEM revocation list; {remedy}");
        let (mut revoked, mut ends) = (BTreeMap::<_, BTreeSet<_>>::new(), Vec::new());
        for der in &lists {
            let list = parse(der)?;
            let serials = list.iter_revoked_certificates().map(|entry| entry.serial().to_bytes_be());
            revoked.entry(list.issuer().as_raw().to_vec()).or_default().extend(serials);
            ends.extend(list.next_update().map(|end| SystemTime::from(end.to_datetime())));
        }
        Ok(Self { lists, revoked, expiry: ends.into_iter().min() })
    }

    pub fn to_pem(&self) -> String {
        self.lists.iter().map(|der| x509::write_block(TAG, der)).collect()
    }

    /// Changes with the set of revoked certificates, and not when a list is merely renewed. `None` if that is empty.
    pub fn digest(&self) -> Option<u64> {
        let mut bytes = Vec::new();
        for (issuer, serials) in &self.revoked {
            serials.iter().for_each(|serial| bytes.extend(issuer.iter().chain(serial)));
        }
        let first = *digest(&SHA256, &bytes).as_ref().first_chunk()?;
        (!bytes.is_empty()).then_some(u64::from_be_bytes(first))
    }

    pub fn revokes(&self, certificate: &CertificateDer) -> bool {
        let is_listed = |parsed: X509Certificate| {
            let serials = self.revoked.get(parsed.issuer().as_raw());
            serials.is_some_and(|serials| serials.contains(&parsed.serial.to_bytes_be()))
        };
        x509::parse(certificate).map_or(true, is_listed)
    }

    /// Like Envoy, it also refuses a certificate whose CA has no list.
    pub fn check(&self, chain: &[Certificate]) -> Result<(), CertificateError> {
        let has_list = |der| x509::parse(der).is_ok_and(|parsed| self.revoked.contains_key(parsed.issuer().as_raw()));
        if chain.iter().any(|certificate| self.revokes(certificate)) {
            Err(CertificateError::Revoked)
        } else if chain.iter().all(has_list) {
            Ok(())
        } else {
            Err(CertificateError::UnknownRevocationStatus)
        }
    }

    /// Fails where Envoy would overlook a revocation, or refuse the good certificates of one of these CAs.
    pub fn check_usable_for(&self, authorities: &[Certificate]) -> Result<()> {
        let lists = self.lists.iter().map(|der| parse(der)).collect::<Result<Vec<_>>>()?;
        let mut signers = BTreeSet::new();
        for list in &lists {
            check_usable(list)?;
            let is_first = signers.insert((list.issuer().as_raw(), key_id(list.extensions())));
            ensure!(is_first, "it holds two lists from {:?}; keep only the latest", list.issuer().to_string());
        }
        let authorities = authorities.iter().map(|der| x509::parse(der)).collect::<Result<Vec<_>>>()?;
        for authority in &authorities {
            check_has_list(authority, &lists)?;
            let (issuer, name) = (authority.issuer(), authority.issuer().to_string());
            let has_parent = authorities.iter().any(|parent| parent.subject() == issuer);
            ensure!(
                has_parent,
                "the list of {name:?} cannot be checked without that CA's certificate; add it to the roots"
            );
        }
        Ok(())
    }
}

fn parse(der: &[u8]) -> Result<CertificateRevocationList<'_>> {
    CertificateRevocationList::from_der(der).ok().map(|(_, list)| list).context("a revocation list is not valid X.509")
}

fn check_usable(list: &CertificateRevocationList) -> Result<()> {
    let (name, now) = (list.issuer().to_string(), SystemTime::now());
    let start = list.last_update();
    ensure!(start.to_datetime() <= now + CLOCK_SKEW, "the list from {name:?} is not valid before {start}");
    if let Some(end) = list.next_update() {
        ensure!(end.to_datetime() > now, "the list from {name:?} expired on {end}; have that CA issue a new one");
    }
    let of_entries = list.iter_revoked_certificates().flat_map(|entry| entry.extensions());
    ensure!(
        !list.extensions().iter().chain(of_entries).any(|extension| extension.critical),
        "the list from {name:?} has a critical extension, as a delta, partial or indirect list does; use a full one"
    );
    Ok(())
}

fn check_has_list(authority: &X509Certificate, lists: &[CertificateRevocationList]) -> Result<()> {
    let name = authority.subject().to_string();
    let own_id = authority.extensions().iter().find_map(|extension| match extension.parsed_extension() {
        ParsedExtension::SubjectKeyIdentifier(id) => Some(id.0),
        _ => None,
    });
    // Only the key identifier tells two CAs of one name apart.
    let is_own = |list: &&CertificateRevocationList| {
        list.issuer().as_raw() == authority.subject().as_raw()
            && key_id(list.extensions()).zip(own_id).is_none_or(|(named, own)| named == own)
    };
    let own: Vec<_> = lists.iter().filter(is_own).collect();
    let remedy = "each CA in the chain and each root needs one, even if empty";
    ensure!(!own.is_empty(), "it has no list from {name:?}; {remedy}");
    let is_signed = own.iter().all(|list| list.verify_signature(authority.public_key()).is_ok());
    ensure!(is_signed, "the list from {name:?} is not signed by that CA's key");
    let may_sign = authority.key_usage().is_ok_and(|usage| usage.is_none_or(|usage| usage.value.crl_sign()));
    ensure!(may_sign, "the certificate of {name:?} may not sign revocation lists; reissue it with the usage cRLSign");
    Ok(())
}

fn key_id<'a>(extensions: &[X509Extension<'a>]) -> Option<&'a [u8]> {
    extensions.iter().find_map(|extension| match extension.parsed_extension() {
        ParsedExtension::AuthorityKeyIdentifier(id) => id.key_identifier.as_ref().map(|id| id.0),
        _ => None,
    })
}
