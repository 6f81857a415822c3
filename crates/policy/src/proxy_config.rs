//! Istio's ProxyConfig, which both the mesh and a workload may have.

use crate::{
    Code, Node,
    diagnostic::Diagnostics,
    document::Shape::{self, Any, Integer, Open},
};

pub(crate) const ISTIO_PROXY_CONFIG: &str = "proxy.istio.io/config";
pub(crate) const PROXY_CONFIG: Shape = Open(&[
    ("gatewayTopology", Open(&[("numTrustedProxies", Integer)])),
    ("proxyMetadata", Open(&[("ISTIO_META_IDLE_TIMEOUT", Any)])),
    ("connectionSettings", Open(&[("httpIdleTimeout", Any)])),
]);

pub(crate) fn trusted_proxies(proxy_config: &Node, report: &mut Diagnostics) -> Option<u32> {
    let hops = proxy_config.get("gatewayTopology").get("numTrustedProxies");
    if hops.integer::<i64>().is_some() && hops.integer::<u32>().is_none() {
        let remedy = "write the number of proxies in front, like 1";
        report.error(hops.position, Code::InvalidTrustedHops, "numTrustedProxies is negative or too large", remedy);
    }
    hops.integer()
}
