//! What the server asks of files and of a cluster alike.

use crate::{SourceHealth, SourceState};

/// Keeps its sink up to date until it is stopped.
#[async_trait::async_trait]
pub trait Source: Send + Sync {
    fn health(&self) -> SourceHealth;

    /// Returns once everything written to the source before this call has gone through the sink. No `namespaces`
    /// means all.
    async fn catch_up(&self, namespaces: &[String]) -> Result<(), CatchUpError>;
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum CatchUpError {
    #[error("the source is still loading")]
    Loading,
    /// In the words of its health.
    #[error("{0}")]
    Unhealthy(String),
    #[error("{what} within {seconds} s")]
    TimedOut { what: &'static str, seconds: u64 },
    #[error("the source is no longer watched")]
    Stopped,
    #[error("{0:?} is not the name of a namespace")]
    IllegalNamespace(String),
}

impl SourceHealth {
    pub fn as_result(&self) -> Result<(), CatchUpError> {
        match self.state {
            SourceState::Healthy => Ok(()),
            _ => Err(self.message.clone().map_or(CatchUpError::Loading, CatchUpError::Unhealthy)),
        }
    }
}
