//! The Pods that would move, and the mesh around them.

use std::collections::BTreeSet;

use rbacd_policy::{
    Catalog, Enforcer, Labels, Name, Workload, WorkloadKind,
    well_known::{DEFAULT_REVISION, REVISION},
};
use serde_json::Value;

use crate::manifest::{Manifest, items, texts};

const STAND_IN: &str = "*";

pub struct Scene<'a> {
    pub(crate) namespace: &'a str,
    /// Its revision is the one that the namespace moves to.
    pub(crate) catalog: &'a Catalog,
    pub(crate) manifests: &'a [Manifest],
    mesh: &'a Value,
    pub(crate) moving: Vec<Workload>,
    /// Those that it moves from.
    pub(crate) revisions: BTreeSet<String>,
}

/// The revisions that have injected the Pods of a namespace, other than the catalog's own.
pub fn istio_revisions(catalog: &Catalog, namespace: &str) -> BTreeSet<String> {
    let injected =
        catalog.workloads_in(namespace).filter(|pod| pod.marks.sidecar.is_some() && would_move(catalog, pod));
    injected.map(|pod| catalog.revision_of(pod).unwrap_or_else(|| DEFAULT_REVISION.to_owned())).collect()
}

fn would_move(catalog: &Catalog, pod: &Workload) -> bool {
    let marks = &pod.marks;
    let stays = marks.opts_out || marks.host_network || marks.has_finished || pod.kind == WorkloadKind::Entry;
    match catalog.enforcer(pod) {
        _ if stays || catalog.is_istio_gateway(pod) => false,
        Enforcer::Rbacd => marks.sidecar.is_none(),
        Enforcer::Ztunnel => false,
        Enforcer::Istio | Enforcer::None(_) => true,
    }
}

impl<'a> Scene<'a> {
    /// `mesh` is Istio's MeshConfig, whole.
    pub fn new(namespace: &'a str, catalog: &'a Catalog, manifests: &'a [Manifest], mesh: &'a Value) -> Self {
        let workloads = || catalog.workloads_in(namespace).map(|pod| &**pod);
        let mut moving = Vec::from_iter(workloads().filter(|pod| would_move(catalog, pod)).cloned());
        if workloads().next().is_none() {
            moving.push(Workload::described(Name::new(namespace, STAND_IN), Labels::new()));
        }
        let mut revisions = istio_revisions(catalog, namespace);
        if revisions.is_empty() {
            // Manifests may already carry the label of the move.
            let asked = moving.iter().map(|pod| catalog.revision_of(pod).filter(|it| it != catalog.revision()));
            revisions = asked.map(|revision| revision.unwrap_or_else(|| DEFAULT_REVISION.to_owned())).collect();
        }
        Self { namespace, catalog, manifests, mesh, moving, revisions }
    }

    /// It stands for any Pod, in a namespace of which none is known.
    pub(crate) fn is_stand_in(&self, pod: &Workload) -> bool {
        *pod.name.name == *STAND_IN
    }

    pub(crate) fn selects(&self, selector: &Labels, pod: &Workload) -> bool {
        self.is_stand_in(pod) || pod.has_labels(selector)
    }

    /// Only an injection names a revision for sure. A label may name a tag, which stands for any revision.
    pub(crate) fn knows_revisions(&self) -> bool {
        self.moving.iter().any(|pod| pod.marks.sidecar.is_some())
    }

    pub(crate) fn root_namespace(&self) -> &str {
        &self.catalog.mesh().root_namespace
    }

    pub(crate) fn is_own_or_root(&self, name: &Name) -> bool {
        [self.namespace, self.root_namespace()].contains(&&*name.namespace)
    }

    /// The resources that the Pods' istiod may read.
    pub(crate) fn istios(&self) -> impl Iterator<Item = &'a Manifest> {
        let knows_revisions = self.knows_revisions();
        let may_be_read = move |revision: &str| !knows_revisions || self.revisions.contains(revision);
        let manifests = self.manifests.iter().filter(|it| it.is_istios() && !it.reports_to_rbacd());
        manifests.filter(move |it| it.label(REVISION).is_none_or(may_be_read))
    }

    /// Istio reads a key of the MeshConfig in either spelling.
    pub(crate) fn mesh_setting(&self, key: &str) -> &Value {
        let mut settings = self.mesh.as_object().into_iter().flatten();
        let found = settings.find(|(written, _)| written.replace('_', "").eq_ignore_ascii_case(key));
        found.map_or(&Value::Null, |(_, value)| value)
    }

    /// `default` is the setting of the mesh that stands in for a missing `exportTo`.
    pub(crate) fn is_exported(&self, manifest: &Manifest, default: &str) -> bool {
        let own = &manifest.spec()["exportTo"];
        let list = if items(own).is_empty() { self.mesh_setting(default) } else { own };
        let is_own = *manifest.name.namespace == *self.namespace;
        items(list).is_empty() || texts(list).any(|to| to == "*" || to == self.namespace || (to == "." && is_own))
    }
}
