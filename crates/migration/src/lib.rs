//! What a namespace would lose by moving from Istio's sidecars to rbacd's.
//!
//! Istio's routing resources are read here alone, and only as far as it takes to tell whom they affect.

mod egress;
mod extensions;
mod hosts;
mod manifest;
mod pods;
mod report;
mod routing;
mod scene;
mod verdicts;

pub use manifest::{ISTIO_KINDS, Manifest, OWNER_KINDS, is_wanted};
pub use report::{Effect, Finding, Report};
pub use scene::{Scene, istio_revisions};

/// `budget` is that of a diff.
pub fn check(scene: &Scene, budget: u64) -> Report {
    let scopes = egress::scopes(scene);
    let findings = [
        pods::findings(scene),
        egress::findings(scene, &scopes),
        routing::findings(scene, &scopes),
        extensions::findings(scene),
        verdicts::pinned(scene),
    ];
    let mut report = Report {
        namespace: scene.namespace.to_owned(),
        moving: scene.moving.iter().filter(|pod| !scene.is_stand_in(pod)).count(),
        findings: findings.into_iter().flatten().collect(),
        verdicts: verdicts::compare(scene, budget),
    };
    report.findings.sort();
    report
}
