//! What the replicas and the viewer's proxies run.

use std::collections::BTreeMap;

use rbacd_api::Versions;

use super::View;
use crate::error::ApiError;

impl View {
    pub async fn versions(&self) -> Result<Versions, ApiError> {
        let (proxies, mut envoy) = (self.overview().await?.proxies, BTreeMap::new());
        let connected = proxies.answer.iter().filter(|proxy| proxy.disconnected_at.is_none());
        connected.filter_map(|it| it.envoy_version.clone()).for_each(|it| *envoy.entry(it).or_default() += 1);
        let replicas = self.fleet().replicas.serving().into_iter().map(|it| (it.name, it.version)).collect();
        Ok(Versions { server: self.fleet().replicas.own_version.to_owned(), replicas, envoy })
    }
}
