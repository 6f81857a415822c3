//! Whether the chart's webhooks are in place, and whether the API server really reaches them.

use k8s_openapi::api::admissionregistration::v1::{
    MutatingWebhookConfiguration, ValidatingWebhookConfiguration, WebhookClientConfig,
};
use kube::{
    Api,
    api::{ApiResource, DynamicObject, GroupVersionKind, PostParams},
};
use serde_json::json;

use crate::cluster::{BULK, CHART_NAME, Cluster, Error, PROBE, within};

pub struct Webhook {
    pub name: String,
    pub ca_bundle: Vec<u8>,
    /// What it cannot be asked about is admitted.
    pub fails_open: bool,
}

fn webhook(name: String, client: WebhookClientConfig, failure_policy: Option<String>) -> Webhook {
    let fails_open = failure_policy.is_some_and(|policy| policy == "Ignore");
    Webhook { name, ca_bundle: client.ca_bundle.unwrap_or_default().0, fails_open }
}

pub async fn validation_webhooks(cluster: &Cluster) -> Result<Vec<Webhook>, Error> {
    let found = within(PROBE, cluster.all::<ValidatingWebhookConfiguration>().get(CHART_NAME)).await?;
    Ok(found.webhooks.into_iter().flatten().map(|it| webhook(it.name, it.client_config, it.failure_policy)).collect())
}

pub async fn injection_webhooks(cluster: &Cluster) -> Result<Vec<Webhook>, Error> {
    let found = within(PROBE, cluster.all::<MutatingWebhookConfiguration>().get(CHART_NAME)).await?;
    Ok(found.webhooks.into_iter().flatten().map(|it| webhook(it.name, it.client_config, it.failure_policy)).collect())
}

/// Offers the API server, as a dry run, a policy that its schema accepts and rbacd refuses.
pub async fn offer_invalid_policy(cluster: &Cluster, namespace: &str) -> Result<(), Error> {
    let kind = GroupVersionKind::gvk("security.istio.io", "v1", "AuthorizationPolicy");
    let resource = ApiResource::from_gvk_with_plural(&kind, "authorizationpolicies");
    let spec = json!({"action": "AUDIT", "rules": [{"to": [{"operation": {"ports": ["none"]}}]}]});
    let policy = DynamicObject::new("rbacd-check-dry-run", &resource).data(json!({"spec": spec}));
    let api: Api<DynamicObject> = Api::namespaced_with(cluster.client.clone(), namespace, &resource);
    within(BULK, api.create(&PostParams { dry_run: true, ..PostParams::default() }, &policy)).await.map(drop)
}
