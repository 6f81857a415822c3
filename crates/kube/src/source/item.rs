//! One object's JSON to its change, without letting its faults touch another object.

use std::collections::BTreeMap;

use rbacd_policy::{Change, Code, Diagnostic, Key, MeshConfig, Name, Node, read_document};
use serde::Deserialize;
use serde_json::{Map, Value, json, value::RawValue};

use super::resource::{Content, Resource};

/// Leaves out `managedFields`, the bulk of most objects, and whatever a later Kubernetes adds.
const METADATA: [&str; 10] = [
    "name",
    "namespace",
    "uid",
    "labels",
    "annotations",
    "generateName",
    "ownerReferences",
    "generation",
    "creationTimestamp",
    "deletionTimestamp",
];

/// A `resourceVersion` as a number. Those of one resource are ordered.
pub(super) type Version = u64;

/// An object, a list or a bookmark, of which only the metadata is read.
#[derive(Deserialize)]
pub(super) struct Head {
    pub metadata: Metadata,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Metadata {
    pub name: String,
    pub namespace: String,
    pub resource_version: String,
    pub r#continue: String,
}

impl Metadata {
    /// A Namespace is filed under itself.
    pub fn name(&self) -> Name {
        Name::new(if self.namespace.is_empty() { &self.name } else { &self.namespace }, &self.name)
    }

    pub fn version(&self) -> serde_json::Result<Version> {
        serde_json::from_str(&self.resource_version)
    }
}

pub(super) struct Item {
    pub name: Name,
    pub version: Version,
    /// `None` for a mesh configuration with errors, which leaves the one before it in force.
    pub change: Option<Change>,
    pub diagnostics: Vec<Diagnostic>,
    /// Of a security resource, as JSON.
    pub status: Option<Box<str>>,
}

type Members<'a> = BTreeMap<String, &'a RawValue>;

impl Item {
    /// Fails only for JSON that no API server sends.
    pub fn read(resource: &Resource, json: &RawValue) -> serde_json::Result<Self> {
        let members: Members = serde_json::from_str(json.get())?;
        let metadata = members.get("metadata").map_or("{}", |metadata| metadata.get());
        let head: Metadata = serde_json::from_str(metadata)?;
        let (change, diagnostics) = match resource.content {
            Content::Objects(kind) => {
                let kept = |(key, _): &(String, _)| METADATA.contains(&key.as_str());
                let metadata = serde_json::from_str::<Members>(metadata)?.into_iter().filter(kept);
                let metadata = metadata.map(|(key, value)| Ok((key, serde_json::from_str(value.get())?)));
                let metadata = metadata.collect::<serde_json::Result<_>>()?;
                let (change, diagnostics) = read_object(resource, Key { kind, name: head.name() }, metadata, &members);
                (Some(change), diagnostics)
            }
            Content::MeshConfig(_) => read_mesh_config(&head.name(), &members),
        };
        let status = resource.security_kind().and(members.get("status")).map(|status| status.get().into());
        Ok(Self { name: head.name(), version: head.version()?, change, diagnostics, status })
    }
}

fn parse(members: &Members, key: &str) -> serde_json::Result<Value> {
    members.get(key).map_or(Ok(Value::Null), |member| serde_json::from_str(member.get()))
}

fn read_object(
    resource: &Resource,
    key: Key,
    metadata: Map<String, Value>,
    members: &Members,
) -> (Change, Vec<Diagnostic>) {
    // Items of a list of a built-in kind do not say what they are.
    let mut document = json!({"apiVersion": resource.api_version(), "kind": key.kind.to_string()});
    document["metadata"] = metadata.into();
    let is_security = resource.security_kind().is_some();
    if !is_security {
        document["status"] = parse(members, "status").unwrap_or_default();
    }
    if resource.is_endpoint_slices() {
        for member in ["addressType", "ports", "endpoints"] {
            document[member] = parse(members, member).unwrap_or_default();
        }
    }
    let mut diagnostics = Vec::new();
    // A CRD that keeps unknown fields also stores nesting that is too deep to parse.
    document["spec"] = match parse(members, "spec") {
        Ok(spec) => spec,
        Err(error) => {
            let message = format!("its spec cannot be read: {error}");
            diagnostics.push(Diagnostic::error(Code::Syntax, message, "correct or delete it").about(&key));
            if !is_security {
                return (Change::Remove(key), diagnostics);
            }
            // A spec that is no map fails closed.
            "unreadable".into()
        }
    };
    let mut reading = read_document(&Node::from(document), None);
    diagnostics.append(&mut reading.diagnostics);
    (reading.objects.pop().map_or(Change::Remove(key), |(object, _)| Change::Put(object)), diagnostics)
}

fn read_mesh_config(name: &Name, members: &Members) -> (Option<Change>, Vec<Diagnostic>) {
    let (config, diagnostics) = match parse(members, "data").unwrap_or_default()["mesh"].as_str() {
        Some(text) => MeshConfig::parse(text, None),
        None => {
            let remedy = "put the mesh configuration under data.mesh; `{}` stands for the defaults";
            (None, vec![Diagnostic::error(Code::NotMeshConfig, "it has no key `mesh`", remedy)])
        }
    };
    let about = |found: Diagnostic| found.about(format_args!("ConfigMap {name}"));
    (config.map(Change::Mesh), diagnostics.into_iter().map(about).collect())
}
