use std::{io, process::ExitCode};

use anyhow::Result;
use clap::ValueEnum;
use rbacd_api::{ValidateQuestion, Validation, routes};
use rbacd_sources::Loaded;

use crate::{
    diagnostics,
    input::Input,
    output::{self, counted, escape},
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

impl Args {
    fn validate(&self, loaded: &Loaded, only: Option<String>) -> Result<Validation> {
        let catalog = self.verdicts.apply(loaded.catalog(&self.input.revision));
        only.iter().try_for_each(|only| catalog.check_namespace(only))?;
        let mut diagnostics = rbacd_analysis::validate(&catalog, &loaded.changes, &loaded.diagnostics);
        diagnostics.retain(|found| only.as_deref().is_none_or(|only| found.bears_on(only)));
        let is_asked = |namespace: &str| only.as_deref().is_none_or(|only| only == namespace);
        let resources = catalog.security_resources().filter(|(_, meta)| is_asked(&meta.name.namespace)).count();
        Ok(Validation { diagnostics, resources, namespaces: only.map(|only| vec![only]) })
    }
}

pub async fn run(args: Args) -> Result<ExitCode> {
    // Only -n narrows it. The context's namespace would make a gate pass that should not.
    let only = args.input.manifests.namespace.clone().filter(|_| args.input.kube);
    let (validation, loaded) = match args.input.read().await {
        Ok(loaded) => (args.validate(&loaded, only)?, loaded),
        Err(error) => {
            let client = args.input.rbacd_after(error, args.verdicts.is_given()).await?;
            (client.ask(&routes::VALIDATE, &ValidateQuestion { namespace: only }).await?, Loaded::default())
        }
    };
    let Validation { diagnostics: found, resources, namespaces } = &validation;
    let errors = found.iter().filter(|diagnostic| diagnostic.is_error()).count();
    let warnings = found.len() - errors;
    match args.output {
        Format::Json => output::print_json(&validation)?,
        Format::Sarif => output::print_json(&sarif::report(found, &loaded))?,
        Format::Text => output::print(format_args!(
            "{}{}, {} in {}{}\n",
            diagnostics::render(found, &loaded, output::has_color(&io::stdout())),
            counted(errors, "error"),
            counted(warnings, "warning"),
            counted(*resources, "security resource"),
            namespaces.as_ref().map(|names| format!(" of {}", escape(&names.join(", ")))).unwrap_or_default(),
        ))?,
    }
    Ok(output::exit_code(errors > 0 || (args.deny_warnings && warnings > 0)))
}
