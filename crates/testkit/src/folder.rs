use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use tempfile::{NamedTempFile, TempDir};

/// A temporary folder, for policies or certificates, in which a watcher never sees a half-written file.
pub struct Folder {
    /// Holds the folder itself and, beside it and out of a watcher's sight, files that are being written.
    root: TempDir,
    path: PathBuf,
}

impl Folder {
    pub fn new() -> Self {
        let root = TempDir::new().expect("a temporary folder");
        let path = root.path().join("files");
        fs::create_dir(&path).expect("a temporary folder");
        Self { root, path }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The path as a command-line argument.
    pub fn as_str(&self) -> &str {
        self.path.to_str().expect("a UTF-8 temporary folder")
    }

    /// Creates or replaces `name` by one rename, and returns its full path.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path.join(name);
        fs::create_dir_all(path.parent().expect("a file name")).expect("the file's folder");
        let mut staged = NamedTempFile::new_in(self.root.path()).expect("a temporary file");
        staged.write_all(content.as_ref()).expect("room for a temporary file");
        // Closed first, or a watcher would also see a close after writing.
        staged.into_temp_path().persist(&path).unwrap_or_else(|error| panic!("cannot write {name}: {error}"));
        path
    }

    pub fn remove(&self, name: &str) {
        fs::remove_file(self.path.join(name)).unwrap_or_else(|error| panic!("cannot remove {name}: {error}"));
    }
}

impl Default for Folder {
    fn default() -> Self {
        Self::new()
    }
}
