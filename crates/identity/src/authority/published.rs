//! The ConfigMap that tells a namespace what to trust.

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;

use crate::bundle::TrustBundle;
use crate::revocation::{self, RevocationLists};

const ROOTS: &str = "root-cert.pem";
const SECRET_ANNOTATION: &str = "rbacd.io/ca-secret";

#[derive(Clone, PartialEq)]
pub struct Published {
    pub bundle: TrustBundle,
    /// The name of the Secret that it is from. By this a replica that starts knows that `cacerts` has gone missing.
    pub(super) secret: Option<String>,
}

impl Published {
    pub const CONFIG_MAP: &str = "rbacd-root-cert";

    pub fn read(map: &ConfigMap) -> Result<Self> {
        let file = |name| map.data.as_ref()?.get(name).map(String::as_bytes);
        let mut bundle = TrustBundle::read(file(ROOTS).unwrap_or_default()).context(ROOTS)?;
        if let Some(lists) = file(revocation::FILE) {
            bundle = bundle.with_lists(RevocationLists::read(lists).context(revocation::FILE)?);
        }
        Ok(Self { bundle, secret: map.annotations().get(SECRET_ANNOTATION).cloned() })
    }

    pub(super) fn contents(&self) -> Contents {
        Contents { roots: self.bundle.to_pem(), lists: self.bundle.lists_pem(), secret: self.secret.clone() }
    }
}

/// As text, for comparing with many copies.
pub struct Contents {
    roots: String,
    lists: Option<String>,
    secret: Option<String>,
}

impl Contents {
    pub fn are_in(&self, map: &ConfigMap) -> bool {
        let file = |name| map.data.as_ref()?.get(name);
        file(ROOTS) == Some(&self.roots)
            && file(revocation::FILE) == self.lists.as_ref()
            && map.annotations().get(SECRET_ANNOTATION) == self.secret.as_ref()
    }

    pub fn write_to(&self, map: &mut ConfigMap) {
        let data = map.data.get_or_insert_default();
        data.insert(ROOTS.to_owned(), self.roots.clone());
        data.remove(revocation::FILE);
        data.extend(self.lists.clone().map(|lists| (revocation::FILE.to_owned(), lists)));
        map.annotations_mut().extend(self.secret.clone().map(|secret| (SECRET_ANNOTATION.to_owned(), secret)));
    }
}
