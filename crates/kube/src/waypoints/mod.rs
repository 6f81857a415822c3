//! Makes the ServiceAccount, the Deployment and the Service of each waypoint from its Gateway, and writes its status.
//!
//! The Gateway owns them, so Kubernetes deletes them with it. An object of that name which it does not own is left alone.

mod objects;
mod status;

use std::{fmt::Debug, sync::Arc, time::Duration};

use futures::StreamExt;
use k8s_openapi::{
    NamespaceResourceScope,
    api::{
        apps::v1::Deployment,
        core::v1::{Service, ServiceAccount},
    },
};
use kube::{
    Api, Resource, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams},
    runtime::{
        controller::{self, Action, Controller},
        watcher,
    },
};
pub(crate) use objects::is_waypoint_pod;
use objects::{MANAGED_BY, Objects};
use rbacd_policy::{
    Name, Object, Waypoint, read_document,
    well_known::{GATEWAY_NAME, REVISION, WAYPOINT_CLASS},
};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use status::Outcome;

use crate::cluster::{Cluster, Error, ROUTINE, within};

const CONCURRENT_GATEWAYS: u16 = 4;
/// For what no watch of ours would tell has changed: a failure, or an object that is in the way.
const RETRY: Duration = Duration::from_secs(10);
/// Istio's controller puts it on what it makes.
const ISTIO_MANAGED: &str = "gateway.istio.io/managed";

/// The spec of a waypoint's Pod, from the annotations of its Gateway.
pub type PodSpecs = Box<dyn Fn(&Value) -> anyhow::Result<Value> + Send + Sync>;

pub struct Waypoints {
    pub cluster: Cluster,
    /// A Gateway that is labelled for another is not ours.
    pub revision: String,
    pub pod_specs: PodSpecs,
}

#[derive(Debug, thiserror::Error)]
enum Fault {
    #[error("{0} {1} exists, and does not belong to this Gateway; rename one of them")]
    InTheWay(String, Name),
    #[error("cannot write its {0}: {1}")]
    Write(String, Error),
    #[error("{0:#}")]
    Annotation(anyhow::Error),
}

impl Waypoints {
    /// For the leader. It never returns.
    pub async fn keep(self: Arc<Self>) {
        let gateways = Api::<DynamicObject>::all_with(self.cluster.client.clone(), &gateway_resource());
        let ours = || watcher::Config::default().labels(&format!("{}={},{GATEWAY_NAME}", MANAGED_BY.0, MANAGED_BY.1));
        let reconcile = |gateway: Arc<DynamicObject>, this: Arc<Self>| async move { this.reconcile(&gateway).await };
        let retry = |gateway: Arc<DynamicObject>, error: &Error, _: Arc<Self>| {
            tracing::warn!("cannot keep the waypoint {}: {error}", name_of(&gateway));
            Action::requeue(RETRY)
        };
        Controller::new_with(gateways, watcher::Config::default(), gateway_resource())
            .with_config(controller::Config::default().concurrency(CONCURRENT_GATEWAYS))
            .owns(self.cluster.all::<ServiceAccount>(), ours())
            .owns(self.cluster.all::<Deployment>(), ours())
            .owns(self.cluster.all::<Service>(), ours())
            .run(reconcile, retry, self.clone())
            .for_each(async |outcome| match outcome {
                // The source says so if the Gateway API is not installed.
                Err(controller::Error::QueueError(watcher::Error::InitialListFailed(kube::Error::Api(it))))
                    if it.code == 404 => {}
                Err(controller::Error::QueueError(error)) => tracing::warn!("cannot watch waypoints: {error}"),
                _ => {}
            })
            .await;
    }

    async fn reconcile(&self, gateway: &DynamicObject) -> Result<Action, Error> {
        let Some(waypoint) = self.claim(gateway) else { return Ok(Action::await_change()) };
        let name = name_of(gateway);
        let deployments = self.cluster.namespaced::<Deployment>(&name.namespace);
        let deployment = within(ROUTINE, deployments.get_opt(&name.name)).await?;
        if deployment.is_some_and(|it| it.labels().contains_key(ISTIO_MANAGED)) {
            tracing::debug!("the waypoint {name} is Istio's until its Deployment is deleted");
            return Ok(Action::requeue(6 * RETRY));
        }
        let outcome = match waypoint.has_hbone {
            true => self.deploy(gateway, &waypoint).await.unwrap_or_else(|fault| Outcome::Failed(fault.to_string())),
            false => Outcome::NoListener,
        };
        let status = status::of(gateway, &outcome);
        if gateway.data["status"] != status {
            let api = Api::<DynamicObject>::namespaced_with(
                self.cluster.client.clone(),
                &name.namespace,
                &gateway_resource(),
            );
            let patch = json!({ "metadata": { "resourceVersion": gateway.resource_version() }, "status": status });
            match within(ROUTINE, api.patch_status(&name.name, &PatchParams::default(), &Patch::Merge(patch))).await {
                // After a conflict, the watch brings the newer version.
                Ok(_) | Err(Error::Status { code: 404 | 409, .. }) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(if matches!(outcome, Outcome::Failed(_)) { Action::requeue(RETRY) } else { Action::await_change() })
    }

    /// `None` for a Gateway that is not ours to deploy.
    fn claim(&self, gateway: &DynamicObject) -> Option<Waypoint> {
        let is_ours = gateway.labels().get(REVISION).is_none_or(|revision| *revision == self.revision);
        if !is_ours || gateway.metadata.deletion_timestamp.is_some() {
            return None;
        }
        let (resource, mut document) = (gateway_resource(), json!(gateway));
        (document["apiVersion"], document["kind"]) = (resource.api_version.into(), resource.kind.into());
        match read_document(&document.into(), None).objects.pop()? {
            (Object::Gateway(read), _) if read.class == WAYPOINT_CLASS => read.waypoint.clone(),
            _ => None,
        }
    }

    async fn deploy(&self, gateway: &DynamicObject, waypoint: &Waypoint) -> Result<Outcome, Fault> {
        let pod = (self.pod_specs)(&json!(gateway.annotations())).map_err(Fault::Annotation)?;
        let name = name_of(gateway);
        let objects = Objects { name: &name, waypoint };
        // An account that the Gateway names, or that is there already, is its owner's to keep.
        if waypoint.service_account == *name.name {
            match self.apply::<ServiceAccount>(&objects, objects.account()).await {
                Ok(_) | Err(Fault::InTheWay(..)) => {}
                Err(fault) => return Err(fault),
            }
        }
        let service: Service = self.apply(&objects, objects.service()).await?;
        let deployment: Deployment = self.apply(&objects, objects.deployment(pod)).await?;
        Ok(Outcome::Deployed {
            addresses: service.spec.and_then(|spec| spec.cluster_ips).unwrap_or_default(),
            is_ready: deployment.status.and_then(|status| status.ready_replicas).is_some_and(|count| count > 0),
        })
    }

    async fn apply<K>(&self, objects: &Objects<'_>, object: Value) -> Result<K, Fault>
    where
        K: Resource<DynamicType = (), Scope = NamespaceResourceScope> + Clone + Debug + DeserializeOwned,
    {
        let (name, kind) = (objects.name, || K::kind(&()).into_owned());
        let api = self.cluster.namespaced::<K>(&name.namespace);
        let failed = |error| Fault::Write(kind(), error);
        let params = match within(ROUTINE, api.get_opt(&name.name)).await.map_err(failed)? {
            None => PatchParams::apply(MANAGED_BY.1),
            Some(it) if it.owner_references().iter().any(|owner| owner.uid == objects.waypoint.uid) => {
                PatchParams::apply(MANAGED_BY.1).force()
            }
            Some(_) => return Err(Fault::InTheWay(kind(), name.clone())),
        };
        within(ROUTINE, api.patch(&name.name, &params, &Patch::Apply(object))).await.map_err(failed)
    }
}

fn gateway_resource() -> ApiResource {
    ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk("gateway.networking.k8s.io", "v1", "Gateway"), "gateways")
}

fn name_of(gateway: &DynamicObject) -> Name {
    Name::new(&gateway.namespace().unwrap_or_default(), &gateway.name_any())
}
