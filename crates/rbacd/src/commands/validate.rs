use std::{io, process::ExitCode};

use anyhow::Result;
use clap::ValueEnum;
use serde_json::json;

use crate::{
    diagnostics,
    input::Input,
    output::{self, counted},
    sarif,
    verdicts::VerdictsFlag,
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    input: Input,
    #[command(flatten)]
    verdicts: VerdictsFlag,
    /// With --kube, report on every namespace that you may read, as without -n
    #[arg(short = 'A', long, conflicts_with_all = ["namespace", "files"])]
    all_namespaces: bool,
    /// Exit with 1 on warnings too
    #[arg(long)]
    deny_warnings: bool,
    /// The format of the result
    #[arg(short, long, value_enum, default_value_t = Format::Text)]
    output: Format,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Text,
    Json,
    /// SARIF 2.1.0, for code scanning
    Sarif,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let loaded = args.input.read().await?;
    let catalog = args.verdicts.apply(loaded.catalog(&args.input.revision));
    let found = &rbacd_analysis::validate(&catalog, &loaded.changes, &loaded.diagnostics);
    let errors = found.iter().filter(|diagnostic| diagnostic.is_error()).count();
    let warnings = found.len() - errors;
    match args.output {
        Format::Json => output::print_json(&json!({"diagnostics": found}))?,
        Format::Sarif => output::print_json(&sarif::report(found, &loaded))?,
        Format::Text => output::print(format_args!(
            "{}{}, {} in {}\n",
            diagnostics::render(found, &loaded, output::has_color(&io::stdout())),
            counted(errors, "error"),
            counted(warnings, "warning"),
            counted(catalog.security_resources().count(), "security resource"),
        ))?,
    }
    Ok(output::exit_code(errors > 0 || (args.deny_warnings && warnings > 0)))
}
