//! Findings about input, as data that a terminal, a webhook or a status writer can each present.

use std::{fmt, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::Code;

/// A place in a file, counted from 1. Objects from Kubernetes have none.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Position {
    pub line: u32,
    pub column: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Error,
    Warning,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Diagnostic {
    pub severity: Severity,
    pub code: Code,
    pub message: String,
    pub remedy: String,
    pub file: Option<Arc<str>>,
    pub line: Option<u32>,
    pub column: Option<u32>,
    /// `Kind namespace/name`.
    pub object: Option<String>,
}

impl Diagnostic {
    /// That of its object.
    pub fn namespace(&self) -> Option<&str> {
        Some(self.object.as_ref()?.split_once(' ')?.1.split_once('/')?.0)
    }

    /// One about no object of a namespace bears on all.
    pub fn bears_on(&self, namespace: &str) -> bool {
        self.namespace().is_none_or(|own| own == namespace)
    }

    pub fn error(code: Code, message: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self {
            severity: Severity::Error,
            code,
            message: message.into(),
            remedy: remedy.into(),
            file: None,
            line: None,
            column: None,
            object: None,
        }
    }

    pub fn warning(code: Code, message: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { severity: Severity::Warning, ..Self::error(code, message, remedy) }
    }

    pub fn at(self, position: Option<Position>) -> Self {
        Self { line: position.map(|p| p.line), column: position.map(|p| p.column), ..self }
    }

    pub fn in_file(self, file: Option<Arc<str>>) -> Self {
        Self { file, ..self }
    }

    pub fn about(self, object: impl fmt::Display) -> Self {
        Self { object: Some(object.to_string()), ..self }
    }

    pub fn is_error(&self) -> bool {
        self.severity == Severity::Error
    }
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.file, self.line) {
            (Some(file), Some(line)) => write!(f, "{file}:{line}: ")?,
            (Some(file), None) => write!(f, "{file}: ")?,
            _ => {}
        }
        if let Some(object) = &self.object {
            write!(f, "{object}: ")?;
        }
        write!(f, "{} [{}]; {}", self.message, self.code, self.remedy)
    }
}

/// The candidate that `word` is most likely a misspelling of.
pub fn nearest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.to_lowercase();
    let tolerance = (word.len() / 3).clamp(1, 4);
    candidates
        .into_iter()
        .filter(|candidate| candidate.len().abs_diff(word.len()) <= tolerance)
        .map(|candidate| (strsim::osa_distance(&word, &candidate.to_lowercase()), candidate))
        .filter(|(distance, _)| *distance <= tolerance)
        .min()
        .map(|(_, candidate)| candidate)
}

/// Collects the findings of one reader.
#[derive(Default)]
pub(crate) struct Diagnostics(pub Vec<Diagnostic>);

impl Diagnostics {
    pub fn error(&mut self, at: Option<Position>, code: Code, message: impl Into<String>, remedy: impl Into<String>) {
        self.0.push(Diagnostic::error(code, message, remedy).at(at));
    }

    pub fn warn(&mut self, at: Option<Position>, code: Code, message: impl Into<String>, remedy: impl Into<String>) {
        self.0.push(Diagnostic::warning(code, message, remedy).at(at));
    }

    /// Runs `read` and tells whether it reported no error.
    pub fn clean<T>(&mut self, read: impl FnOnce(&mut Self) -> T) -> (T, bool) {
        let before = self.0.len();
        let value = read(self);
        (value, !self.0.iter().skip(before).any(Diagnostic::is_error))
    }
}
