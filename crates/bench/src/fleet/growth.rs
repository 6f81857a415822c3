//! A small mesh, and then the same with ten times as much of one thing.

use std::{path::Path, time::Duration};

use anyhow::Result;
use tokio::runtime::Handle;

use super::{
    edits::{Edit, Edits},
    mesh::Mesh,
    world::Shape,
};
use crate::report::Report;

const FACTOR: usize = 10;
const EDITING: Duration = Duration::from_secs(3);

struct Figure {
    measure: &'static str,
    value: f64,
    unit: &'static str,
}

pub async fn run(binary: &Path, namespaces: usize, freezable: &Handle, report: &mut Report) -> Result<()> {
    let base = Shape { namespaces, apps_per_namespace: 4, pods_per_app: 5, policies_per_app: 2, rules_per_policy: 5 };
    report.begin(&format!("Base of {} proxies", base.pod_count()));
    let usual = measure(binary, base, freezable).await?;
    for Figure { measure, value, unit } in &usual {
        report.add(measure, format!("{value:.1} {unit}"));
    }
    for (what, shape) in [
        ("policies", Shape { policies_per_app: FACTOR * base.policies_per_app, ..base }),
        ("rules per policy", Shape { rules_per_policy: FACTOR * base.rules_per_policy, ..base }),
        ("Pods per namespace", Shape { pods_per_app: FACTOR * base.pods_per_app, ..base }),
        ("namespaces", Shape { namespaces: FACTOR * base.namespaces, ..base }),
    ] {
        report.begin(&format!("{FACTOR} times the {what}"));
        for (Figure { measure, value, unit }, usual) in measure(binary, shape, freezable).await?.iter().zip(&usual) {
            let result = format!("{value:.1} {unit}, {:.1} times the base", value / usual.value);
            report.add_with_goal(measure, result, &format!("at most {FACTOR} times"));
        }
    }
    Ok(())
}

async fn measure(binary: &Path, shape: Shape, freezable: &Handle) -> Result<Vec<Figure>> {
    let mesh = Mesh::start(binary, shape, freezable).await?;
    let cpu = mesh.replica.usage()?.cpu;
    let edits = mesh.guard(Edits::make(mesh.fleet(), EDITING, |_| true)).await?;
    let time = |measure, time: Duration| Figure { measure, value: 1000.0 * time.as_secs_f64(), unit: "ms" };
    Ok(vec![
        time("all proxies are configured", mesh.time_to_connect),
        time("rbacd's CPU from its start until then", cpu),
        time(Edit::App.label(), edits.median(Edit::App)),
        time(Edit::Root.label(), edits.median(Edit::Root)),
        Figure { measure: "peak memory", value: mesh.replica.usage()?.peak_mb, unit: "MB" },
    ])
}
