//! What each file holds, and what all of them hold together.

use std::{
    collections::{HashMap, hash_map::Entry},
    sync::Arc,
};

use rbacd_policy::{
    Change, Code, Diagnostic, Key, Kind, MeshConfig, Node, Object, Position, WorkloadKind, is_of_use,
    is_security_resource, parse_manifests, read_document_in, wraps_policy,
};

use super::{
    chart::{chart_around, unrendered_chart},
    listing::{ListedFile, Listing, Recipe, Role},
    rendered::{self, Written, rendered_text},
    text::read_text,
};
use crate::Loaded;

/// Each under the name that diagnostics use.
type Texts = Vec<(Arc<str>, String)>;

pub type Keeps = fn(&Node) -> bool;

#[derive(Clone, Debug)]
pub(super) struct Place {
    file: Arc<str>,
    position: Option<Position>,
}

impl Place {
    fn of(&self, found: Diagnostic) -> Diagnostic {
        found.in_file(Some(self.file.clone())).at(self.position)
    }
}

#[derive(Debug, Default)]
pub(super) struct Content {
    name: Arc<str>,
    pub objects: Vec<(Object, Place)>,
    pub mesh: Option<MeshConfig>,
    diagnostics: Vec<Diagnostic>,
    /// Where a manifest holds Istio's mesh configuration, which counts only when it is named as such.
    embedded_meshes: Vec<Place>,
    /// It is a manifest without a document.
    is_blank: bool,
    is_rendered: bool,
    /// There was no text to parse, which may pass by itself.
    pub is_unread: bool,
    /// Which resources to keep in `manifests`.
    keeps: Option<Keeps>,
    pub manifests: Vec<Node>,
    /// What `mesh` was read from.
    pub mesh_text: Option<String>,
}

impl Content {
    /// `namespace` is that of the manifests that name none.
    pub fn read(file: &ListedFile, namespace: Option<&str>) -> (Self, Texts) {
        Self::read_keeping(file, namespace, None)
    }

    pub fn read_keeping(file: &ListedFile, namespace: Option<&str>, keeps: Option<Keeps>) -> (Self, Texts) {
        let mut content =
            Self { name: file.name.clone(), keeps, is_rendered: file.recipe.is_some(), ..Self::default() };
        let read = match (&file.recipe, file.role) {
            (_, Role::Part) => Ok(Texts::new()),
            (Some(recipe), _) => content.read_rendered(file, recipe, namespace),
            (None, Role::Unlisted) => Ok(content.read_unlisted(file).unwrap_or_default()),
            (None, _) => content.read_plain(file, namespace),
        };
        let texts = read.unwrap_or_else(|fault| {
            content.is_unread = true;
            content.diagnostics.push(*fault);
            Texts::new()
        });
        (content, texts)
    }

    fn read_plain(&mut self, file: &ListedFile, namespace: Option<&str>) -> Result<Texts, Box<Diagnostic>> {
        let text = read_text(&file.path)?;
        if file.role == Role::MeshConfig {
            (self.mesh, self.diagnostics) = MeshConfig::parse(&text, Some(file.name.clone()));
            self.mesh_text = Some(text.clone());
        } else if let Some(chart) = chart_around(&file.path).filter(|_| text.contains("{{")) {
            self.diagnostics.push(unrendered_chart(chart));
        } else {
            match parse_manifests(&text) {
                Ok(documents) => {
                    documents.iter().for_each(|document| self.add(document, &file.name, namespace));
                    self.is_blank = documents.is_empty() && text.lines().all(holds_nothing);
                }
                Err(fault) => self.diagnostics.push(fault.in_file(Some(file.name.clone()))),
            }
        }
        if file.real.is_none() {
            self.refuse_if_blank();
        }
        Ok(vec![(file.name.clone(), text)])
    }

    fn read_rendered(
        &mut self,
        file: &ListedFile,
        recipe: &Recipe,
        namespace: Option<&str>,
    ) -> Result<Texts, Box<Diagnostic>> {
        let text = rendered_text(file, recipe)?;
        // The lines of the output are in no file.
        let unplaced = |found: Diagnostic| found.in_file(Some(file.name.clone())).at(None);
        if file.role == Role::MeshConfig {
            let (mesh, found) = MeshConfig::parse(&text, None);
            (self.mesh, self.diagnostics) = (mesh, found.into_iter().map(unplaced).collect());
            self.mesh_text = Some(text);
            return Ok(Texts::new());
        }
        let documents = parse_manifests(&text).map_err(|fault| unplaced(*fault))?;
        let keeps = self.keeps;
        let is_wanted = |it: &Node| {
            is_of_use(it) || wraps_policy(it) || holds_mesh_config(it) || keeps.is_some_and(|keeps| keeps(it))
        };
        let texts = rendered::texts(recipe);
        let written = Written::of(&texts, is_wanted);
        for resource in documents.iter().flat_map(Node::resources).filter(|resource| is_wanted(resource)) {
            let mut resource = resource.clone();
            let source = written.place(&mut resource);
            self.add(&resource, source.as_ref().unwrap_or(&file.name), namespace);
        }
        Ok(texts)
    }

    /// Its text is kept, because tables of tests lie in such files.
    fn read_unlisted(&mut self, file: &ListedFile) -> Option<Texts> {
        let text = read_text(&file.path).ok()?;
        match parse_manifests(&text) {
            Ok(documents) => {
                if let Some(policy) = documents.iter().flat_map(Node::resources).find(|it| is_security_resource(it)) {
                    let message = "the kustomization does not name this file, so its policies are not read";
                    let remedy = "add it to `resources`, or leave it out with --exclude";
                    let warning = Diagnostic::warning(Code::UnlistedFile, message, remedy);
                    self.diagnostics.push(warning.in_file(Some(file.name.clone())).at(policy.position()));
                }
            }
            // The reader of tables leaves this to us.
            Err(fault) if text.contains("PolicyTest") => self.diagnostics.push(fault.in_file(Some(file.name.clone()))),
            Err(_) => {}
        }
        Some(vec![(file.name.clone(), text)])
    }

    /// A command that failed leaves this in a pipe or a file.
    pub fn refuse_if_blank(&mut self) {
        if self.is_blank {
            let remedy = "check the command that should have written it";
            let fault = Diagnostic::error(Code::EmptyInput, "this input is empty", remedy);
            self.diagnostics.push(fault.in_file(Some(self.name.clone())));
        }
    }

    fn add(&mut self, document: &Node, file: &Arc<str>, namespace: Option<&str>) {
        let place = |position| Place { file: file.clone(), position };
        let reading = read_document_in(document, Some(file.clone()), namespace);
        self.objects.extend(reading.objects.into_iter().map(|(object, position)| (object, place(position))));
        self.diagnostics.extend(reading.diagnostics);
        if let Some(keeps) = self.keeps {
            self.manifests.extend(document.resources().into_iter().filter(|resource| keeps(resource)).cloned());
        }
        let meshes = document.resources().into_iter().filter(|resource| holds_mesh_config(resource));
        self.embedded_meshes.extend(meshes.map(|mesh| place(mesh.position())));
    }
}

fn holds_nothing(line: &str) -> bool {
    let line = line.trim_start_matches("---").trim();
    line.is_empty() || line.starts_with('#')
}

pub fn holds_mesh_config(document: &Node) -> bool {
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
        loaded.diagnostics.extend(content.diagnostics.iter().cloned());
        loaded.changes.extend(content.mesh.clone().map(Change::Mesh));
        for place in content.embedded_meshes.iter().filter(|_| !has_mesh_config) {
            let message = "this mesh configuration is not used, so the defaults apply";
            let warning = Diagnostic::warning(Code::UnusedMeshConfig, message, "pass it with --mesh-config");
            loaded.diagnostics.push(place.of(warning));
        }
        for (object, place) in &content.objects {
            if content.is_rendered && place.file != content.name {
                loaded.rendered_by.insert(place.file.clone(), content.name.clone());
            }
            match places.entry(identity(object.key())) {
                Entry::Vacant(known) => {
                    known.insert(place);
                    loaded.changes.push(Change::Put(object.clone()));
                }
                // Charts often share a Namespace. As with `kubectl apply`, the last one stands.
                Entry::Occupied(_) if matches!(object, Object::Namespace(_) | Object::Gateway(_)) => {
                    loaded.changes.push(Change::Put(object.clone()));
                }
                Entry::Occupied(known) => {
                    let Place { file, position } = known.get();
                    let line = position.map(|first| format!(":{}", first.line)).unwrap_or_default();
                    let message = format!("{} is already defined at {file}{line}", known.key().name);
                    let fault = Diagnostic::error(Code::DuplicateObject, message, "rename or remove one of the two");
                    loaded.diagnostics.push(place.of(fault.about(object.key())));
                }
            }
        }
    }
    // A kustomization that cannot be read seems to name no file.
    if loaded.is_unusable() {
        loaded.diagnostics.retain(|found| found.code != Code::UnlistedFile);
    }
    // Each template of a chart gives the same fault.
    loaded.diagnostics.dedup_by(|one, other| one.code == Code::Unrendered && one == other);
    loaded
}

/// A proxy names its workload without a kind, so all kinds of workload share one set of names.
fn identity(key: Key) -> Key {
    match key.kind {
        Kind::Workload(_) => Key { kind: Kind::Workload(WorkloadKind::Template), ..key },
        _ => key,
    }
}
