mod export;
mod report;

use std::process::ExitCode;

use anyhow::{Result, bail};
use jiff::Timestamp;
use rbacd_analysis::diff::DEFAULT_BUDGET;
use rbacd_audit::{
    Asset, Calls, Outcome, OwnersNeeded, Subject, check_policies, check_wildcards, check_workloads, check_writers,
    writers, writers_as,
};
use rbacd_kube::{Cluster, Installation, read_access, read_streams};
use rbacd_policy::{Catalog, Name};
use report::Report;

use crate::{
    diagnostics,
    input::Input,
    output::{self, escape},
};

/// Where the chart keeps the MeshConfig, in its own namespace.
const MESH_CONFIG_MAP: &str = "istio";
const NAMESPACE_HELP: &str = "The namespace of manifests that name none [default: that of a single -n, or default]";

#[derive(clap::Args)]
#[command(mut_arg("namespace", |flag| flag.short(None).long("default-namespace").help(NAMESPACE_HELP)))]
pub struct Args {
    #[command(flatten)]
    input: Input,
    /// Report only on this namespace; may be repeated
    #[arg(short, long = "namespace", value_name = "NS")]
    namespaces: Vec<String>,
    /// Report on every namespace, as without -n
    #[arg(short = 'A', long, conflicts_with = "namespaces")]
    all_namespaces: bool,
    /// List only what this user can do; an account is system:serviceaccount:NS:NAME
    #[arg(long = "as", value_name = "USER", conflicts_with = "files")]
    user: Option<String>,
    /// A group that the user is in; may be repeated
    #[arg(long = "as-group", value_name = "GROUP", requires = "user")]
    groups: Vec<String>,
    /// List Kubernetes' own controllers too, as JSON always does
    #[arg(long)]
    built_in: bool,
    /// Report resources without an rbacd.io/owner in every namespace, not only the root namespace
    #[arg(long)]
    require_owners: bool,
    /// With --kube, where rbacd and its CA are [default: where the chart is installed, or else istio-system]
    #[arg(long, value_name = "NAMESPACE", conflicts_with = "files")]
    rbacd_namespace: Option<String>,
    /// In place of the report, export who may call whom
    #[arg(long, conflicts_with_all = ["user", "built_in", "require_owners"], required_if_eq("output", "csv"))]
    calls: bool,
    /// With --calls, the steps to spend on one workload before it counts as unknown
    #[arg(long, value_name = "STEPS", default_value_t = DEFAULT_BUDGET)]
    budget: u64,
    /// The format of the result; csv needs --calls
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum)]
enum Format {
    #[default]
    Text,
    Json,
    Csv,
}

impl Args {
    fn asks_about(&self, namespace: &str) -> bool {
        self.namespaces.is_empty() || self.namespaces.iter().any(|asked| asked == namespace)
    }
}

pub async fn run(mut args: Args) -> Result<ExitCode> {
    if let [only] = &args.namespaces[..] {
        args.input.manifests.namespace.get_or_insert(only.clone());
    }
    let mut installed = None;
    if args.input.kube {
        let cluster = args.input.cluster.open().await?;
        let rbacd = Installation::find(cluster.clone(), args.rbacd_namespace.clone()).await;
        // Elsewhere, the usual ConfigMap is not the one that this rbacd reads.
        let is_elsewhere = rbacd.namespace != Installation::DEFAULT_NAMESPACE;
        let map = rbacd.mesh_config_map.clone().or(is_elsewhere.then(|| Name::new(&rbacd.namespace, MESH_CONFIG_MAP)));
        args.input.mesh_config_map = args.input.mesh_config_map.take().or(map);
        installed = Some((cluster, rbacd));
    }
    let loaded = args.input.load().await?;
    diagnostics::report(&loaded);
    let mut catalog = loaded.catalog(&args.input.revision);
    if let Some((cluster, rbacd)) = &installed {
        let streams = streams(cluster, &rbacd.namespace, &catalog).await;
        catalog = catalog.with_streams(streams);
    }
    let has_faults = if args.calls { export(&args, &catalog)? } else { audit(&args, &catalog, installed).await? };
    Ok(output::exit_code(has_faults || loaded.has_errors()))
}

/// Without them the audit only finds more, so it goes on.
async fn streams(cluster: &Cluster, rbacd_namespace: &str, catalog: &Catalog) -> Vec<Name> {
    read_streams(cluster, rbacd_namespace, catalog).await.unwrap_or_else(|error| {
        let reason = escape(&error.to_string());
        output::note(format_args!("warning: cannot read rbacd's Leases, so no standalone proxy is known: {reason}\n"));
        Vec::new()
    })
}

/// Tells whether it found anything.
async fn audit(args: &Args, catalog: &Catalog, installed: Option<(Cluster, Installation)>) -> Result<bool> {
    let mut report = Report { root_namespace: catalog.mesh().root_namespace.clone(), ..Report::default() };
    let (mut findings, mut of_writers, mut rbac) = (Vec::new(), Vec::new(), None);
    // A policy of the root namespace can open any other.
    let bears_on_asked =
        |it: Option<&str>| it.is_none_or(|it| it == catalog.mesh().root_namespace || args.asks_about(it));
    if let Some((cluster, rbacd)) = installed {
        let (namespace, secrets) = rbacd.ca_secrets();
        let rbac = &*rbac.insert(read_access(&cluster).await?);
        let mut named = args.namespaces.iter().chain(&args.rbacd_namespace);
        if let Some(unknown) = named.find(|name| !rbac.namespaces.contains(*name)) {
            bail!("the cluster has no namespace {unknown:?}");
        }
        let mut holders = |asset| {
            let found = match &args.user {
                Some(user) => writers_as(rbac, asset, &Subject::user(user), &args.groups),
                None => writers(rbac, asset),
            };
            of_writers.extend(check_writers(&found, asset));
            found
        };
        let map = args.input.mesh_config_map.clone().unwrap_or_else(|| Name::new(namespace, MESH_CONFIG_MAP));
        let mut of_policies = holders(Asset::Policies);
        of_policies.retain(|writer| bears_on_asked(writer.access.namespace.as_deref()));
        report.writers = Some(of_policies);
        report.mesh_config_writers = Some(holders(Asset::MeshConfig(&map)));
        report.ca_readers = Some(holders(Asset::Ca { namespace, secrets }));
        (report.mesh_config_map, report.ca_namespace) = (Some(map), Some(namespace.to_owned()));
    } else if let Some(unknown) = args.namespaces.iter().find(|name| catalog.namespaces().all(|it| it != *name)) {
        bail!("the manifests have nothing in the namespace {unknown:?}");
    }
    of_writers.retain(|finding| bears_on_asked(finding.namespace.as_deref()));
    let owners = if args.require_owners { OwnersNeeded::Everywhere } else { OwnersNeeded::InRootNamespace };
    findings.extend(check_policies(catalog, rbac.as_ref(), owners, Timestamp::now()));
    findings.extend(check_wildcards(catalog));
    findings.extend(check_workloads(catalog));
    findings.retain(|finding| finding.namespace.as_deref().is_none_or(|it| args.asks_about(it)));
    report.findings = of_writers.into_iter().chain(findings).collect();
    match args.output {
        Format::Json => output::print_json(&report)?,
        Format::Text | Format::Csv => output::print(report.describe(args.built_in))?,
    }
    Ok(!report.findings.is_empty())
}

/// Tells whether any answer is unknown.
fn export(args: &Args, catalog: &Catalog) -> Result<bool> {
    // An empty export would read as if nobody could call anything.
    if let Some(empty) = args.namespaces.iter().find(|name| catalog.workloads_in(name).next().is_none()) {
        bail!("there is no workload in the namespace {empty:?}");
    }
    if catalog.workloads().next().is_none() {
        bail!("there is no workload; add their manifests, or use --kube");
    }
    let (calls, mut unknown) = (Calls::new(catalog, args.budget), 0);
    let workloads = calls.to(|namespace| args.asks_about(namespace)).inspect(|calls| {
        unknown += usize::from(calls.iter().any(|call| call.decision == Outcome::Unknown));
    });
    match args.output {
        Format::Text => export::text(workloads)?,
        Format::Json => export::json(workloads)?,
        Format::Csv => export::csv(workloads)?,
    }
    if unknown > 0 {
        output::note(format_args!("the callers of {} are unknown\n", output::counted(unknown, "workload")));
    }
    Ok(unknown > 0)
}
