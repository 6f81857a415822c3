//! The ConfigMap that tells a namespace what to trust.

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use rbacd_identity::{Published, TrustBundle};

pub const CONFIG_MAP: &str = rbacd_policy::well_known::ROOTS_CONFIG_MAP;
pub const ROOTS: &str = "root-cert.pem";
pub const LISTS: &str = "ca-crl.pem";
const SECRET_ANNOTATION: &str = "rbacd.io/ca-secret";

pub fn read_published(map: &ConfigMap) -> Result<Published> {
    let file = |name| map.data.as_ref()?.get(name).map(String::as_bytes);
    let mut bundle = TrustBundle::read(file(ROOTS).unwrap_or_default()).context(ROOTS)?;
    if let Some(lists) = file(LISTS) {
        bundle = bundle.with_lists_pem(lists).context(LISTS)?;
    }
    Ok(Published { bundle, secret: map.annotations().get(SECRET_ANNOTATION).cloned() })
}

/// As text, for comparing with many copies.
pub struct Contents {
    roots: String,
    lists: Option<String>,
    secret: Option<String>,
}

impl Contents {
    pub fn of(Published { bundle, secret }: &Published) -> Self {
        Self { roots: bundle.to_pem(), lists: bundle.lists_pem(), secret: secret.clone() }
    }

    pub fn are_in(&self, map: &ConfigMap) -> bool {
        let file = |name| map.data.as_ref()?.get(name);
        file(ROOTS) == Some(&self.roots)
            && file(LISTS) == self.lists.as_ref()
            && map.annotations().get(SECRET_ANNOTATION) == self.secret.as_ref()
    }

    pub fn write_to(&self, map: &mut ConfigMap) {
        let data = map.data.get_or_insert_default();
        data.insert(ROOTS.to_owned(), self.roots.clone());
        data.remove(LISTS);
        data.extend(self.lists.clone().map(|lists| (LISTS.to_owned(), lists)));
        map.annotations_mut().extend(self.secret.clone().map(|secret| (SECRET_ANNOTATION.to_owned(), secret)));
    }
}
