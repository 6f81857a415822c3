//! The files as of one look, without reading them. Between two equal surveys, no file has changed.

use std::{
    collections::HashSet,
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use jiff::Timestamp;

use super::listing::{Files, Listing};

/// A lock older than this is that of a git that has died, or that waits for a commit message.
const GIT_PATIENCE: Duration = Duration::from_mins(1);

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Stamp {
    pub inode: (u64, u64),
    size: u64,
    modified: SystemTime,
    /// Of the inode, which no copy can set back.
    changed: SystemTime,
}

impl Stamp {
    pub fn of(path: &Path) -> Option<Self> {
        let metadata = fs::metadata(path).ok()?;
        Some(Self {
            inode: (metadata.dev(), metadata.ino()),
            size: metadata.len(),
            modified: metadata.modified().ok()?,
            changed: Timestamp::new(metadata.ctime(), metadata.ctime_nsec() as i32).unwrap_or_default().into(),
        })
    }

    /// Setting a file's time leaves the two times apart.
    pub fn ends_with_write(self) -> bool {
        self.size > 0 && self.modified == self.changed
    }

    fn age(self) -> Duration {
        self.changed.elapsed().unwrap_or_default()
    }
}

#[derive(Default, PartialEq)]
pub(super) struct Survey {
    pub listing: Listing,
    /// One for each listed file.
    pub stamps: Vec<Option<Stamp>>,
}

impl Survey {
    pub fn of(files: &Files) -> Self {
        let listing = Listing::of(files);
        let stamps = listing.files.iter().map(|file| Stamp::of(file.real.as_ref()?)).collect();
        Self { listing, stamps }
    }

    /// How long the files and folders have been left alone.
    pub fn age(&self) -> Duration {
        self.newest().map_or(Duration::MAX, Stamp::age)
    }

    fn newest(&self) -> Option<Stamp> {
        let folders = self.listing.folders.iter().map(|folder| Stamp::of(folder));
        self.stamps.iter().copied().chain(folders).flatten().max_by_key(|stamp| stamp.changed)
    }

    /// The files that hold anything.
    pub fn filled(&self) -> HashSet<PathBuf> {
        let files = self.listing.files.iter().zip(&self.stamps);
        let filled = files.filter(|(_, stamp)| stamp.is_some_and(|stamp| stamp.size > 0));
        filled.map(|(file, _)| file.path.clone()).collect()
    }

    /// The lock of a git that is updating a work tree with these files. In a large one it can be busy elsewhere for
    /// longer than any quiet time.
    pub fn git_lock(&self) -> Option<PathBuf> {
        let parents = self.listing.files.iter().filter_map(|file| file.real.as_ref()?.parent());
        let folders = self.listing.folders.iter().map(PathBuf::as_path).chain(parents);
        let work_trees: HashSet<_> = folders.flat_map(Path::ancestors).collect();
        let newest = self.newest()?;
        // A git that has changed none of the files, as in a commit, is no reason to wait.
        let is_at_work = |lock: Stamp| lock.age() < GIT_PATIENCE && lock.changed <= newest.changed;
        let mut locks = work_trees.into_iter().map(|tree| git_folder(tree).join("index.lock"));
        locks.find(|lock| Stamp::of(lock).is_some_and(is_at_work))
    }
}

/// In a submodule or a linked work tree, `.git` is a file that names the folder.
fn git_folder(work_tree: &Path) -> PathBuf {
    let dot_git = work_tree.join(".git");
    let pointer = dot_git.is_file().then(|| fs::read_to_string(&dot_git).ok()).flatten().unwrap_or_default();
    pointer.strip_prefix("gitdir:").map_or(dot_git, |folder| work_tree.join(folder.trim()))
}
