//! The result of reading a source once.

use std::{collections::BTreeMap, sync::Arc};

use rbacd_policy::{Catalog, Change, Diagnostic};

/// Everything that a source held. A security resource with errors is here too, in the form that fails closed.
#[derive(Debug, Default)]
pub struct Loaded {
    pub changes: Vec<Change>,
    pub diagnostics: Vec<Diagnostic>,
    /// The text of each file, under the name that diagnostics use.
    pub texts: BTreeMap<Arc<str>, String>,
}

impl Loaded {
    pub fn has_errors(&self) -> bool {
        self.diagnostics.iter().any(Diagnostic::is_error)
    }

    /// What a control plane of `revision` would know. The empty revision sees every resource.
    pub fn catalog(&self, revision: &str) -> Catalog {
        Catalog::new(revision).with(self.changes.iter().cloned())
    }
}
