//! The cluster as it would be after applying a folder.

mod rollout;

use std::collections::BTreeSet;

use rbacd_policy::{Catalog, Change, Enrolment, Object, PeerAuthentication, Service, Shared};
use rollout::roll_out;

/// Deleting a namespace's last policy leaves only its other objects to tell that the folder speaks for it.
pub fn namespaces_named(folder: &Catalog) -> BTreeSet<String> {
    folder.objects().map(|object| object.key().name.namespace.to_string()).collect()
}

/// The folder's security resources replace the cluster's in the namespaces `replaced`. Its other objects are applied.
pub fn applied(cluster: &Catalog, folder: &Catalog, replaced: &BTreeSet<String>) -> Catalog {
    let security = cluster.objects().map(|object| object.key()).filter(|key| key.kind.is_security());
    let removed = security.filter(|key| replaced.contains(&*key.name.namespace)).map(Change::Remove);
    let objects = folder.objects().filter(|object| !matches!(object, Object::Workload(_)));
    let applied = cluster.with(removed.chain(objects.map(|object| Change::Put(as_updated(cluster, object)))));
    applied.with(roll_out(cluster, &applied, folder).into_iter().map(|it| Change::Put(Object::Workload(it))))
}

/// An update keeps an object's age, and of those that disagree the oldest counts.
fn as_updated(cluster: &Catalog, object: Object) -> Object {
    match (cluster.object(&object.key()), object) {
        (old, Object::PeerAuthentication(new)) => {
            let mut aged: PeerAuthentication = (*new).clone();
            aged.meta.created = old.and_then(|old| old.meta()?.created);
            Object::PeerAuthentication(Shared::new(aged))
        }
        (Some(Object::Service(old)), Object::Service(new)) => {
            Object::Service(Shared::new(Service { created: old.created, ..(*new).clone() }))
        }
        (Some(Object::ServiceEntry(old)), Object::ServiceEntry(new)) => {
            let mut aged = (*new).clone();
            aged.created = old.created;
            if aged.addresses.is_empty() {
                aged.addresses.clone_from(&old.addresses);
            }
            Object::ServiceEntry(Shared::new(aged))
        }
        (Some(Object::Gateway(old)), Object::Gateway(new)) => {
            let mut running = (*new).clone();
            if let (Some(new), Some(old)) = (&mut running.waypoint, &old.waypoint) {
                new.keep_status_of(old);
            }
            Object::Gateway(Shared::new(running))
        }
        (Some(Object::Namespace(old)), Object::Namespace(new)) => {
            Object::Namespace(Shared::new(Enrolment { is_live: old.is_live, ..(*new).clone() }))
        }
        (_, object) => object,
    }
}
