//! What a Pod's annotations and containers show about its proxy.

use serde::Deserialize;

use crate::{
    Labels, Node,
    well_known::{
        IGNORE, INJECT, MERGE_METRICS, PROXY_CONTAINER, REDIRECTION, SCRAPE_FLAG, SCRAPE_WISHES, SIDECAR_FLAG,
        SIDECAR_STATUS, UNPROTECTED, VOLUME_PREFIX, lists,
    },
};

const INCLUDE_INBOUND_PORTS: &str = "traffic.sidecar.istio.io/includeInboundPorts";
const BYPASS_CAPTURE: &str = "ambient.istio.io/bypass-inbound-capture";
const INJECTION_TEMPLATES: &str = "inject.istio.io/templates";

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Marks {
    pub sidecar: Option<Sidecar>,
    pub opts_out: bool,
    pub host_network: bool,
    /// It is built as one of Istio's gateways.
    pub is_gateway: bool,
    /// Its containers show that it is none, whatever its labels say.
    pub is_no_gateway: bool,
    /// Its containers have ended for good.
    pub has_finished: bool,
    /// It accepts that no proxy guards it.
    pub accepts_gaps: bool,
    /// The only ports that Istio captures. rbacd's capture ignores this.
    pub included_ports: Option<Box<[u16]>>,
    pub redirection: Redirection,
    /// It asks istio-cni to leave its inbound traffic alone.
    pub bypasses_capture: bool,
    pub is_ztunnel: bool,
    /// rbacd's sidecar serves its metrics to anyone, or would if it were injected.
    pub is_scraped: bool,
}

/// How far istio-cni has come in handing a Pod to ztunnel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Redirection {
    #[default]
    Absent,
    /// Its traffic is captured, and refused until ztunnel answers.
    Pending,
    Enabled,
}

/// The mark of an injection.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Sidecar {
    pub is_istio: bool,
    pub revision: Option<Box<str>>,
}

#[derive(Default, Deserialize)]
struct Status {
    revision: Option<Box<str>>,
    volumes: Option<Vec<String>>,
}

impl Marks {
    pub(crate) fn read(pod: &Node) -> Self {
        let (labels, spec) = (pod.get("metadata").get("labels"), pod.get("spec"));
        let annotations = pod.get("metadata").get("annotations");
        let inject = labels.entry(INJECT).map_or(annotations.get(INJECT), |entry| &entry.value);
        // Unquoted, the API would refuse it; but what its author meant is plain.
        let opts_out = inject.text() == Some("false") || inject.to_json() == false;
        let mut containers = spec.get("containers").items().iter().chain(spec.get("initContainers").items());
        let proxy = containers.find(|container| container.get("name").text() == Some(PROXY_CONTAINER));
        let runs_as = |role| proxy.is_some_and(|proxy| proxy.get("args").texts().contains(&role));
        // Annotations and labels can be copied and edited. The containers of a cluster's Pod cannot.
        let is_final = !pod.get("metadata").get("uid").is_null() && !spec.get("containers").items().is_empty();
        let lacks_proxy = is_final && proxy.is_none();
        // Injection leaves a Pod that opts out as it is, with any mark that its author wrote.
        let status = annotations.entry(SIDECAR_STATUS).filter(|_| !opts_out || proxy.is_some());
        let sidecar = match status.map(|entry| Sidecar::read(&entry.value.string())) {
            mark if is_final && runs_as(SIDECAR_FLAG) => {
                Some(Sidecar { is_istio: false, revision: mark.and_then(|mark| mark.revision) })
            }
            // A proxy of ours that never comes is missed, but nothing would miss Istio's.
            mark => mark.filter(|mark| !(mark.is_istio && lacks_proxy)),
        };
        let included = annotations.get(INCLUDE_INBOUND_PORTS).text().filter(|list| list.trim() != "*");
        let is_scraped = match proxy {
            Some(proxy) => proxy.get("args").texts().iter().any(|arg| arg.starts_with(SCRAPE_FLAG)),
            None => {
                SCRAPE_WISHES.iter().any(|key| annotations.get(key).text() == Some("true"))
                    && annotations.get(MERGE_METRICS).text() != Some("false")
            }
        };
        Self {
            is_scraped,
            sidecar,
            is_no_gateway: lacks_proxy || (is_final && runs_as("sidecar")),
            opts_out,
            host_network: spec.get("hostNetwork").is_true(),
            is_gateway: runs_as("router") || lists(&annotations.get(INJECTION_TEMPLATES).string(), "gateway"),
            has_finished: matches!(pod.get("status").get("phase").text(), Some("Succeeded" | "Failed")),
            accepts_gaps: lists(&annotations.get(IGNORE).string(), UNPROTECTED),
            included_ports: included.map(|list| list.split(',').filter_map(|port| port.trim().parse().ok()).collect()),
            redirection: match annotations.get(REDIRECTION).text() {
                Some("enabled") => Redirection::Enabled,
                Some("pending") => Redirection::Pending,
                _ => Redirection::Absent,
            },
            bypasses_capture: matches!(
                annotations.get(BYPASS_CAPTURE).text(),
                Some("1" | "t" | "T" | "true" | "True" | "TRUE")
            ),
            is_ztunnel: runs_as("ztunnel"),
        }
    }
}

impl Sidecar {
    /// Both products use the same annotation, and may have the same revision. Their volumes differ.
    pub fn read(annotation: &str) -> Self {
        let Status { revision, volumes } = serde_json::from_str(annotation).unwrap_or_default();
        let is_istio = volumes.is_some_and(|names| !names.iter().any(|name| name.starts_with(VOLUME_PREFIX)));
        Self { is_istio, revision: revision.filter(|revision| !revision.is_empty()) }
    }
}

/// The labels that Istio's charts and its controller put on a gateway's Pods.
pub(crate) fn has_gateway_labels(labels: &Labels) -> bool {
    labels.contains_key("gateway.istio.io/managed")
        || labels.get("istio").is_some_and(|role| role.contains("gateway"))
        || labels.get("operator.istio.io/component").is_some_and(|component| component.ends_with("Gateways"))
}
