//! Named records, in files or in ConfigMaps.

use std::{
    fs::{self, DirBuilder},
    io::{self, Write},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    time::Duration,
};

use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    Api,
    api::{DeleteParams, ListParams, ObjectMeta, Patch, PatchParams},
};
use tempfile::NamedTempFile;
use tokio::{task::spawn_blocking, time::timeout};

use crate::root_cause;

const PREFIX: &str = "rbacd-keys-";
const LABEL: &str = "rbacd.io/key-set";
const DATA_KEY: &str = "keys.json";
const API_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub(super) enum StoreError {
    #[error("{0}: {1}; name a writable folder with --state-dir")]
    Folder(PathBuf, io::Error),
    #[error("{0}")]
    Refused(String),
    #[error("the Kubernetes API is unreachable: {0}")]
    Unreachable(String),
    #[error(transparent)]
    Encoding(#[from] serde_json::Error),
}

pub(super) enum Backend {
    Folder(PathBuf),
    Cluster(Box<Api<ConfigMap>>),
}

impl Backend {
    pub async fn read(&self, name: &str) -> Result<Option<Vec<u8>>, StoreError> {
        let name = format!("{PREFIX}{name}");
        match self {
            Self::Folder(folder) => in_folder(folder, move |folder| if_found(fs::read(folder.join(name)))).await,
            Self::Cluster(maps) => {
                let map = call(maps.get_opt(&name)).await?;
                Ok(map.and_then(|map| map.data?.remove(DATA_KEY)).map(String::into_bytes))
            }
        }
    }

    pub async fn write(&self, name: &str, text: String) -> Result<(), StoreError> {
        let name = format!("{PREFIX}{name}");
        match self {
            Self::Folder(folder) => in_folder(folder, move |folder| replace_file(folder, &name, &text)).await,
            Self::Cluster(maps) => {
                let labels = Some([(LABEL.to_owned(), "true".to_owned())].into());
                let metadata = ObjectMeta { name: Some(name.clone()), labels, ..ObjectMeta::default() };
                let map =
                    ConfigMap { metadata, data: Some([(DATA_KEY.to_owned(), text)].into()), ..Default::default() };
                call(maps.patch(&name, &PatchParams::apply("rbacd").force(), &Patch::Apply(map))).await.map(drop)
            }
        }
    }

    pub async fn remove(&self, name: &str) -> Result<(), StoreError> {
        let name = format!("{PREFIX}{name}");
        match self {
            Self::Folder(folder) => {
                in_folder(folder, move |folder| if_found(fs::remove_file(folder.join(name)))).await.map(drop)
            }
            Self::Cluster(maps) => call(maps.delete(&name, &DeleteParams::default())).await.map(drop),
        }
    }

    pub async fn names(&self) -> Result<Vec<String>, StoreError> {
        let names: Vec<String> = match self {
            Self::Folder(folder) => {
                let list = |folder: &Path| {
                    let entries = if_found(fs::read_dir(folder))?.into_iter().flatten();
                    entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
                };
                in_folder(folder, list).await?
            }
            Self::Cluster(maps) => {
                let maps = call(maps.list_metadata(&ListParams::default().labels(LABEL))).await?;
                maps.into_iter().filter_map(|map| map.metadata.name).collect()
            }
        };
        Ok(names.iter().filter_map(|name| name.strip_prefix(PREFIX)).map(str::to_owned).collect())
    }
}

/// Whole or not at all, and for its owner alone.
fn replace_file(folder: &Path, name: &str, text: &str) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let mut staged = NamedTempFile::new_in(folder)?;
    staged.write_all(text.as_bytes())?;
    staged.as_file().sync_all()?;
    staged.persist(folder.join(name))?;
    Ok(())
}

fn if_found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

async fn in_folder<T: Send + 'static>(
    folder: &Path,
    work: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
) -> Result<T, StoreError> {
    let owned = folder.to_owned();
    let result = spawn_blocking(move || work(&owned)).await.unwrap_or_else(|error| Err(error.into()));
    result.map_err(|error| StoreError::Folder(folder.to_owned(), error))
}

async fn call<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T, StoreError> {
    match timeout(API_TIMEOUT, request).await {
        Ok(Ok(answer)) => Ok(answer),
        Ok(Err(kube::Error::Api(status))) if status.code < 500 => Err(StoreError::Refused(status.message)),
        Ok(Err(error)) => Err(StoreError::Unreachable(root_cause(&error))),
        Err(_) => Err(StoreError::Unreachable("it does not answer".to_owned())),
    }
}
