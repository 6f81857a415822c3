//! The steps of a rollback as requests to Kubernetes, under the caller's own credentials.

use kube::{
    Api, ResourceExt,
    api::{ApiResource, DeleteParams, DynamicObject, GroupVersionKind, ObjectMeta, PostParams, Preconditions},
};
use rbacd_history::{Resource, Step};
use rbacd_policy::DRY_RUN;
use serde_json::json;

use crate::cluster::{Cluster, Error, PATIENT, within};

const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";
/// Half of what Kubernetes allows for all of an object's annotations.
const MAX_LAST_APPLIED_BYTES: usize = 128 * 1024;
/// A write loses to each update of the object's status that comes between reading and writing it.
const ATTEMPTS: usize = 5;
/// What deployment tools leave on the objects that they keep in step with a source: a label, an annotation or a field
/// manager, and its tool. Those that run Helm come before Helm.
const MARKS: [(&str, &str); 11] = [
    ("argocd.argoproj.io/tracking-id", "Argo CD"),
    ("argocd.argoproj.io/instance", "Argo CD"),
    ("argocd-controller", "Argo CD"),
    ("argocd-application-controller", "Argo CD"),
    ("kustomize.toolkit.fluxcd.io/name", "Flux"),
    ("helm.toolkit.fluxcd.io/name", "Flux"),
    ("configmanagement.gke.io/managed", "Config Sync"),
    ("objectset.rio.cattle.io/id", "Fleet"),
    ("kapp.k14s.io/app", "kapp"),
    ("meta.helm.sh/release-name", "Helm"),
    ("helm", "Helm"),
];

#[derive(Debug, thiserror::Error)]
pub enum RollbackError {
    #[error("Kubernetes did not answer, so check whether the write was made")]
    NoAnswer,
    #[error(transparent)]
    Kubernetes(Error),
    #[error("it is no longer as rbacd saw it; try again, and check that the kubeconfig names rbacd's cluster")]
    Changed,
    #[error("it has finalizers, so it would stay in force for an unknown time")]
    Finalizers,
    #[error("rbacd's plan says nothing about it")]
    EmptyStep,
    #[error("the API server or an admission webhook alters its spec")]
    Altered,
    #[error(transparent)]
    Encoding(#[from] serde_json::Error),
}

impl RollbackError {
    /// Whether the write that failed so may be stored all the same.
    pub fn may_have_written(&self) -> bool {
        matches!(
            self,
            Self::NoAnswer
                | Self::Altered
                | Self::Kubernetes(Error::Unreachable(_) | Error::Status { code: 500.., .. })
        )
    }
}

async fn call<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T> {
    within(PATIENT, request).await.map_err(|error| match error {
        Error::Timeout(_) => RollbackError::NoAnswer,
        error => RollbackError::Kubernetes(error),
    })
}

type Result<T> = std::result::Result<T, RollbackError>;

pub struct RollbackWriter {
    cluster: Cluster,
    namespace: String,
}

impl RollbackWriter {
    pub fn new(cluster: Cluster, namespace: &str) -> Self {
        Self { cluster, namespace: namespace.to_owned() }
    }

    /// Has the API server check the write without making it. Returns the tool that manages the object, if one does.
    pub async fn rehearse(&self, step: &Step) -> Result<Option<String>> {
        Ok(owner(&self.take(step, true).await?.metadata))
    }

    pub async fn write(&self, step: &Step) -> Result<()> {
        self.take(step, false).await.map(drop)
    }

    async fn take(&self, step: &Step, dry_run: bool) -> Result<DynamicObject> {
        for _ in 1..ATTEMPTS {
            match self.attempt(step, dry_run).await {
                Err(RollbackError::Kubernetes(Error::Status { reason, .. })) if reason == "Conflict" => {}
                result => return result,
            }
        }
        self.attempt(step, dry_run).await
    }

    async fn attempt(&self, Step { edit, before, after }: &Step, dry_run: bool) -> Result<DynamicObject> {
        let kind = GroupVersionKind::gvk("security.istio.io", "v1", &edit.kind.to_string());
        let resource = ApiResource::from_gvk_with_plural(&kind, edit.kind.plural());
        let api: Api<DynamicObject> = Api::namespaced_with(self.cluster.client.clone(), &self.namespace, &resource);
        let live = match before {
            Some(before) => {
                let live = call(api.get_opt(&edit.name)).await?.filter(|live| is_as(live, before));
                Some(live.ok_or(RollbackError::Changed)?)
            }
            None => None,
        };
        let params = PostParams { dry_run, field_manager: Some("rbacd-rollback".to_owned()) };
        let (stored, after) = match (live, after) {
            (Some(live), Some(after)) => (call(api.replace(&edit.name, &params, &updated(live, after)?)).await?, after),
            (None, Some(after)) => {
                (call(api.create(&params, &self.created(after, resource.api_version)?)).await?, after)
            }
            (Some(live), None) => {
                if !live.finalizers().is_empty() {
                    return Err(RollbackError::Finalizers);
                }
                let preconditions = Some(Preconditions { resource_version: live.resource_version(), uid: live.uid() });
                call(api.delete(&edit.name, &DeleteParams { dry_run, preconditions, ..DeleteParams::default() }))
                    .await?;
                return Ok(live);
            }
            (None, None) => return Err(RollbackError::EmptyStep),
        };
        if is_as(&stored, after) { Ok(stored) } else { Err(RollbackError::Altered) }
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

fn owner(metadata: &ObjectMeta) -> Option<String> {
    let keys = [&metadata.labels, &metadata.annotations].into_iter().flatten().flat_map(|entries| entries.keys());
    let managers = metadata.managed_fields.iter().flatten().filter_map(|fields| fields.manager.as_ref());
    let marks: Vec<&str> = keys.chain(managers).map(String::as_str).collect();
    let tool = MARKS.iter().find(|(mark, _)| marks.contains(mark)).map(|(_, tool)| (*tool).to_owned());
    let controller = metadata.owner_references.iter().flatten().find(|owner| owner.controller == Some(true));
    tool.or_else(|| controller.map(|owner| format!("{} {}", owner.kind, owner.name)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_clear_refusal_shows_that_nothing_was_written() {
        let status =
            |code| RollbackError::Kubernetes(Error::Status { code, reason: String::new(), message: String::new() });
        let broken = RollbackError::Kubernetes(Error::Unreachable(String::new()));
        assert!(
            [RollbackError::NoAnswer, RollbackError::Altered, status(504), broken]
                .iter()
                .all(RollbackError::may_have_written)
        );
        assert!(![RollbackError::Changed, status(403), status(409)].iter().any(RollbackError::may_have_written));
    }
}
