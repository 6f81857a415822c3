//! Runs an HTTP/2 connection and its streams in one task.
//!
//! A stream then takes each frame before the next ones are read. Through the scheduler's queue, a fleet that connects
//! at once would have thousands of first requests half read.

use std::{
    future::poll_fn,
    sync::{
        Arc,
        atomic::{AtomicU8, Ordering::SeqCst},
    },
    task::{Context, Poll, Wake, Waker},
};

use futures::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered, task::AtomicWaker};
use hyper::rt::Executor;
use parking_lot::Mutex;

/// Enough for an Envoy's first request. After these, other connections have a turn.
const MAX_ROUNDS: usize = 32;

const ASLEEP: u8 = 0;
const POLLING: u8 = 1;
const WOKEN: u8 = 2;

#[derive(Clone, Default)]
pub(crate) struct OneTask(Arc<Inner>);

#[derive(Default)]
struct Inner {
    started: Mutex<Vec<BoxFuture<'static, ()>>>,
    state: AtomicU8,
    task: AtomicWaker,
}

impl<F: Future<Output = ()> + Send + 'static> Executor<F> for OneTask {
    fn execute(&self, future: F) {
        self.0.started.lock().push(future.boxed());
        self.0.wake_by_ref();
    }
}

impl Wake for Inner {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if self.state.swap(WOKEN, SeqCst) == ASLEEP {
            self.task.wake();
        }
    }
}

impl OneTask {
    /// Until all that was executed has ended.
    pub async fn run(self) {
        // A future holds the executor, so one that has yet to be taken would never be dropped.
        let this = scopeguard::guard(self.0, |this| drop(std::mem::take(&mut *this.started.lock())));
        let (waker, mut running) = (Waker::from(this.clone()), FuturesUnordered::new());
        poll_fn(|context| {
            this.task.register(context.waker());
            for _ in 0..MAX_ROUNDS {
                this.state.store(POLLING, SeqCst);
                running.extend(std::mem::take(&mut *this.started.lock()));
                if running.is_empty() {
                    return Poll::Ready(());
                }
                let is_pending = running.poll_next_unpin(&mut Context::from_waker(&waker)).is_pending();
                if is_pending && this.state.compare_exchange(POLLING, ASLEEP, SeqCst, SeqCst).is_ok() {
                    return Poll::Pending;
                }
            }
            context.waker().wake_by_ref();
            Poll::Pending
        })
        .await;
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;

    use futures::channel::oneshot;

    use super::*;

    #[tokio::test]
    async fn what_is_started_meanwhile_runs_to_its_end_when_woken_from_elsewhere() {
        let (task, (send, receive), (answer, answered)) = (OneTask::default(), oneshot::channel(), oneshot::channel());
        let inner = task.clone();
        task.execute(async move { inner.execute(async move { answer.send(receive.await).unwrap() }) });
        let mut run = Box::pin(task.run());
        assert!((&mut run).now_or_never().is_none());
        tokio::spawn(async move { send.send(7) });
        run.await;
        assert_eq!(answered.await, Ok(Ok(7)));
    }

    #[test]
    fn a_future_that_is_always_ready_leaves_other_tasks_a_turn() {
        let (task, polls) = (OneTask::default(), Arc::new(AtomicUsize::new(0)));
        let counted = polls.clone();
        task.execute(poll_fn(move |context| {
            counted.fetch_add(1, SeqCst);
            context.waker().wake_by_ref();
            Poll::Pending
        }));
        assert!(task.run().now_or_never().is_none());
        assert_eq!((polls.load(SeqCst), Arc::strong_count(&polls)), (MAX_ROUNDS, 1));
    }
}
