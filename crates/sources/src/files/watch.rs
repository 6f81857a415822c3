//! The thread that scans after each event, each request and each pause.

use std::{
    path::PathBuf,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use rbacd_policy::Diagnostic;
use tokio::{
    runtime,
    sync::{mpsc, oneshot},
    time::{sleep_until, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{
    publisher::{Outcome, Publisher},
    scanner::{Scan, Scanner},
    text::UNREADABLE,
};
use crate::{Sink, SourceHealth, SourceKind, SourceState, health::log_new};

/// For file systems that give no events, such as NFS.
const SCAN_INTERVAL: Duration = Duration::from_secs(2);
const UNSETTLED_SCAN_INTERVAL: Duration = Duration::from_millis(250);
/// How long a start or a `catch_up` waits for writes in progress.
const PATIENCE: Duration = Duration::from_secs(10);

type Waiter = oneshot::Sender<Result<(), String>>;

pub(crate) struct FileWatch {
    health: Arc<Mutex<SourceHealth>>,
    requests: mpsc::UnboundedSender<Waiter>,
}

impl FileWatch {
    pub fn start(
        paths: Vec<PathBuf>,
        mesh_config: Option<PathBuf>,
        sink: Sink,
        stop: CancellationToken,
    ) -> Result<Self, Vec<Diagnostic>> {
        let health = Arc::new(Mutex::new(SourceHealth::loading(SourceKind::Files)));
        let scanner = Scanner::new(paths, mesh_config);
        let mut watcher = Watcher { scanner, publisher: Publisher::new(sink), health: health.clone() };
        watcher.load()?;

        let (requests, received) = mpsc::unbounded_channel();
        let (started, has_started) = std::sync::mpsc::channel();
        // Scans block, so they get a thread and a runtime of their own.
        let run = move || {
            let runtime = runtime::Builder::new_current_thread().enable_all().build();
            if let Ok(runtime) = runtime.inspect(|_| _ = started.send(())) {
                runtime.block_on(stop.run_until_cancelled(watcher.run(received)));
            }
        };
        if thread::Builder::new().name("files".to_owned()).spawn(run).is_err() || has_started.recv().is_err() {
            let remedy = "raise the limits on threads and open files";
            return Err(vec![Diagnostic::error(UNREADABLE, "cannot start to watch the files", remedy)]);
        }
        Ok(Self { health, requests })
    }

    pub fn health(&self) -> SourceHealth {
        self.health.lock().clone()
    }

    pub async fn catch_up(&self) -> Result<(), String> {
        let (waiter, answer) = oneshot::channel();
        // If the thread has ended, the waiter is dropped and that is the answer.
        let _ = self.requests.send(waiter);
        match timeout(PATIENCE, answer).await {
            Ok(answer) => answer.unwrap_or_else(|_| Err("the files are no longer watched".to_owned())),
            Err(_) => Err(self.health().message.unwrap_or_else(|| "the files keep changing".to_owned())),
        }
    }
}

struct Watcher {
    scanner: Scanner,
    publisher: Publisher,
    health: Arc<Mutex<SourceHealth>>,
}

impl Watcher {
    fn load(&mut self) -> Result<(), Vec<Diagnostic>> {
        let mut scan = self.scanner.scan();
        let deadline = Instant::now() + PATIENCE;
        while let Some(name) = scan.unfinished.first() {
            if Instant::now() > deadline {
                let remedy = "let its writer finish, or write files under another name and rename them";
                let fault = Diagnostic::error("unfinished-file", "the file is still open for writing", remedy);
                return Err(vec![fault.in_file(Some(name.clone()))]);
            }
            thread::sleep(UNSETTLED_SCAN_INTERVAL);
            scan = self.scanner.scan();
        }
        match self.publisher.offer(&scan) {
            Outcome::Invalid(diagnostics) => return Err(diagnostics),
            outcome => self.report(&scan, &outcome),
        }
        Ok(())
    }

    async fn run(mut self, mut requests: mpsc::UnboundedReceiver<Waiter>) {
        let mut waiters = Vec::new();
        let mut next_scan = Instant::now() + SCAN_INTERVAL;
        loop {
            tokio::select! {
                () = self.scanner.changed() => {}
                () = sleep_until(next_scan.into()) => {}
                1.. = requests.recv_many(&mut waiters, usize::MAX) => {}
            }
            let scan = self.scanner.scan();
            let outcome = self.publisher.offer(&scan);
            self.report(&scan, &outcome);
            if scan.unfinished.is_empty() && !matches!(outcome, Outcome::Held) {
                let answer = self.health.lock().as_result();
                waiters.drain(..).for_each(|waiter| _ = waiter.send(answer.clone()));
                next_scan = Instant::now() + SCAN_INTERVAL;
            } else {
                waiters.retain(|waiter| !waiter.is_closed());
                next_scan = self.publisher.grace_end().unwrap_or_else(|| Instant::now() + UNSETTLED_SCAN_INTERVAL);
            }
        }
    }

    fn report(&self, scan: &Scan, outcome: &Outcome) {
        let mut health = self.health.lock();
        let unfinished = scan.unfinished.first().map(|name| format!("{name} is still open for writing"));
        let (state, message, diagnostics) = match outcome {
            Outcome::Held if health.state == SourceState::Healthy => return health.message = unfinished,
            Outcome::Held => return,
            Outcome::Current(warnings) => (SourceState::Healthy, unfinished, warnings),
            Outcome::Invalid(diagnostics) => {
                let first = diagnostics.iter().find(|found| found.is_error());
                let message = first.map(|fault| format!("the last good state is kept, because of {fault}"));
                (SourceState::Invalid, message, diagnostics)
            }
        };
        let before = std::mem::take(&mut health.diagnostics);
        health.set_diagnostics(diagnostics.iter());
        log_new(&before, &health.diagnostics);
        health.set_state(state, message);
    }
}
