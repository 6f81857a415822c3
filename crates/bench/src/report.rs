//! Results, which are also shown as they come, so that a later failure loses none.

use std::{fmt, time::Duration};

use anyhow::Result;
use tokio::runtime::Runtime;

use crate::results::Row;

#[derive(Default)]
pub struct Report {
    rows: Vec<Row>,
    section: String,
}

impl Report {
    pub fn of(benchmark: impl AsyncFnOnce(&mut Self) -> Result<()>) -> Result<Vec<Row>> {
        let mut report = Self::default();
        Runtime::new()?.block_on(benchmark(&mut report))?;
        Ok(report.rows)
    }

    pub fn begin(&mut self, section: &str) {
        eprintln!("{section}");
        section.clone_into(&mut self.section);
    }

    pub fn add(&mut self, measure: &str, result: impl fmt::Display) {
        self.add_with_goal(measure, result, "");
    }

    pub fn add_with_goal(&mut self, measure: &str, result: impl fmt::Display, goal: &str) {
        eprintln!("  {measure}: {result}");
        let measure = format!("{}: {measure}", self.section);
        self.rows.push(Row { measure, result: result.to_string(), goal: goal.to_owned() });
    }
}

pub fn ratio(own: Duration, other: Duration) -> String {
    format!("{own:.1?} against {other:.1?}: {:.2}", own.div_duration_f64(other))
}

/// In ascending order.
#[derive(Default)]
pub struct Times(Vec<Duration>);

impl Times {
    pub fn push(&mut self, time: Duration) {
        self.0.insert(self.0.partition_point(|other| *other < time), time);
    }

    pub fn median(&self) -> Duration {
        self.percentile(50)
    }

    pub fn percentile(&self, percent: usize) -> Duration {
        self.0.get(self.0.len() * percent / 100).copied().unwrap_or_default()
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }
}

impl FromIterator<Duration> for Times {
    fn from_iter<I: IntoIterator<Item = Duration>>(times: I) -> Self {
        let mut times = Vec::from_iter(times);
        times.sort();
        Self(times)
    }
}

impl fmt::Display for Times {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(worst) = self.0.last() else { return f.write_str("none finished") };
        write!(f, "median {:.1?}, worst {worst:.1?} of {}", self.median(), self.0.len())
    }
}
