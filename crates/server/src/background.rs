//! Threads that read the whole fleet or compile what is very large, and give way to those that push.

use std::{
    io,
    sync::{Arc, LazyLock},
    thread::available_parallelism,
    time::Duration,
};

use rbacd_analysis::while_awaited;
use rbacd_turns::Permit;
use tokio::{
    runtime::{Builder, Runtime},
    task::spawn_blocking,
    time::timeout,
};

use crate::error::ApiError;

/// About a tenth of a busy core, so that status and metrics still answer under full load.
#[cfg(target_os = "linux")]
const NICENESS: i32 = 10;
const HEAD_START: Duration = Duration::from_millis(20);

/// A pool of its own, because a thread cannot take its priority back.
static POOL: LazyLock<io::Result<Runtime>> =
    LazyLock::new(|| Builder::new_current_thread().thread_name("rbacd-reader").on_thread_start(give_way).build());

tokio::task_local! {
    /// The turn of the request that is being answered.
    static REQUEST: Arc<Permit>;
}

pub(crate) fn half_the_cores() -> usize {
    available_parallelism().map_or(1, |cores| cores.get().div_ceil(2))
}

fn give_way() {
    // Elsewhere this would slow the whole process.
    #[cfg(target_os = "linux")]
    if let Err(error) = rustix::process::nice(NICENESS) {
        tracing::debug!(%error, "readers keep the priority of pushes");
    }
}

/// Keeps `turn` until `request` and all that it has started off the thread have ended, so hanging up gains nobody one.
pub(crate) async fn holding<T>(turn: Permit, request: impl Future<Output = T>) -> T {
    REQUEST.scope(Arc::new(turn), request).await
}

/// An analysis in `work` stops short once this future is dropped.
pub(crate) async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T, ApiError> {
    let (turn, waiter) = (REQUEST.try_with(Arc::clone).ok(), Arc::new(()));
    let awaited = Arc::downgrade(&waiter);
    let work = move || {
        let _turn = turn;
        while_awaited(awaited, work)
    };
    let result = POOL.as_ref().map_err(ApiError::internal)?.spawn_blocking(work).await.map_err(ApiError::internal)?;
    result.ok_or_else(|| ApiError::internal("the request has ended"))
}

/// Keeps `turn` for as long as `work` runs.
pub(crate) async fn in_turn<T: Send + 'static>(
    turn: Permit,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, ApiError> {
    off_thread(move || {
        let _turn = turn;
        work()
    })
    .await
}

/// `in_turn` for an analysis that is mostly short, and that a writer waits for. On a busy machine a thread that gives way
/// waits longer than that for a core. So it starts at full priority, and starts again without if it proves long.
pub(crate) async fn in_turn_with_head_start<T: Send + 'static>(
    turn: Permit,
    work: impl Fn() -> T + Send + Sync + 'static,
) -> Result<T, ApiError> {
    let (job, waiter) = (Arc::new((turn, work)), Arc::new(()));
    let (first, awaited) = (job.clone(), Arc::downgrade(&waiter));
    let mut attempt = spawn_blocking(move || {
        let (_turn, work) = &*first;
        while_awaited(awaited, work)
    });
    let ended = match timeout(HEAD_START, &mut attempt).await {
        Ok(ended) => ended,
        Err(_) => {
            drop(waiter);
            attempt.await
        }
    };
    match ended.map_err(ApiError::internal)? {
        Some(result) => Ok(result),
        None => {
            off_thread(move || {
                let (_turn, work) = &*job;
                work()
            })
            .await
        }
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::sync::mpsc;

    use futures::FutureExt;
    use rbacd_analysis::is_abandoned;
    use rbacd_turns::FairPermits;

    use super::*;

    #[tokio::test]
    async fn abandoned_work_is_told_so_and_keeps_its_turns_until_it_ends() {
        let [requests, cores] = [(); 2].map(|()| FairPermits::new(1, 0));
        let ((resume, resumed), (report, reported)) = (mpsc::channel(), mpsc::channel());
        let work = move || {
            resumed.recv().unwrap();
            report.send(is_abandoned()).unwrap();
        };
        let request = holding(requests.acquire("shop").await, in_turn(cores.acquire("shop").await, work));
        assert!(request.now_or_never().is_none());
        assert!([&requests, &cores].iter().all(|permits| permits.acquire("shop").now_or_never().is_none()));
        resume.send(()).unwrap();
        assert!(reported.recv().unwrap());
        requests.acquire("shop").await;
        cores.acquire("shop").await;
    }

    #[tokio::test]
    async fn an_analysis_that_outlasts_its_head_start_is_done_again_by_a_reader() {
        let permits = FairPermits::new(1, 0);
        let is_reader = || std::thread::current().name() == Some("rbacd-reader");
        let work = move || {
            while !is_reader() && !is_abandoned() {
                std::thread::yield_now();
            }
            (is_reader(), is_abandoned())
        };
        assert_eq!(in_turn_with_head_start(permits.acquire("shop").await, work).await.unwrap(), (true, false));
    }

    #[tokio::test]
    async fn only_the_reader_gives_way() {
        let niceness = || rustix::process::getpriority_process(None).unwrap();
        let before = niceness();
        assert_eq!(off_thread(niceness).await.unwrap(), (before + NICENESS).min(19));
        assert_eq!(spawn_blocking(niceness).await.unwrap(), before);
    }
}
