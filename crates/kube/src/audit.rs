//! The RBAC objects that `rbacd audit` reads.

use std::fmt::Debug;

use k8s_openapi::api::core::v1::{Namespace, ServiceAccount};
use kube::{
    Resource, ResourceExt,
    api::{ListParams, PartialObjectMeta},
};
use rbacd_policy::Name;
use serde::de::DeserializeOwned;

use crate::cluster::{Cluster, Error, PATIENT, within};

const PAGE_SIZE: u32 = 500;

#[derive(Debug, thiserror::Error)]
#[error("cannot list {plural} in all namespaces, and a partial audit would mislead")]
pub struct ListError {
    plural: String,
    source: Error,
}

pub async fn read_access(cluster: &Cluster) -> Result<rbacd_audit::Cluster, ListError> {
    let (roles, cluster_roles, role_bindings, cluster_role_bindings, accounts, namespaces) = tokio::try_join!(
        list(cluster),
        list(cluster),
        list(cluster),
        list(cluster),
        list::<PartialObjectMeta<ServiceAccount>>(cluster),
        list::<PartialObjectMeta<Namespace>>(cluster),
    )?;
    let accounts = accounts.iter().map(|it| Name::new(&it.namespace().unwrap_or_default(), &it.name_any())).collect();
    let namespaces = namespaces.iter().map(ResourceExt::name_any).collect();
    Ok(rbacd_audit::Cluster { roles, cluster_roles, role_bindings, cluster_role_bindings, accounts, namespaces })
}

async fn list<K>(cluster: &Cluster) -> Result<Vec<K>, ListError>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned,
{
    let (api, mut params, mut all) = (cluster.all(), ListParams::default().limit(PAGE_SIZE), Vec::new());
    loop {
        let page = within(PATIENT, api.list(&params)).await;
        let page = page.map_err(|source| ListError { plural: K::plural(&()).into(), source })?;
        all.extend(page.items);
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(all);
        }
    }
}
