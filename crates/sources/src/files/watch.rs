//! Takes each burst of changes as one, once the files are quiet.
//!
//! Tools change files one at a time, and a mix of two versions can allow what both refuse. So no amount of waiting
//! makes rbacd take files that are still changing.

use std::{
    collections::HashSet,
    mem::take,
    path::PathBuf,
    sync::{Arc, mpsc},
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use rbacd_policy::{Code, Diagnostic};
use tokio::{sync::oneshot, time::timeout};
use tokio_util::sync::CancellationToken;

use super::{listing::Files, notifier::Notifier, publisher::Publisher, survey::Survey, text::name_of};
use crate::{CatchUpError, Sink, Source, SourceHealth, SourceKind, SourceState, health::log_new};

pub(super) const QUIET_TIME: Duration = Duration::from_millis(400);
/// For when a file is gone or empty. Many tools delete first.
const LONG_QUIET_TIME: Duration = Duration::from_secs(1);
/// For changes that give no event, as on NFS.
const POLL_INTERVAL: Duration = Duration::from_secs(2);
const BUSY_POLL_INTERVAL: Duration = Duration::from_millis(100);
/// Lets the events of a burst share a survey.
const PAUSE: Duration = Duration::from_millis(20);
/// How long files may go on changing before a start or a `catch_up` fails, and the source is invalid.
const PATIENCE: Duration = Duration::from_secs(10);
const STILL_CHANGING: &str = "the files keep changing";

type Waiter = oneshot::Sender<Result<(), CatchUpError>>;

#[derive(Clone)]
pub struct FileWatch {
    health: Arc<Mutex<SourceHealth>>,
    requests: mpsc::Sender<Waiter>,
    wake: mpsc::SyncSender<()>,
}

impl FileWatch {
    /// Fails if the first read has errors. Otherwise the sink has had the complete load when this returns.
    pub fn start(files: Files, sink: Sink, stop: CancellationToken) -> Result<Self, Vec<Diagnostic>> {
        let health = Arc::new(Mutex::new(SourceHealth::loading(SourceKind::Files)));
        let ((wake, woken), (requests, requested)) = (mpsc::sync_channel(1), mpsc::channel());
        let survey = Survey::of(&files);
        let now = Instant::now();
        let mut watcher = Watcher {
            notifier: Notifier::new(wake.clone()),
            woken,
            publisher: Publisher::new(sink, files.namespace.clone()),
            files,
            health: health.clone(),
            last_change: now.checked_sub(survey.age().min(QUIET_TIME)).unwrap_or(now),
            burst_start: Some(now),
            filled: HashSet::new(),
            survey,
        };
        watcher.load()?;
        if let Err(error) = thread::Builder::new().name("files".to_owned()).spawn(move || watcher.run(requested, stop))
        {
            let message = format!("cannot start to watch the files: {error}");
            return Err(vec![Diagnostic::error(Code::UnreadableFile, message, "raise the limit on threads")]);
        }
        Ok(Self { health, requests, wake })
    }
}

#[async_trait::async_trait]
impl Source for FileWatch {
    fn health(&self) -> SourceHealth {
        self.health.lock().clone()
    }

    async fn catch_up(&self, _: &[String]) -> Result<(), CatchUpError> {
        let (waiter, answer) = oneshot::channel();
        // If the thread has ended, the waiter is dropped and that is the answer.
        let _ = self.requests.send(waiter);
        let _ = self.wake.try_send(());
        match timeout(PATIENCE, answer).await {
            Ok(answer) => answer.unwrap_or(Err(CatchUpError::Stopped)),
            Err(_) => Err(CatchUpError::Unhealthy(self.health().message.unwrap_or_else(|| STILL_CHANGING.to_owned()))),
        }
    }
}

enum Step {
    /// Nothing has changed since the sink was last called.
    Idle,
    /// The files were read. The sink has them, unless one of these is an error.
    Read(Vec<Diagnostic>),
    Wait {
        time: Duration,
        writer: Option<String>,
    },
}

struct Watcher {
    files: Files,
    notifier: Notifier,
    woken: mpsc::Receiver<()>,
    publisher: Publisher,
    health: Arc<Mutex<SourceHealth>>,
    survey: Survey,
    last_change: Instant,
    /// `None` while the files are as they were last read.
    burst_start: Option<Instant>,
    /// The files that held anything when they were last read.
    filled: HashSet<PathBuf>,
}

impl Watcher {
    fn load(&mut self) -> Result<(), Vec<Diagnostic>> {
        loop {
            match self.step() {
                Step::Idle => return Ok(()),
                Step::Read(found) if found.iter().any(Diagnostic::is_error) => return Err(found),
                Step::Read(warnings) => self.report(&warnings),
                Step::Wait { writer, .. } if self.is_overdue() => {
                    let (message, remedy) = (writer.unwrap_or(STILL_CHANGING.to_owned()), "let the writer finish");
                    return Err(vec![Diagnostic::error(Code::UnfinishedFile, message, remedy)]);
                }
                Step::Wait { time, .. } => self.sleep(time),
            }
        }
    }

    fn run(mut self, requests: mpsc::Receiver<Waiter>, stop: CancellationToken) {
        let mut waiters = Vec::new();
        while !stop.is_cancelled() {
            // Only a survey that begins after a request can answer it.
            waiters.extend(requests.try_iter());
            match self.step() {
                Step::Wait { time, writer } => {
                    self.report_wait(writer);
                    waiters.retain(|waiter| !waiter.is_closed());
                    self.sleep(time);
                    continue;
                }
                Step::Read(found) => self.report(&found),
                Step::Idle => {}
            }
            let answer = self.health.lock().as_result();
            waiters.drain(..).for_each(|waiter| _ = waiter.send(answer.clone()));
            self.sleep(POLL_INTERVAL);
        }
    }

    fn sleep(&self, time: Duration) {
        thread::sleep(PAUSE.min(time));
        let _ = self.woken.recv_timeout(time.saturating_sub(PAUSE));
    }

    fn step(&mut self) -> Step {
        self.look();
        if self.burst_start.is_none() && self.health.lock().state == SourceState::Healthy {
            return Step::Idle;
        }
        if let Some(writer) = self.writer() {
            return Step::Wait { time: BUSY_POLL_INTERVAL, writer: Some(writer) };
        }
        let filled = self.survey.filled();
        let quiet_time = if self.filled.is_subset(&filled) { QUIET_TIME } else { LONG_QUIET_TIME };
        if let Some(time) = quiet_time.checked_sub(self.last_change.elapsed()) {
            return Step::Wait { time, writer: None };
        }
        let contents = self.publisher.read(&self.survey);
        // What was read is of one moment only if nothing changed meanwhile.
        if self.look() {
            return Step::Wait { time: QUIET_TIME, writer: None };
        }
        (self.filled, self.burst_start) = (filled, None);
        Step::Read(self.publisher.publish(&self.survey, contents))
    }

    /// Tells whether anything has changed since the last look.
    fn look(&mut self) -> bool {
        let survey = Survey::of(&self.files);
        self.notifier.watch(self.files.paths.iter().chain(&self.files.mesh_config), &survey.listing);
        let changed = self.notifier.take_changed();
        if changed.is_empty() && survey == self.survey {
            return false;
        }
        self.publisher.invalidate(&changed);
        (self.survey, self.last_change) = (survey, Instant::now());
        self.burst_start.get_or_insert(self.last_change);
        true
    }

    fn writer(&self) -> Option<String> {
        self.burst_start?;
        let open = self.notifier.unfinished().map(|path| format!("{} is still open for writing", name_of(&path)));
        open.or_else(|| Some(format!("git still holds {}", name_of(&self.survey.git_lock()?))))
    }

    fn is_overdue(&self) -> bool {
        self.burst_start.is_some_and(|start| start.elapsed() > PATIENCE)
    }

    fn report_wait(&self, writer: Option<String>) {
        let mut health = self.health.lock();
        if self.is_overdue() {
            let cause = writer.as_deref().unwrap_or(STILL_CHANGING);
            health.set_state(SourceState::Invalid, Some(format!("the last good state is kept, because {cause}")));
        } else if health.state == SourceState::Healthy {
            health.message = writer;
        }
    }

    fn report(&self, diagnostics: &[Diagnostic]) {
        let mut health = self.health.lock();
        let before = take(&mut health.diagnostics);
        health.set_diagnostics(diagnostics.iter());
        log_new(&before, &health.diagnostics);
        match diagnostics.iter().find(|found| found.is_error()) {
            Some(fault) => {
                health
                    .set_state(SourceState::Invalid, Some(format!("the last good state is kept, because of {fault}")));
            }
            None => health.set_state(SourceState::Healthy, None),
        }
    }
}
