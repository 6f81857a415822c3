//! The steps of a rollback as requests to Kubernetes, under the caller's own credentials.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use kube::{
    Api, Client, ResourceExt,
    api::{ApiResource, DeleteParams, DynamicObject, GroupVersionKind, PostParams, Preconditions},
};
use rbacd_history::{Resource, Step};
use rbacd_policy::DRY_RUN;
use serde_json::json;
use tokio::time::timeout;

use crate::output::kube_error;

const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";
/// Half of what Kubernetes allows for all of an object's annotations.
const MAX_LAST_APPLIED_BYTES: usize = 128 * 1024;
/// A write loses to each update of the object's status that comes between reading and writing it.
const ATTEMPTS: usize = 5;
const STEP_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Writer {
    client: Client,
    namespace: String,
}

impl Writer {
    pub fn new(client: Client, namespace: &str) -> Self {
        Self { client, namespace: namespace.to_owned() }
    }

    /// Has the API server check the write without making it. Returns the object that the step is about.
    pub async fn rehearse(&self, step: &Step) -> Result<DynamicObject> {
        self.take(step, true).await
    }

    pub async fn write(&self, step: &Step) -> Result<()> {
        self.take(step, false).await.map(drop)
    }

    async fn take(&self, step: &Step, dry_run: bool) -> Result<DynamicObject> {
        let mut attempts = 1;
        loop {
            let outcome = timeout(STEP_TIMEOUT, self.attempt(step, dry_run)).await;
            match outcome
                .context("Kubernetes did not answer, so check whether the write was made")?
                .map_err(anyhow::Error::downcast)
            {
                Ok(object) => return Ok(object),
                Err(Ok(kube::Error::Api(status))) if status.reason == "Conflict" && attempts < ATTEMPTS => {
                    attempts += 1
                }
                Err(Ok(error)) => return Err(kube_error(error)),
                Err(Err(error)) => return Err(error),
            }
        }
    }

    async fn attempt(&self, Step { edit, before, after }: &Step, dry_run: bool) -> Result<DynamicObject> {
        let kind = GroupVersionKind::gvk("security.istio.io", "v1", &edit.kind.to_string());
        let resource = ApiResource::from_gvk_with_plural(&kind, edit.kind.plural());
        let api: Api<DynamicObject> = Api::namespaced_with(self.client.clone(), &self.namespace, &resource);
        let live = match before {
            Some(before) => {
                let live = api.get_opt(&edit.name).await?.filter(|live| is_as(live, before));
                Some(live.context(
                    "it is no longer as rbacd saw it; try again, and check that the kubeconfig names rbacd's cluster",
                )?)
            }
            None => None,
        };
        let params = PostParams { dry_run, field_manager: Some("rbacd-rollback".to_owned()) };
        let (stored, after) = match (live, after) {
            (Some(live), Some(after)) => (api.replace(&edit.name, &params, &updated(live, after)?).await?, after),
            (None, Some(after)) => (api.create(&params, &self.created(after, resource.api_version)?).await?, after),
            (Some(live), None) => {
                ensure!(
                    live.finalizers().is_empty(),
                    "it has finalizers, so it would stay in force for an unknown time"
                );
                let preconditions = Some(Preconditions { resource_version: live.resource_version(), uid: live.uid() });
                api.delete(&edit.name, &DeleteParams { dry_run, preconditions, ..DeleteParams::default() }).await?;
                return Ok(live);
            }
            (None, None) => bail!("rbacd's plan says nothing about it"),
        };
        ensure!(is_as(&stored, after), "the API server or an admission webhook alters its spec");
        Ok(stored)
    }

    fn created(&self, resource: &Resource, api_version: String) -> Result<DynamicObject> {
        let mut manifest = resource.manifest(&self.namespace);
        let applied = manifest.to_string();
        manifest["apiVersion"] = api_version.into();
        let mut object = serde_json::from_value(manifest)?;
        set_last_applied(&mut object, applied);
        Ok(object)
    }
}

fn is_as(object: &DynamicObject, resource: &Resource) -> bool {
    object.data["spec"] == resource.spec() && object.annotations().get(DRY_RUN) == resource.annotations.get(DRY_RUN)
}

/// Labels and other annotations stay as they are.
fn updated(mut live: DynamicObject, resource: &Resource) -> Result<DynamicObject> {
    let applied = live.annotations_mut().remove(LAST_APPLIED);
    if let Some(mut applied) = applied.and_then(|text| serde_json::from_str(&text).ok()) {
        restore(&mut applied, resource);
        set_last_applied(&mut live, serde_json::to_string(&applied)?);
    }
    restore(&mut live, resource);
    Ok(live)
}

fn restore(object: &mut DynamicObject, resource: &Resource) {
    object.data = json!({"spec": resource.spec()});
    object.annotations_mut().remove(DRY_RUN);
    object.annotations_mut().extend(resource.annotations.get(DRY_RUN).map(|value| (DRY_RUN.to_owned(), value.clone())));
}

/// `kubectl apply` removes only what this annotation lists, so without it a restored rule or dry run would outlast
/// the next apply.
fn set_last_applied(object: &mut DynamicObject, manifest: String) {
    if manifest.len() <= MAX_LAST_APPLIED_BYTES {
        object.annotations_mut().insert(LAST_APPLIED.to_owned(), manifest);
    }
}
