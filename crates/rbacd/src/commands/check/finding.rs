//! The result of one check.

use serde::Serialize;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Ok,
    /// It does not apply, or the user may not look.
    Skipped,
    Warning,
    Failed,
}

#[derive(Serialize)]
pub struct Finding {
    pub check: &'static str,
    pub status: Status,
    pub message: String,
    pub remedy: Option<String>,
}

/// The name of a check.
#[derive(Clone, Copy)]
pub struct Check(pub &'static str);

impl Check {
    pub fn ok(self, message: impl Into<String>) -> Finding {
        Finding { check: self.0, status: Status::Ok, message: message.into(), remedy: None }
    }

    pub fn skipped(self, message: impl Into<String>) -> Finding {
        Finding { status: Status::Skipped, ..self.ok(message) }
    }

    pub fn warning(self, message: impl Into<String>, remedy: &str) -> Finding {
        Finding { status: Status::Warning, ..self.failed(message, remedy) }
    }

    pub fn failed(self, message: impl Into<String>, remedy: &str) -> Finding {
        Finding { status: Status::Failed, remedy: Some(remedy.to_owned()), ..self.ok(message) }
    }

    /// `faults`, or else that all is well.
    pub fn or_ok(self, faults: Vec<Finding>, message: impl Into<String>) -> Vec<Finding> {
        if faults.is_empty() { vec![self.ok(message)] } else { faults }
    }
}
