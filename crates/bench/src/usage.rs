//! What a process uses of the machine.

use std::{fmt, fs, time::Duration};

use anyhow::{Context, Result};
use rbacd_testkit::Process;

/// The unit of times in `/proc`.
const TICK: Duration = Duration::from_millis(10);

#[derive(Clone, Copy)]
pub struct Usage {
    pub cpu: Duration,
    pub resident_mb: f64,
    /// Since the process started.
    pub peak_mb: f64,
}

impl Usage {
    pub fn of(process: &Process) -> Result<Self> {
        Self::of_pid(process.pid())
    }

    pub fn of_pid(pid: u32) -> Result<Self> {
        let read = |file| fs::read_to_string(format!("/proc/{pid}/{file}"));
        let (stat, status) = (read("stat")?, read("status")?);
        let megabytes = |key| {
            let kilobytes: f64 = status.split_once(key)?.1.split_whitespace().next()?.parse().ok()?;
            Some(kilobytes / 1024.0)
        };
        let parse = || {
            let user_and_system = stat.rsplit_once(')')?.1.split_whitespace().skip(11).take(2);
            let ticks: u32 = user_and_system.map(|ticks| ticks.parse::<u32>().ok()).sum::<Option<_>>()?;
            Some(Self { cpu: TICK * ticks, resident_mb: megabytes("VmRSS:")?, peak_mb: megabytes("VmHWM:")? })
        };
        parse().context("the measured process has ended")
    }

    pub fn since(self, earlier: Self) -> Self {
        Self { cpu: self.cpu.saturating_sub(earlier.cpu), ..self }
    }
}

impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.2?} of CPU, {:.0} MB resident, peak {:.0} MB", self.cpu, self.resident_mb, self.peak_mb)
    }
}
