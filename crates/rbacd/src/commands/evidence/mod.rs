//! The commands that read what proxies have reported.

pub mod decisions;
pub mod dry_run;
pub mod suggest;

use std::time::Duration;

use jiff::Timestamp;
use rbacd_api::Unasked;
use rbacd_evidence::{Call, Coverage};

use crate::output::{self, counted, escape};

#[derive(clap::Args)]
struct Since {
    /// Only what was last seen this recently, such as 10m [default: all that is kept]
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    since: Option<Duration>,
}

impl Since {
    fn seconds(&self) -> Option<u32> {
        self.since.map(|span| span.as_secs_f64().ceil() as u32)
    }
}

fn caller(call: &Call) -> String {
    match (&call.caller, call.source_ip) {
        (Some(identity), _) => identity.clone(),
        (None, Some(address)) => format!("{address} (plaintext)"),
        (None, None) => "(plaintext)".to_owned(),
    }
}

fn request(call: &Call) -> String {
    match call.method.as_ref().zip(call.path.as_ref()) {
        Some((method, path)) => format!("{method} {path}{}", if call.path_is_prefix { "…" } else { "" }),
        None => "TCP".to_owned(),
    }
}

fn time(at: Timestamp) -> String {
    at.strftime("%Y-%m-%dT%H:%M:%SZ").to_string()
}

/// Tells whether there was anything to warn of.
fn warn_of_gaps(coverage: Coverage, unasked: &[Unasked]) -> bool {
    if coverage.dropped > 0 {
        let dropped = counted(coverage.dropped as usize, "request");
        output::note(format_args!("warning: rbacd had no room for {dropped}, so this is incomplete\n"));
    }
    unasked.iter().for_each(|replica| output::note(format_args!("warning: {}\n", escape(&replica.to_string()))));
    coverage.dropped > 0 || !unasked.is_empty()
}
