//! A TCP connection from another network namespace. A shell holds it, and passes the bytes through its pipes.

use std::process::Stdio;

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};

use super::Host;
use crate::in_time;

/// The second `cat` alone holds the output, so that ends when the connection does.
const RELAY: &str = r#"exec 3<>"/dev/tcp/$0/$1" 4<&0; cat <&4 >&3 & exec cat <&3"#;
const LINE: &str = "<not HTTP>";

pub struct HostConnection {
    input: ChildStdin,
    output: Lines<BufReader<ChildStdout>>,
    _relay: Child,
}

impl Host {
    /// Connects, and sends nothing yet.
    pub fn connect(&self, ip: &str, port: u16) -> HostConnection {
        let mut command = Command::from(self.command("bash"));
        command.args(["-c", RELAY, ip, &port.to_string()]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut relay = command.kill_on_drop(true).spawn().expect("bash");
        let (input, output) = relay.stdin.take().zip(relay.stdout.take()).expect("both are piped");
        HostConnection { input, output: BufReader::new(output).lines(), _relay: relay }
    }
}

impl HostConnection {
    /// Whether a line comes back from the application. False once the connection is closed.
    pub async fn echoes(&mut self) -> bool {
        self.exchange(&format!("{LINE}\n")).await.as_deref() == Some(LINE)
    }

    /// Sends `text` and reads one line. `None` once the connection is closed.
    pub async fn exchange(&mut self, text: &str) -> Option<String> {
        self.input.write_all(text.as_bytes()).await.ok();
        in_time("a line", self.output.next_line()).await.ok().flatten()
    }
}
