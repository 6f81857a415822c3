//! Names and the metadata that all objects share.

use std::{collections::BTreeMap, str::FromStr, sync::Arc};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    Code, Diagnostic, Node, Position,
    diagnostic::Diagnostics,
    document::Shape::{self, Any, Closed, Map, Text},
    well_known::{IGNORE, REVISION, lists},
};

pub type Labels = BTreeMap<String, String>;

/// An empty selector selects everything.
pub fn selects(selector: &Labels, labels: &Labels) -> bool {
    selector.iter().all(|(key, value)| labels.get(key) == Some(value))
}

/// `namespace/name`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, derive_more::Display)]
#[serde(into = "String", try_from = "String")]
#[display("{namespace}/{name}")]
pub struct Name {
    pub namespace: Arc<str>,
    pub name: Arc<str>,
}

impl Name {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self { namespace: namespace.into(), name: name.into() }
    }

    pub(crate) fn read(metadata: &Node) -> Self {
        let namespace = metadata.get("namespace").text().filter(|namespace| !namespace.is_empty());
        Self::new(namespace.unwrap_or("default"), metadata.get("name").text().unwrap_or_default())
    }

    pub(crate) fn is_legal(&self) -> bool {
        let is_label = |label: &str| {
            let inner = label.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit() || b == b'-');
            inner && !label.is_empty() && !label.starts_with('-') && !label.ends_with('-')
        };
        self.namespace.len() <= 63
            && is_label(&self.namespace)
            && self.name.len() <= 253
            && self.name.split('.').all(is_label)
    }
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{0:?} is not NAMESPACE/NAME, such as shop/orders")]
pub struct NameError(String);

impl FromStr for Name {
    type Err = NameError;

    fn from_str(text: &str) -> Result<Self, NameError> {
        let name = text.split_once('/').map(|(namespace, name)| Self::new(namespace, name));
        name.filter(Self::is_legal).ok_or_else(|| NameError(text.to_owned()))
    }
}

impl TryFrom<String> for Name {
    type Error = NameError;

    fn try_from(text: String) -> Result<Self, NameError> {
        text.parse()
    }
}

impl From<Name> for String {
    fn from(name: Name) -> Self {
        name.to_string()
    }
}

/// The metadata of a security resource, and what reading it found.
#[derive(Clone, Debug, PartialEq)]
pub struct Meta {
    pub name: Name,
    pub generation: Option<i64>,
    /// A hash of the spec and the dry-run annotation. Unlike `generation` it sees that annotation, and files have one.
    pub digest: Arc<str>,
    /// The spec as it was written, faults included, in JSON.
    pub spec: Arc<str>,
    pub created: Option<Timestamp>,
    pub labels: Labels,
    pub annotations: BTreeMap<String, String>,
    pub file: Option<Arc<str>>,
    pub position: Option<Position>,
    pub diagnostics: Vec<Diagnostic>,
}

/// The annotation that puts a policy in shadow.
pub const DRY_RUN: &str = "istio.io/dry-run";
const RESERVED_ANNOTATIONS: [&str; 3] =
    ["internal.istio.io/parents", "internal.istio.io/parent-namespace", "internal.istio.io/webhook-always-reject"];

/// Closed, because a misspelt `namespace` or `annotations` changes what a policy does.
pub(crate) const METADATA: Shape = Closed(&[
    ("name", Text),
    ("namespace", Text),
    ("labels", Map(&Text)),
    ("annotations", Map(&Text)),
    ("creationTimestamp", Text),
    ("generation", Any),
    ("generateName", Any),
    ("uid", Any),
    ("resourceVersion", Any),
    ("selfLink", Any),
    ("deletionTimestamp", Any),
    ("deletionGracePeriodSeconds", Any),
    ("ownerReferences", Any),
    ("finalizers", Any),
    ("managedFields", Any),
]);

impl Meta {
    pub(crate) fn read(document: &Node, written_spec: &Node, file: Option<Arc<str>>, report: &mut Diagnostics) -> Self {
        let metadata = document.get("metadata");
        for reserved in RESERVED_ANNOTATIONS {
            if let Some(entry) = metadata.get("annotations").entry(reserved) {
                let message = format!("the annotation {reserved} is reserved for Istio's internal use");
                report.error(entry.position, Code::ReservedAnnotation, message, "remove it");
            }
        }
        let mut annotations = metadata.get("annotations").string_map();
        annotations.remove("kubectl.kubernetes.io/last-applied-configuration");
        let meaning = serde_json::json!([document.get("spec").to_json(), annotations.get(DRY_RUN)]).to_string();
        let digest = ring::digest::digest(&ring::digest::SHA256, meaning.as_bytes());
        Self {
            digest: digest.as_ref().iter().take(8).map(|byte| format!("{byte:02x}")).collect::<String>().into(),
            spec: written_spec.to_json().to_string().into(),
            name: Name::read(metadata),
            generation: metadata.get("generation").integer(),
            created: metadata.get("creationTimestamp").parsed(),
            labels: metadata.get("labels").string_map(),
            annotations,
            file,
            position: document.position,
            diagnostics: Vec::new(),
        }
    }

    pub fn is_valid(&self) -> bool {
        !self.diagnostics.iter().any(Diagnostic::is_error)
    }

    /// Whether its author has accepted the finding with this code.
    pub fn ignores(&self, code: Code) -> bool {
        self.annotations.get(IGNORE).is_some_and(|codes| lists(codes, code.as_str()))
    }

    /// Whether a control plane of `revision` reads this resource. The empty revision reads all.
    pub fn is_seen_by(&self, revision: &str) -> bool {
        revision.is_empty() || self.labels.get(REVISION).is_none_or(|label| label == revision)
    }

    /// Sorts oldest first, as Istio does to break ties. What has not been created yet is newest.
    pub(crate) fn age_order(&self) -> impl Ord + '_ {
        (self.created.unwrap_or(Timestamp::MAX), &self.name.name, &self.name.namespace)
    }
}

/// Stored counts depend on it, so it is the same in every release, and whatever the order of keys.
pub fn digest(mut value: serde_json::Value) -> u64 {
    value.sort_all_objects();
    let digest = ring::digest::digest(&ring::digest::SHA256, value.to_string().as_bytes());
    digest.as_ref().iter().take(8).fold(0, |number, byte| number << 8 | u64::from(*byte))
}

/// Reports a dry-run annotation on something that has no dry run.
pub(crate) fn refuse_dry_run(document: &Node, what: &str, report: &mut Diagnostics) {
    if let Some(entry) = document.get("metadata").get("annotations").entry(DRY_RUN) {
        let remedy = "remove the annotation; only ALLOW and DENY policies have a dry run";
        report.error(entry.position, Code::DryRunUnsupported, format!("{what} cannot carry {DRY_RUN}"), remedy);
    }
}
