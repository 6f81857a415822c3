//! What each file holds, and what all of them hold together.

use std::{
    collections::{HashMap, hash_map::Entry},
    sync::Arc,
};

use rbacd_policy::{
    Change, Code, Diagnostic, Key, Kind, MeshConfig, Node, Object, Position, WorkloadKind, parse_documents,
    read_document,
};

use super::listing::{ListedFile, Listing, Role};
use crate::Loaded;

#[derive(Debug, Default)]
pub(super) struct Content {
    pub name: Arc<str>,
    pub objects: Vec<(Object, Option<Position>)>,
    pub mesh: Option<MeshConfig>,
    diagnostics: Vec<Diagnostic>,
    /// Where a manifest holds Istio's mesh configuration, which counts only when it is named as such.
    embedded_meshes: Vec<Option<Position>>,
}

impl Content {
    pub fn parse(file: &ListedFile, text: &Result<String, Box<Diagnostic>>) -> Self {
        let mut content = Self { name: file.name.clone(), ..Self::default() };
        let name = || Some(file.name.clone());
        match (text, file.role) {
            (Err(fault), _) => content.diagnostics.push((**fault).clone()),
            (Ok(text), Role::MeshConfig) => (content.mesh, content.diagnostics) = MeshConfig::parse(text, name()),
            (Ok(text), Role::Manifest) => match parse_documents(text) {
                Ok(documents) => documents.iter().for_each(|document| content.add(document)),
                Err(fault) => content.diagnostics.push(fault.in_file(name())),
            },
        }
        content
    }

    fn add(&mut self, document: &Node) {
        let reading = read_document(document, Some(self.name.clone()));
        self.objects.extend(reading.objects);
        self.diagnostics.extend(reading.diagnostics);
        let members = [document].into_iter().chain(document.get("items").items()).chain(document.items());
        self.embedded_meshes.extend(members.filter(|member| holds_mesh_config(member)).map(Node::position));
    }
}

fn holds_mesh_config(document: &Node) -> bool {
    let name = document.get("metadata").get("name").text().unwrap_or_default();
    match document.get("kind").text() {
        Some("ConfigMap") => {
            (name == "istio" || name.starts_with("istio-")) && !document.get("data").get("mesh").is_null()
        }
        Some("IstioOperator") => {
            let spec = document.get("spec");
            !spec.get("meshConfig").is_null() || !spec.get("values").get("meshConfig").is_null()
        }
        Some(kind) => kind == "MeshConfig",
        None => ["meshConfig", "rootNamespace", "trustDomain", "pathNormalization", "extensionProviders"]
            .iter()
            .any(|key| !document.get(key).is_null()),
    }
}

/// Joins the contents of the listed files. Of two objects with one name, the first is kept.
pub(super) fn assemble<'a>(listing: &Listing, contents: impl IntoIterator<Item = &'a Content>) -> Loaded {
    let mut loaded = Loaded { diagnostics: listing.diagnostics.clone(), ..Loaded::default() };
    let has_mesh_config = listing.files.iter().any(|file| file.role == Role::MeshConfig);
    let mut places = HashMap::new();
    for content in contents {
        let locate = |found: Diagnostic, position| found.in_file(Some(content.name.clone())).at(position);
        loaded.diagnostics.extend(content.diagnostics.iter().cloned());
        loaded.changes.extend(content.mesh.clone().map(Change::Mesh));
        for position in content.embedded_meshes.iter().filter(|_| !has_mesh_config) {
            let message = "this mesh configuration is not used, so the defaults apply";
            let warning = Diagnostic::warning(Code::UnusedMeshConfig, message, "pass it with --mesh-config");
            loaded.diagnostics.push(locate(warning, *position));
        }
        for (object, position) in &content.objects {
            match places.entry(identity(object.key())) {
                Entry::Vacant(place) => {
                    place.insert((&content.name, *position));
                    loaded.changes.push(Change::Put(object.clone()));
                }
                // Charts often share a Namespace. As with `kubectl apply`, the last one stands.
                Entry::Occupied(_) if matches!(object, Object::Namespace(_) | Object::Gateway(_)) => {
                    loaded.changes.push(Change::Put(object.clone()));
                }
                Entry::Occupied(place) => {
                    let (file, first) = place.get();
                    let line = first.map(|first| format!(":{}", first.line)).unwrap_or_default();
                    let message = format!("{} is already defined at {file}{line}", place.key().name);
                    let fault = Diagnostic::error(Code::DuplicateObject, message, "rename or remove one of the two");
                    loaded.diagnostics.push(locate(fault.about(object.key()), *position));
                }
            }
        }
    }
    loaded
}

/// A proxy names its workload without a kind, so all kinds of workload share one set of names.
fn identity(key: Key) -> Key {
    match key.kind {
        Kind::Workload(_) => Key { kind: Kind::Workload(WorkloadKind::Template), ..key },
        _ => key,
    }
}
