//! The last good key sets, kept across restarts.
//!
//! A record is named after the URL that it was fetched from, and lies where only rbacd writes. So a rule can get from
//! here only what its own URL once answered.

use std::{collections::HashSet, path::PathBuf, time::Duration};

use jiff::{SignedDuration, Timestamp};
use rbacd_policy::{KeySource, Keys, check_key_set};
use rbacd_turns::FairPermits;
use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

use super::backend::{Folder, KeyRecords, StoreError};

const FORMAT: u32 = 1;
const PREFIX: &str = "rbacd-keys-";
const MAX_CLOCK_SKEW: SignedDuration = SignedDuration::from_mins(5);

#[derive(Serialize, Deserialize)]
struct Record {
    format: u32,
    fetched: Timestamp,
    /// `None` if the issuer has withdrawn all its keys, which outdates those from before.
    jwks: Option<String>,
}

pub struct KeyStore {
    pub(super) backend: Box<dyn KeyRecords>,
    /// For `load` and `save`.
    pub(super) turns: FairPermits,
}

impl KeyStore {
    /// One file for each key set. The folder is made when it is needed.
    pub fn in_folder(folder: PathBuf) -> Self {
        Self::new(Folder(folder))
    }

    pub fn new(records: impl KeyRecords + 'static) -> Self {
        Self { backend: Box::new(records), turns: FairPermits::new(8, 8).at_most(4) }
    }

    /// The keys of the last fetch by any replica, and when that was.
    pub(super) async fn load(&self, source: &KeySource) -> Result<Option<(Keys, Timestamp)>, StoreError> {
        let keys = |jwks: Option<String>| jwks.map_or(Keys::Unavailable, |text| Keys::Known(text.into()));
        Ok(self.read(&name_of(source)).await?.map(|record| (keys(record.jwks), record.fetched)))
    }

    pub(super) async fn save(&self, source: &KeySource, keys: &Keys, fetched: Timestamp) -> Result<(), StoreError> {
        let name = name_of(source);
        let stored = self.read(&name).await?;
        if stored.as_ref().is_some_and(|stored| stored.fetched >= fetched) {
            return Ok(());
        }
        let jwks = match keys {
            Keys::Known(text) if self.backend.refusal(text).is_none() => Some(text.to_string()),
            Keys::Known(_) if stored.is_some() => return self.backend.remove(&name).await,
            Keys::Known(_) => return Ok(()),
            Keys::Pending | Keys::Unavailable => None,
        };
        self.backend.write(&name, serde_json::to_string(&Record { format: FORMAT, fetched, jwks })?).await
    }

    /// A record that is not `wanted` here may be another rbacd's, so it stays until it is of no use to anyone.
    pub(super) async fn remove_expired(&self, wanted: &HashSet<String>, keep: Duration) -> Result<(), StoreError> {
        let names = self.backend.names().await?;
        for name in names.iter().filter(|name| name.starts_with(PREFIX) && !wanted.contains(*name)) {
            if self.read(name).await?.is_none_or(|record| is_expired(record.fetched, keep)) {
                self.backend.remove(name).await?;
            }
        }
        Ok(())
    }

    /// A record that is damaged or of another format counts as none, and the next fetch replaces it.
    async fn read(&self, name: &str) -> Result<Option<Record>, StoreError> {
        let is_sound = |record: &Record| {
            record.format == FORMAT
                && record.fetched.duration_since(Timestamp::now()) < MAX_CLOCK_SKEW
                && record.jwks.as_deref().is_none_or(|text| check_key_set(text).is_ok())
        };
        Ok(self.backend.read(name).await?.and_then(|bytes| serde_json::from_slice(&bytes).ok()).filter(is_sound))
    }
}

pub(super) fn is_expired(fetched: Timestamp, keep: Duration) -> bool {
    Duration::try_from(Timestamp::now().duration_since(fetched)).is_ok_and(|age| age >= keep)
}

/// A hash, since a URL may hold credentials.
pub(super) fn name_of(source: &KeySource) -> String {
    let role = if source.discovery { "discovery" } else { "jwks" };
    let hash = digest(&SHA256, format!("{role} {}", source.url).as_bytes());
    let hex: String = hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
    format!("{PREFIX}{hex}")
}
