//! Pods that start, have their sidecar configured, and are deleted.

use std::time::{Duration, Instant};

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::time::{sleep, sleep_until};

use super::{mesh::Mesh, world::Pod};
use crate::report::{Report, Times};

const LIFETIME: Duration = Duration::from_secs(1);
/// If Kubernetes cannot keep up, the rate drops rather than a queue growing.
const MAX_SECONDS_IN_FLIGHT: usize = 2;

pub struct Churn {
    goal_per_second: u32,
    per_second: f64,
    times_to_configure: Times,
}

impl Churn {
    pub async fn make(mesh: &Mesh, per_second: u32, duration: Duration) -> Result<Self> {
        let start = Instant::now();
        let due = stream::iter(0..).then(async |turn: u32| {
            sleep_until((start + Duration::from_secs(1) * turn / per_second).into()).await;
            Pod { app: mesh.shape.app(turn as usize), id: mesh.shape.pod_count() + turn as usize }
        });
        let lives = due.take_until(sleep(duration)).map(|pod| live(mesh, pod));
        let times: Vec<Duration> =
            lives.buffer_unordered(MAX_SECONDS_IN_FLIGHT * per_second as usize).try_collect().await?;
        Ok(Self {
            goal_per_second: per_second,
            per_second: times.len() as f64 / duration.max(start.elapsed().saturating_sub(LIFETIME)).as_secs_f64(),
            times_to_configure: times.into_iter().collect(),
        })
    }

    pub fn report(&self, report: &mut Report) {
        report.add_with_goal("Pods a second", format!("{:.0}", self.per_second), &self.goal_per_second.to_string());
        report.add("a new sidecar is configured", &self.times_to_configure);
    }
}

async fn live(mesh: &Mesh, pod: Pod) -> Result<Duration> {
    mesh.cluster.create_pod(pod).await?;
    let (start, sidecar) = (Instant::now(), mesh.start_sidecar(pod));
    sidecar.configured().await?;
    let time_to_configure = start.elapsed();
    sleep(LIFETIME.saturating_sub(time_to_configure)).await;
    drop(sidecar);
    mesh.cluster.delete_pod(pod).await?;
    Ok(time_to_configure)
}
