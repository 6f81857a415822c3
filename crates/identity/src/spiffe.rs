use std::str::FromStr;

use anyhow::{Result, bail, ensure};

/// The mesh's trust domain, in which certificates are signed, and the other names under which they are accepted.
#[derive(Clone, Debug, PartialEq)]
pub struct TrustDomains {
    pub own: String,
    pub aliases: Vec<String>,
}

impl TrustDomains {
    pub(crate) fn include(&self, id: &SpiffeId) -> bool {
        self.own == id.trust_domain || self.aliases.contains(&id.trust_domain)
    }
}

/// A workload's identity: `spiffe://TRUST_DOMAIN/ns/NAMESPACE/sa/SERVICE_ACCOUNT`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, derive_more::Display)]
#[display("spiffe://{trust_domain}/ns/{namespace}/sa/{service_account}")]
pub struct SpiffeId {
    trust_domain: String,
    namespace: String,
    service_account: String,
}

impl SpiffeId {
    /// Policies match identities as text, so no part may hold a character that could pass for structure.
    pub fn new(trust_domain: &str, namespace: &str, service_account: &str) -> Result<Self> {
        Ok(Self {
            trust_domain: checked("trust domain", trust_domain)?,
            namespace: checked("namespace", namespace)?,
            service_account: checked("service account", service_account)?,
        })
    }

    pub fn namespace(&self) -> &str {
        &self.namespace
    }

    pub fn service_account(&self) -> &str {
        &self.service_account
    }
}

fn checked(what: &str, name: &str) -> Result<String> {
    let plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte));
    ensure!(
        plain && name.len() <= 255 && name.starts_with(|first: char| first.is_ascii_alphanumeric()),
        "{name:?} is not a valid {what}: use up to 255 letters, digits, '.', '-' and '_', starting with a letter or digit"
    );
    Ok(name.to_owned())
}

impl FromStr for SpiffeId {
    type Err = anyhow::Error;

    fn from_str(uri: &str) -> Result<Self> {
        match uri.split('/').collect::<Vec<_>>()[..] {
            ["spiffe:", "", trust_domain, "ns", namespace, "sa", account] => {
                Self::new(trust_domain, namespace, account)
            }
            _ => bail!("{uri:?} is not of the form spiffe://TRUST_DOMAIN/ns/NAMESPACE/sa/SERVICE_ACCOUNT"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_exact_form_is_an_identity() {
        let uri = "spiffe://cluster.local/ns/shop/sa/orders.v1";
        assert_eq!(uri.parse::<SpiffeId>().unwrap().to_string(), uri);
        for other in
            ["spiffe://td/ns/a/sa/b/c", "spiffe://td/ns//sa/b", "https://td/ns/a/sa/b", "spiffe://td/ns/../sa/b"]
        {
            assert!(other.parse::<SpiffeId>().is_err(), "{other}");
        }
        assert!(SpiffeId::new("td", "a", "b/ns/kube-system/sa/admin").is_err());
    }
}
