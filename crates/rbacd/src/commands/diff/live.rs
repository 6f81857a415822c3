//! The cluster as it would be after applying a folder.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use rbacd_policy::{Catalog, Change, Enrolment, Object, PeerAuthentication, Service, Shared};

use super::rollout::roll_out;
use crate::output;

/// The folder's security resources replace the cluster's, and its other objects are applied.
pub fn applied(cluster: &Catalog, folder: &Catalog, all_namespaces: bool) -> Result<Catalog> {
    // Deleting a namespace's last policy leaves only its other objects to tell that the folder speaks for it.
    let named: BTreeSet<_> = folder.objects().map(|object| object.key().name.namespace).collect();
    if !all_namespaces {
        if named.is_empty() {
            bail!("NEW names no namespace; to preview removing every policy, add --all-namespaces");
        }
        let named = output::escape(&Vec::from_iter(named.iter().map(|name| &**name)).join(", "));
        output::note(format_args!("NEW replaces the cluster's policies in: {named}\n"));
    }
    let security = cluster.objects().map(|object| object.key()).filter(|key| key.kind.is_security());
    let removed = security.filter(|key| all_namespaces || named.contains(&key.name.namespace)).map(Change::Remove);
    let objects = folder.objects().filter(|object| !matches!(object, Object::Workload(_)));
    let applied = cluster.with(removed.chain(objects.map(|object| Change::Put(as_updated(cluster, object)))));
    Ok(applied.with(roll_out(cluster, &applied, folder).into_iter().map(|it| Change::Put(Object::Workload(it)))))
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
            Object::ServiceEntry(Shared::new(aged))
        }
        (Some(Object::Namespace(old)), Object::Namespace(new)) => {
            Object::Namespace(Shared::new(Enrolment { is_live: old.is_live, ..(*new).clone() }))
        }
        (_, object) => object,
    }
}
