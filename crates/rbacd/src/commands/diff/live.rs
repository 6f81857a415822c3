//! The cluster as it would be after applying a folder.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use rbacd_policy::{Catalog, Change, Key, Object, PeerAuthentication, Shared};

use crate::output;

/// The folder's security resources replace the cluster's, and its Services are added. The workloads stay.
pub fn applied(cluster: &Catalog, folder: &Catalog, all_namespaces: bool) -> Result<Catalog> {
    let named: BTreeSet<&str> = folder.security_resources().map(|(_, meta)| &*meta.name.namespace).collect();
    if !all_namespaces {
        if named.is_empty() {
            bail!("NEW has no security resource; to preview removing every policy, add --all-namespaces");
        }
        let named = output::escape(&Vec::from_iter(named.iter().copied()).join(", "));
        output::note(format_args!("NEW replaces the cluster's policies in: {named}\n"));
    }
    let mut applied = cluster.clone();
    for (kind, meta) in cluster.security_resources() {
        if all_namespaces || named.contains(&*meta.name.namespace) {
            applied.apply(Change::Remove(Key { kind, name: meta.name.clone() }));
        }
    }
    // Applying keeps a resource's age, and the oldest PeerAuthentication is the one that counts.
    let aged = |new: &Shared<PeerAuthentication>| {
        let mut aged = (**new).clone();
        aged.meta.created =
            cluster.peer_authentications().find(|old| old.meta.name == new.meta.name).and_then(|old| old.meta.created);
        Object::PeerAuthentication(Shared::new(aged))
    };
    let objects = (folder.policies().cloned().map(Object::AuthorizationPolicy))
        .chain(folder.peer_authentications().map(aged))
        .chain(folder.request_authentications().cloned().map(Object::RequestAuthentication))
        .chain(folder.service_entries().cloned().map(Object::ServiceEntry))
        .chain(folder.namespaces().flat_map(|namespace| folder.services_in(namespace)).cloned().map(Object::Service));
    for object in objects {
        applied.apply(Change::Put(object));
    }
    Ok(applied)
}
