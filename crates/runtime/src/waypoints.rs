//! The leader deploys the waypoints, with the image and the settings of injected sidecars.

use std::sync::Arc;

use rbacd_kube::Waypoints;

use crate::Kubernetes;

/// `None` unless they are this control plane's.
pub fn controller(kube: &Kubernetes, revision: &str) -> Option<Arc<Waypoints>> {
    if !kube.source.ambient {
        return None;
    }
    let Some((_, injector)) = kube.tls.as_ref().and_then(|tls| tls.webhooks.as_ref()) else {
        tracing::warn!("no waypoint is deployed, because without the webhooks there is no image for it");
        return None;
    };
    let injector = injector.clone();
    Some(Arc::new(Waypoints {
        cluster: kube.cluster.clone(),
        revision: revision.to_owned(),
        pod_specs: Box::new(move |annotations| injector.waypoint_pod(annotations)),
    }))
}
