//! One ConfigMap for each namespace's history. They are in rbacd's own namespace, where tenants cannot write.

use std::{collections::HashSet, sync::Arc, time::Duration};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ConfigMap, Namespace};
use kube::{
    Api, Resource, ResourceExt,
    api::{ListParams, ObjectMeta, Patch, PatchParams, PostParams},
};
use rbacd_history::{Log, LogError, PolicySet};
use serde_json::json;
use tokio::time::timeout;

/// Its value is the namespace that the history is about.
const LABEL: &str = "rbacd.io/history-of";
const KEY: &str = "history.json";
const API_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub(crate) enum StoreError {
    /// Trying again may help.
    #[error("{0}")]
    Api(String),
    #[error(transparent)]
    Unusable(#[from] LogError),
}

pub(crate) struct Store {
    maps: Api<ConfigMap>,
    namespaces: Api<Namespace>,
}

impl Store {
    pub(super) fn new(client: kube::Client, own_namespace: &str) -> Self {
        Self { maps: Api::namespaced(client.clone(), own_namespace), namespaces: Api::all(client) }
    }

    pub async fn read(&self, namespace: &str) -> Result<Log, StoreError> {
        Ok(self.fetch(namespace).await?.0)
    }

    /// Those that have a history.
    pub(super) async fn namespaces(&self) -> Result<HashSet<Arc<str>>, StoreError> {
        let maps = call(self.maps.list_metadata(&ListParams::default().labels(LABEL))).await?;
        Ok(maps.iter().filter_map(|map| Some(map.labels().get(LABEL)?.as_str().into())).collect())
    }

    /// A new history starts with the empty set if that is known to have held, so that a first policy can be undone.
    pub(super) async fn append(
        &self,
        namespace: &str,
        empty_at: Option<Timestamp>,
        sets: &[(Timestamp, PolicySet)],
    ) -> Result<(), StoreError> {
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
                call(self.maps.patch_metadata(&name(namespace), &PatchParams::default(), &patch)).await.map(drop)
            }
        }
    }

    /// With the ConfigMap's `resourceVersion`, if there is one.
    async fn fetch(&self, namespace: &str) -> Result<(Log, Option<String>), StoreError> {
        let Some(map) = call(self.maps.get_opt(&name(namespace))).await? else { return Ok((Log::default(), None)) };
        let text = map.data.as_ref().and_then(|data| data.get(KEY));
        Ok((Log::decode(text.map_or("", String::as_str))?, map.metadata.resource_version))
    }

    /// Kubernetes deletes it with its owner, so whoever gets a namespace's name next does not get its past.
    async fn create(&self, namespace: &str, text: String) -> Result<(), StoreError> {
        let named = ListParams::default().fields(&format!("metadata.name={namespace}"));
        let found = call(self.namespaces.list_metadata(&named)).await?;
        let Some(owner) = found.items.first().and_then(|owner| owner.owner_ref(&())) else { return Ok(()) };
        let metadata = ObjectMeta {
            name: Some(name(namespace)),
            labels: Some([(LABEL.to_owned(), namespace.to_owned())].into()),
            owner_references: Some(vec![owner]),
            ..ObjectMeta::default()
        };
        let map = ConfigMap { metadata, data: Some([(KEY.to_owned(), text)].into()), ..ConfigMap::default() };
        call(self.maps.create(&PostParams::default(), &map)).await.map(drop)
    }
}

fn name(namespace: &str) -> String {
    format!("rbacd-history-{namespace}")
}

async fn call<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T, StoreError> {
    match timeout(API_TIMEOUT, request).await {
        Ok(Ok(answer)) => Ok(answer),
        Ok(Err(kube::Error::Api(status))) => Err(StoreError::Api(status.message)),
        Ok(Err(error)) => Err(StoreError::Api(format!("the Kubernetes API is unreachable: {error}"))),
        Err(_) => Err(StoreError::Api("the Kubernetes API did not answer".to_owned())),
    }
}
