use std::process::{Command, Stdio};

use serde_json::Value;
use tokio::io::AsyncWriteExt;

use crate::wait::in_time;

/// What a finished command left behind.
#[derive(Clone, Debug)]
pub struct Output {
    pub command: String,
    /// `None` if a signal ended it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    pub fn succeeded(&self) -> bool {
        self.code == Some(0)
    }

    #[track_caller]
    pub fn expect_code(self, code: i32) -> Self {
        let Self { command, stdout, stderr, .. } = &self;
        assert_eq!(self.code, Some(code), "exit status of {command}\n-- stdout:\n{stdout}\n-- stderr:\n{stderr}");
        self
    }

    #[track_caller]
    pub fn expect_success(self) -> Self {
        self.expect_code(0)
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        match serde_json::from_str(&self.stdout) {
            Ok(value) => value,
            Err(error) => panic!("the output is not JSON ({error}): {self:#?}"),
        }
    }
}

/// Runs `command` to its end with `stdin` as its input.
pub async fn run(command: Command, stdin: &str) -> Output {
    let description = format!("{command:?}");
    let mut command = tokio::process::Command::from(command);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    let mut child = command.spawn().unwrap_or_else(|error| panic!("cannot start {description}: {error}"));
    let mut input = child.stdin.take().expect("stdin is piped");
    // A command is free to exit without reading its input.
    let feed = async move { input.write_all(stdin.as_bytes()).await.ok() };
    let (_, output) = in_time(&description, async { tokio::join!(feed, child.wait_with_output()) }).await;
    let output = output.unwrap_or_else(|error| panic!("cannot read from {description}: {error}"));
    Output {
        command: description,
        code: output.status.code(),
        stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
        stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
    }
}
