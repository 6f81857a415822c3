//! Named records, and the folder that holds them without a cluster.

use std::{
    fs::{self, DirBuilder},
    io::{self, Write},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use tempfile::NamedTempFile;
use tokio::task::spawn_blocking;

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("{0}: {1}; name a writable folder with --state-dir")]
    Folder(PathBuf, io::Error),
    #[error("{0}")]
    Refused(String),
    /// Trying again may help.
    #[error("{0}")]
    Unreachable(String),
    #[error(transparent)]
    Encoding(#[from] serde_json::Error),
}

/// Where a `KeyStore` keeps its records. Only rbacd may write there.
#[async_trait::async_trait]
pub trait KeyRecords: Send + Sync {
    async fn read(&self, name: &str) -> Result<Option<Vec<u8>>, StoreError>;
    async fn write(&self, name: &str, text: String) -> Result<(), StoreError>;
    async fn remove(&self, name: &str) -> Result<(), StoreError>;
    async fn names(&self) -> Result<Vec<String>, StoreError>;

    /// Why a key set cannot be kept here.
    fn refusal(&self, _jwks: &str) -> Option<&'static str> {
        None
    }
}

pub struct Folder(pub PathBuf);

#[async_trait::async_trait]
impl KeyRecords for Folder {
    async fn read(&self, name: &str) -> Result<Option<Vec<u8>>, StoreError> {
        let name = name.to_owned();
        in_folder(&self.0, move |folder| if_found(fs::read(folder.join(name)))).await
    }

    async fn write(&self, name: &str, text: String) -> Result<(), StoreError> {
        let name = name.to_owned();
        in_folder(&self.0, move |folder| replace_file(folder, &name, &text)).await
    }

    async fn remove(&self, name: &str) -> Result<(), StoreError> {
        let name = name.to_owned();
        in_folder(&self.0, move |folder| if_found(fs::remove_file(folder.join(name)))).await.map(drop)
    }

    async fn names(&self) -> Result<Vec<String>, StoreError> {
        let list = |folder: &Path| {
            let entries = if_found(fs::read_dir(folder))?.into_iter().flatten();
            entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
        };
        in_folder(&self.0, list).await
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
