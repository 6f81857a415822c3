//! Gateway resources, which say what a gateway's ports speak.

use std::collections::BTreeMap;

use crate::{Labels, MtlsMode, Name, Node, Protocol, Waypoint, Workload};

/// Two APIs have a kind of this name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum GatewayApi {
    Istio,
    Kubernetes,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Gateway {
    pub name: Name,
    pub api: GatewayApi,
    /// Of Istio's kind: the Pods that it configures, in any namespace. Empty selects every gateway.
    pub selector: Labels,
    /// Of the Gateway API's kind.
    pub class: String,
    /// By the port of the gateway's Service.
    pub listeners: BTreeMap<u16, GatewayListener>,
    pub waypoint: Option<Waypoint>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GatewayListener {
    pub protocol: Protocol,
    /// `Disable` where callers have no identity.
    pub mode: MtlsMode,
}

impl GatewayListener {
    fn new(protocol: &str, ends_tls: bool, tls_mode: &str) -> Self {
        let protocol = match protocol.to_ascii_uppercase().as_str() {
            "HTTP" | "HTTP2" | "GRPC" | "GRPC-WEB" | "HTTP_PROXY" => Protocol::Http,
            "HTTPS" if ends_tls => Protocol::Http,
            "HTTPS" | "TLS" | "TCP" | "MONGO" | "MYSQL" | "REDIS" => Protocol::Tcp,
            _ => Protocol::Sniffed,
        };
        let mode = match tls_mode {
            "ISTIO_MUTUAL" => MtlsMode::Strict,
            // The gateway's own CA decides, and its certificates may or may not hold a SPIFFE name.
            "MUTUAL" | "OPTIONAL_MUTUAL" => MtlsMode::Permissive,
            _ => MtlsMode::Disable,
        };
        Self { protocol, mode }
    }

    /// Listeners that share a port are told apart by the server name, so a caller can reach either.
    pub(crate) fn add_to(self, listeners: &mut BTreeMap<u16, Self>, port: u16) {
        let shared = listeners.entry(port).or_insert(self);
        if shared.protocol != self.protocol {
            shared.protocol = Protocol::Sniffed;
        }
        if shared.mode != self.mode {
            shared.mode = MtlsMode::Permissive;
        }
    }
}

impl Gateway {
    pub(crate) fn read(document: &Node, api: GatewayApi) -> Self {
        let spec = document.get("spec");
        let mut listeners = BTreeMap::new();
        for server in spec.get("servers").items() {
            let (port, tls_mode) = (server.get("port"), server.get("tls").get("mode").string());
            let ends_tls = !matches!(tls_mode.as_str(), "" | "PASSTHROUGH" | "AUTO_PASSTHROUGH");
            if let Some(number) = port.get("number").integer() {
                GatewayListener::new(&port.get("protocol").string(), ends_tls, &tls_mode)
                    .add_to(&mut listeners, number);
            }
        }
        for listener in spec.get("listeners").items() {
            let (tls, protocol) = (listener.get("tls"), listener.get("protocol").string());
            let checks_clients = !tls.get("frontendValidation").is_null() || !spec.get("tls").get("frontend").is_null();
            let stated = tls.get("options").get("gateway.istio.io/tls-terminate-mode").text();
            let tls_mode = stated.unwrap_or(if checks_clients && !tls.is_null() { "MUTUAL" } else { "" });
            if let Some(number) = listener.get("port").integer() {
                GatewayListener::new(&protocol, true, tls_mode).add_to(&mut listeners, number);
            }
        }
        Self {
            name: Name::read(document.get("metadata")),
            api,
            selector: spec.get("selector").string_map(),
            class: spec.get("gatewayClassName").string(),
            listeners,
            waypoint: Waypoint::read(document),
        }
    }

    /// Whether it configures `workload`, if that is a gateway.
    pub fn selects(&self, workload: &Workload) -> bool {
        match self.api {
            GatewayApi::Istio => workload.has_labels(&self.selector),
            GatewayApi::Kubernetes => {
                self.name.namespace == workload.name.namespace
                    && workload.gateway().is_some_and(|name| *name == *self.name.name)
            }
        }
    }

    /// Whether what it selects must be one of Istio's gateways.
    pub(crate) fn names_istio_gateways(&self) -> bool {
        match self.api {
            GatewayApi::Istio => !self.selector.is_empty(),
            GatewayApi::Kubernetes => self.class.starts_with("istio"),
        }
    }
}
