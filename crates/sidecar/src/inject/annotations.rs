//! The Istio annotations with which a Pod adjusts its sidecar.

use std::num::NonZeroU16;

use anyhow::{Context, Result, anyhow, ensure};
use rbacd_policy::well_known::EXCLUDE_INBOUND_PORTS;
use serde_json::Value;

use super::resources::Resources;
use crate::capture::{Exclusions, parse_range};

const TRAFFIC: &str = "traffic.sidecar.istio.io/";
const EXCLUSIONS: [&str; 3] = ["excludeInboundPorts", "excludeOutboundPorts", "excludeOutboundIPRanges"];
const MOST_EXCLUSIONS: usize = 256;

pub(super) struct PodSettings {
    pub exclusions: Exclusions,
    pub resources: Resources,
    pub rewrite_probes: bool,
}

/// Also gives a warning for each annotation that has no effect.
pub(super) fn read(annotations: &Value, defaults: &Resources) -> Result<(PodSettings, Vec<String>)> {
    let [_, outbound_ports, outbound_ranges] = EXCLUSIONS.map(|name| format!("{TRAFFIC}{name}"));
    let exclusions = Exclusions {
        inbound_ports: read_list(annotations, EXCLUDE_INBOUND_PORTS, parse_port)?,
        outbound_ports: read_list(annotations, &outbound_ports, parse_port)?,
        outbound_ranges: read_list(annotations, &outbound_ranges, parse_range)?,
    };
    let resources = defaults.adjusted(annotations)?;
    let rewrite_probes = annotations["sidecar.istio.io/rewriteAppHTTPProbers"] != "false";
    Ok((PodSettings { exclusions, resources, rewrite_probes }, ignored(annotations)))
}

fn parse_port(text: &str) -> Result<NonZeroU16> {
    text.parse().ok().context("not a port from 1 to 65535")
}

fn read_list<T>(annotations: &Value, key: &str, parse: fn(&str) -> Result<T>) -> Result<Vec<T>> {
    let text = annotations[key].as_str().unwrap_or_default();
    let entries = text.split(',').map(str::trim).filter(|entry| !entry.is_empty());
    let count = entries.clone().count();
    ensure!(count <= MOST_EXCLUSIONS, "annotation {key} has more than {MOST_EXCLUSIONS} entries; shorten it");
    let refuse = |entry: &str, cause: anyhow::Error| {
        let entry: String = entry.chars().take(64).collect();
        anyhow!("annotation {key}: {entry:?} is {cause}; write a list with commas between the entries")
    };
    entries.map(|entry| parse(entry).map_err(|cause| refuse(entry, cause))).collect()
}

fn ignored(annotations: &Value) -> Vec<String> {
    // `*` asks for everything to be captured, as it is anyway.
    let is_ignored =
        |name: &str, value: &Value| !(EXCLUSIONS.contains(&name) || name.starts_with("include") && value == "*");
    let all = annotations.as_object().into_iter().flatten();
    all.filter(|(key, value)| key.strip_prefix(TRAFFIC).is_some_and(|name| is_ignored(name, value)))
        .map(|(key, _)| format!("annotation {key:?} has no effect; rbacd honours {}", EXCLUSIONS.join(", ")))
        .collect()
}
