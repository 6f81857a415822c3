//! Runs kustomize, within limits of time and output.

use std::{
    io::{self, Read},
    path::Path,
    process::{Child, Command, ExitStatus, Stdio},
    sync::mpsc::{self, Receiver},
    thread,
    time::{Duration, Instant},
};

use super::text::MAX_FILE_MIB;

/// Neither runs plugins, functions or Helm unless a flag says so.
const TOOLS: [[&str; 2]; 2] = [["kustomize", "build"], ["kubectl", "kustomize"]];
const TIME_LIMIT: Duration = Duration::from_mins(1);
const MAX_COMPLAINT_BYTES: u64 = 1 << 20;
const MAX_SHOWN_CHARACTERS: usize = 600;

#[derive(Debug, thiserror::Error)]
pub(super) enum RenderError {
    #[error("this folder needs kustomize, but neither `kustomize` nor `kubectl` is on PATH")]
    NoTool,
    #[error("cannot run kustomize: {0}")]
    Io(#[from] io::Error),
    #[error("kustomize did not finish in {} s", .0.as_secs())]
    Timeout(Duration),
    #[error("kustomize wrote more than {MAX_FILE_MIB} MiB")]
    TooLarge,
    #[error("kustomize refuses this folder: {cause}")]
    Refused { tool: String, cause: String },
}

/// `folder` is absolute, so that the tool cannot take it for a flag or a URL.
pub(super) fn render(folder: &Path) -> Result<String, RenderError> {
    for tool @ [program, verb] in TOOLS {
        let mut command = Command::new(program);
        // kubectl's preferences could turn plugins on, and git's other transports can start a program.
        command.arg(verb).arg(folder).env("KUBERC", "off").env("GIT_ALLOW_PROTOCOL", "https:http:ssh");
        match run(command.env("GIT_TERMINAL_PROMPT", "0"), TIME_LIMIT) {
            Err(RenderError::Io(error)) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => return Err(error),
            Ok(done) if done.status.success() => return Ok(done.output),
            Ok(done) => return Err(RenderError::Refused { tool: tool.join(" "), cause: cause_in(&done) }),
        }
    }
    Err(RenderError::NoTool)
}

#[derive(Debug)]
struct Done {
    status: ExitStatus,
    output: String,
    complaint: String,
}

fn run(command: &mut Command, time_limit: Duration) -> Result<Done, RenderError> {
    let mut child = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let done = collect(&mut child, time_limit);
    if done.is_err() {
        let _ = child.kill();
        let _ = child.wait();
    }
    done
}

fn collect(child: &mut Child, time_limit: Duration) -> Result<Done, RenderError> {
    let (deadline, limit) = (Instant::now() + time_limit, MAX_FILE_MIB << 20);
    let (output, complaint) =
        (drain(child.stdout.take(), limit + 1)?, drain(child.stderr.take(), MAX_COMPLAINT_BYTES)?);
    let receive = |pipe: Receiver<io::Result<Vec<u8>>>| -> Result<Vec<u8>, RenderError> {
        let read = pipe.recv_timeout(deadline.saturating_duration_since(Instant::now()));
        Ok(read.map_err(|_| RenderError::Timeout(time_limit))??)
    };
    let output = receive(output)?;
    if output.len() as u64 > limit {
        return Err(RenderError::TooLarge);
    }
    let complaint = String::from_utf8_lossy(&receive(complaint)?).into_owned();
    while Instant::now() < deadline {
        if let Some(status) = child.try_wait()? {
            return Ok(Done { status, output: String::from_utf8(output).map_err(io::Error::other)?, complaint });
        }
        thread::sleep(Duration::from_millis(2));
    }
    Err(RenderError::Timeout(time_limit))
}

fn drain(pipe: Option<impl Read + Send + 'static>, limit: u64) -> io::Result<Receiver<io::Result<Vec<u8>>>> {
    let (pipe, (sender, receiver)) = (pipe.ok_or(io::ErrorKind::BrokenPipe)?, mpsc::channel());
    thread::Builder::new().spawn(move || {
        let mut bytes = Vec::new();
        let _ = sender.send(pipe.take(limit).read_to_end(&mut bytes).map(|_| bytes));
    })?;
    Ok(receiver)
}

/// kustomize wraps the cause once for each kustomization on the way to it.
fn cause_in(done: &Done) -> String {
    let lines = done.complaint.lines().filter(|line| !line.starts_with("# Warning"));
    let whole = lines.flat_map(str::split_whitespace).collect::<Vec<_>>().join(" ");
    let innermost = whole.rsplit("accumulation err='").next().unwrap_or(&whole);
    match innermost.trim_start_matches("error: ").trim_start_matches("Error: ") {
        "" => done.status.to_string(),
        cause => cause.chars().filter(|character| !character.is_control()).take(MAX_SHOWN_CHARACTERS).collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tool_that_hangs_or_floods_is_ended() {
        for script in ["exec sleep 600", "exec sleep 600 >&- 2>&-"] {
            let hung = run(Command::new("sh").args(["-c", script]), Duration::from_millis(100));
            assert!(matches!(hung, Err(RenderError::Timeout(_))), "{script}: {hung:?}");
        }
        assert!(matches!(run(&mut Command::new("yes"), TIME_LIMIT), Err(RenderError::TooLarge)));
    }
}
