//! A client program that answers each line of input with a line of output, as `psql` does.

use std::process::Stdio;

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};

use super::Host;
use crate::in_time;

pub struct Session {
    input: ChildStdin,
    output: Lines<BufReader<ChildStdout>>,
    _program: Child,
}

impl Host {
    /// Starts a shell command. Its errors count as output.
    pub fn session(&self, script: &str) -> Session {
        let mut command = Command::from(self.command("sh"));
        command.args(["-c", &format!("exec 2>&1; {script}")]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut program = command.kill_on_drop(true).spawn().expect("sh");
        let (input, output) = program.stdin.take().zip(program.stdout.take()).expect("both are piped");
        Session { input, output: BufReader::new(output).lines(), _program: program }
    }
}

impl Session {
    /// The answer is empty once the program has ended.
    pub async fn ask(&mut self, question: &str) -> String {
        self.input.write_all(format!("{question}\n").as_bytes()).await.ok();
        in_time(&format!("an answer to {question:?}"), self.output.next_line()).await.ok().flatten().unwrap_or_default()
    }
}
