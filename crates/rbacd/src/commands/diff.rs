use std::{
    collections::HashSet,
    path::{Path, PathBuf},
    process::ExitCode,
    slice,
};

use anyhow::{Result, bail};
use clap::ValueEnum;
use rbacd_analysis::{
    applied,
    diff::{DEFAULT_BUDGET, Diff, Outcome, Unknown, compare, markdown, text},
    namespaces_named,
};
use rbacd_api::{DiffAnswer, DiffQuestion, routes};
use rbacd_kube::{KubeOptions, read_cluster};
use rbacd_policy::{Catalog, Code, Name, Node, is_of_use, wraps_policy};
use rbacd_sources::{Files, Keeps, Loaded};

use crate::{
    cluster::{ClusterFlags, IMPLIES_KUBE},
    diagnostics,
    input::ManifestFlags,
    output,
    revision::Revision,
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
    /// With --kube and without --mesh-config, the ConfigMap that holds the MeshConfig [default: that of the cluster's rbacd, or istio-system/istio]
    #[arg(long, value_name = "NS/NAME")]
    mesh_config_map: Option<Name>,
    #[command(flatten)]
    revision: Revision,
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
    let (answer, has_errors) = match (&args.paths[..], args.kube) {
        (_, false) if args.all_namespaces => return Err(output::usage("--all-namespaces needs --kube")),
        ([old, new], false) => args.between_files(old, new)?,
        ([new], true) => args.against_cluster(new).await?,
        _ => return Err(output::usage("give OLD and NEW, or --kube and NEW")),
    };
    let Outcome { changes, widens, unknown } = match answer {
        Answer::Own(diff) => {
            match args.output {
                Format::Json => output::print_json(&diff)?,
                Format::Text => output::print(text(&diff))?,
                Format::Markdown => output::print(markdown(&diff))?,
            }
            diff.outcome()
        }
        Answer::OfRbacd(answer) => {
            match args.output {
                Format::Json => output::print_json(&answer.diff)?,
                Format::Text => output::print(answer.text)?,
                Format::Markdown => output::print(answer.markdown)?,
            }
            answer.outcome
        }
    };
    Ok(output::exit_code(widens || (changes && args.fail_on == FailOn::Change) || unknown || has_errors))
}

/// A large diff is slow to write out, so the command's own is written only in the format that is wanted.
enum Answer {
    Own(Diff),
    OfRbacd(DiffAnswer),
}

/// Each way also tells whether the files have errors.
impl Args {
    fn between_files(&self, old: &PathBuf, new: &PathBuf) -> Result<(Answer, bool)> {
        if old == new && old == Path::new("-") {
            return Err(output::usage("standard input can be only one of OLD and NEW"));
        }
        let old_mesh_config = self.old_mesh_config.as_ref().or(self.mesh_config.as_ref());
        let (old, old_wrappers) = read(&self.manifests.files(slice::from_ref(old), old_mesh_config), wraps_policy)?;
        let (new, new_wrappers) =
            read(&self.manifests.files(slice::from_ref(new), self.mesh_config.as_ref()), wraps_policy)?;
        if old.is_empty() && new.is_empty() {
            bail!("nothing was compared, because neither side holds a policy, workload or Service");
        }
        let mut diff = self.compare(old.catalog(&self.revision), new.catalog(&self.revision));
        diff.unknown.extend(changed_wrappers(&old_wrappers, &new_wrappers));
        Ok((Answer::Own(diff), old.has_errors() || new.has_errors()))
    }

    async fn against_cluster(&self, new: &PathBuf) -> Result<(Answer, bool)> {
        let cluster = self.cluster.open().await?;
        let mut files = self.manifests.files(slice::from_ref(new), self.mesh_config.as_ref());
        let namespace = files.namespace.get_or_insert_with(|| cluster.default_namespace().to_owned()).clone();
        let (loaded, manifests) = read(&files, is_of_use)?;
        if loaded.diagnostics.iter().any(|found| found.code == Code::WrappedPolicy) {
            bail!("nothing was compared, because a policy of NEW is inside another resource; render or --exclude that");
        }
        let options = KubeOptions {
            mesh_config: self.mesh_config.clone(),
            mesh_config_map: self.mesh_config_map.clone(),
            ambient: false,
        };
        let options = self.revision.follow_installation(&cluster, options).await?;
        let folder = loaded.catalog(&self.revision);
        let mut replaced = namespaces_named(&folder);
        if !self.all_namespaces {
            if replaced.is_empty() {
                bail!("NEW names no namespace; to preview removing every policy, add --all-namespaces");
            }
            let named = output::escape(&Vec::from_iter(replaced.iter().map(String::as_str)).join(", "));
            output::note(format_args!("NEW replaces the cluster's policies in: {named}\n"));
        }
        let answer = match read_cluster(&cluster, &options).await {
            Ok(held) => {
                diagnostics::report(&held);
                let old = held.catalog(&self.revision);
                replaced.extend(old.namespaces().filter(|_| self.all_namespaces).map(str::to_owned));
                let new = applied(&old, &folder, &replaced);
                Answer::Own(self.compare(old, new))
            }
            Err(error) => {
                let client = self.cluster.rbacd_after(error.into(), self.has_own_settings()).await?;
                let manifests = manifests.iter().map(Node::to_json).collect();
                let question = DiffQuestion { manifests, namespace, all_namespaces: self.all_namespaces };
                Answer::OfRbacd(client.ask(&routes::DIFF, &question).await?)
            }
        };
        Ok((answer, loaded.has_errors()))
    }

    fn compare(&self, old: Catalog, new: Catalog) -> Diff {
        let (old, new) = (self.verdicts.apply(old), self.verdicts.apply(new));
        compare(&old, &new, self.budget, rbacd_envoy::drained_ports)
    }

    fn has_own_settings(&self) -> bool {
        let has_own_mesh = self.mesh_config.is_some() || self.mesh_config_map.is_some() || self.revision.is_given();
        has_own_mesh || self.verdicts.is_given() || self.budget != DEFAULT_BUDGET
    }
}

/// Any part of one may be a parameter of its policy, even the namespace.
fn changed_wrappers(old: &[Node], new: &[Node]) -> Option<Unknown> {
    let [old, new] = [old, new].map(|side| side.iter().map(Node::to_json).collect::<HashSet<_>>());
    let reason = "a resource that has a policy inside it changes; compare what it renders";
    (old != new).then(|| Unknown { workload: Name::new("*", "*"), reason: reason.to_owned() })
}

/// An invalid resource counts as it would be enforced. A file that cannot be read leaves nothing to compare.
fn read(files: &Files, keeps: Keeps) -> Result<(Loaded, Vec<Node>)> {
    let (loaded, kept) = files.read_keeping(Some(keeps));
    diagnostics::report(&loaded);
    if loaded.diagnostics.iter().any(|found| found.is_error() && found.object.is_none()) {
        bail!("nothing was compared, because not all of {} could be read", files.paths[0].display());
    }
    Ok((loaded, kept.manifests))
}
