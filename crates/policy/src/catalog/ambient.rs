//! What the catalog keeps for ambient mode: whose the ztunnels are, and which namespaces share waypoints.

use std::{collections::BTreeSet, iter::once, sync::Arc};

use super::{Catalog, Reach};
use crate::{GatewayApi, Key, Kind, Object, Verdicts, WaypointLabel, ambient::Guards, well_known::ZTUNNEL_OWNER};

/// Beside the root namespace. A tenant's Pod that looks like a ztunnel says nothing about the mesh.
const ZTUNNEL_NAMESPACES: [&str; 2] = ["kube-system", "rbacd-system"];

impl Catalog {
    /// `set`, with what follows for the waypoints and ztunnels.
    pub(super) fn replace(&mut self, key: Key, object: Option<Object>) -> Reach {
        let (user, owner) = (key.name.namespace.clone(), self.ambient_owner());
        let [was, is] = [self.object(&key).as_ref(), object.as_ref()].map(|it| foreign_waypoint_namespace(it?));
        if was != is {
            let links = Arc::make_mut(&mut self.links);
            was.iter().for_each(|host| links.remove(&user, host));
            is.iter().for_each(|host| links.add(&user, host));
        }
        match &object {
            Some(Object::Workload(workload)) if workload.marks.is_ztunnel => {
                let is_ours = workload.labels.get(ZTUNNEL_OWNER).is_some_and(|owner| owner == "rbacd");
                Arc::make_mut(&mut self.ztunnels).insert(key.clone(), is_ours);
            }
            _ if self.ztunnels.contains_key(&key) => _ = Arc::make_mut(&mut self.ztunnels).remove(&key),
            _ => {}
        }
        let is_gateway = key.kind == Kind::Gateway(GatewayApi::Kubernetes);
        match self.set(key, object) {
            _ if self.ambient_owner() != owner => Reach::Everything,
            Reach::Namespace(own) => {
                let users = self.waypoint_users(&own).filter(|_| is_gateway);
                let others = BTreeSet::from_iter(self.waypoint_namespaces(&own).chain(users).chain(&was).cloned());
                match others.is_empty() {
                    true => Reach::Namespace(own),
                    false => Reach::Namespaces(once(own).chain(others).collect()),
                }
            }
            reach => reach,
        }
    }

    /// States who configures the ztunnels and waypoints. No Pod that they front shows it.
    pub fn with_ambient(self, owner: Verdicts) -> Self {
        Self { ambient: Some(owner), ..self }
    }

    /// Unless that was stated, it is Istio if anything leaves a doubt.
    pub fn ambient_owner(&self) -> Verdicts {
        self.ambient.unwrap_or_else(|| {
            let counts = |name: &str| name == self.mesh.root_namespace || ZTUNNEL_NAMESPACES.contains(&name);
            let mut ztunnels = self.ztunnels.iter().filter(|(key, _)| counts(&key.name.namespace)).peekable();
            let are_ours = ztunnels.peek().is_some() && ztunnels.all(|(_, is_ours)| *is_ours);
            if are_ours { Verdicts::Rbacd } else { Verdicts::Istio }
        })
    }

    /// The other namespaces in which something of `namespace` names a waypoint.
    pub fn waypoint_namespaces(&self, namespace: &str) -> impl Iterator<Item = &Arc<str>> + use<'_> {
        self.links.hosts_of(namespace)
    }

    /// The reverse.
    pub fn waypoint_users(&self, namespace: &str) -> impl Iterator<Item = &Arc<str>> + use<'_> {
        self.links.users_of(namespace).filter(|user| !self.hides(user))
    }

    /// Both of those, as far as they are not hidden.
    pub fn sharing_waypoints_with(&self, namespace: &str) -> impl Iterator<Item = &str> + use<'_> {
        let hosts = self.waypoint_namespaces(namespace).filter(|host| !self.hides(host));
        hosts.chain(self.waypoint_users(namespace)).map(|other| &**other)
    }

    pub fn has_hidden_waypoint_users(&self, namespace: &str) -> bool {
        self.links.users_of(namespace).any(|user| self.hides(user))
    }

    pub(crate) fn guards(&self) -> &Guards {
        &self.guards
    }
}

/// Of the waypoint that the object's own label names, unless that is beside it.
fn foreign_waypoint_namespace(object: &Object) -> Option<Arc<str>> {
    let (label, name) = match object {
        Object::Service(service) => (&service.waypoint, &service.name),
        Object::ServiceEntry(entry) => (&entry.waypoint, &entry.name),
        Object::Namespace(namespace) => (&namespace.waypoint, &namespace.name),
        Object::Workload(workload) => (&WaypointLabel::of(&workload.labels, &workload.name.namespace), &workload.name),
        _ => return None,
    };
    label.name().map(|waypoint| &waypoint.namespace).filter(|host| **host != name.namespace).cloned()
}
