//! A ledger as it is stored.

use serde::{Deserialize, Serialize};

use crate::Ledger;

/// Every later release reads each format up to this one.
const FORMAT: u64 = 1;

#[derive(Debug, thiserror::Error)]
pub enum RecordError {
    #[error("it has format {0}, which only a newer rbacd knows")]
    Newer(u64),
    #[error("it is damaged: {0}")]
    Damaged(#[from] serde_json::Error),
}

#[derive(Deserialize)]
struct Header {
    format: u64,
}

#[derive(Serialize, Deserialize)]
struct Record {
    format: u64,
    #[serde(flatten)]
    ledger: Ledger,
}

impl Ledger {
    pub fn encode(&self) -> Result<String, RecordError> {
        Ok(serde_json::to_string(&Record { format: FORMAT, ledger: self.settled() })?)
    }

    pub fn decode(text: &str) -> Result<Self, RecordError> {
        match serde_json::from_str::<Header>(text)?.format {
            ..=FORMAT => Ok(serde_json::from_str::<Record>(text)?.ledger.settled()),
            newer => Err(RecordError::Newer(newer)),
        }
    }
}
