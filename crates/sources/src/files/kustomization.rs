//! Which local files and folders a kustomization is made of. What it makes of them is for kustomize to say.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use rbacd_policy::{Node, parse_documents};

use super::text::read_text;

const NAMES: [&str; 3] = ["kustomization.yaml", "kustomization.yml", "Kustomization"];
const RESOURCE_KEYS: [&str; 3] = ["resources", "bases", "components"];
/// Their files configure built-in plugins, and may name further files.
const PLUGIN_KEYS: [&str; 3] = ["generators", "transformers", "validators"];

pub(super) fn has_kustomization_name(path: &Path) -> bool {
    path.file_name().is_some_and(|name| NAMES.iter().any(|known| name == *known))
}

#[derive(Debug)]
pub(super) struct Kustomization {
    /// As the user would write it.
    pub file: PathBuf,
    /// Without links, like the paths below.
    pub folder: PathBuf,
    /// Itself, and the files that it names.
    pub files: BTreeSet<PathBuf>,
    /// The folders that it names.
    pub bases: BTreeSet<PathBuf>,
    pub is_component: bool,
    pub namespace: Option<String>,
}

impl Kustomization {
    pub fn in_folder(folder: &Path) -> Option<Self> {
        NAMES.iter().find_map(|name| Self::at(&folder.join(name)))
    }

    /// A faulty one counts too, and names nothing. kustomize reports it.
    pub fn at(file: &Path) -> Option<Self> {
        if !has_kustomization_name(file) || !file.is_file() {
            return None;
        }
        let documents = documents_of(file);
        let field = |key| documents.first().and_then(|document| document.get(key).text());
        // Flux has a resource of this kind, which people save under this name.
        if field("apiVersion").is_some_and(|version| version.contains("fluxcd.io")) {
            return None;
        }
        let mut kustomization = Self {
            file: file.to_owned(),
            folder: folder_of(file).canonicalize().ok()?,
            files: BTreeSet::from([file.canonicalize().ok()?]),
            bases: BTreeSet::new(),
            is_component: field("kind") == Some("Component"),
            namespace: field("namespace").map(str::to_owned),
        };
        documents.iter().for_each(|document| kustomization.add_named_in(document));
        Some(kustomization)
    }

    fn add_named_in(&mut self, document: &Node) {
        let under = |keys: [&str; 3]| -> Vec<PathBuf> {
            keys.iter().flat_map(|key| document.get(key).texts()).filter_map(|text| self.resolve(text)).collect()
        };
        let (resources, plugins) = (under(RESOURCE_KEYS), under(PLUGIN_KEYS));
        let configurations: Vec<Node> =
            plugins.iter().filter(|path| path.is_file()).flat_map(|path| documents_of(path)).collect();
        // Many fields name files, and a generator writes `key=path`.
        let texts = [document].into_iter().chain(&configurations).flat_map(Node::texts);
        let paths = texts.flat_map(|text| [Some(text), text.split_once('=').map(|(_, path)| path)]).flatten();
        let files: Vec<PathBuf> = paths.filter_map(|text| self.resolve(text)).filter(|path| path.is_file()).collect();
        self.files.extend(files);
        self.bases.extend(resources.into_iter().chain(plugins).filter(|path| path.is_dir()));
    }

    fn resolve(&self, text: &str) -> Option<PathBuf> {
        self.folder.join(text).canonicalize().ok()
    }

    /// With the files and bases of its bases, at any depth.
    pub fn completed(mut self) -> Self {
        let mut waiting: Vec<PathBuf> = self.bases.iter().cloned().collect();
        while let Some(folder) = waiting.pop() {
            let Some(base) = Self::in_folder(&folder) else { continue };
            self.files.extend(base.files);
            waiting.extend(base.bases.into_iter().filter(|folder| self.bases.insert(folder.clone())));
        }
        self
    }
}

fn documents_of(file: &Path) -> Vec<Node> {
    read_text(file).and_then(|text| parse_documents(&text)).unwrap_or_default()
}

pub(super) fn folder_of(file: &Path) -> &Path {
    file.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
