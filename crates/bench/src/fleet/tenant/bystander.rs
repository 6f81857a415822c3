//! What a tenant that does nothing wrong has to wait for.

use std::time::{Duration, Instant};

use anyhow::Result;
use http::Method;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use crate::{
    fleet::{cluster::policies_path, mesh::Mesh, world::namespace_name},
    report::{Report, Times},
};

const MEASURES: [&str; 3] = ["another tenant's edit reaches its proxies", "its admission", "its `Enforced`"];
/// A try that fails, or takes longer, counts as this long in every measure.
const LONGEST_TRY: Duration = Duration::from_secs(40);
const PAUSE: Duration = Duration::from_millis(300);
const POLL_PAUSE: Duration = Duration::from_millis(10);

#[derive(Default)]
pub struct Tries {
    times: [Times; 3],
    /// Of a write that rbacd has no part in. It shows how much of a delay is the machine's.
    kubernetes_alone: Times,
    pub failures: usize,
}

impl Tries {
    pub async fn make(mesh: &Mesh, duration: Duration) -> Self {
        let (start, mut tries) = (Instant::now(), Self::default());
        while start.elapsed() < duration {
            sleep(PAUSE).await;
            let outcome = timeout(LONGEST_TRY, tries.make_one(mesh)).await.unwrap_or_else(|late| Err(late.into()));
            let times = outcome.unwrap_or_else(|error| {
                eprintln!("  a try failed: {error:#}");
                tries.failures += 1;
                [LONGEST_TRY; 3]
            });
            tries.times.iter_mut().zip(times).for_each(|(all, time)| all.push(time));
        }
        tries
    }

    async fn make_one(&mut self, mesh: &Mesh) -> Result<[Duration; 3]> {
        let policy = mesh.shape.allow_http(mesh.shape.app(self.kubernetes_alone.count()), 0);
        let start = Instant::now();
        let note = json!({"metadata": {"annotations": {"note": policy.marker.to_string()}}});
        mesh.cluster.send(Method::PATCH, "/api/v1/namespaces/default", note).await?;
        self.kubernetes_alone.push(start.elapsed());

        let start = Instant::now();
        mesh.cluster.dry_run_policy(0, &policy.spec).await?;
        let admission = start.elapsed();

        let arrived = mesh.commons.arrivals.expect(policy.marker, mesh.fleet().pod_ids(policy.marker.scope, |_| true));
        let start = Instant::now();
        mesh.cluster.update_policy(&policy).await?;
        let edit = arrived.await? - start;
        let path = format!("{}/{}", policies_path(&namespace_name(0)), policy.name);
        while !is_enforced(&serde_json::from_str(&mesh.cluster.send(Method::GET, &path, Value::Null).await?)?) {
            sleep(POLL_PAUSE).await;
        }
        Ok([edit, admission, start.elapsed()])
    }

    pub fn report(&self, report: &mut Report) {
        MEASURES.iter().zip(&self.times).for_each(|(measure, times)| report.add(measure, times));
        report.add("a write to Kubernetes alone", &self.kubernetes_alone);
    }

    pub fn report_against(&self, idle: &Self, report: &mut Report) {
        let against = |times: &Times, idle: &Times| {
            format!("{:.1} times idle: {times}", times.median().div_duration_f64(idle.median()))
        };
        for ((measure, times), idle) in MEASURES.iter().zip(&self.times).zip(&idle.times) {
            report.add_with_goal(measure, against(times, idle), "at most 2 times");
        }
        report.add("a write to Kubernetes alone", against(&self.kubernetes_alone, &idle.kubernetes_alone));
        report.add_with_goal("its tries that failed", self.failures, "0");
    }
}

fn is_enforced(policy: &Value) -> bool {
    let mut conditions = policy["status"]["conditions"].as_array().into_iter().flatten();
    conditions.any(|it| {
        it["type"] == "Enforced"
            && it["status"] == "True"
            && it["observedGeneration"] == policy["metadata"]["generation"]
    })
}
