//! The commands that need no server, from the start of the process to its exit, on YAML files.

mod diff;
mod rules;
mod tables;

use std::{
    fs::{self, File},
    num::NonZeroUsize,
    path::Path,
    process::Command,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::{results::Row, usage::Usage};

/// How often a command's peak memory is read. It cannot be once the command has ended.
const POLL: Duration = Duration::from_millis(1);

#[derive(clap::Args)]
pub struct Args {
    /// How often to run each command
    #[arg(long, default_value = "5")]
    runs: NonZeroUsize,
}

/// One command on one input.
struct Case {
    measure: &'static str,
    goal: Option<Duration>,
    goal_mb: Option<u64>,
    /// Paths are relative to the folder of inputs.
    args: Vec<&'static str>,
    /// Whether the JSON output is right. A wrong answer has no time.
    is_right: fn(&Value) -> bool,
}

pub fn run(rbacd: &Path, args: &Args) -> Result<Vec<Row>> {
    let rbacd = rbacd.canonicalize().with_context(|| format!("cannot find {}", rbacd.display()))?;
    let folder = tempfile::tempdir()?;
    let mut cases = vec![tables::prepare(folder.path())?];
    cases.extend(diff::prepare(folder.path())?);
    cases.extend(rules::prepare(folder.path())?);
    cases.iter().map(|case| case.measure(&rbacd, folder.path(), args.runs.get())).collect()
}

impl Case {
    fn measure(&self, rbacd: &Path, folder: &Path, runs: usize) -> Result<Row> {
        let (mut times, mut peak_mb) = (Vec::new(), 0.0_f64);
        for run in 1..=runs {
            let (time, megabytes) = self.run(rbacd, folder)?;
            eprintln!("{}: run {run} of {runs} took {time:.2?}", self.measure);
            times.push(time);
            peak_mb = peak_mb.max(megabytes);
        }
        times.sort();
        let memory_goal = self.goal_mb.map(|goal| format!(" and {goal} MB")).unwrap_or_default();
        Ok(Row {
            measure: self.measure.to_owned(),
            result: format!("median {:.2?}, slowest {:.2?}, peak {peak_mb:.0} MB", times[runs / 2], times[runs - 1]),
            goal: self.goal.map(|goal| format!("under {goal:?}{memory_goal}")).unwrap_or_default(),
        })
    }

    /// Its time, and its peak memory in megabytes.
    fn run(&self, rbacd: &Path, folder: &Path) -> Result<(Duration, f64)> {
        let (stdout, stderr) = (folder.join("stdout"), folder.join("stderr"));
        let mut command = Command::new(rbacd);
        command.args(&self.args).args(["-o", "json"]).current_dir(folder);
        command.stdout(File::create(&stdout)?).stderr(File::create(&stderr)?);
        let (start, mut peak_mb) = (Instant::now(), 0.0);
        let mut child = command.spawn().with_context(|| format!("cannot run {}", rbacd.display()))?;
        let status = loop {
            peak_mb = Usage::of_pid(child.id()).map_or(peak_mb, |usage| usage.peak_mb);
            match child.try_wait()? {
                Some(status) => break status,
                None => sleep(POLL),
            }
        };
        let time = start.elapsed();
        ensure!(
            serde_json::from_slice(&fs::read(stdout)?).is_ok_and(|answer| (self.is_right)(&answer)),
            "`rbacd {}` gave a wrong answer ({status})\n{}",
            self.args.join(" "),
            fs::read_to_string(stderr)?,
        );
        Ok((time, peak_mb))
    }
}

fn policy(namespace: &str, name: &str, spec: Value) -> Value {
    let metadata = json!({"namespace": namespace, "name": name});
    json!({"apiVersion": "security.istio.io/v1", "kind": "AuthorizationPolicy", "metadata": metadata, "spec": spec})
}

fn write_yaml(file: &Path, documents: &[Value]) -> Result<()> {
    let texts = documents.iter().map(serde_saphyr::to_string).collect::<Result<Vec<_>, _>>()?;
    Ok(fs::write(file, texts.join("---\n"))?)
}
