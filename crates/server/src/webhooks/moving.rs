//! What must hold before a Pod of Istio's mesh gets rbacd's sidecar.

use std::sync::Arc;

use rbacd_identity::Distrust;
use rbacd_index::SharedIndex;
use rbacd_policy::{Code, Key, Labels, Name, Object, Workload};
use tokio::sync::watch;

pub struct Move {
    pub distrust: watch::Receiver<Option<Distrust>>,
    pub istio_revision: String,
    pub index: Arc<SharedIndex>,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Obstacle {
    #[error("{0}. Calls between the two would fail, so rbacd injects no Pod; its log and `rbacd check` say more")]
    Distrust(Distrust),
    #[error(
        "{0} is labelled for Istio's revision, so rbacd's sidecar would not enforce it. Remove its label istio.io/rev, \
         or annotate it rbacd.io/ignore={code}",
        code = Code::OtherRevision
    )]
    Pinned(Key),
}

impl Move {
    pub(super) fn obstacle(&self, namespace: &str, labels: Labels) -> Option<Obstacle> {
        if let Some(distrust) = *self.distrust.borrow() {
            return Some(Obstacle::Distrust(distrust));
        }
        let (index, pod) = (self.index.read(), Workload::described(Name::new(namespace, ""), labels));
        let catalog = index.catalog();
        let is_lost = |object: &&Object| {
            let Some((meta, attachment)) = object.meta().zip(object.attachment()) else { return false };
            let own = &*meta.name.namespace;
            (own == namespace || own == catalog.mesh().root_namespace)
                && meta.is_seen_by(&self.istio_revision)
                && !meta.ignores(Code::OtherRevision)
                && attachment.selects(own, &pod)
        };
        catalog.of_other_revisions().find(is_lost).map(|object| Obstacle::Pinned(object.key()))
    }
}
