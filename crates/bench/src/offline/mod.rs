//! The commands that need no server, from the start of the process to its exit, on YAML files.

mod diff;
mod tables;

use std::{
    fs,
    num::NonZeroUsize,
    path::Path,
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::results::Row;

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
    cases.iter().map(|case| case.measure(&rbacd, folder.path(), args.runs.get())).collect()
}

impl Case {
    fn measure(&self, rbacd: &Path, folder: &Path, runs: usize) -> Result<Row> {
        let mut times = Vec::new();
        for run in 1..=runs {
            let time = self.time(rbacd, folder)?;
            eprintln!("{}: run {run} of {runs} took {time:.2?}", self.measure);
            times.push(time);
        }
        times.sort();
        Ok(Row {
            measure: self.measure.to_owned(),
            result: format!("median {:.2?}, slowest {:.2?}", times[runs / 2], times[runs - 1]),
            goal: self.goal.map(|goal| format!("under {goal:?}")).unwrap_or_default(),
        })
    }

    fn time(&self, rbacd: &Path, folder: &Path) -> Result<Duration> {
        let start = Instant::now();
        let output = Command::new(rbacd).args(&self.args).args(["-o", "json"]).current_dir(folder).output();
        let (time, output) = (start.elapsed(), output.with_context(|| format!("cannot run {}", rbacd.display()))?);
        ensure!(
            serde_json::from_slice(&output.stdout).is_ok_and(|answer| (self.is_right)(&answer)),
            "`rbacd {}` gave a wrong answer ({})\n{}",
            self.args.join(" "),
            output.status,
            String::from_utf8_lossy(&output.stderr),
        );
        Ok(time)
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
