//! The types of resource that Envoy is served.

use rbacd_xds::{ResourceType, Scope};

/// Each type before those that refer to it by name without subscribing.
pub const RESOURCE_TYPES: [&ResourceType; 4] = [CLUSTER, SECRET, LISTENER, FILTER];

pub const CLUSTER: &ResourceType = &ResourceType {
    url: "type.googleapis.com/envoy.config.cluster.v3.Cluster",
    service: "cds",
    scope: Scope::Wildcard,
    misreports_after_nack: false,
    depends_on: None,
};

pub const SECRET: &ResourceType = &ResourceType {
    url: "type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.Secret",
    service: "sds",
    scope: Scope::Named,
    ..*CLUSTER
};

pub const LISTENER: &ResourceType = &ResourceType {
    url: "type.googleapis.com/envoy.config.listener.v3.Listener",
    service: "lds",
    scope: Scope::Wildcard,
    misreports_after_nack: true,
    depends_on: Some(FILTER),
};

pub const FILTER: &ResourceType =
    &ResourceType { url: "type.googleapis.com/envoy.config.core.v3.TypedExtensionConfig", service: "ecds", ..*SECRET };
