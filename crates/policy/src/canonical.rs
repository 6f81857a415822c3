//! The labels by which Istio names a Pod's application and its version. Policies may select by them.

use crate::{
    Catalog, Enforcer, Key, Labels, Workload, WorkloadKind, selects,
    well_known::{CANONICAL_NAME, CANONICAL_REVISION, MESH_TLS, TLS_MODE},
};

const MAX_VALUE_CHARACTERS: usize = 63;

/// Those that injection gives a Pod with `labels`. `owner` is its Deployment or other controller, or else its own name.
pub fn canonical_labels(labels: &Labels, owner: &str) -> [(String, String); 2] {
    let first_of = |keys: [&str; 3]| keys.iter().find_map(|key| labels.get(*key)).map(String::as_str);
    let owner: String = owner.chars().take(MAX_VALUE_CHARACTERS).collect();
    let name =
        first_of([CANONICAL_NAME, "app.kubernetes.io/name", "app"]).unwrap_or(owner.trim_end_matches(['-', '.']));
    let revision = first_of([CANONICAL_REVISION, "app.kubernetes.io/version", "version"]).unwrap_or("latest");
    [(CANONICAL_NAME, name), (CANONICAL_REVISION, revision)].map(|(key, value)| (key.to_owned(), value.to_owned()))
}

/// All that injection sets on such a Pod.
pub fn injected_labels(labels: &Labels, owner: &str) -> Labels {
    let mut injected = Labels::from(canonical_labels(labels, owner));
    injected.insert(TLS_MODE.to_owned(), MESH_TLS.to_owned());
    injected
}

impl Catalog {
    /// A resource that misses the manifest `workload` only for want of a label that injection adds, and that label.
    pub fn selector_awaiting_injection(&self, workload: &Workload) -> Option<(Key, String)> {
        let is_manifest =
            !workload.is_live() && workload.kind != WorkloadKind::Entry && workload.marks.sidecar.is_none();
        let gets_sidecar = || matches!(self.enforcer(workload), Enforcer::Rbacd | Enforcer::Istio);
        if !is_manifest || self.has_stream(&workload.name) || !gets_sidecar() {
            return None;
        }
        let mut injected = injected_labels(&workload.labels, &workload.name.name);
        injected.extend(workload.labels.clone());
        let in_reach = [&*workload.name.namespace, &self.mesh().root_namespace].map(|name| self.namespace(name));
        in_reach.into_iter().flatten().flat_map(|space| space.security_objects()).find_map(|object| {
            let selector = &object.attachment()?.selector;
            let (key, value) = selector.iter().find(|(key, _)| !workload.labels.contains_key(*key))?;
            selects(selector, &injected).then(|| (object.key(), format!("{key}={value}")))
        })
    }
}
