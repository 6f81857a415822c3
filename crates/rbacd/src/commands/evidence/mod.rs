//! The commands that read what proxies have reported.

pub mod decisions;
pub mod dry_run;
pub mod suggest;

use std::time::Duration;

use jiff::Timestamp;
use rbacd_api::Unasked;
use rbacd_evidence::{Call, Coverage, Loss, LossCause};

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
fn warn_of_gaps(coverage: &Coverage, unasked: &[Unasked]) -> bool {
    let dropped = counted(coverage.dropped as usize, "request");
    let dropped = (coverage.dropped > 0).then(|| format!("rbacd had no room for {dropped}, so this is incomplete"));
    let gaps =
        dropped.into_iter().chain(coverage.losses.iter().map(loss)).chain(unasked.iter().map(Unasked::to_string));
    let gaps: Vec<String> = gaps.collect();
    gaps.iter().for_each(|gap| warn(gap));
    !gaps.is_empty()
}

fn loss(Loss { cause, since, until }: &Loss) -> String {
    let why = match cause {
        LossCause::Crashed => "a replica ended without saving its last ones",
        LossCause::Evicted => "the record of an earlier replica was deleted to make room",
        LossCause::Unreadable => "the record of an earlier replica is damaged, or of a newer rbacd",
        LossCause::NotStored => "a replica has started since, and rbacd cannot store evidence; its log says why",
    };
    format!("reports from between {} and {} may be missing: {why}", time(*since), time(*until))
}

fn warn(text: &str) {
    output::note(format_args!("warning: {}\n", escape(text)));
}
