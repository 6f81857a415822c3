//! Patterns for what to leave out of a folder.

use std::{path::Path, str::FromStr};

use glob::{MatchOptions, Pattern, PatternError};

/// Without a slash it matches a name at any depth. With one it matches a path, from the searched folder or as given.
#[derive(Clone, Debug)]
pub struct Exclude {
    pattern: Pattern,
    is_path: bool,
}

impl FromStr for Exclude {
    type Err = PatternError;

    fn from_str(text: &str) -> Result<Self, PatternError> {
        let text = text.trim_end_matches('/');
        Ok(Self { pattern: Pattern::new(text.trim_start_matches("./"))?, is_path: text.contains('/') })
    }
}

impl Exclude {
    /// `path` starts with `folder`.
    pub(super) fn matches(&self, folder: &Path, path: &Path) -> bool {
        let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
        let matches = |path: &Path| self.pattern.matches_with(&path.to_string_lossy(), options);
        if !self.is_path {
            return path.file_name().is_some_and(|name| matches(Path::new(name)));
        }
        path.strip_prefix(folder).is_ok_and(matches) || matches(path.strip_prefix(".").unwrap_or(path))
    }
}
