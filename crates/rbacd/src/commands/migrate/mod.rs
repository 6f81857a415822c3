mod read;

use std::process::ExitCode;

use anyhow::Result;
use rbacd_analysis::diff::{self, DEFAULT_BUDGET};
use rbacd_migration::{Effect, Report, Scene, check};
use serde_json::json;

use self::read::Input;
use crate::output::{self, Format, counted, escape, listed};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    input: Input,
    /// The steps to spend on one workload before its answer is "unknown"
    #[arg(long, value_name = "STEPS", default_value_t = DEFAULT_BUDGET)]
    budget: u64,
    /// The format of the result
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
}

pub async fn run(Args { input, budget, output: format }: Args) -> Result<ExitCode> {
    let (namespace, mesh) = input.read().await?;
    mesh.catalog.check_namespace(&namespace)?;
    let mut report = check(&Scene::new(&namespace, &mesh.catalog, &mesh.manifests, &mesh.config), budget);
    report.findings.extend(mesh.faults);
    report.findings.sort();
    match format {
        Format::Text => output::print(describe(&report))?,
        Format::Json => {
            let mut answer = json!(report);
            (answer["canMove"], answer["effect"]) = (json!(report.can_move()), json!(report.effect()));
            output::print_json(&answer)?;
        }
    }
    Ok(output::exit_code(!report.can_move()))
}

fn describe(report: &Report) -> String {
    let mut lines = Vec::new();
    for finding in &report.findings {
        lines.push(format!("{:8} {} {}", finding.effect, finding.kind, finding.name));
        lines.push(format!("         {}", finding.message));
        if !finding.workloads.is_empty() {
            lines.push(format!("         on {}", listed(&Vec::from_iter(&finding.workloads))));
        }
    }
    let mut text: String = lines.iter().map(|line| escape(line) + "\n").collect();
    if !text.is_empty() {
        text += "\n";
    }
    let (namespace, moving) = (&report.namespace, counted(report.moving, "workload"));
    let verdict = match report.effect() {
        Some(Effect::Opens) => "cannot move as it is: that would open access",
        Some(Effect::Blocks) => "cannot move as it is: something would stop working",
        Some(Effect::Unknown) => "is not known to be safe to move: that may open access",
        Some(Effect::Loses) => "can move: nothing opens, but it loses what is listed",
        None => "can move: nothing opens, and nothing that was checked is lost",
    };
    text + &format!(
        "From Istio's verdicts to rbacd's:\n{}\n{namespace} ({moving}) {verdict}.\n",
        diff::text(&report.verdicts)
    )
}
