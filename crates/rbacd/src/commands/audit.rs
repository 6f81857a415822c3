use std::{collections::BTreeSet, process::ExitCode};

use anyhow::{Result, bail};
use jiff::Timestamp;
use rbacd_audit::{
    Access, Finding, Subject, Writer, check_policies, check_workloads, check_writers, writers, writers_as,
};
use rbacd_kube::{Cluster, read_access, read_streams};
use rbacd_policy::{Catalog, Name};
use serde::Serialize;

use crate::{
    diagnostics,
    input::Input,
    output::{self, Format, counted, escape},
};

const NAMESPACE_HELP: &str = "The namespace of manifests that name none [default: that of a single -n, or default]";

#[derive(clap::Args)]
#[command(mut_arg("namespace", |flag| flag.short(None).long("default-namespace").help(NAMESPACE_HELP)))]
pub struct Args {
    #[command(flatten)]
    input: Input,
    /// Report only on this namespace; may be repeated
    #[arg(short, long = "namespace", value_name = "NS")]
    namespaces: Vec<String>,
    /// List only what this user can write; an account is system:serviceaccount:NS:NAME
    #[arg(long = "as", value_name = "USER", conflicts_with = "files")]
    user: Option<String>,
    /// A group that the user is in; may be repeated
    #[arg(long = "as-group", value_name = "GROUP", requires = "user")]
    groups: Vec<String>,
    /// List Kubernetes' own controllers too, as JSON always does
    #[arg(long)]
    built_in: bool,
    /// The format of the result
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    root_namespace: String,
    /// `None` without a cluster.
    writers: Option<Vec<Writer>>,
    findings: Vec<Finding>,
}

pub async fn run(mut args: Args) -> Result<ExitCode> {
    if let [only] = &args.namespaces[..] {
        args.input.manifests.namespace.get_or_insert(only.clone());
    }
    let loaded = args.input.load().await?;
    diagnostics::report(&loaded);
    let catalog = loaded.catalog(&args.input.revision);
    let cluster = if args.input.kube { Some(read_access(&Cluster::infer().await?).await?) } else { None };
    if let Some(cluster) = &cluster
        && let Some(unknown) = args.namespaces.iter().find(|name| !cluster.namespaces.contains(*name))
    {
        bail!("the cluster has no namespace {unknown:?}");
    }
    let is_asked = |namespace: &Option<String>| {
        args.namespaces.is_empty() || namespace.iter().all(|it| args.namespaces.contains(it))
    };
    let mut writers = cluster.as_ref().map(|cluster| match &args.user {
        Some(user) => writers_as(cluster, &Subject::user(user), &args.groups),
        None => writers(cluster),
    });
    writers.iter_mut().for_each(|writers| writers.retain(|writer| is_asked(&writer.access.namespace)));
    let mut findings = check_writers(writers.as_deref().unwrap_or_default());
    findings.extend(check_policies(&catalog, cluster.as_ref(), Timestamp::now()));
    let streams = if args.input.kube { streams(&catalog).await? } else { Vec::new() };
    findings.extend(check_workloads(&catalog.clone().with_streams(streams)));
    findings.retain(|finding| is_asked(&finding.namespace));
    let report = Report { root_namespace: catalog.mesh().root_namespace.clone(), writers, findings };
    match args.output {
        Format::Json => output::print_json(&report)?,
        Format::Text => output::print(describe(&report, args.built_in))?,
    }
    Ok(output::exit_code(!report.findings.is_empty() || loaded.has_errors()))
}

/// Without them the audit only finds more, so it goes on.
async fn streams(catalog: &Catalog) -> Result<Vec<Name>> {
    Ok(read_streams(&Cluster::infer().await?, catalog).await.unwrap_or_else(|error| {
        let reason = escape(&error.to_string());
        output::note(format_args!("warning: cannot read rbacd's Leases, so no standalone proxy is known: {reason}\n"));
        Vec::new()
    }))
}

fn describe(report: &Report, with_built_in: bool) -> String {
    let mut lines = match &report.writers {
        Some(writers) => describe_writers(writers, &report.root_namespace, with_built_in),
        None => vec!["Writers and accounts are checked only with --kube.".to_owned(), String::new()],
    };
    for Finding { object, code, message, remedy, .. } in &report.findings {
        lines.extend([format!("{code}: {object}: {message}"), format!("  {remedy}")]);
    }
    lines.push(format!("{}.", counted(report.findings.len(), "finding")));
    lines.iter().map(|line| escape(line) + "\n").collect()
}

fn describe_writers(writers: &[Writer], root: &str, with_built_in: bool) -> Vec<String> {
    let (mut shown, hidden): (Vec<_>, Vec<_>) = writers.iter().partition(|writer| with_built_in || !writer.built_in);
    shown.sort_by_key(|writer| writer.access.namespace.as_ref().map(|namespace| (namespace != root, namespace)));
    let mut lines = Vec::new();
    for section in shown.chunk_by(|a, b| a.access.namespace == b.access.namespace) {
        lines.push(match section[0].access.namespace.as_deref() {
            None => format!("Can write policies in every namespace, the root namespace {root} included:"),
            Some(namespace) if namespace == root => format!("Can write policies in {root}, and so for the whole mesh:"),
            Some(namespace) => format!("Can write policies in {namespace}:"),
        });
        for Writer { subject, access, .. } in section {
            lines.push(format!("  {subject}: {}", extent(access)));
            lines.extend(access.steps.iter().map(|step| format!("      can {} ({})", step.action, step.grant)));
            lines.push(format!("      {} {}", if access.steps.is_empty() { "by" } else { "then by" }, access.grant));
        }
        lines.push(String::new());
    }
    let hidden = BTreeSet::from_iter(hidden.iter().map(|writer| &writer.subject)).len();
    if hidden > 0 {
        lines.push(format!("So can {hidden} of Kubernetes' own controllers; --built-in lists them."));
    } else if shown.is_empty() {
        lines.push("No way to write policies was found.".to_owned());
    }
    lines
}

fn extent(access: &Access) -> String {
    let verbs = if access.has_every_verb() { "write".to_owned() } else { access.verbs.join(", ") };
    let resources =
        if access.has_every_resource() { "all three kinds".to_owned() } else { access.resources.join(", ") };
    match &access.resource_names[..] {
        [] => format!("{verbs} {resources}"),
        names => format!("{verbs} {resources} named {}", names.join(", ")),
    }
}
