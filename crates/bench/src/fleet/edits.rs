//! Edits, each timed from before the write to Kubernetes until the last selected sidecar has it.

use std::{
    collections::HashSet,
    time::{Duration, Instant},
};

use anyhow::Result;
use tokio::time::sleep;

use super::{
    cluster::Cluster,
    marker::{Marker, Scope},
    sidecar::{Commons, Sidecar},
    world::{Pod, Policy, Shape},
};
use crate::report::{Report, Times};

const SHORTEST_PAUSE: Duration = Duration::from_millis(30);

/// A cluster, and the sidecars that its edits must reach.
#[derive(Clone, Copy)]
pub struct Fleet<'a> {
    pub shape: Shape,
    pub cluster: &'a Cluster,
    pub commons: &'a Commons,
    pub sidecars: &'a [Sidecar],
}

impl Fleet<'_> {
    pub fn pod_ids(&self, scope: Scope, is_counted: impl Fn(Pod) -> bool) -> HashSet<usize> {
        let pods = self.sidecars.iter().map(|sidecar| sidecar.pod);
        pods.filter(|pod| scope.selects(pod.app) && is_counted(*pod)).map(|pod| pod.id).collect()
    }
}

#[derive(Clone, Copy)]
pub enum Edit {
    App,
    TcpPort,
    Namespace,
    Root,
}

impl Edit {
    const ALL: [Self; 4] = [Self::App, Self::TcpPort, Self::Namespace, Self::Root];

    pub fn label(self) -> &'static str {
        match self {
            Self::App => "an app's edit",
            Self::TcpPort => "a revocation on an app's TCP port",
            Self::Namespace => "a namespace's edit",
            Self::Root => "a root-namespace edit",
        }
    }

    fn per_round(self) -> usize {
        match self {
            Self::App => 6,
            Self::TcpPort | Self::Namespace => 3,
            Self::Root => 1,
        }
    }

    pub async fn repeat(self, fleet: Fleet<'_>, duration: Duration) -> Result<Times> {
        let (start, mut times) = (Instant::now(), Times::default());
        while start.elapsed() < duration {
            times.push(self.make(fleet, |_| true).await?.0);
        }
        Ok(times)
    }

    async fn make(self, fleet: Fleet<'_>, is_awaited: impl Fn(Pod) -> bool) -> Result<(Duration, Marker)> {
        let policy = self.policy(fleet);
        let arrived = fleet.commons.arrivals.expect(policy.marker, fleet.pod_ids(policy.marker.scope, is_awaited));
        let written = Instant::now();
        fleet.cluster.update_policy(&policy).await?;
        let time = arrived.await? - written;
        // The acknowledgements of this edit are not to be charged to the next.
        sleep(SHORTEST_PAUSE.max(time / 2)).await;
        Ok((time, policy.marker))
    }

    fn policy(self, fleet: Fleet<'_>) -> Policy {
        let app = fleet.shape.app(rand::random_range(0..fleet.shape.app_count()));
        match self {
            Self::App => fleet.shape.allow_http(app, 0),
            Self::TcpPort => Policy::allow_tcp(app),
            Self::Namespace => Policy::deny(Scope::Namespace(app.namespace)),
            Self::Root => Policy::deny(Scope::Root),
        }
    }
}

pub struct Edits {
    times: [Times; 4],
    /// That of the last edit, which is in the root namespace.
    pub last_marker: Marker,
}

impl Edits {
    pub async fn make(fleet: Fleet<'_>, duration: Duration, is_awaited: impl Fn(Pod) -> bool) -> Result<Self> {
        let start = Instant::now();
        Self::make_until(fleet, |_| start.elapsed() >= duration, is_awaited).await
    }

    /// Makes one edit after another, in whole rounds and at least one. `is_over` gets their number.
    pub async fn make_until(
        fleet: Fleet<'_>,
        is_over: impl Fn(usize) -> bool,
        is_awaited: impl Fn(Pod) -> bool,
    ) -> Result<Self> {
        let mut edits = Self { times: Default::default(), last_marker: Marker::new(Scope::Root) };
        let mut rounds = 0;
        loop {
            for edit in Edit::ALL.into_iter().flat_map(|edit| std::iter::repeat_n(edit, edit.per_round())) {
                let (time, marker) = edit.make(fleet, &is_awaited).await?;
                edits.times[edit as usize].push(time);
                edits.last_marker = marker;
            }
            rounds += 1;
            if is_over(rounds) {
                return Ok(edits);
            }
        }
    }

    pub fn median(&self, edit: Edit) -> Duration {
        self.times[edit as usize].median()
    }

    pub fn report(&self, report: &mut Report) {
        for edit in Edit::ALL {
            report.add(edit.label(), &self.times[edit as usize]);
        }
    }
}
