use std::sync::{Arc, atomic::AtomicU64};

use parking_lot::RwLock;
use rbacd_index::Target;
use rbacd_policy::Excess;
use rbacd_status::PolicyRevision;

use crate::{
    directory::{Directory, Serial},
    mesh::{Mesh, Wards},
};

/// All that one ztunnel should hold.
#[derive(Clone)]
pub(crate) struct NodeTarget {
    pub node: Arc<str>,
    pub wards: Arc<Wards>,
    pub directory: Arc<RwLock<Directory>>,
    /// The state of the directory that `wards` go with.
    pub serial: Serial,
    /// Where its stream tells how far it has read.
    pub place: Arc<AtomicU64>,
    no_policies: Arc<[PolicyRevision]>,
}

impl NodeTarget {
    pub fn new(node: &str, mesh: &Mesh, place: Arc<AtomicU64>) -> Self {
        let (directory, serial) = (mesh.directory.clone(), mesh.directory.read().last());
        Self { node: node.into(), wards: mesh.wards_on(node), directory, serial, place, no_policies: Arc::default() }
    }
}

/// Nothing guards ztunnel's own Pod. Each ward has a target of its own.
impl Target for NodeTarget {
    fn policies(&self) -> &Arc<[PolicyRevision]> {
        &self.no_policies
    }

    fn excess(&self) -> Option<&Excess> {
        None
    }

    fn caveat(&self) -> Option<String> {
        None
    }

    fn is_heavy(&self) -> bool {
        false
    }
}
