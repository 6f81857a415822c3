//! The address ranges that the cluster declares for its Pods and Services.

use std::{collections::BTreeSet, pin::pin};

use futures::StreamExt;
use ipnet::IpNet;
use kube::{
    Api,
    api::ObjectMeta,
    core::{ApiResource, GroupVersionKind, NotUsed, Object},
    runtime::{
        WatchStreamExt,
        reflector::store::Writer,
        watcher::{self, Event, watcher},
    },
};
use serde::Deserialize;
use tokio::{sync::watch, time::timeout};

use crate::cluster::{Cluster, ROUTINE};

/// Calls `declare` with all ranges of Nodes and ServiceCIDRs, and again when they change, without end. Sidecars wait
/// for the first call, so it comes even if the lists do not.
pub async fn follow_ranges(cluster: Cluster, mut declare: impl FnMut(Vec<IpNet>)) {
    let ((to_pods, mut pods), (to_services, mut services)) = (watch::channel(None), watch::channel(None));
    let apply = async {
        let both = async {
            for ranges in [&mut pods, &mut services] {
                let _ = ranges.wait_for(Option::is_some).await;
            }
        };
        let _ = timeout(ROUTINE, both).await;
        loop {
            let declared = [&mut pods, &mut services].map(|ranges| ranges.borrow_and_update().clone());
            declare(declared.into_iter().flatten().flatten().collect());
            tokio::select! {
                _ = pods.changed() => {}
                _ = services.changed() => {}
            }
        }
    };
    let nodes = follow(&cluster, GroupVersionKind::gvk("", "v1", "Node"), &to_pods);
    let cidrs = follow(&cluster, GroupVersionKind::gvk("networking.k8s.io", "v1", "ServiceCIDR"), &to_services);
    tokio::join!(nodes, cidrs, apply);
}

/// Of a Node or a ServiceCIDR.
#[derive(Clone, Debug, Deserialize)]
struct Spec {
    #[serde(default, alias = "podCIDRs")]
    cidrs: Vec<String>,
}

async fn follow(cluster: &Cluster, kind: GroupVersionKind, found: &watch::Sender<Option<BTreeSet<IpNet>>>) {
    let resource = ApiResource::from_gvk(&kind);
    let api = Api::<Object<Spec, NotUsed>>::all_with(cluster.client.clone(), &resource);
    let writer = Writer::new(resource);
    let (store, mut has_warned) = (writer.as_reader(), false);
    let events = watcher(api, watcher::Config::default())
        .default_backoff()
        .modify(|object| object.metadata = ObjectMeta { name: object.metadata.name.take(), ..ObjectMeta::default() });
    let mut events = pin!(events.reflect(writer));
    while let Some(event) = events.next().await {
        match event {
            Ok(Event::InitDone | Event::Apply(_) | Event::Delete(_)) => {}
            Err(watcher::Error::InitialListFailed(kube::Error::Api(status))) if matches!(status.code, 403 | 404) => {
                if !std::mem::replace(&mut has_warned, true) {
                    tracing::warn!(cause = status.message, "cannot read the address ranges of each {}", kind.kind);
                }
            }
            Ok(Event::Init | Event::InitApply(_)) | Err(_) => continue,
        }
        let objects = store.state();
        let ranges = Some(objects.iter().flat_map(|it| &it.spec.cidrs).filter_map(|cidr| cidr.parse().ok()).collect());
        found.send_if_modified(|current| std::mem::replace(current, ranges) != *current);
    }
}
