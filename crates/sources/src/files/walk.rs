//! The search of a folder for manifests.

use std::{
    collections::HashSet,
    io,
    path::{Path, PathBuf},
};

use rbacd_policy::Diagnostic;
use walkdir::{DirEntry, WalkDir};

use super::{exclude::Exclude, kustomization::has_kustomization_name, text::unreadable};

const EXTENSIONS: [&str; 3] = ["yaml", "yml", "json"];

#[derive(Clone)]
pub(super) struct Found {
    pub path: PathBuf,
    /// `path` without links.
    pub real: PathBuf,
}

#[derive(Default)]
pub(super) struct Walk {
    pub files: Vec<Found>,
    /// The folders that were searched, without links.
    pub folders: HashSet<PathBuf>,
    /// The entries of those folders that a pattern leaves out.
    pub excluded: HashSet<PathBuf>,
    pub faults: Vec<(PathBuf, Diagnostic)>,
}

impl Walk {
    pub fn of(folder: &Path, exclude: &[Exclude]) -> Self {
        let mut walk = Self::default();
        let is_excluded = |path: &Path| path != folder && exclude.iter().any(|it| it.matches(folder, path));
        let mut entries = WalkDir::new(folder).follow_links(true).sort_by_file_name().into_iter();
        // The folders above the entry, without links.
        let mut parents: Vec<PathBuf> = Vec::new();
        while let Some(found) = entries.next() {
            match found {
                Ok(entry) => {
                    parents.truncate(entry.depth());
                    if is_excluded(entry.path()) {
                        walk.excluded.extend(parents.last().map(|parent| parent.join(entry.file_name())));
                    } else if let Err(error) = walk.add(&entry, &mut parents) {
                        walk.faults.push((entry.path().to_owned(), unreadable(entry.path(), &error)));
                    }
                    if entry.file_type().is_dir() && parents.len() == entry.depth() {
                        entries.skip_current_dir();
                    }
                }
                Err(error) => walk.faults.extend(fault(&error, folder).filter(|(path, _)| !is_excluded(path))),
            }
        }
        walk
    }

    /// Adds a folder to `parents` if it is to be searched.
    fn add(&mut self, entry: &DirEntry, parents: &mut Vec<PathBuf>) -> io::Result<()> {
        let (path, kind) = (entry.path(), entry.file_type());
        let is_wanted = kind.is_dir() || has_manifest_extension(path) || has_kustomization_name(path);
        if (entry.depth() > 0 && is_hidden(path)) || !is_wanted {
            return Ok(());
        }
        let real = match parents.last() {
            Some(parent) if !entry.path_is_symlink() => parent.join(entry.file_name()),
            _ => path.canonicalize()?,
        };
        if kind.is_file() {
            self.files.push(Found { path: path.to_owned(), real });
        } else if !kind.is_dir() && entry.depth() > 0 {
            return Err(io::Error::other("it is not a regular file"));
        } else if self.folders.insert(real.clone()) {
            parents.push(real);
        }
        Ok(())
    }
}

/// A loop of links is no fault, since it leads to nothing new.
fn fault(error: &walkdir::Error, folder: &Path) -> Option<(PathBuf, Diagnostic)> {
    let (path, cause) = (error.path().unwrap_or(folder), error.io_error()?);
    // A broken link without an extension may have led to a folder of policies.
    let is_other_file = path.extension().is_some() && !has_manifest_extension(path);
    let is_ignored = is_hidden(path) || (is_other_file && cause.kind() == io::ErrorKind::NotFound);
    (path == folder || !is_ignored).then(|| (path.to_owned(), unreadable(path, cause)))
}

pub(super) fn is_hidden(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
}

pub(super) fn has_manifest_extension(path: &Path) -> bool {
    path.extension().is_some_and(|found| EXTENSIONS.iter().any(|known| found.eq_ignore_ascii_case(known)))
}
