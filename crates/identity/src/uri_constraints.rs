//! Name constraints on URIs (RFC 5280, 4.2.1.10), by which a CA is held to some trust domains.

use x509_parser::extensions::GeneralSubtree;
use x509_parser::prelude::{GeneralName, X509Certificate};

const URI_TAG: u32 = 6;

/// Whether `authority` may stand above a certificate for `uri`. What cannot be read permits nothing.
pub fn permit(authority: &X509Certificate, uri: &str) -> bool {
    let constraints = match authority.name_constraints() {
        Ok(Some(extension)) => extension.value,
        Ok(None) => return true,
        Err(_) => return false,
    };
    let permitted = uri_bases(constraints.permitted_subtrees.as_deref().unwrap_or_default());
    let excluded = uri_bases(constraints.excluded_subtrees.as_deref().unwrap_or_default());
    let Some((permitted, excluded)) = permitted.zip(excluded) else { return false };
    if permitted.is_empty() && excluded.is_empty() {
        return true;
    }
    let Some(host) = host_of(uri) else { return false };
    let is_among = |bases: &[&str]| bases.iter().any(|base| is_within(host, base));
    (permitted.is_empty() || is_among(&permitted)) && !is_among(&excluded)
}

fn uri_bases<'a>(subtrees: &[GeneralSubtree<'a>]) -> Option<Vec<&'a str>> {
    let mut bases = Vec::new();
    for subtree in subtrees {
        match subtree.base {
            GeneralName::URI(base) => bases.push(base),
            GeneralName::Invalid(tag, _) if tag.0 == URI_TAG => return None,
            _ => {}
        }
    }
    Some(bases)
}

/// A SPIFFE identity has neither user nor port, and verifiers disagree on where the host is among those.
fn host_of(uri: &str) -> Option<&str> {
    let host = uri.split_once("://")?.1.split('/').next()?;
    let is_plain = host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte));
    (is_plain && !host.is_empty()).then_some(host)
}

/// A base with a leading dot stands for the hosts below it, and any other for itself alone.
fn is_within(host: &str, base: &str) -> bool {
    let (host, base) = (host.to_ascii_lowercase(), base.to_ascii_lowercase());
    if base.starts_with('.') { host.len() > base.len() && host.ends_with(&base) } else { host == base }
}
