//! Catalogs that are cut down to what one question needs, or one viewer may know.

use std::sync::Arc;

use super::{Catalog, Change};
use crate::{Gateway, Meta, Object};

impl Catalog {
    /// What the control plane of `revision` reads for the workloads of `namespace`. `None` if that is the same.
    pub(crate) fn as_revision(&self, revision: &str, namespace: &str) -> Option<Self> {
        let spaces = [namespace, &self.mesh.root_namespace].into_iter().filter_map(|name| self.namespace(name));
        let resources =
            spaces.flat_map(|space| space.security_objects().chain(space.of_other_revisions.values().cloned()));
        let differs = |meta: &Meta| meta.is_seen_by(revision) != meta.is_seen_by(&self.revision);
        let differing: Vec<Change> = resources.filter(|it| it.meta().is_some_and(differs)).map(Change::Put).collect();
        let is_same = differing.is_empty() || self.revision.is_empty();
        (!is_same).then(|| Self { revision: revision.into(), ..self.under_root(&[namespace]) }.with(differing))
    }

    /// The workloads that the policies of `namespace` reach, with all that bears on their verdicts.
    pub fn reached_from(&self, namespace: &str) -> Self {
        let root = self.mesh.root_namespace.as_str();
        if namespace == root {
            return self.clone();
        }
        self.under_root(&Vec::from_iter(self.sharing_waypoints_with(namespace).chain([namespace])))
    }

    /// `within`, and with the root namespace's policies, which govern those namespaces too.
    pub fn under_root(&self, namespaces: &[&str]) -> Self {
        let root = self.mesh.root_namespace.as_str();
        let mut part = self.within(&[namespaces, &[root]].concat());
        if let Some(space) = Arc::make_mut(&mut part.namespaces).get_mut(root).filter(|_| !namespaces.contains(&root)) {
            let space = Arc::make_mut(space);
            space.workloads.clear();
            space.budget_state.take();
        }
        part
    }

    /// What someone may know who can read only `namespaces`. Of all others it keeps just the objects that the mesh's
    /// providers name, without which their CUSTOM rules would seem to deny, and the waypoints that they may use.
    pub fn within(&self, namespaces: &[&str]) -> Self {
        let own = namespaces.iter().filter_map(|name| self.namespaces.get_key_value(*name));
        let is_used = |gateway: &Gateway, user: &str| {
            self.waypoint_namespaces(user).any(|host| *host == gateway.name.namespace) && self.admits(gateway, user)
        };
        let gateways = self.gateways.iter().filter(|(key, gateway)| {
            namespaces.iter().any(|name| **name == *key.name.namespace || is_used(gateway, name))
        });
        let mut part = Self {
            revision: self.revision.clone(),
            verdicts: self.verdicts,
            mesh: self.mesh.clone(),
            namespaces: Arc::new(own.map(|(name, space)| (name.clone(), space.clone())).collect()),
            gateways: Arc::new(gateways.map(|(key, gateway)| (key.clone(), gateway.clone())).collect()),
            streams: self.streams.clone(),
            keys: self.keys.clone(),
            ambient: Some(self.ambient_owner()),
            ztunnels: Arc::default(),
            links: self.links.clone(),
            guards: self.guards.clone(),
            visible: Some(namespaces.iter().map(|name| (*name).to_owned()).collect()),
        };
        for authorizer in self.authorizers() {
            let service = authorizer.service_name().and_then(|name| self.service(&name).cloned()).map(Object::Service);
            let entry = self.entry_for(authorizer, None).cloned().map(Object::ServiceEntry);
            for object in service.into_iter().chain(entry) {
                part.apply(Change::Put(object));
            }
        }
        part
    }

    /// Whether it was cut down, and then says nothing about what exists in `namespace`.
    pub fn hides(&self, namespace: &str) -> bool {
        self.visible.as_ref().is_some_and(|visible| !visible.contains(namespace))
    }

    pub fn is_whole(&self) -> bool {
        self.visible.is_none()
    }
}
