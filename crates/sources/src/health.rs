//! Whether what is served still follows its source.

use jiff::Timestamp;
use rbacd_policy::Diagnostic;
use serde::{Deserialize, Serialize};

pub(crate) const MAX_DIAGNOSTICS: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SourceKind {
    Files,
    Kube,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SourceState {
    Loading,
    Healthy,
    /// Someone has to mend a file, the mesh configuration, a CRD or a permission.
    Invalid,
    Unreachable,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SourceHealth {
    pub kind: SourceKind,
    pub state: SourceState,
    pub message: Option<String>,
    /// When `state` last changed.
    pub since: Timestamp,
    /// The first hundred, errors before warnings.
    pub diagnostics: Vec<Diagnostic>,
}

impl SourceHealth {
    pub fn loading(kind: SourceKind) -> Self {
        Self { kind, state: SourceState::Loading, message: None, since: Timestamp::now(), diagnostics: Vec::new() }
    }

    /// Records the state, and logs what is new about it.
    pub fn set_state(&mut self, state: SourceState, message: Option<String>) {
        match (self.state, state, &message) {
            (_, SourceState::Invalid | SourceState::Unreachable, Some(fault)) if message != self.message => {
                tracing::error!(source = ?self.kind, "{fault}");
            }
            (SourceState::Invalid | SourceState::Unreachable, SourceState::Healthy, _) => {
                tracing::info!(source = ?self.kind, "the source is healthy again");
            }
            _ => {}
        }
        if state != self.state {
            self.since = Timestamp::now();
        }
        (self.state, self.message) = (state, message);
    }

    pub fn set_diagnostics<'a>(&mut self, all: impl Iterator<Item = &'a Diagnostic> + Clone) {
        let (errors, warnings) = (all.clone().filter(|found| found.is_error()), all.filter(|found| !found.is_error()));
        self.diagnostics = errors.chain(warnings).take(MAX_DIAGNOSTICS).cloned().collect();
    }
}

/// Logs those of `now` that were not there `before`.
pub fn log_new(before: &[Diagnostic], now: &[Diagnostic]) {
    for found in now.iter().take(MAX_DIAGNOSTICS).filter(|found| !before.contains(found)) {
        if found.is_error() {
            tracing::error!("{found}");
        } else {
            tracing::warn!("{found}");
        }
    }
}
