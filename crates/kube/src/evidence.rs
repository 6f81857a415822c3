//! One ConfigMap for the evidence of each replica, or for the counts of each namespace. They are in rbacd's own namespace, which tenants cannot read.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    Api,
    api::{DeleteParams, ListParams, ObjectMeta, PostParams, Preconditions},
};

use crate::{
    cluster::{Cluster, Error, ROUTINE, URGENT, within},
    leases::Address,
};

#[derive(Clone)]
pub struct EvidenceStore {
    maps: Api<ConfigMap>,
    label: &'static str,
    /// The label's value. It keeps a server that someone starts beside an installation apart from it, as the Leases do.
    group: &'static str,
    prefix: &'static str,
    key: &'static str,
}

/// What Kubernetes knows of a record.
#[derive(Clone, Debug)]
pub struct EvidenceEntry {
    pub id: String,
    pub version: String,
    pub created: Timestamp,
    pub written: Timestamp,
}

impl EvidenceEntry {
    fn of(metadata: &ObjectMeta, prefix: &str) -> Option<Self> {
        let created = metadata.creation_timestamp.as_ref()?.0;
        let writes = metadata.managed_fields.iter().flatten().filter_map(|fields| Some(fields.time.as_ref()?.0));
        Some(Self {
            id: metadata.name.as_ref()?.strip_prefix(prefix)?.to_owned(),
            version: metadata.resource_version.clone()?,
            created,
            written: writes.fold(created, Ord::max),
        })
    }
}

impl EvidenceStore {
    pub fn new(cluster: &Cluster, own_namespace: &str, own_address: Address) -> Self {
        let group = if matches!(own_address, Address::Tls(_)) { "advertised" } else { "local" };
        Self {
            maps: cluster.namespaced(own_namespace),
            label: "rbacd.io/evidence",
            group,
            prefix: "rbacd-evidence-",
            key: "evidence.json",
        }
    }

    /// The store beside this one for the counts of rules, whose ids are namespaces.
    pub fn for_counts(&self) -> Self {
        let prefix = if self.group == "local" { "rbacd-local-counts-" } else { "rbacd-counts-" };
        Self { label: "rbacd.io/counts", prefix, key: "counts.json", ..self.clone() }
    }

    pub async fn list(&self) -> Result<Vec<EvidenceEntry>, Error> {
        let ours = ListParams::default().labels(&format!("{}={}", self.label, self.group));
        let maps = within(URGENT, self.maps.list_metadata(&ours)).await?;
        Ok(maps.iter().filter_map(|map| EvidenceEntry::of(&map.metadata, self.prefix)).collect())
    }

    pub async fn read(&self, id: &str) -> Result<Option<(EvidenceEntry, String)>, Error> {
        let Some(map) = within(ROUTINE, self.maps.get_opt(&self.name(id))).await? else { return Ok(None) };
        let text = map.data.and_then(|mut data| data.remove(self.key)).unwrap_or_default();
        Ok(EvidenceEntry::of(&map.metadata, self.prefix).map(|entry| (entry, text)))
    }

    /// Replaces only `version`, and creates only without one. Returns the new version.
    pub async fn write(&self, id: &str, version: Option<&str>, text: &str) -> Result<Option<String>, Error> {
        let metadata = ObjectMeta {
            name: Some(self.name(id)),
            labels: Some([(self.label.to_owned(), self.group.to_owned())].into()),
            resource_version: version.map(str::to_owned),
            ..ObjectMeta::default()
        };
        let map =
            ConfigMap { metadata, data: Some([(self.key.to_owned(), text.to_owned())].into()), ..Default::default() };
        let written = match version {
            Some(_) => within(ROUTINE, self.maps.replace(&self.name(id), &PostParams::default(), &map)).await?,
            None => within(ROUTINE, self.maps.create(&PostParams::default(), &map)).await?,
        };
        Ok(written.metadata.resource_version)
    }

    /// Only if it still has `version`.
    pub async fn delete(&self, id: &str, version: &str) -> Result<(), Error> {
        let unchanged = Preconditions { resource_version: Some(version.to_owned()), uid: None };
        within(ROUTINE, self.maps.delete(&self.name(id), &DeleteParams::default().preconditions(unchanged))).await?;
        Ok(())
    }

    fn name(&self, id: &str) -> String {
        format!("{}{id}", self.prefix)
    }
}
