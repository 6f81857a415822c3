//! The result of reading a source once.

use std::{collections::BTreeMap, sync::Arc};

use rbacd_policy::{Catalog, Change, Code, Diagnostic};

/// Everything that a source held. A security resource with errors is here too, in the form that fails closed.
#[derive(Debug, Default)]
pub struct Loaded {
    pub changes: Vec<Change>,
    pub diagnostics: Vec<Diagnostic>,
    /// The text of each file, under the name that diagnostics use.
    pub texts: BTreeMap<Arc<str>, String>,
    /// For each file that was read through kustomize, the kustomization.
    pub rendered_by: BTreeMap<Arc<str>, Arc<str>>,
}

impl Loaded {
    pub fn has_errors(&self) -> bool {
        self.diagnostics.iter().any(Diagnostic::is_error)
    }

    pub fn is_empty(&self) -> bool {
        !self.changes.iter().any(|change| matches!(change, Change::Put(_)))
    }

    /// Adds an error if nothing was read, and no error says why. Any answer would be an all-clear.
    pub fn refuse_if_empty(&mut self, file: Option<Arc<str>>) {
        if self.is_empty() && !self.has_errors() {
            self.diagnostics.retain(|found| found.code != Code::EmptyFolder);
            let message = "the input holds no policy, workload or Service";
            let fault = Diagnostic::error(Code::EmptyInput, message, "check the path, and any --exclude");
            self.diagnostics.push(fault.in_file(file));
        }
    }

    /// Whether part of the input is missing as a whole, so that no answer is worth giving.
    pub fn is_unusable(&self) -> bool {
        self.diagnostics.iter().any(|found| matches!(found.code, Code::Unrendered | Code::EmptyInput))
    }

    /// What a control plane of `revision` would know. The empty revision sees every resource.
    pub fn catalog(&self, revision: &str) -> Catalog {
        Catalog::new(revision).with(self.changes.iter().cloned())
    }
}
