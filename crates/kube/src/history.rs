//! One ConfigMap for each namespace's history. They are in rbacd's own namespace, where tenants cannot write.

use std::{collections::HashSet, sync::Arc};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ConfigMap, Namespace};
use kube::{
    Api, Resource, ResourceExt,
    api::{ListParams, ObjectMeta, Patch, PatchParams, PostParams},
};
use rbacd_history::{Log, LogError, PolicySet};
use serde_json::json;

use crate::cluster::{Cluster, Error, ROUTINE, within};

/// Its value is the namespace that the history is about.
const LABEL: &str = "rbacd.io/history-of";
const KEY: &str = "history.json";

#[derive(Debug, thiserror::Error)]
pub enum HistoryError {
    /// Trying again may help.
    #[error(transparent)]
    Api(#[from] Error),
    #[error(transparent)]
    Unusable(#[from] LogError),
}

#[derive(Clone)]
pub struct HistoryStore {
    maps: Api<ConfigMap>,
    namespaces: Api<Namespace>,
}

impl HistoryStore {
    pub fn new(cluster: &Cluster, own_namespace: &str) -> Self {
        Self { maps: cluster.namespaced(own_namespace), namespaces: cluster.all() }
    }

    pub async fn read(&self, namespace: &str) -> Result<Log, HistoryError> {
        Ok(self.fetch(namespace).await?.0)
    }

    /// Those that have a history.
    pub async fn namespaces(&self) -> Result<HashSet<Arc<str>>, HistoryError> {
        let maps = within(ROUTINE, self.maps.list_metadata(&ListParams::default().labels(LABEL))).await?;
        Ok(maps.iter().filter_map(|map| Some(map.labels().get(LABEL)?.as_str().into())).collect())
    }

    /// A new history starts with the empty set if that is known to have held, so that a first policy can be undone.
    pub async fn append(
        &self,
        namespace: &str,
        empty_at: Option<Timestamp>,
        sets: &[(Timestamp, PolicySet)],
    ) -> Result<(), HistoryError> {
        let (mut log, version) = self.fetch(namespace).await?;
        if let Some(time) = empty_at.filter(|_| log.is_empty()) {
            log.record(PolicySet::default(), time);
        }
        let mut has_grown = false;
        for (time, set) in sets {
            has_grown |= log.record(set.clone(), *time);
        }
        match version {
            _ if !has_grown => Ok(()),
            None => self.create(namespace, log.encode()?).await,
            Some(version) => {
                let patch =
                    Patch::Merge(json!({"metadata": {"resourceVersion": version}, "data": {KEY: log.encode()?}}));
                within(ROUTINE, self.maps.patch_metadata(&name(namespace), &PatchParams::default(), &patch)).await?;
                Ok(())
            }
        }
    }

    /// With the ConfigMap's `resourceVersion`, if there is one.
    async fn fetch(&self, namespace: &str) -> Result<(Log, Option<String>), HistoryError> {
        let Some(map) = within(ROUTINE, self.maps.get_opt(&name(namespace))).await? else {
            return Ok((Log::default(), None));
        };
        let text = map.data.as_ref().and_then(|data| data.get(KEY));
        Ok((Log::decode(text.map_or("", String::as_str))?, map.metadata.resource_version))
    }

    /// Kubernetes deletes it with its owner, so whoever gets a namespace's name next does not get its past.
    async fn create(&self, namespace: &str, text: String) -> Result<(), HistoryError> {
        let named = ListParams::default().fields(&format!("metadata.name={namespace}"));
        let found = within(ROUTINE, self.namespaces.list_metadata(&named)).await?;
        let Some(owner) = found.items.first().and_then(|owner| owner.owner_ref(&())) else { return Ok(()) };
        let metadata = ObjectMeta {
            name: Some(name(namespace)),
            labels: Some([(LABEL.to_owned(), namespace.to_owned())].into()),
            owner_references: Some(vec![owner]),
            ..ObjectMeta::default()
        };
        let map = ConfigMap { metadata, data: Some([(KEY.to_owned(), text)].into()), ..ConfigMap::default() };
        within(ROUTINE, self.maps.create(&PostParams::default(), &map)).await?;
        Ok(())
    }
}

fn name(namespace: &str) -> String {
    format!("rbacd-history-{namespace}")
}
