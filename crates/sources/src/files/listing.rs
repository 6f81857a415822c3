//! Which files the given paths stand for.

use std::{
    collections::HashSet,
    env, fs, io,
    path::{Path, PathBuf},
    sync::Arc,
};

use rbacd_policy::{Code, Diagnostic};

use super::{
    chart::{is_chart_file, unrendered_chart},
    exclude::Exclude,
    kustomization::{Kustomization, folder_of},
    text::{as_argument, is_stdin, name_of, unreadable},
    tree::Tree,
    walk::Walk,
};

/// What to read, and how.
#[derive(Clone, Debug, Default)]
pub struct Files {
    /// Files, folders and `-`.
    pub paths: Vec<PathBuf>,
    pub mesh_config: Option<PathBuf>,
    /// Of the manifests that name none. `None` is `default`.
    pub namespace: Option<String>,
    pub exclude: Vec<Exclude>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Role {
    Manifest,
    MeshConfig,
    /// kustomize reads it. It is listed so that it is watched.
    Part,
    /// It lies beside a kustomization that does not name it.
    Unlisted,
}

#[derive(Debug, PartialEq)]
pub(super) struct ListedFile {
    pub path: PathBuf,
    pub name: Arc<str>,
    pub role: Role,
    /// `path` without links. Standard input and pipes, which can be read only once, have none.
    pub real: Option<PathBuf>,
    /// Of a kustomization, which stands for what it renders to.
    pub recipe: Option<Recipe>,
}

#[derive(Debug, PartialEq)]
pub(super) struct Recipe {
    /// Without links.
    pub folder: PathBuf,
    /// As the user would write them.
    pub parts: Vec<PathBuf>,
}

#[derive(Debug, Default, PartialEq)]
pub(super) struct Listing {
    pub files: Vec<ListedFile>,
    /// The folders that were searched, without links.
    pub folders: HashSet<PathBuf>,
    /// The entries of those folders that a pattern leaves out.
    pub excluded: HashSet<PathBuf>,
    pub diagnostics: Vec<Diagnostic>,
    seen: HashSet<(Role, PathBuf)>,
    /// The real paths of what is read through a kustomization.
    rendered: HashSet<PathBuf>,
}

impl Listing {
    pub fn of(files: &Files) -> Self {
        let mut listing = Self::default();
        if let Some(path) = &files.mesh_config {
            listing.add_given(path, Role::MeshConfig, &[]);
        }
        for path in &files.paths {
            listing.add_given(path, Role::Manifest, &files.exclude);
        }
        listing.drop_what_is_read_otherwise();
        for path in files.paths.iter().filter(|path| !is_stdin(path)) {
            listing.diagnostics.extend(listing.bypassed_kustomization(path, files.namespace.as_ref()));
        }
        listing.diagnostics.dedup();
        listing
    }

    fn add_given(&mut self, path: &Path, role: Role, exclude: &[Exclude]) {
        if is_stdin(path) {
            if role == Role::Manifest && self.seen.contains(&(Role::MeshConfig, path.to_owned())) {
                let message = "standard input cannot hold both the manifests and the mesh configuration";
                self.diagnostics.push(Diagnostic::error(Code::UnreadableFile, message, "put one of them in a file"));
            }
            return self.add_file(path, role, None);
        }
        let added = fs::metadata(path).and_then(|metadata| {
            if metadata.is_dir() && role == Role::Manifest {
                self.add_folder(path, exclude);
            } else if let Some(kustomization) = Kustomization::at(path).or_else(|| Kustomization::in_folder(path)) {
                self.add_kustomization(kustomization.completed(), role);
            } else if metadata.is_dir() {
                return Err(io::ErrorKind::IsADirectory.into());
            } else if is_chart_file(path) {
                self.diagnostics.push(unrendered_chart(folder_of(path)));
            } else {
                self.add_file(path, role, metadata.is_file().then(|| path.canonicalize()).transpose()?);
            }
            Ok(())
        });
        self.diagnostics.extend(added.err().map(|error| unreadable(path, &error)));
    }

    fn add_folder(&mut self, folder: &Path, exclude: &[Exclude]) {
        let mut walk = Walk::of(folder, exclude);
        self.folders.extend(walk.folders.drain());
        self.excluded.extend(walk.excluded.drain());
        if walk.files.is_empty() && walk.faults.is_empty() {
            let message = "this folder holds no .yaml, .yml or .json file";
            let warning = Diagnostic::warning(Code::EmptyFolder, message, "check the path");
            self.diagnostics.push(warning.in_file(Some(name_of(folder))));
        }
        let tree = Tree::of(folder, walk);
        self.diagnostics.extend(tree.diagnostics);
        if let Some(kustomization) = tree.kustomization {
            self.add_kustomization(kustomization, Role::Manifest);
        }
        for (role, files) in [(Role::Manifest, tree.plain), (Role::Unlisted, tree.beside)] {
            files.into_iter().for_each(|file| self.add_file(&file.path, role, Some(file.real)));
        }
    }

    fn add_kustomization(&mut self, kustomization: Kustomization, role: Role) {
        let Kustomization { file, folder, files, .. } = kustomization;
        if !self.seen.insert((role, folder.clone())) {
            return;
        }
        let here = env::current_dir().ok().filter(|_| file.is_relative());
        let mut parts = Vec::new();
        for real in &files {
            let path = here.as_ref().and_then(|here| real.strip_prefix(here).ok()).unwrap_or(real);
            self.add_file(path, Role::Part, Some(real.clone()));
            parts.push(path.to_owned());
        }
        if role == Role::Manifest {
            self.rendered.extend(files);
        }
        let (name, real) = (name_of(&file), file.canonicalize().ok());
        self.files.push(ListedFile { path: file, name, role, real, recipe: Some(Recipe { folder, parts }) });
    }

    fn add_file(&mut self, path: &Path, role: Role, real: Option<PathBuf>) {
        if self.seen.insert((role, real.as_deref().unwrap_or(path).to_owned())) {
            self.files.push(ListedFile { path: path.to_owned(), name: name_of(path), role, real, recipe: None });
        }
    }

    /// A file may be reached twice, as with `-f app/*.yaml`.
    fn drop_what_is_read_otherwise(&mut self) {
        self.files.retain(|file| match (file.role, &file.real) {
            (Role::Manifest, Some(real)) => file.recipe.is_some() || !self.rendered.contains(real),
            (Role::Unlisted, Some(real)) => [Role::Manifest, Role::MeshConfig, Role::Part]
                .iter()
                .all(|it| !self.seen.contains(&(*it, real.clone()))),
            _ => true,
        });
    }

    /// Part of a kustomization, when it is given alone, is read in another namespace than it is deployed in.
    fn bypassed_kustomization(&self, given: &Path, stated: Option<&String>) -> Option<Diagnostic> {
        let real = given.canonicalize().ok()?;
        let around = real.ancestors().skip(1).find_map(Kustomization::in_folder)?;
        let namespace = around.namespace.as_ref().filter(|namespace| Some(*namespace) != stated)?;
        let is_bypassed = |file: &PathBuf| {
            file.starts_with(&real)
                && self.seen.contains(&(Role::Manifest, file.clone()))
                && !self.rendered.contains(file)
        };
        let message = format!("this is read as it lies, but its kustomization puts it in the namespace {namespace:?}");
        let remedy = format!("give the kustomization's folder, {}", as_argument(&around.folder));
        let warning = Diagnostic::warning(Code::BypassedKustomization, message, remedy).in_file(Some(name_of(given)));
        around.files.iter().any(is_bypassed).then_some(warning)
    }
}
