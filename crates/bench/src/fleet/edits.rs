//! Edits, each timed from before the write to Kubernetes until the last selected sidecar has it.

use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::time::sleep;

use super::{
    marker::{Marker, Scope},
    mesh::Mesh,
    world::{Pod, Policy},
};
use crate::report::{Report, Times};

const SHORTEST_PAUSE: Duration = Duration::from_millis(30);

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

    fn policy(self, mesh: &Mesh) -> Policy {
        let app = mesh.shape.app(rand::random_range(0..mesh.shape.app_count()));
        match self {
            Self::App => mesh.shape.allow_http(app, 0),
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
    pub async fn make(mesh: &Mesh, duration: Duration, is_awaited: impl Fn(Pod) -> bool) -> Result<Self> {
        let start = Instant::now();
        Self::make_until(mesh, || start.elapsed() >= duration, is_awaited).await
    }

    /// Makes one edit after another, in whole rounds and at least one.
    pub async fn make_until(mesh: &Mesh, is_over: impl Fn() -> bool, is_awaited: impl Fn(Pod) -> bool) -> Result<Self> {
        let mut edits = Self { times: Default::default(), last_marker: Marker::new(Scope::Root) };
        loop {
            for edit in Edit::ALL.into_iter().flat_map(|edit| std::iter::repeat_n(edit, edit.per_round())) {
                let policy = edit.policy(mesh);
                let arrived =
                    mesh.commons.arrivals.expect(policy.marker, mesh.pod_ids(policy.marker.scope, &is_awaited));
                let written = Instant::now();
                mesh.cluster.update_policy(&policy).await?;
                let time = arrived.await? - written;
                edits.times[edit as usize].push(time);
                edits.last_marker = policy.marker;
                // The acknowledgements of this edit are not to be charged to the next.
                sleep(SHORTEST_PAUSE.max(time / 2)).await;
            }
            if is_over() {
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
