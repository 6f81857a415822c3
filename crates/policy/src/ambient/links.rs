//! Which namespaces name a waypoint in another, so that an edit need not search the mesh for them.

use std::{collections::BTreeMap, sync::Arc};

/// With how many objects make each link.
type Counts = BTreeMap<Arc<str>, BTreeMap<Arc<str>, usize>>;

#[derive(Clone, Debug, Default)]
pub(crate) struct Links {
    by_user: Counts,
    by_host: Counts,
}

impl Links {
    pub fn add(&mut self, user: &Arc<str>, host: &Arc<str>) {
        for (counts, from, to) in [(&mut self.by_user, user, host), (&mut self.by_host, host, user)] {
            *counts.entry(from.clone()).or_default().entry(to.clone()).or_default() += 1;
        }
    }

    pub fn remove(&mut self, user: &Arc<str>, host: &Arc<str>) {
        for (counts, from, to) in [(&mut self.by_user, user, host), (&mut self.by_host, host, user)] {
            let Some(linked) = counts.get_mut(from) else { continue };
            match linked.get_mut(to) {
                Some(count) if *count > 1 => *count -= 1,
                _ => _ = linked.remove(to),
            }
            if linked.is_empty() {
                counts.remove(from);
            }
        }
    }

    pub fn hosts_of(&self, user: &str) -> impl Iterator<Item = &Arc<str>> + use<'_> {
        self.by_user.get(user).into_iter().flat_map(BTreeMap::keys)
    }

    pub fn users_of(&self, host: &str) -> impl Iterator<Item = &Arc<str>> + use<'_> {
        self.by_host.get(host).into_iter().flat_map(BTreeMap::keys)
    }
}
