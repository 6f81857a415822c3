//! Points a Pod's `prometheus.io` annotations at the agent.

use std::{collections::BTreeSet, num::NonZeroU16};

use rbacd_policy::well_known::{ADMIN_PORT, INBOUND_PORT, MERGE_METRICS, OUTBOUND_PORT, SCRAPE_WISHES, STATUS_PORT};
use serde_json::Value;

use super::items;
use crate::scrape::{ROUTE, Scrape};

const PORT: &str = "prometheus.io/port";
const PATH: &str = "prometheus.io/path";
const SCHEME: &str = "prometheus.io/scheme";
const PARAM_PREFIX: &str = "prometheus.io/param_";

/// Why a Pod's annotations stay as they are.
#[derive(Debug, thiserror::Error)]
pub(super) enum Unserved {
    #[error("{SCHEME} is https, which the sidecar would turn into plaintext")]
    Encrypted,
    #[error("{PORT} is not a number from 1 to 65535")]
    BadPort,
    #[error("{PORT} is a port of the sidecar")]
    SidecarPort,
    #[error("the Pod has several ports, and no {PORT} to choose one")]
    SeveralPorts,
}

/// Undoes the `earlier` injection's work, then takes over the scrape if the Pod asks for one on a captured port.
pub(super) fn reroute(
    pod: &mut Value,
    earlier: Option<Scrape>,
    uncaptured: &[NonZeroU16],
) -> Result<Option<Scrape>, Unserved> {
    if let Some(earlier) = earlier {
        restore(pod, PORT, &STATUS_PORT.to_string(), earlier.port.to_string());
        restore(pod, PATH, ROUTE, earlier.path);
    }
    let Some(scrape) = read(pod, uncaptured)? else { return Ok(None) };
    pod["metadata"]["annotations"][PORT] = STATUS_PORT.to_string().into();
    pod["metadata"]["annotations"][PATH] = ROUTE.into();
    Ok(Some(scrape))
}

fn restore(pod: &mut Value, key: &str, rerouted: &str, declared: String) {
    if annotation(pod, key) == Some(rerouted) {
        pod["metadata"]["annotations"][key] = declared.into();
    }
}

fn read(pod: &Value, uncaptured: &[NonZeroU16]) -> Result<Option<Scrape>, Unserved> {
    if !SCRAPE_WISHES.iter().any(|key| annotation(pod, key) == Some("true"))
        || annotation(pod, MERGE_METRICS) == Some("false")
    {
        return Ok(None);
    }
    let port = match annotation(pod, PORT) {
        Some(port) => port.parse().map_err(|_| Unserved::BadPort)?,
        None => only_port(&pod["spec"])?,
    };
    if uncaptured.contains(&port) {
        return Ok(None);
    }
    if [ADMIN_PORT, OUTBOUND_PORT, INBOUND_PORT, STATUS_PORT].contains(&port.get()) {
        return Err(Unserved::SidecarPort);
    }
    if annotation(pod, SCHEME) == Some("https") {
        return Err(Unserved::Encrypted);
    }
    let annotations = pod["metadata"]["annotations"].as_object().into_iter().flatten();
    let params = annotations
        .filter_map(|(key, value)| Some((key.strip_prefix(PARAM_PREFIX)?.to_owned(), value.as_str()?.to_owned())));
    let path = annotation(pod, PATH).unwrap_or("/metrics").to_owned();
    Ok(Some(Scrape { port, path, params: params.collect() }))
}

/// Without an annotation Prometheus tries every declared port, or port 80 if there is none.
fn only_port(spec: &Value) -> Result<NonZeroU16, Unserved> {
    let containers = items(&spec["initContainers"]).iter().chain(items(&spec["containers"]));
    let declared = containers.flat_map(|container| items(&container["ports"]));
    let is_tcp = |port: &&Value| port["protocol"].as_str().is_none_or(|protocol| protocol == "TCP");
    let ports: BTreeSet<u64> = declared.filter(is_tcp).filter_map(|port| port["containerPort"].as_u64()).collect();
    if ports.len() > 1 {
        return Err(Unserved::SeveralPorts);
    }
    u16::try_from(*ports.first().unwrap_or(&80)).ok().and_then(NonZeroU16::new).ok_or(Unserved::BadPort)
}

fn annotation<'a>(pod: &'a Value, key: &str) -> Option<&'a str> {
    pod["metadata"]["annotations"][key].as_str().filter(|value| !value.is_empty())
}
