//! Keeps the roots by which the API server trusts the webhooks current. Every replica does, with the same result.

use std::{fmt::Debug, pin::pin, time::Duration};

use futures::StreamExt;
use k8s_openapi::{
    ByteString,
    api::admissionregistration::v1::{
        MutatingWebhookConfiguration, ValidatingWebhookConfiguration, WebhookClientConfig,
    },
};
use kube::{
    Resource, ResourceExt,
    api::{Patch, PatchParams},
    runtime::{WatchStreamExt, watcher},
};
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::{sync::watch, time::sleep};

use crate::cluster::{CHART_NAME, Cluster, Error, ROUTINE, within};

/// After each write, so that neither a failure nor a writer who disagrees floods the API server.
const PAUSE: Duration = Duration::from_secs(1);

pub async fn keep_ca_bundle(cluster: Cluster, bundle: watch::Receiver<String>) {
    let mutating = follow(&cluster, bundle.clone(), |configuration: &MutatingWebhookConfiguration| {
        configuration.webhooks.iter().flatten().map(|hook| (&hook.name, &hook.client_config)).collect()
    });
    let validating = follow(&cluster, bundle, |configuration: &ValidatingWebhookConfiguration| {
        configuration.webhooks.iter().flatten().map(|hook| (&hook.name, &hook.client_config)).collect()
    });
    tokio::join!(mutating, validating);
}

async fn follow<K>(
    cluster: &Cluster,
    mut bundle: watch::Receiver<String>,
    hooks: fn(&K) -> Vec<(&String, &WebhookClientConfig)>,
) where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let (api, kind) = (cluster.all::<K>(), K::kind(&()));
    let mut events = pin!(watcher::watch_object(api.clone(), CHART_NAME).default_backoff());
    let (mut latest, mut must_retry) = (None, false);
    loop {
        tokio::select! {
            biased;
            Some(event) = events.next() => match event {
                Ok(configuration) => latest = configuration,
                Err(error) => tracing::warn!("cannot watch {kind} {CHART_NAME}: {error}"),
            },
            Ok(()) = bundle.changed() => {}
            () = std::future::ready(()), if must_retry => {}
            else => return,
        }
        must_retry = false;
        let Some(configuration) = &latest else { continue };
        let roots = ByteString(bundle.borrow_and_update().clone().into_bytes());
        let outdated: Vec<_> = hooks(configuration)
            .into_iter()
            .filter(|(_, client)| client.ca_bundle.as_ref() != Some(&roots))
            .map(|(name, _)| json!({ "name": name, "clientConfig": { "caBundle": roots } }))
            .collect();
        if outdated.is_empty() {
            continue;
        }
        // Without the version, the patch would bring back a webhook that an upgrade has just removed.
        let patch =
            json!({ "metadata": { "resourceVersion": configuration.resource_version() }, "webhooks": outdated });
        match within(ROUTINE, api.patch(CHART_NAME, &PatchParams::default(), &Patch::Strategic(patch))).await {
            // After a conflict, the watch brings the newer version.
            Ok(_) | Err(Error::Status { code: 409, .. }) => {}
            Err(error) => {
                tracing::warn!("cannot set the caBundle of {kind} {CHART_NAME}: {error}");
                must_retry = true;
            }
        }
        sleep(PAUSE).await;
    }
}
