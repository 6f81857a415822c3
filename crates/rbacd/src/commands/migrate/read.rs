//! The mesh that a namespace would leave, from a cluster or from files.

use std::{collections::HashSet, path::PathBuf};

use anyhow::{Result, bail};
use clap::builder::NonEmptyStringValueParser;
use futures::future::try_join_all;
use rbacd_kube::{KubeOptions, Wanted, read_cluster, read_config_map, read_manifests};
use rbacd_migration::{Effect, Finding, ISTIO_KINDS, Manifest, OWNER_KINDS, is_wanted, istio_revisions};
use rbacd_policy::{
    Catalog, Change, Code, Injection, MeshConfig, Name, Node, Object, parse_documents, read_document,
    well_known::DEFAULT_REVISION,
};
use rbacd_sources::{Kept, Loaded, holds_mesh_config};
use serde_json::Value;

use crate::{
    cluster::ClusterFlags,
    diagnostics::{self, Reported},
    input::ManifestFlags,
    output,
};

#[derive(clap::Args)]
#[command(mut_arg("namespace", |flag| flag.required(true).help("The namespace to move, and that of manifests that name none")))]
pub struct Input {
    #[command(flatten)]
    manifests: ManifestFlags,
    /// In place of the cluster, a file, a folder or `-` for standard input; may be repeated
    #[arg(short = 'f', long = "file", value_name = "PATH")]
    #[arg(conflicts_with_all = ["kube", "context", "kubeconfig", "mesh_config_map"])]
    files: Vec<PathBuf>,
    /// Read the cluster of the usual kubeconfig, as without -f
    #[arg(long)]
    kube: bool,
    #[command(flatten)]
    cluster: ClusterFlags,
    /// Istio's MeshConfig: bare, or in its ConfigMap, Helm values, an IstioOperator or a rendered installation
    #[arg(long, value_name = "FILE", conflicts_with = "mesh_config_map")]
    mesh_config: Option<PathBuf>,
    /// The ConfigMap that holds it [default: istio-system/istio, or istio-REVISION for the Pods of another revision]
    #[arg(long, value_name = "NS/NAME")]
    mesh_config_map: Option<Name>,
    /// rbacd's revision, which the namespace would move to
    #[arg(long, default_value = "rbacd", value_parser = NonEmptyStringValueParser::new())]
    revision: String,
}

impl Input {
    /// Also gives the namespace to move.
    pub async fn read(&self) -> Result<(String, Mesh)> {
        let namespace = self.manifests.namespace.clone().unwrap_or_default();
        let is_cluster = self.kube || self.files.is_empty();
        let mesh = if is_cluster { cluster(self, &namespace).await? } else { files(self, &namespace)? };
        Ok((namespace, mesh))
    }
}

pub struct Mesh {
    pub catalog: Catalog,
    pub manifests: Vec<Manifest>,
    /// The MeshConfig, whole.
    pub config: Value,
    /// Of the input itself.
    pub faults: Vec<Finding>,
}

fn files(input: &Input, namespace: &str) -> Result<Mesh> {
    let files = input.manifests.files(&input.files, input.mesh_config.as_ref());
    let (mut loaded, Kept { manifests, mesh_text }) =
        files.read_keeping(Some(|resource| is_wanted(resource) || holds_mesh_config(resource)));
    loaded.refuse_if_empty(None);
    let (configs, manifests): (Vec<Node>, Vec<Node>) = manifests.into_iter().partition(holds_mesh_config);
    let mesh_text = match mesh_text {
        // The defaults would hide its REGISTRY_ONLY.
        None if !configs.is_empty() => {
            loaded.diagnostics.retain(|found| found.code != Code::UnusedMeshConfig);
            let text = Vec::from_iter(configs.iter().map(|config| config.to_json().to_string())).join("\n---\n");
            add_mesh_config(&mut loaded, &text);
            Some(text)
        }
        None => {
            output::note("note: Istio's default MeshConfig is assumed; give yours with --mesh-config\n");
            None
        }
        given => given,
    };
    let mut mesh = assemble(&loaded, input, namespace, manifests.iter().map(Node::to_json), mesh_text)?;
    mesh.faults.extend(loaded.texts.iter().filter_map(|(file, text)| passed_over(file, text)));
    Ok(mesh)
}

/// The reader of files leaves out the faulty resources of kinds that no proxy of ours needs.
fn passed_over(file: &str, text: &str) -> Option<Finding> {
    let may_matter = ISTIO_KINDS.iter().any(|(group, _)| text.contains(group));
    let fault = may_matter.then(|| parse_documents(text).err())??;
    let line = fault.line.map(|line| format!(":{line}")).unwrap_or_default();
    let message = format!("Istio's resources in it may be missing here: {}; {}", fault.message, fault.remedy);
    Some(Finding::new(Effect::Unknown, "File", format!("{file}{line}"), message))
}

async fn cluster(input: &Input, namespace: &str) -> Result<Mesh> {
    let cluster = input.cluster.open().await?;
    let everywhere = ISTIO_KINDS.into_iter().chain([("", &["Namespace", "Service"][..])]).map(|kinds| (kinds, None));
    let wanted = everywhere.chain(OWNER_KINDS.map(|kinds| (kinds, Some(namespace))));
    let reads = wanted.map(|((group, kinds), namespace)| read_manifests(&cluster, Wanted { group, kinds, namespace }));
    let manifests = Vec::from_iter(try_join_all(reads).await?.into_iter().flatten());
    let mut loaded =
        read_cluster(&cluster, &KubeOptions { mesh_config: None, mesh_config_map: None, ambient: false }).await?;
    let catalog = loaded.catalog(&input.revision);
    loaded.changes.extend(idle_owners(&catalog, &manifests, namespace));

    // Which MeshConfig counts depends on the Pods, so it is read last.
    loaded.changes.retain(|change| !matches!(change, Change::Mesh(_)));
    loaded.diagnostics.retain(|found| !found.object.as_ref().is_some_and(|it| it.starts_with("ConfigMap ")));
    let mut revisions = istio_revisions(&catalog, namespace);
    if revisions.is_empty()
        && let Some(Injection::Asked(asked)) = catalog.enrolment(namespace).map(|it| &it.injection)
        && *asked != input.revision
    {
        revisions.insert(asked.clone());
    }
    let mesh_text = if input.mesh_config.is_some() {
        let (own, kept) = input.manifests.files(&[], input.mesh_config.as_ref()).read_keeping(None);
        loaded.changes.extend(own.changes);
        loaded.diagnostics.extend(own.diagnostics);
        kept.mesh_text
    } else {
        let name = match (&input.mesh_config_map, &Vec::from_iter(revisions.iter().map(String::as_str))[..]) {
            (Some(name), _) => name.clone(),
            (None, [] | [DEFAULT_REVISION]) => Name::new("istio-system", "istio"),
            (None, [revision]) => Name::new("istio-system", &format!("istio-{revision}")),
            (None, several) => {
                bail!(
                    "the Pods are of the revisions {}; name one's MeshConfig with --mesh-config-map",
                    several.join(" and ")
                )
            }
        };
        let text = read_config_map(&cluster, &name, "mesh").await?;
        match &text {
            Some(text) => add_mesh_config(&mut loaded, text),
            None if revisions.is_empty() && input.mesh_config_map.is_none() => {}
            None => bail!("there is no MeshConfig in the ConfigMap {name}; name Istio's with --mesh-config-map"),
        }
        text
    };
    assemble(&loaded, input, namespace, manifests, mesh_text)
}

/// The Pods that a CronJob, or a Deployment that is scaled to zero, will make.
fn idle_owners(catalog: &Catalog, manifests: &[Value], namespace: &str) -> Vec<Change> {
    let running = catalog.workloads_in(namespace).filter(|pod| !pod.marks.has_finished);
    let busy = HashSet::<Name>::from_iter(running.map(|pod| pod.owner_name()));
    let owners = manifests.iter().filter(|it| it["kind"] != "Pod" && it["metadata"]["namespace"] == namespace);
    let objects = owners.flat_map(|owner| read_document(&Node::from(owner.clone()), None).objects);
    let is_idle = |object: &Object| matches!(object, Object::Workload(owner) if !busy.contains(&owner.name));
    objects.map(|(object, _)| object).filter(is_idle).map(Change::Put).collect()
}

fn add_mesh_config(loaded: &mut Loaded, text: &str) {
    let (config, diagnostics) = MeshConfig::parse(text, None);
    loaded.changes.extend(config.map(Change::Mesh));
    loaded.diagnostics.extend(diagnostics);
}

fn assemble(
    loaded: &Loaded,
    input: &Input,
    namespace: &str,
    manifests: impl IntoIterator<Item = Value>,
    mesh_text: Option<String>,
) -> Result<Mesh> {
    let errors = || loaded.diagnostics.iter().filter(|found| found.is_error());
    if errors().any(|found| found.object.is_none()) {
        diagnostics::report(loaded);
        return Err(Reported.into());
    }
    let catalog = loaded.catalog(&input.revision);
    let in_reach = errors().filter(|found| found.bears_on(namespace) || found.bears_on(&catalog.mesh().root_namespace));
    let faults = in_reach.filter_map(|found| {
        let (kind, name) = found.object.as_ref()?.split_once(' ')?;
        let message = format!("it is invalid, and rbacd fails closed: {}; {}", found.message, found.remedy);
        Some(Finding::new(Effect::Blocks, kind, name, message))
    });
    let config = mesh_text.and_then(|text| MeshConfig::document(&text)).map(|it| it.to_json()).unwrap_or_default();
    let manifests = manifests.into_iter().map(|json| Manifest::new(json, namespace)).collect();
    Ok(Mesh { faults: faults.collect(), catalog, manifests, config })
}
