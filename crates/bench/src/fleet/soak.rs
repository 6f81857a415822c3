//! Edits, Pod churn and reconnections for a long time, to see whether memory ends flat.

use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::{time::interval, try_join};

use super::{churn::Churn, edits::Edits, mesh::Mesh};
use crate::report::Report;

const PODS_PER_SECOND: u32 = 10;
/// rbacd lists a disconnected proxy for this long, so its memory may grow until then.
const RETENTION: Duration = Duration::from_mins(5);
const SAMPLES_PER_MINUTE: u32 = 12;

struct Sample {
    minute: f64,
    megabytes: f64,
}

pub async fn run(mesh: &Mesh, duration: Duration, reconnection_period: Duration, report: &mut Report) -> Result<()> {
    report.begin(&format!("Soak of {}", humantime::format_duration(duration)));
    if duration / 2 < RETENTION {
        eprintln!("  in a soak this short, the list of disconnected proxies still grows during the second half");
    }
    let (usage, broken_streams) = (mesh.replica.usage()?, mesh.commons.broken_streams());
    let (edits, churn, reconnections, samples) = try_join!(
        Edits::make(mesh.fleet(), duration, |_| true),
        Churn::make(mesh, PODS_PER_SECOND, duration),
        reconnect_in_turn(mesh, duration, reconnection_period),
        sample_memory(mesh, duration),
    )?;
    mesh.replica.await_synced(mesh.sidecars.len()).await?;
    edits.report(report);
    churn.report(report);
    report.add("reconnections", reconnections);
    report.add_with_goal("broken streams", mesh.commons.broken_streams() - broken_streams, "0");
    report.add("rbacd", mesh.replica.usage()?.since(usage));
    let each_minute = samples.iter().step_by(SAMPLES_PER_MINUTE as usize);
    let each_minute: Vec<String> = each_minute.map(|sample| format!("{:.0}", sample.megabytes)).collect();
    report.add("resident MB each minute", each_minute.join(" "));
    let growth = format!("{:+.2} MB a minute", slope(&samples[samples.len() / 2..]));
    report.add_with_goal("memory over the second half", growth, "flat");
    Ok(())
}

async fn reconnect_in_turn(mesh: &Mesh, duration: Duration, round: Duration) -> Result<u32> {
    let period = round / u32::try_from(mesh.sidecars.len())?;
    let (count, mut ticks) = (duration.div_duration_f64(period) as u32, interval(period));
    for sidecar in mesh.sidecars.iter().cycle().take(count as usize) {
        ticks.tick().await;
        sidecar.reconnect();
    }
    Ok(count)
}

async fn sample_memory(mesh: &Mesh, duration: Duration) -> Result<Vec<Sample>> {
    let (mut samples, start) = (Vec::new(), Instant::now());
    let mut ticks = interval(Duration::from_mins(1) / SAMPLES_PER_MINUTE);
    while start.elapsed() < duration {
        ticks.tick().await;
        let (minute, megabytes) = (start.elapsed().as_secs_f64() / 60.0, mesh.replica.usage()?.resident_mb);
        if samples.len() % SAMPLES_PER_MINUTE as usize == 0 {
            eprintln!("  minute {minute:.0}: {megabytes:.1} MB resident");
        }
        samples.push(Sample { minute, megabytes });
    }
    Ok(samples)
}

/// By least squares.
fn slope(samples: &[Sample]) -> f64 {
    let middle = samples.iter().map(|sample| sample.minute).sum::<f64>() / samples.len() as f64;
    let covariance: f64 = samples.iter().map(|sample| (sample.minute - middle) * sample.megabytes).sum();
    covariance / samples.iter().map(|sample| (sample.minute - middle).powi(2)).sum::<f64>()
}
