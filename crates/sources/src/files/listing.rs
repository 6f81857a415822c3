//! Which files the given paths stand for.

use std::{
    collections::HashSet,
    fs::{self, DirEntry},
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use rbacd_policy::Diagnostic;

use super::text::{is_stdin, name_of, unreadable};

const EXTENSIONS: [&str; 3] = ["yaml", "yml", "json"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Role {
    Manifest,
    MeshConfig,
}

#[derive(Debug)]
pub(super) struct ListedFile {
    pub path: PathBuf,
    pub name: Arc<str>,
    pub role: Role,
    /// `path` without links. Standard input and pipes, which can be read only once, have none.
    pub real: Option<PathBuf>,
}

#[derive(Debug, Default)]
pub(super) struct Listing {
    pub files: Vec<ListedFile>,
    pub diagnostics: Vec<Diagnostic>,
    seen: HashSet<(Role, PathBuf)>,
}

/// Is told of each given path and each link and folder below it, before that is looked at.
pub(super) type Visitor<'a> = &'a mut dyn FnMut(&Path);

impl Listing {
    pub fn of(paths: &[PathBuf], mesh_config: Option<&Path>, visit: Visitor) -> Self {
        let mut listing = Self::default();
        if let Some(path) = mesh_config {
            listing.add_given(path, Role::MeshConfig, visit);
        }
        for path in paths {
            listing.add_given(path, Role::Manifest, visit);
        }
        listing
    }

    fn add_given(&mut self, path: &Path, role: Role, visit: Visitor) {
        if is_stdin(path) {
            if role == Role::Manifest && self.seen.contains(&(Role::MeshConfig, path.to_owned())) {
                let message = "standard input cannot hold both the manifests and the mesh configuration";
                self.diagnostics.push(Diagnostic::error("unreadable-file", message, "put one of them in a file"));
            }
            return self.add_file(path, role, None);
        }
        visit(path);
        let added = fs::metadata(path).and_then(|metadata| match role {
            Role::Manifest if metadata.is_dir() => self.add_given_folder(path, visit),
            Role::MeshConfig if metadata.is_dir() => Err(io::ErrorKind::IsADirectory.into()),
            _ => {
                let real = metadata.is_file().then(|| path.canonicalize()).transpose()?;
                self.add_file(path, role, real);
                Ok(())
            }
        });
        self.diagnostics.extend(added.err().map(|error| unreadable(path, &error)));
    }

    fn add_given_folder(&mut self, folder: &Path, visit: Visitor) -> io::Result<()> {
        self.add_folder(folder, visit)?;
        if self.files.iter().all(|file| file.role != Role::Manifest) {
            let message = "this folder holds no .yaml, .yml or .json file";
            let warning = Diagnostic::warning("empty-folder", message, "check the path");
            self.diagnostics.push(warning.in_file(Some(name_of(folder))));
        }
        Ok(())
    }

    fn add_folder(&mut self, folder: &Path, visit: Visitor) -> io::Result<()> {
        let real_folder = folder.canonicalize()?;
        // This also ends a loop of links.
        if !self.seen.insert((Role::Manifest, real_folder.clone())) {
            return Ok(());
        }
        let mut entries = fs::read_dir(folder)?.collect::<io::Result<Vec<_>>>()?;
        entries.sort_by_cached_key(DirEntry::file_name);
        for entry in entries {
            let path = entry.path();
            if is_hidden(&path) {
                continue;
            }
            if !entry.file_type().is_ok_and(|kind| kind.is_file()) {
                let added = self.add_link_or_folder(&path, visit);
                self.diagnostics.extend(added.err().map(|error| unreadable(&path, &error)));
            } else if has_manifest_extension(&path) {
                self.add_file(&path, Role::Manifest, Some(real_folder.join(entry.file_name())));
            }
        }
        Ok(())
    }

    fn add_link_or_folder(&mut self, path: &Path, visit: Visitor) -> io::Result<()> {
        let is_manifest = has_manifest_extension(path);
        visit(path);
        match fs::metadata(path) {
            Ok(metadata) if metadata.is_dir() => self.add_folder(path, visit)?,
            Ok(_) if !is_manifest => {}
            Ok(metadata) if metadata.is_file() => self.add_file(path, Role::Manifest, Some(path.canonicalize()?)),
            Ok(_) => return Err(io::Error::other("it is not a regular file")),
            // A broken link without an extension may have led to a folder of policies.
            Err(error) if is_manifest || path.extension().is_none() => return Err(error),
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            Err(_) => {}
        }
        Ok(())
    }

    fn add_file(&mut self, path: &Path, role: Role, real: Option<PathBuf>) {
        if self.seen.insert((role, real.as_deref().unwrap_or(path).to_owned())) {
            self.files.push(ListedFile { path: path.to_owned(), name: name_of(path), role, real });
        }
    }
}

pub(super) fn is_hidden(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
}

pub(super) fn has_manifest_extension(path: &Path) -> bool {
    path.extension().is_some_and(|found| EXTENSIONS.iter().any(|known| found.eq_ignore_ascii_case(known)))
}
