use crate::{
    Labels, Name,
    well_known::{GATEWAY_NAME, USE_WAYPOINT, USE_WAYPOINT_NAMESPACE},
};

/// What an object's own labels say about its waypoint.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub enum WaypointLabel {
    #[default]
    Unstated,
    None,
    Named(Name),
}

impl WaypointLabel {
    pub fn of(labels: &Labels, namespace: &str) -> Self {
        match labels.get(USE_WAYPOINT) {
            // A waypoint would be sent through itself.
            _ if labels.contains_key(GATEWAY_NAME) => Self::None,
            Some(name) if name == "none" => Self::None,
            Some(name) => {
                Self::Named(Name::new(labels.get(USE_WAYPOINT_NAMESPACE).map_or(namespace, String::as_str), name))
            }
            None => Self::Unstated,
        }
    }

    pub fn name(&self) -> Option<&Name> {
        if let Self::Named(name) = self { Some(name) } else { None }
    }

    /// Itself, unless it leaves the choice to its namespace.
    pub(crate) fn or<'a>(&'a self, of_namespace: Option<&'a Self>) -> &'a Self {
        of_namespace.filter(|_| *self == Self::Unstated).unwrap_or(self)
    }
}
