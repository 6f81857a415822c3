//! Namespaces, reduced to what their labels say about the mesh.

use crate::{
    Labels, Name, Node, WaypointLabel,
    well_known::{DATAPLANE_MODE, DEFAULT_REVISION, NAMESPACE_INJECTION, REVISION},
};

/// What labels ask of the injection webhooks.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub enum Injection {
    #[default]
    Unstated,
    Refused,
    /// By the control plane of this revision.
    Asked(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Enrolment {
    /// A Namespace is filed under itself.
    pub name: Name,
    pub injection: Injection,
    pub is_ambient: bool,
    pub waypoint: WaypointLabel,
    pub labels: Labels,
    /// It was read from a cluster, so a label that it lacks is not added elsewhere.
    pub is_live: bool,
}

impl Enrolment {
    pub(crate) fn read(document: &Node) -> Self {
        let metadata = document.get("metadata");
        let (name, labels): (_, Labels) = (metadata.get("name").string(), metadata.get("labels").string_map());
        // The webhooks' selectors skip a namespace with any other value, whatever its revision.
        let injection = match (labels.get(NAMESPACE_INJECTION), labels.get(REVISION)) {
            (Some(value), _) if value == "enabled" => Injection::Asked(DEFAULT_REVISION.to_owned()),
            (Some(_), _) => Injection::Refused,
            (None, Some(revision)) => Injection::Asked(revision.clone()),
            (None, None) => Injection::Unstated,
        };
        Self {
            name: Name::new(&name, &name),
            injection,
            is_ambient: labels.get(DATAPLANE_MODE).is_some_and(|mode| mode == "ambient"),
            waypoint: WaypointLabel::of(&labels, &name),
            labels,
            is_live: !metadata.get("uid").string().is_empty(),
        }
    }

    pub fn is_in_mesh(&self) -> bool {
        self.is_ambient || matches!(self.injection, Injection::Asked(_))
    }
}
