//! The RBAC objects and the Leases that `rbacd audit` reads.

use std::{collections::BTreeSet, fmt::Debug};

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::{
    coordination::v1::Lease,
    core::v1::{Namespace, ServiceAccount},
};
use kube::{
    Resource, ResourceExt,
    api::{ListParams, PartialObjectMeta},
};
use rbacd_policy::{Catalog, Name};
use serde::de::DeserializeOwned;

use crate::{
    cluster::{Cluster, Error, PATIENT, list_all, within},
    leases::{LEASE_LABEL, Member},
};

/// A Lease that is older speaks for a replica that is dead.
const FRESH_FOR: SignedDuration = SignedDuration::from_secs(60);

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

/// The workloads that a running replica lists as having a standalone proxy.
pub async fn read_streams(cluster: &Cluster, rbacd_namespace: &str, catalog: &Catalog) -> Result<Vec<Name>, Error> {
    let api = cluster.namespaced::<Lease>(rbacd_namespace);
    let leases = within(PATIENT, api.list(&ListParams::default().labels(LEASE_LABEL))).await?;
    let is_fresh = |lease: &&Lease| {
        let renewed = lease.spec.as_ref().and_then(|spec| spec.renew_time.as_ref());
        renewed.is_some_and(|time| Timestamp::now().duration_since(time.0) < FRESH_FOR)
    };
    let members = leases.iter().filter(is_fresh).filter_map(Member::of);
    let uids: BTreeSet<String> = members.flat_map(|member| member.standalone.into_keys()).collect();
    Ok(catalog.workloads().filter(|it| uids.contains(&it.uid)).map(|workload| workload.name.clone()).collect())
}

async fn list<K>(cluster: &Cluster) -> Result<Vec<K>, ListError>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned,
{
    list_all(&cluster.all()).await.map_err(|source| ListError { plural: K::plural(&()).into(), source })
}
