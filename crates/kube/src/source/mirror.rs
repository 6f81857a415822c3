//! What has been seen of the cluster: names and versions, faults, and the changes that the sink has yet to get.

use std::{
    collections::{BTreeMap, HashMap},
    mem::{replace, take},
};

use rbacd_policy::{Change, Diagnostic, Key, Name};
use rbacd_sources::{SourceHealth, SourceKind, SourceState, log_new};

use super::{
    api::{Event, Fault, Inventory, List},
    item::{Item, Version},
    resource::{Content, Resource, missing_mesh_config},
};

pub(super) enum Update {
    /// From the reflector of the resource with this index.
    Resource(usize, Box<Delta>),
    Probe(Result<(), Fault>),
}

pub(super) enum Delta {
    Listed(List<Item>),
    Event(Event),
    NotInstalled,
    Failed(Fault),
}

struct Collection {
    resource: Resource,
    /// Everything up to this version has been seen. `None` before the first list.
    position: Option<Version>,
    versions: HashMap<Name, Version>,
    diagnostics: BTreeMap<Name, Vec<Diagnostic>>,
    /// By name, so that a long wait for the first load piles nothing up.
    unsent: BTreeMap<Name, Change>,
    fault: Option<Fault>,
    not_installed: Option<Diagnostic>,
}

impl Collection {
    fn apply(&mut self, delta: Delta) {
        match delta {
            Delta::Listed(list) => {
                self.not_installed = None;
                self.relist(list.items, list.version);
            }
            Delta::NotInstalled => {
                let warning = (!self.resource.is_advisory()).then(|| self.resource.missing_warning());
                log_new(self.not_installed.as_slice(), warning.as_slice());
                self.not_installed = warning;
                self.relist(Vec::new(), 0);
            }
            Delta::Event(event) => {
                self.position = Some(event.version());
                match event {
                    Event::Put(item) => self.put(*item),
                    Event::Delete(name, _) => self.remove(name),
                    Event::Bookmark(_) => {}
                }
            }
            Delta::Failed(fault) => self.fault = Some(fault),
        }
    }

    fn relist(&mut self, items: Vec<Item>, version: Version) {
        let mut gone = take(&mut self.versions);
        if let Content::MeshConfig(name) = &self.resource.content
            && self.resource.is_required
        {
            gone.insert(name.clone(), version);
        }
        for item in items {
            gone.remove(&item.name);
            self.put(item);
        }
        gone.into_keys().for_each(|name| self.remove(name));
        (self.position, self.fault) = (Some(version), None);
    }

    fn put(&mut self, Item { name, version, change, diagnostics, .. }: Item) {
        log_new(&self.diagnostics.remove(&name).unwrap_or_default(), &diagnostics);
        if !diagnostics.is_empty() {
            self.diagnostics.insert(name.clone(), diagnostics);
        }
        self.unsent.extend(change.map(|change| (name.clone(), change)));
        self.versions.insert(name, version);
    }

    fn remove(&mut self, name: Name) {
        self.versions.remove(&name);
        match self.resource.content {
            Content::Objects(kind) => {
                self.diagnostics.remove(&name);
                self.unsent.insert(name.clone(), Change::Remove(Key { kind, name }));
            }
            Content::MeshConfig(_) => _ = self.diagnostics.insert(name.clone(), vec![missing_mesh_config(&name)]),
        }
    }

    /// Other objects with errors fail closed, but no mesh configuration is the safe one.
    fn mesh_error(&self) -> Option<&Diagnostic> {
        let Content::MeshConfig(name) = &self.resource.content else { return None };
        self.diagnostics.get(name)?.iter().find(|found| found.is_error())
    }
}

pub(super) struct Mirror {
    collections: Vec<Collection>,
    probe: Result<(), Fault>,
    loaded: bool,
    /// The versions are ahead of what the sink has had.
    delivering: bool,
    health: SourceHealth,
}

impl Mirror {
    pub fn new(resources: &[Resource]) -> Self {
        let collection = |resource: &Resource| Collection {
            resource: resource.clone(),
            position: None,
            versions: HashMap::new(),
            diagnostics: BTreeMap::new(),
            unsent: BTreeMap::new(),
            fault: None,
            not_installed: None,
        };
        let collections = resources.iter().map(collection).collect();
        let health = SourceHealth::loading(SourceKind::Kube);
        Self { collections, probe: Ok(()), loaded: false, delivering: false, health }
    }

    pub fn apply(&mut self, update: Update) {
        match update {
            Update::Resource(index, delta) => self.collections[index].apply(*delta),
            Update::Probe(result) => self.probe = result,
        }
    }

    /// What to call the sink with. The first is the complete load, even if that is empty.
    pub fn begin_delivery(&mut self) -> Option<Vec<Change>> {
        self.delivering = true;
        let is_complete = |collection: &Collection| {
            collection.position.is_some() && collection.fault.is_none() && collection.mesh_error().is_none()
        };
        if !self.loaded {
            for collection in &mut self.collections {
                collection.unsent.retain(|_, change| !matches!(change, Change::Remove(_)));
            }
            if !self.collections.iter().all(is_complete) {
                return None;
            }
        }
        let unsent = self.collections.iter_mut().flat_map(|collection| take(&mut collection.unsent).into_values());
        let changes: Vec<_> = unsent.collect();
        (!replace(&mut self.loaded, true) || !changes.is_empty()).then_some(changes)
    }

    pub fn end_delivery(&mut self) {
        self.delivering = false;
        let mut invalid = Vec::new();
        for collection in &self.collections {
            let Some(fault) = self.probe.as_ref().err().or(collection.fault.as_ref()) else { continue };
            let message = fault.describe(&collection.resource);
            match fault {
                Fault::NotServed | Fault::Outdated | Fault::Forbidden { .. } => invalid.push(message),
                Fault::Expired | Fault::Unreachable(_) => {
                    return self.health.set_state(SourceState::Unreachable, Some(message));
                }
            }
        }
        invalid.extend(self.collections.iter().find_map(Collection::mesh_error).map(Diagnostic::to_string));
        if !invalid.is_empty() {
            return self.health.set_state(SourceState::Invalid, Some(invalid.join(". ")));
        }
        self.health.set_state(if self.loaded { SourceState::Healthy } else { SourceState::Loading }, None);
    }

    pub fn health(&self) -> SourceHealth {
        let mut health = self.health.clone();
        let missing = self.collections.iter().flat_map(|collection| &collection.not_installed);
        let found = self.collections.iter().flat_map(|collection| collection.diagnostics.values().flatten());
        health.set_diagnostics(missing.chain(found));
        health
    }

    pub fn is_loaded(&self) -> bool {
        self.loaded
    }

    /// Whether every watch is running, and the health says so.
    pub fn is_following(&self) -> bool {
        !self.delivering && self.probe.is_ok() && self.collections.iter().all(|collection| collection.fault.is_none())
    }

    /// Whether the sink has had every write to one resource up to `version`.
    pub fn has_seen(&self, index: usize, version: Version) -> bool {
        !self.delivering && self.collections[index].position >= Some(version)
    }

    /// Whether every write and deletion that led to `inventory` has been seen.
    ///
    /// A quiet watch never reaches the list's own version, which counts the writes to all resources.
    pub fn has_passed(&self, index: usize, namespace: Option<&str>, inventory: &Inventory) -> bool {
        let collection = &self.collections[index];
        let awaits_deletion = |(name, version): (&Name, &Version)| {
            namespace.is_none_or(|namespace| *name.namespace == *namespace)
                && *version <= inventory.version
                && !inventory.names.contains(name)
        };
        self.has_seen(index, inventory.newest) && !collection.versions.iter().any(awaits_deletion)
    }
}
