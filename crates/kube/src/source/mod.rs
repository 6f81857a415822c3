//! Objects in a Kubernetes API.
//!
//! ```text
//! api ─ reflector (one for each resource) ─ mirror ─ sink
//!                                             └ catch_up
//! ```

mod api;
mod catch_up;
mod claims;
mod heads;
mod item;
mod mirror;
mod reflector;
mod resource;
mod statuses;
#[cfg(test)]
mod tests;
mod watch;

use std::path::PathBuf;

pub use claims::Search;
use futures::future::join_all;
use rbacd_policy::{Change, Name};
use rbacd_sources::{Loaded, read_files};
pub use statuses::{Statuses, StoredStatus, WriteFault};
pub use watch::ClusterWatch;

use self::{
    api::{Api, Fault},
    resource::{Content, Resource, missing_mesh_config},
};
use crate::Cluster;

#[derive(Clone, Debug)]
pub struct KubeOptions {
    /// A file to take the mesh configuration from, in place of the ConfigMap.
    pub mesh_config: Option<PathBuf>,
    /// The ConfigMap with the mesh configuration under the key `mesh`, which must exist. `None` stands for
    /// `istio-system/istio`, or for the defaults in a cluster that has none.
    pub mesh_config_map: Option<Name>,
    /// rbacd serves ztunnels and waypoints, so what they enforce depends on Namespaces and Gateways.
    pub ambient: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("{}", self.describe())]
pub struct ReadError {
    resource: Resource,
    fault: Fault,
    /// `None` is all.
    namespace: Option<String>,
}

impl ReadError {
    pub fn is_forbidden(&self) -> bool {
        matches!(self.fault, Fault::Forbidden { .. })
    }

    fn describe(&self) -> String {
        let place = self.namespace.as_deref().unwrap_or("every namespace");
        match self.fault {
            Fault::Forbidden { verb } => format!("your account may not {verb} {} in {place}", self.resource),
            _ => self.fault.describe(&self.resource),
        }
    }
}

/// Reads the cluster once. Faults in what it holds are diagnostics; a failure to read it is an error.
pub async fn read_cluster(cluster: &Cluster, options: &KubeOptions) -> Result<Loaded, ReadError> {
    let api = Api::new(cluster);
    let mut loaded = read_files(&[], options.mesh_config.as_deref());
    let mut resources = Resource::all(options);
    resources.retain(|resource| !resource.is_endpoint_slices());
    let lists = join_all(resources.iter().map(|resource| api.list(resource))).await;
    for (resource, list) in resources.iter().zip(lists) {
        let items = match list {
            Ok(list) => list.items,
            // No warning: most clusters that lack such a CRD have no use for it.
            Err(fault) if fault.is_absence_of(resource) => continue,
            Err(fault) => return Err(ReadError { resource: resource.clone(), fault, namespace: None }),
        };
        if let Content::MeshConfig(name) = &resource.content
            && resource.is_required
            && items.is_empty()
        {
            loaded.diagnostics.push(missing_mesh_config(name));
        }
        for item in items {
            loaded.changes.extend(item.change);
            loaded.diagnostics.extend(item.diagnostics);
        }
    }
    Ok(loaded)
}

pub async fn read_pods(cluster: &Cluster, namespace: &str) -> Result<Vec<Change>, ReadError> {
    let resource = Resource::pods();
    match Api::new(cluster).list_in(&resource, namespace).await {
        Ok(list) => Ok(list.items.into_iter().filter_map(|item| item.change).collect()),
        Err(fault) => Err(ReadError { resource, fault, namespace: Some(namespace.to_owned()) }),
    }
}
