//! The client's side of delta ADS, without a socket. It outlives a stream, as Envoy's does.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use envoy_types::pb::envoy::service::discovery::v3::DeltaDiscoveryRequest;

use super::contents::{Contents, Kind};

type Key = (Kind, String);

#[derive(Default)]
pub struct Holdings {
    held: BTreeMap<Key, (String, Arc<Contents>)>,
    /// What the held clusters and listeners refer to.
    subscribed: BTreeSet<Key>,
    wants_listeners: bool,
}

impl Holdings {
    /// The first requests of a stream.
    pub fn greetings(&self) -> impl Iterator<Item = DeltaDiscoveryRequest> {
        Kind::ALL.into_iter().filter_map(|kind| {
            let resource_names_subscribe = names(kind, self.subscribed.iter());
            let is_wanted = match kind {
                Kind::Cluster => true,
                Kind::Listener => self.wants_listeners,
                Kind::Filter | Kind::Secret => !resource_names_subscribe.is_empty(),
            };
            let held = self.held.iter().filter(|(key, _)| key.0 == kind);
            let initial_resource_versions = held.map(|(key, (version, _))| (key.1.clone(), version.clone())).collect();
            is_wanted.then(|| DeltaDiscoveryRequest {
                resource_names_subscribe,
                initial_resource_versions,
                ..request(kind)
            })
        })
    }

    pub fn insert(&mut self, key: Key, version: String, contents: Arc<Contents>) {
        if key.0.is_wildcard() || self.subscribed.contains(&key) {
            self.held.insert(key, (version, contents));
        }
    }

    pub fn remove(&mut self, key: &Key) {
        self.held.remove(key);
    }

    /// The requests that follow a response, once its resources are in.
    pub fn acknowledge(&mut self, kind: Kind, response_nonce: String) -> Vec<DeltaDiscoveryRequest> {
        let mut requests = if kind.is_wildcard() { self.follow_references() } else { Vec::new() };
        requests.push(DeltaDiscoveryRequest { response_nonce, ..request(kind) });
        if !std::mem::replace(&mut self.wants_listeners, true) {
            requests.push(request(Kind::Listener));
        }
        requests
    }

    pub fn is_complete(&self) -> bool {
        self.held.keys().any(|key| key.0 == Kind::Listener)
            && self.subscribed.iter().all(|key| self.held.contains_key(key))
    }

    fn follow_references(&mut self) -> Vec<DeltaDiscoveryRequest> {
        let wanted: BTreeSet<Key> =
            self.held.values().flat_map(|(_, contents)| &contents.references).cloned().collect();
        let change = |kind| DeltaDiscoveryRequest {
            resource_names_subscribe: names(kind, wanted.difference(&self.subscribed)),
            resource_names_unsubscribe: names(kind, self.subscribed.difference(&wanted)),
            ..request(kind)
        };
        let mut changes = vec![change(Kind::Filter), change(Kind::Secret)];
        changes.retain(|change| change.resource_names_subscribe.len() + change.resource_names_unsubscribe.len() > 0);
        self.held.retain(|key, _| key.0.is_wildcard() || wanted.contains(key));
        self.subscribed = wanted;
        changes
    }
}

fn request(kind: Kind) -> DeltaDiscoveryRequest {
    DeltaDiscoveryRequest { type_url: kind.type_url().to_owned(), ..Default::default() }
}

fn names<'a>(kind: Kind, keys: impl Iterator<Item = &'a Key>) -> Vec<String> {
    keys.filter(|key| key.0 == kind).map(|key| key.1.clone()).collect()
}
