//! The fleet as one view shows it.

use std::collections::BTreeSet;

use maud::{Markup, html};
use rbacd_policy::{Catalog, Key, Name, Workload};
use rbacd_status::{Coverage, ProxyStatus, Tallies, Tally};

use super::address::{Address, Param};
use crate::view::Overview;

/// What a view is about.
#[derive(Hash)]
pub enum Subject {
    Mesh,
    Workload(Name),
    /// The resources of any kind that have this name.
    Policy(Name),
}

impl Subject {
    pub fn of(address: &Address) -> Self {
        let policy = || address.name(Param::Policy).map(Self::Policy);
        address.name(Param::Workload).map(Self::Workload).or_else(policy).unwrap_or(Self::Mesh)
    }
}

pub struct Scene {
    pub address: Address,
    pub subject: Subject,
    pub overview: Overview,
    pub coverage: Coverage,
    pub namespace: Option<String>,
    pub search: String,
    /// How many rows a list may show.
    pub rows: usize,
    tallies: Tallies,
    /// Of all namespaces, in the view of the root namespace alone.
    mesh_wide: Option<Tallies>,
}

impl Scene {
    pub fn new(address: Address, overview: Overview, rows: usize) -> Self {
        let (subject, root) = (Subject::of(&address), &overview.catalog.mesh().root_namespace);
        let (namespace, search) = match &subject {
            Subject::Mesh => (address.get(Param::Namespace).map(str::to_owned), address.search()),
            Subject::Workload(name) => (Some(name.namespace.to_string()), String::new()),
            Subject::Policy(name) => (Some(name.namespace.to_string()).filter(|own| own != root), String::new()),
        };
        let (tallies, coverage) = overview.tallies_and_coverage(namespace.as_deref());
        let mesh_wide = (namespace.as_ref() == Some(root)).then(|| overview.tallies_and_coverage(None).0);
        Self { address, subject, overview, coverage, namespace, search, rows, tallies, mesh_wide }
    }

    pub fn catalog(&self) -> &Catalog {
        &self.overview.catalog
    }

    pub fn root(&self) -> &str {
        &self.catalog().mesh().root_namespace
    }

    pub fn tally(&self, policy: &Key) -> Option<&Tally> {
        self.mesh_wide.as_ref().unwrap_or(&self.tallies).get(policy)
    }

    pub fn shows_namespace(&self, namespace: &str) -> bool {
        self.namespace.as_ref().is_none_or(|wanted| wanted == namespace)
    }

    pub fn is_sought(&self, text: &impl ToString) -> bool {
        self.search.is_empty() || text.to_string().to_lowercase().contains(&self.search)
    }

    pub fn owner_of(&self, workload: &Name) -> Name {
        self.catalog().workload(workload).map_or_else(|| workload.clone(), |known| known.owner_name())
    }

    pub fn proxies_of(&self, workload: &Name) -> &[ProxyStatus] {
        // They are sorted by workload.
        let all = &self.overview.proxies.answer;
        let rest = &all[all.partition_point(|proxy| proxy.workload.as_ref() < Some(workload))..];
        &rest[..rest.partition_point(|proxy| proxy.workload.as_ref() == Some(workload))]
    }

    /// Whether a workload, which may be gone, belongs to the view. That of a policy has all that it could reach.
    pub fn shows_workload(&self, name: &Name) -> bool {
        self.shows_namespace(&name.namespace)
            && match &self.subject {
                Subject::Workload(subject) => name == subject || self.owner_of(name) == *subject,
                _ => self.is_sought(name),
            }
    }

    pub fn workloads(&self) -> impl Iterator<Item = &Workload> {
        self.catalog().workloads().map(|it| &**it).filter(|it| self.shows_workload(&it.name))
    }

    /// The security resources that select any of the view's workloads.
    pub fn selecting(&self) -> BTreeSet<Key> {
        let (workloads, mut keys) = (Vec::from_iter(self.workloads()), BTreeSet::new());
        for alike in workloads.chunk_by(|a, b| a.is_selected_like(b)) {
            let profile = self.catalog().profile(alike[0]);
            keys.extend(profile.resources().map(|(kind, meta)| Key { kind, name: meta.name.clone() }));
        }
        keys
    }

    pub fn note_on_hidden(&self) -> Markup {
        html! { @if self.catalog().hides(self.root()) { p.note { "Mesh-wide policies that you may not read are left out." } } }
    }

    /// For a list with nothing in it.
    pub fn none(&self, things: &str) -> String {
        match self.address.get(Param::Search) {
            Some(search) if !self.search.is_empty() => format!("No {things} fit “{search}”."),
            _ => format!("No {things}."),
        }
    }
}
