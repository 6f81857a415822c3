//! Which files the given paths stand for.

use std::{
    collections::HashSet,
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
};

use rbacd_policy::{Code, Diagnostic};
use walkdir::{DirEntry, WalkDir};

use super::text::{is_stdin, name_of, unreadable};

const EXTENSIONS: [&str; 3] = ["yaml", "yml", "json"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Role {
    Manifest,
    MeshConfig,
}

#[derive(Debug, PartialEq)]
pub(super) struct ListedFile {
    pub path: PathBuf,
    pub name: Arc<str>,
    pub role: Role,
    /// `path` without links. Standard input and pipes, which can be read only once, have none.
    pub real: Option<PathBuf>,
}

#[derive(Debug, Default, PartialEq)]
pub(super) struct Listing {
    pub files: Vec<ListedFile>,
    /// The folders that were searched, without links.
    pub folders: HashSet<PathBuf>,
    pub diagnostics: Vec<Diagnostic>,
    seen: HashSet<(Role, PathBuf)>,
}

impl Listing {
    pub fn of(paths: &[PathBuf], mesh_config: Option<&Path>) -> Self {
        let mut listing = Self::default();
        if let Some(path) = mesh_config {
            listing.add_given(path, Role::MeshConfig);
        }
        for path in paths {
            listing.add_given(path, Role::Manifest);
        }
        listing
    }

    fn add_given(&mut self, path: &Path, role: Role) {
        if is_stdin(path) {
            if role == Role::Manifest && self.seen.contains(&(Role::MeshConfig, path.to_owned())) {
                let message = "standard input cannot hold both the manifests and the mesh configuration";
                self.diagnostics.push(Diagnostic::error(Code::UnreadableFile, message, "put one of them in a file"));
            }
            return self.add_file(path, role, None);
        }
        let added = fs::metadata(path).and_then(|metadata| {
            match role {
                Role::Manifest if metadata.is_dir() => self.add_folder(path),
                Role::MeshConfig if metadata.is_dir() => return Err(io::ErrorKind::IsADirectory.into()),
                _ => self.add_file(path, role, metadata.is_file().then(|| path.canonicalize()).transpose()?),
            }
            Ok(())
        });
        self.diagnostics.extend(added.err().map(|error| unreadable(path, &error)));
    }

    fn add_folder(&mut self, folder: &Path) {
        let mut walk = WalkDir::new(folder).follow_links(true).sort_by_file_name().into_iter();
        // The folders above the entry, without links.
        let mut parents = Vec::new();
        while let Some(found) = walk.next() {
            match found {
                Ok(entry) => {
                    parents.truncate(entry.depth());
                    let added = self.add_entry(&entry, &mut parents);
                    self.diagnostics.extend(added.err().map(|error| unreadable(entry.path(), &error)));
                    if entry.file_type().is_dir() && parents.len() == entry.depth() {
                        walk.skip_current_dir();
                    }
                }
                Err(error) => self.diagnostics.extend(walk_fault(&error, folder)),
            }
        }
        if self.diagnostics.is_empty() && self.files.iter().all(|file| file.role != Role::Manifest) {
            let message = "this folder holds no .yaml, .yml or .json file";
            let warning = Diagnostic::warning(Code::EmptyFolder, message, "check the path");
            self.diagnostics.push(warning.in_file(Some(name_of(folder))));
        }
    }

    /// Adds a folder to `parents` if it is to be searched.
    fn add_entry(&mut self, entry: &DirEntry, parents: &mut Vec<PathBuf>) -> io::Result<()> {
        let (path, kind) = (entry.path(), entry.file_type());
        if (entry.depth() > 0 && is_hidden(path)) || !(kind.is_dir() || has_manifest_extension(path)) {
            return Ok(());
        }
        let real = match parents.last() {
            Some(parent) if !entry.path_is_symlink() => parent.join(entry.file_name()),
            _ => path.canonicalize()?,
        };
        if kind.is_file() {
            self.add_file(path, Role::Manifest, Some(real));
        } else if !kind.is_dir() && entry.depth() > 0 {
            return Err(io::Error::other("it is not a regular file"));
        } else if self.folders.insert(real.clone()) {
            parents.push(real);
        }
        Ok(())
    }

    fn add_file(&mut self, path: &Path, role: Role, real: Option<PathBuf>) {
        if self.seen.insert((role, real.as_deref().unwrap_or(path).to_owned())) {
            self.files.push(ListedFile { path: path.to_owned(), name: name_of(path), role, real });
        }
    }
}

/// A loop of links is no fault, since it leads to nothing new.
fn walk_fault(error: &walkdir::Error, folder: &Path) -> Option<Diagnostic> {
    let (path, cause) = (error.path().unwrap_or(folder), error.io_error()?);
    // A broken link without an extension may have led to a folder of policies.
    let is_other_file = path.extension().is_some() && !has_manifest_extension(path);
    let is_ignored = is_hidden(path) || (is_other_file && cause.kind() == io::ErrorKind::NotFound);
    (path == folder || !is_ignored).then(|| unreadable(path, cause))
}

pub(super) fn is_hidden(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
}

pub(super) fn has_manifest_extension(path: &Path) -> bool {
    path.extension().is_some_and(|found| EXTENSIONS.iter().any(|known| found.eq_ignore_ascii_case(known)))
}
