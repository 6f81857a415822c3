use std::fs;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;

pub use rustix::process::Signal;
use rustix::process::{Pid, WaitId, WaitIdOptions, kill_process, waitid};
use tempfile::NamedTempFile;

use crate::wait::{Outcome, eventually};

const LOG_TAIL_LINES: usize = 40;

/// A child process with both outputs in one log. Dropping it kills it, and shows the log if the test is failing.
pub struct Process {
    name: String,
    child: Mutex<Child>,
    log: NamedTempFile,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let name = Path::new(command.get_program()).file_name().unwrap_or_default().to_string_lossy().into_owned();
        let log = tempfile::Builder::new().append(true).tempfile().expect("a log file");
        let output = || log.as_file().try_clone().expect("a handle on the log file");
        let spawned = command.stdin(Stdio::null()).stdout(output()).stderr(output()).spawn();
        let child = spawned.unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
        Self { name, child: Mutex::new(child), log }
    }

    /// For a program that is started through another.
    pub(crate) fn named(mut self, name: String) -> Self {
        self.name = name;
        self
    }

    pub fn pid(&self) -> u32 {
        self.child().id()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.log.path()).unwrap_or_default()).into_owned()
    }

    /// `None` while the process runs.
    pub fn exit_status(&self) -> Option<ExitStatus> {
        self.child().try_wait().expect("the state of a child process")
    }

    /// Does nothing once the process has ended, since its id may belong to another by then.
    pub fn signal(&self, signal: Signal) {
        let mut child = self.child();
        if let Ok(None) = child.try_wait() {
            kill_process(Pid::from_child(&child), signal).expect("a signal to a child process");
        }
    }

    pub async fn exited(&self) -> ExitStatus {
        eventually(&format!("{} exits", self.name), async || self.exit_status()).await
    }

    /// Sends SIGTERM and waits for the exit.
    pub async fn terminate(&self) -> ExitStatus {
        self.signal(Signal::TERM);
        self.exited().await
    }

    /// Sends SIGKILL and waits until the process, and so its ports, are gone.
    pub async fn kill(&self) {
        self.signal(Signal::KILL);
        self.exited().await;
    }

    /// Sends SIGSTOP and waits until every thread stands still.
    pub async fn pause(&self) {
        self.signal(Signal::STOP);
        let pid = Pid::from_child(&self.child());
        let options = WaitIdOptions::STOPPED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        self.eventually("is stopped", async || matches!(waitid(WaitId::Pid(pid), options), Ok(Some(_)))).await;
    }

    pub fn resume(&self) {
        self.signal(Signal::CONT);
    }

    pub async fn wait_for_log(&self, text: &str) {
        self.eventually(&format!("logs {text:?}"), async || self.log().contains(text)).await;
    }

    /// Like [`eventually`], but fails at once if the process ends first.
    pub async fn eventually<O: Outcome>(&self, what: &str, mut probe: impl AsyncFnMut() -> O) -> O::Value {
        let what = format!("{} {what}", self.name);
        eventually(&what, async || {
            // Read before probing, so that what the process did just before its end still counts.
            let status = self.exit_status();
            match (probe().await.into_result(), status) {
                (Err(_), Some(status)) => panic!("{} ended ({status}) during the wait for: {what}", self.name),
                (result, _) => result,
            }
        })
        .await
    }

    fn child(&self) -> MutexGuard<'_, Child> {
        self.child.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let mut child = self.child();
        // Neither can be helped if it fails, and a panic here would abort the whole test binary.
        let _ = child.kill();
        let _ = child.wait();
        if thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            let tail = lines[lines.len().saturating_sub(LOG_TAIL_LINES)..].join("\n");
            eprintln!("---- end of the log of {} ----\n{tail}", self.name);
        }
    }
}
