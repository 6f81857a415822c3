//! Threads that read the whole fleet, and give way to those that push.

use std::{io, sync::LazyLock};

use tokio::runtime::{Builder, Runtime};

use crate::error::ApiError;

/// About a tenth of a busy core, so that status and metrics still answer under full load.
#[cfg(target_os = "linux")]
const NICENESS: i32 = 10;

/// A pool of its own, because a thread cannot take its priority back.
static POOL: LazyLock<io::Result<Runtime>> =
    LazyLock::new(|| Builder::new_current_thread().thread_name("rbacd-reader").on_thread_start(give_way).build());

fn give_way() {
    // Elsewhere this would slow the whole process.
    #[cfg(target_os = "linux")]
    if let Err(error) = rustix::process::nice(NICENESS) {
        tracing::debug!(%error, "readers keep the priority of pushes");
    }
}

pub(crate) async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T, ApiError> {
    POOL.as_ref().map_err(ApiError::internal)?.spawn_blocking(work).await.map_err(ApiError::internal)
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_the_reader_gives_way() {
        let niceness = || rustix::process::getpriority_process(None).unwrap();
        let before = niceness();
        assert_eq!(off_thread(niceness).await.unwrap(), (before + NICENESS).min(19));
        assert_eq!(tokio::task::spawn_blocking(niceness).await.unwrap(), before);
    }
}
