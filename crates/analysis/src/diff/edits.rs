//! What differs between catalogs, other than their workloads.

use std::collections::{BTreeMap, BTreeSet};

use rbacd_policy::{Catalog, Key, Kind, Name, Object};

use super::meaning::same_object;

pub struct Edits {
    /// The objects that were added, removed or changed, of whatever revision.
    pub keys: BTreeSet<Key>,
    /// Every version of those.
    pub objects: Vec<Object>,
    /// Any workload may be concerned, as by an edit of the mesh configuration.
    pub reach_all: bool,
}

impl Edits {
    pub fn between(catalogs: &[Catalog]) -> Self {
        let by_key = |catalog: &Catalog| {
            let objects = catalog.objects().filter(|object| !matches!(object, Object::Workload(_)));
            BTreeMap::from_iter(objects.map(|object| (object.key(), object)))
        };
        let sides = Vec::from_iter(catalogs.iter().map(by_key));
        let mut keys = BTreeSet::new();
        for pair in sides.windows(2) {
            for key in pair.iter().flat_map(BTreeMap::keys) {
                if !pair[0].get(key).zip(pair[1].get(key)).is_some_and(|(old, new)| same_object(old, new)) {
                    keys.insert(key.clone());
                }
            }
        }
        let objects = keys.iter().flat_map(|key| sides.iter().filter_map(|side| side.get(key))).cloned().collect();
        Self { keys, objects, reach_all: catalogs.windows(2).any(|pair| **pair[0].mesh() != **pair[1].mesh()) }
    }

    pub fn get(&self, kind: Kind, name: &Name) -> Option<&Key> {
        self.keys.get(&Key { kind, name: name.clone() })
    }

    pub fn of_namespace(&self, namespace: &str) -> Option<&Key> {
        self.get(Kind::Namespace, &Name::new(namespace, namespace))
    }
}
