mod live;
mod rollout;

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
    slice,
};

use anyhow::{Result, bail};
use clap::ValueEnum;
use rbacd_analysis::diff::{DEFAULT_BUDGET, Effect, compare, markdown, text};
use rbacd_kube::{KubeOptions, read_cluster};
use rbacd_policy::{Catalog, Name};
use rbacd_sources::{Files, Loaded};

use crate::{
    cluster::{ClusterFlags, IMPLIES_KUBE},
    diagnostics,
    input::ManifestFlags,
    output,
    verdicts::VerdictsFlag,
};

#[derive(clap::Args)]
#[command(override_usage = "rbacd diff [OPTIONS] <OLD> <NEW>\n       rbacd diff [OPTIONS] --kube <NEW>")]
pub struct Args {
    /// The policies before and after the change, each a file, a folder or `-`; with --kube, only those after
    #[arg(value_name = "PATH", num_args = 1..=2, required = true)]
    paths: Vec<PathBuf>,
    /// Take the cluster for OLD; NEW replaces the policies of each namespace in which it has any object
    #[arg(long, default_value_ifs = IMPLIES_KUBE)]
    kube: bool,
    #[command(flatten)]
    cluster: ClusterFlags,
    /// With --kube, NEW replaces the policies of every namespace
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    #[command(flatten)]
    manifests: ManifestFlags,
    /// Istio's MeshConfig, for both sides
    #[arg(long, value_name = "FILE")]
    mesh_config: Option<PathBuf>,
    /// The MeshConfig of OLD, if the change edits it
    #[arg(long, value_name = "FILE", requires = "mesh_config", conflicts_with_all = ["kube", "context", "kubeconfig"])]
    old_mesh_config: Option<PathBuf>,
    /// With --kube and without --mesh-config, the ConfigMap that holds the MeshConfig [default: istio-system/istio, if it exists]
    #[arg(long, value_name = "NS/NAME")]
    mesh_config_map: Option<Name>,
    /// Leave out resources whose istio.io/rev label names another revision; "" reads all
    #[arg(long, default_value = "default")]
    revision: String,
    #[command(flatten)]
    verdicts: VerdictsFlag,
    /// Which changes make the exit status 1; an unknown answer and invalid files always do
    #[arg(long, value_enum, default_value_t = FailOn::Change)]
    fail_on: FailOn,
    /// The steps to spend on one workload before its answer is "unknown"
    #[arg(long, value_name = "STEPS", default_value_t = DEFAULT_BUDGET)]
    budget: u64,
    /// The format of the result
    #[arg(short, long, value_enum, default_value_t = Format::Text)]
    output: Format,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum FailOn {
    /// Any request is decided differently
    Change,
    /// Some caller gains access
    Widen,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Text,
    Json,
    /// For a comment on a pull request
    Markdown,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let (old, new, has_errors) = args.load().await?;
    let diff = compare(&args.verdicts.apply(old), &args.verdicts.apply(new), args.budget, rbacd_envoy::drained_ports);
    match args.output {
        Format::Json => output::print_json(&diff)?,
        Format::Text => output::print(text(&diff))?,
        Format::Markdown => output::print(markdown(&diff))?,
    }
    let fails = diff.all_changes().any(|change| args.fail_on == FailOn::Change || change.effect == Effect::Gain);
    Ok(output::exit_code(fails || !diff.unknown.is_empty() || has_errors))
}

impl Args {
    /// Both sides, and whether their files have errors.
    async fn load(&self) -> Result<(Catalog, Catalog, bool)> {
        match (&self.paths[..], self.kube) {
            (_, false) if self.all_namespaces => Err(output::usage("--all-namespaces needs --kube")),
            ([old, new], false) if old == new && old == Path::new("-") => {
                Err(output::usage("standard input can be only one of OLD and NEW"))
            }
            ([old, new], false) => {
                let old_mesh_config = self.old_mesh_config.as_ref().or(self.mesh_config.as_ref());
                let old = read(self.manifests.files(slice::from_ref(old), old_mesh_config))?;
                let new = read(self.manifests.files(slice::from_ref(new), self.mesh_config.as_ref()))?;
                if old.is_empty() && new.is_empty() {
                    bail!("nothing was compared, because neither side holds a policy, workload or Service");
                }
                Ok((old.catalog(&self.revision), new.catalog(&self.revision), old.has_errors() || new.has_errors()))
            }
            ([new], true) => {
                let options = KubeOptions {
                    mesh_config: self.mesh_config.clone(),
                    mesh_config_map: self.mesh_config_map.clone(),
                };
                let cluster = self.cluster.open().await?;
                let mut files = self.manifests.files(slice::from_ref(new), self.mesh_config.as_ref());
                files.namespace.get_or_insert_with(|| cluster.default_namespace().to_owned());
                let folder = read(files)?;
                let cluster = read_cluster(&cluster, &options).await?;
                diagnostics::report(&cluster);
                let old = cluster.catalog(&self.revision);
                let new = live::applied(&old, &folder.catalog(&self.revision), self.all_namespaces)?;
                Ok((old, new, folder.has_errors()))
            }
            _ => Err(output::usage("give OLD and NEW, or --kube and NEW")),
        }
    }
}

/// An invalid resource counts as it would be enforced. A file that cannot be read leaves nothing to compare.
fn read(files: Files) -> Result<Loaded> {
    let loaded = files.read();
    diagnostics::report(&loaded);
    if loaded.diagnostics.iter().any(|found| found.is_error() && found.object.is_none()) {
        bail!("nothing was compared, because not all of {} could be read", files.paths[0].display());
    }
    Ok(loaded)
}
