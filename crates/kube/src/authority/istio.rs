//! istiod's CA and what its sidecars trust. rbacd only ever reads them.

use anyhow::{Context, Result, anyhow};
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::runtime::{WatchStreamExt, watcher};
use rbacd_identity::{Ca, CaFiles, Published, TrustBundle, TrustDomains};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::published::{LISTS, ROOTS};
use super::secrets::{Slot, watch_secrets};
use crate::Cluster;

/// In istiod's order of precedence.
pub const NAMES: [&str; 2] = ["cacerts", "istio-ca-secret"];
const CONFIG_MAPS: [(&str, &str); 2] = [("istio-ca-root-cert", ROOTS), ("istio-ca-crl", LISTS)];

/// What Istio's sidecars trust, from when that is known. It outlasts its ConfigMap.
pub async fn follow_istio_trust(
    cluster: &Cluster,
    namespace: &str,
    stop: &CancellationToken,
) -> watch::Receiver<Published> {
    let mut bundles = bundles(cluster, namespace).map(|bundle| Published { bundle, secret: None });
    let Some(first) = bundles.next().await else { return std::future::pending().await };
    let (sender, trusted) = watch::channel(first);
    tokio::spawn(stop.clone().run_until_cancelled_owned(async move {
        while let Some(next) = bundles.next().await {
            sender.send_if_modified(|current| std::mem::replace(current, next) != *current);
        }
    }));
    trusted
}

fn bundles(cluster: &Cluster, namespace: &str) -> BoxStream<'static, TrustBundle> {
    let (api, namespace) = (cluster.namespaced::<ConfigMap>(namespace), namespace.to_owned());
    let watch = |(slot, (name, _))| {
        watcher::watch_object(api.clone(), name).default_backoff().map(move |event| (slot, event)).boxed()
    };
    // `None` until it has been read.
    let mut files: [Option<String>; 2] = Default::default();
    let read = move |(slot, event): (usize, watcher::Result<Option<ConfigMap>>)| {
        let (name, key) = CONFIG_MAPS[slot];
        let map = event.inspect_err(|error| tracing::warn!("cannot watch ConfigMap {namespace}/{name}: {error}"));
        files[slot] = Some(map.ok()?.and_then(|map| map.data?.remove(key)).unwrap_or_default());
        let [Some(roots), Some(lists)] = &files else { return None };
        let warn = |error: &anyhow::Error| {
            tracing::error!("cannot tell what Istio's sidecars in {namespace} trust: {error:#}")
        };
        read_bundle(roots, lists).inspect_err(warn).ok()
    };
    let events = stream::select_all(CONFIG_MAPS.into_iter().enumerate().map(watch));
    events.map(read).filter_map(std::future::ready).boxed()
}

fn read_bundle(roots: &str, lists: &str) -> Result<TrustBundle> {
    let [of_roots, of_lists] = CONFIG_MAPS.map(|(name, key)| format!("{key} of ConfigMap {name}"));
    let bundle = TrustBundle::read(roots.as_bytes()).context(of_roots)?;
    if lists.trim().is_empty() { Ok(bundle) } else { bundle.with_lists_pem(lists.as_bytes()).context(of_lists) }
}

/// Of istiod's Secrets, the first that its sidecars trust. istiod takes up a new `cacerts` only when it restarts.
pub struct IstioSecrets {
    namespace: String,
    trusted: watch::Receiver<Published>,
    trust_domains: watch::Receiver<TrustDomains>,
    events: BoxStream<'static, (usize, watcher::Result<Option<Secret>>)>,
    slots: [Slot; 2],
}

impl IstioSecrets {
    pub fn watch(
        cluster: &Cluster,
        namespace: &str,
        trusted: watch::Receiver<Published>,
        trust_domains: watch::Receiver<TrustDomains>,
    ) -> Self {
        let (events, slots) = (watch_secrets(cluster, namespace, &NAMES), [Slot::Unknown, Slot::Unknown]);
        Self { namespace: namespace.to_owned(), trusted, trust_domains, events, slots }
    }

    /// Waits for a change, and chooses again.
    pub async fn next(&mut self) -> Result<(Ca, Published)> {
        loop {
            tokio::select! {
                Some((slot, event)) = self.events.next() => match event {
                    Ok(secret) => self.slots[slot] = secret.map_or(Slot::Absent, Slot::of),
                    Err(error) => {
                        tracing::warn!("cannot watch Secret {}/{}: {error}", self.namespace, NAMES[slot]);
                        continue;
                    }
                },
                Ok(()) = self.trusted.changed() => {}
            }
            if !self.slots.iter().any(|slot| matches!(slot, Slot::Unknown)) {
                return self.choose();
            }
        }
    }

    fn choose(&self) -> Result<(Ca, Published)> {
        let mut faults = Vec::new();
        for (name, slot) in NAMES.into_iter().zip(&self.slots) {
            let loaded = if let Slot::Present(files) = slot { self.load(files) } else { Err(anyhow!("it is missing")) };
            match loaded {
                Ok(ca) => {
                    tracing::info!("signing with istiod's CA in Secret {}/{name}", self.namespace);
                    let published = Published { bundle: ca.bundle.clone(), secret: Some(name.to_owned()) };
                    return Ok((ca, published));
                }
                Err(error) => faults.push(format!("Secret {}/{name}: {error:#}", self.namespace)),
            }
        }
        Err(anyhow!("no CA that Istio's sidecars trust can be used ({})", faults.join("; ")))
    }

    fn load(&self, files: &CaFiles) -> Result<Ca> {
        let mut files = files.clone();
        // Older releases of istiod leave it empty, since their root is the certificate that signs.
        if files.get(ROOTS).is_none_or(|roots| roots.trim_ascii().is_empty())
            && let Some(own) = files.get("ca-cert.pem").cloned()
        {
            files.insert(ROOTS.to_owned(), own);
        }
        let ca = Ca::load(&files)?;
        ca.check_trust_domain(&self.trust_domains.borrow().own)?;
        let is_trusted = ca.is_trusted_by(&self.trusted.borrow().bundle);
        anyhow::ensure!(is_trusted, "it is revoked, or its root is not in ConfigMap {}", CONFIG_MAPS[0].0);
        Ok(ca)
    }
}
