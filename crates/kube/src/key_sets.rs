//! The last good JWT keys, in one ConfigMap for each key set.

use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    Api,
    api::{DeleteParams, ListParams, ObjectMeta, Patch, PatchParams},
};
use rbacd_policy::check_key_set;
use rbacd_sources::{KeyRecords, KeyStore, StoreError};

use crate::cluster::{Cluster, Error, ROUTINE, within};

const LABEL: &str = "rbacd.io/key-set";
const DATA_KEY: &str = "keys.json";
/// Each tenant may have hundreds of them in etcd.
const MAX_KEY_SET_BYTES: usize = 64 << 10;

/// `namespace` is rbacd's own.
pub fn key_store(cluster: &Cluster, namespace: &str) -> KeyStore {
    KeyStore::new(ConfigMaps(cluster.namespaced(namespace)))
}

struct ConfigMaps(Api<ConfigMap>);

#[async_trait::async_trait]
impl KeyRecords for ConfigMaps {
    async fn read(&self, name: &str) -> Result<Option<Vec<u8>>, StoreError> {
        let map = within(ROUTINE, self.0.get_opt(name)).await?;
        Ok(map.and_then(|map| map.data?.remove(DATA_KEY)).map(String::into_bytes))
    }

    async fn write(&self, name: &str, text: String) -> Result<(), StoreError> {
        let labels = Some([(LABEL.to_owned(), "true".to_owned())].into());
        let metadata = ObjectMeta { name: Some(name.to_owned()), labels, ..ObjectMeta::default() };
        let map = ConfigMap { metadata, data: Some([(DATA_KEY.to_owned(), text)].into()), ..Default::default() };
        within(ROUTINE, self.0.patch(name, &PatchParams::apply("rbacd").force(), &Patch::Apply(map))).await?;
        Ok(())
    }

    async fn remove(&self, name: &str) -> Result<(), StoreError> {
        within(ROUTINE, self.0.delete(name, &DeleteParams::default())).await?;
        Ok(())
    }

    async fn names(&self) -> Result<Vec<String>, StoreError> {
        let maps = within(ROUTINE, self.0.list_metadata(&ListParams::default().labels(LABEL))).await?;
        Ok(maps.into_iter().filter_map(|map| map.metadata.name).collect())
    }

    fn refusal(&self, jwks: &str) -> Option<&'static str> {
        if jwks.len() > MAX_KEY_SET_BYTES {
            return Some("the set is larger than 64 KiB");
        }
        check_key_set(jwks).unwrap_or(true).then_some("a ConfigMap is no place for private or symmetric keys")
    }
}

impl From<Error> for StoreError {
    fn from(error: Error) -> Self {
        match error {
            Error::Status { code: ..500, .. } => Self::Refused(error.to_string()),
            _ => Self::Unreachable(error.to_string()),
        }
    }
}
