//! Whether a file is being written.

use std::{
    collections::HashSet,
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

/// What events have told about a file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct History {
    /// Differs after each change.
    pub serial: u64,
    pub state: WriteState,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
pub(super) enum WriteState {
    /// It was changed and is still open.
    Writing,
    /// Its last change was a close after writing, or a rename.
    Finished,
    /// A writer may have opened it before its folder was watched.
    Unknown,
    /// No close can be counted on: its folder gives no events, or it changed without an open being seen.
    #[default]
    Unobserved,
}

/// The files that processes hold open for writing, as far as `/proc` shows them to this user.
pub(super) fn open_for_writing() -> HashSet<PathBuf> {
    let entries = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten();
    entries(Path::new("/proc"))
        .filter(|process| process.file_name().as_encoded_bytes().iter().all(u8::is_ascii_digit))
        .flat_map(|process| entries(&process.path().join("fd")))
        // The mode of such a link is the mode in which its file was opened.
        .filter(|link| link.metadata().is_ok_and(|link| link.permissions().mode() & 0o200 != 0))
        .filter_map(|link| fs::read_link(link.path()).ok())
        .collect()
}
