use std::{
    collections::{BTreeMap, HashSet},
    fs,
    path::{Path, PathBuf},
    process::ExitCode,
    sync::Arc,
};

use anyhow::{Context, Result};
use quick_junit::{NonSuccessKind, Report, TestCase, TestCaseStatus, TestSuite};
use rbacd_analysis::{Table, TestReport, TestResult, read_tables, run_tables};
use rbacd_policy::{Code, Diagnostic, DryRun};
use rbacd_sources::{Files, Loaded};
use serde_json::json;

use crate::{
    diagnostics, explanation,
    input::Input,
    output::{self, Format, counted, escape},
    verdicts::VerdictsFlag,
};

const POLICIES_SHOWN_FOR_A_FAILURE: usize = 10;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    input: Input,
    #[command(flatten)]
    verdicts: VerdictsFlag,
    /// Files or folders of PolicyTest documents [default: those among the policies]
    tests: Vec<PathBuf>,
    /// Also write the results as JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    /// Decide as if every dry-run policy were enforced
    #[arg(long)]
    enforce_dry_run: bool,
    /// Exit with 1 if some rule matches no test
    #[arg(long)]
    deny_uncovered: bool,
    /// The format of the result
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let mut loaded = args.input.load().await?;
    let tables = load_tables(&args.input.manifests.files(&args.tests, None), &mut loaded);
    let dry_run = if args.enforce_dry_run { DryRun::Enforce } else { DryRun::Ignore };
    let mut report = run_tables(&args.verdicts.apply(loaded.catalog(&args.input.revision)), &tables, dry_run);
    loaded.diagnostics.append(&mut report.diagnostics);
    report.diagnostics = loaded.diagnostics.iter().filter(|found| found.is_error()).cloned().collect();
    diagnostics::report(&loaded);

    let failed = report.tests.iter().filter(|test| !test.passed).count();
    match args.output {
        Format::Json => {
            let mut body = json!(report);
            body["passed"] = json!(report.tests.len() - failed);
            body["failed"] = json!(failed);
            output::print_json(&body)?;
        }
        Format::Text => output::print(text(&report, failed))?,
    }
    if let Some(path) = &args.junit {
        write_junit(&report, path).with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(output::exit_code(failed > 0 || loaded.has_errors() || (args.deny_uncovered && !report.uncovered.is_empty())))
}

/// Adds the texts and faults of the test files to `loaded`.
fn load_tables(files: &Files, loaded: &mut Loaded) -> Vec<Table> {
    let apart = files.read();
    let texts: &BTreeMap<Arc<str>, String> = if files.paths.is_empty() { &loaded.texts } else { &apart.texts };
    let (tables, faults): (Vec<_>, Vec<_>) = texts.iter().map(|(file, text)| read_tables(text, file)).unzip();
    let tables: Vec<Table> = tables.into_iter().flatten().collect();
    let is_new = |found: &Diagnostic| found.file.as_ref().is_none_or(|file| !loaded.texts.contains_key(file));
    loaded.diagnostics.extend(apart.diagnostics.into_iter().filter(is_new).chain(faults.into_iter().flatten()));
    loaded.texts.extend(apart.texts);
    if tables.is_empty() && !loaded.has_errors() {
        let remedy = "name a file with `apiVersion: rbacd.io/v1` and `kind: PolicyTest`, or put one among the policies";
        loaded.diagnostics.push(Diagnostic::error(Code::NoTests, "there are no tests to run", remedy));
    }
    tables
}

fn headline(test: &TestResult) -> String {
    format!("expected {}, got {}", test.expected, test.actual)
}

fn details(test: &TestResult) -> String {
    test.explanation.iter().map(|answer| explanation::render(answer, POLICIES_SHOWN_FOR_A_FAILURE)).collect()
}

/// What a pass does not show. A gap is the port's, and so reads the same for all its tests.
fn notes(test: &TestResult) -> impl Iterator<Item = String> {
    let in_istio = test.istio.map(|decision| format!("an Istio sidecar's decision would be {decision}"));
    in_istio.into_iter().chain(test.notes.iter().cloned()).map(|note| match test.unprotected {
        Some(_) => note,
        None => format!("{} passes, but {note}", test.name),
    })
}

fn text(report: &TestReport, failed: usize) -> String {
    let mut text = String::new();
    for test in report.tests.iter().filter(|test| !test.passed) {
        let place = explanation::place(&Some(test.file.clone()), test.line);
        text += &escape(&format!("FAIL {}{place}: {}", test.name, headline(test)));
        text.extend(details(test).lines().map(|line| format!("\n    {line}").trim_end_matches(' ').to_owned()));
        text += "\n\n";
    }
    let mut told = HashSet::new();
    for note in report.tests.iter().filter(|test| test.passed).flat_map(notes) {
        if told.insert(note.clone()) {
            text += &format!("note: {}\n", escape(&note));
        }
    }
    if !report.uncovered.is_empty() {
        text += "Rules that no test matches\n";
        text.extend(report.uncovered.iter().map(|rule| format!("  {}\n", escape(&explanation::rule(rule)))));
        text += "\n";
    }
    let errors = match report.diagnostics.len() {
        0 => String::new(),
        count => format!(", {} in the input", counted(count, "error")),
    };
    let (passed, covered) = (report.tests.len() - failed, report.rules - report.uncovered.len());
    let rules = counted(report.rules, "rule");
    text + &format!("{passed} passed, {failed} failed{errors}; {covered} of {rules} covered\n")
}

/// One suite for each file. A fault in the input is a case in error, so that the report is never green by omission.
fn write_junit(report: &TestReport, path: &Path) -> Result<()> {
    let results = report.tests.iter().map(|test| {
        let mut status = TestCaseStatus::success();
        if !test.passed {
            status = TestCaseStatus::non_success(NonSuccessKind::Failure);
            status.set_message(headline(test)).set_description(details(test));
        }
        (&*test.file, TestCase::new(escape(&test.name), status))
    });
    let faults = report.diagnostics.iter().map(|fault| {
        let mut status = TestCaseStatus::non_success(NonSuccessKind::Error);
        status.set_message(escape(&fault.to_string()));
        (fault.file.as_deref().unwrap_or("input"), TestCase::new(fault.code.as_str(), status))
    });
    let mut suites = BTreeMap::new();
    for (file, mut case) in results.chain(faults) {
        case.set_classname(escape(file));
        suites.entry(file).or_insert_with(|| TestSuite::new(escape(file))).add_test_case(case);
    }
    let mut junit = Report::new("rbacd");
    junit.add_test_suites(suites.into_values());
    if let Some(folder) = path.parent() {
        fs::create_dir_all(folder)?;
    }
    Ok(fs::write(path, junit.to_string()?)?)
}
