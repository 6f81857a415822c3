//! The API server as it relays requests to an aggregated API: it shows a client certificate and names the user in headers.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;

use anyhow::{Context, Result};
use futures::StreamExt;
use http::HeaderMap;
use k8s_openapi::api::authentication::v1::UserInfo;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::runtime::{WatchStreamExt, watcher};
use percent_encoding::percent_decode_str;
use rbacd_identity::{Certificate, ClientRoots, TrustBundle, common_name};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::Cluster;

const NAMESPACE: &str = "kube-system";
const CONFIG_MAP: &str = "extension-apiserver-authentication";

/// Follows what the API server publishes about itself.
#[derive(Clone)]
pub struct FrontProxy(watch::Receiver<Option<Arc<Settings>>>);

struct Settings {
    roots: TrustBundle,
    /// The common names that its certificate may have. Empty allows any.
    names: Vec<String>,
    user_headers: Vec<String>,
    uid_headers: Vec<String>,
    group_headers: Vec<String>,
    extra_prefixes: Vec<String>,
}

impl FrontProxy {
    pub fn watch(cluster: &Cluster, stop: CancellationToken) -> Self {
        let (sender, settings) = watch::channel(None);
        let api = cluster.namespaced::<ConfigMap>(NAMESPACE);
        tokio::spawn(stop.run_until_cancelled_owned(async move {
            let mut events = pin!(watcher::watch_object(api, CONFIG_MAP).default_backoff());
            while let Some(event) = events.next().await {
                let data = match event {
                    Ok(map) => map.and_then(|map| map.data).unwrap_or_default(),
                    Err(error) => {
                        tracing::warn!("cannot watch ConfigMap {NAMESPACE}/{CONFIG_MAP}: {error}");
                        continue;
                    }
                };
                let settings = Settings::read(&data).unwrap_or_else(|error| {
                    tracing::warn!("cannot use ConfigMap {NAMESPACE}/{CONFIG_MAP}: {error:#}");
                    None
                });
                sender.send_replace(settings.map(Arc::new));
            }
        }));
        Self(settings)
    }

    /// Whether the cluster has an aggregation layer, as far as rbacd can read.
    pub fn is_known(&self) -> bool {
        self.0.borrow().is_some()
    }

    /// The user that `headers` name, if `chain` is the API server's. The caller must have proved that it holds its key.
    pub fn user(&self, chain: &[Certificate], headers: &HeaderMap) -> Option<UserInfo> {
        let settings = self.0.borrow().clone()?;
        settings.accepts(chain).then(|| settings.user(headers))?
    }
}

impl ClientRoots for FrontProxy {
    fn roots(&self) -> Option<TrustBundle> {
        Some(self.0.borrow().as_ref()?.roots.clone())
    }
}

impl Settings {
    fn read(data: &BTreeMap<String, String>) -> Result<Option<Self>> {
        const ROOTS: &str = "requestheader-client-ca-file";
        let Some(roots) = data.get(ROOTS) else { return Ok(None) };
        let list = |key: &'static str| match data.get(key).filter(|text| !text.is_empty()) {
            Some(text) => serde_json::from_str::<Option<Vec<String>>>(text).map(Option::unwrap_or_default).context(key),
            None => Ok(Vec::new()),
        };
        Ok(Some(Self {
            roots: TrustBundle::read(roots.as_bytes()).context(ROOTS)?,
            names: list("requestheader-allowed-names")?,
            user_headers: list("requestheader-username-headers")?,
            uid_headers: list("requestheader-uid-headers")?,
            group_headers: list("requestheader-group-headers")?,
            extra_prefixes: list("requestheader-extra-headers-prefix")?,
        }))
    }

    fn accepts(&self, chain: &[Certificate]) -> bool {
        self.roots.verify(chain).is_ok()
            && (self.names.is_empty()
                || chain.first().and_then(common_name).is_some_and(|name| self.names.contains(&name)))
    }

    fn user(&self, headers: &HeaderMap) -> Option<UserInfo> {
        let values = |names: &[String]| -> Vec<String> {
            let all = names.iter().flat_map(|name| headers.get_all(name));
            all.filter_map(|value| String::from_utf8(value.as_bytes().to_vec()).ok()).collect()
        };
        let first = |names| values(names).into_iter().find(|value| !value.is_empty());
        let mut extra = BTreeMap::new();
        for prefix in &self.extra_prefixes {
            for name in headers.keys() {
                if let Some(key) = name.as_str().strip_prefix(&prefix.to_ascii_lowercase()) {
                    extra.insert(percent_decode_str(key).decode_utf8_lossy().into_owned(), values(&[name.to_string()]));
                }
            }
        }
        Some(UserInfo {
            username: Some(first(&self.user_headers)?),
            uid: first(&self.uid_headers),
            groups: Some(values(&self.group_headers)),
            extra: Some(extra),
        })
    }
}
