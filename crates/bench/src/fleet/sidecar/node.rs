//! How a sidecar introduces itself.

use std::sync::LazyLock;

use envoy_types::pb::{
    envoy::{
        config::core::v3::{BuildVersion, Extension, Node, node::UserAgentVersionType},
        r#type::v3::SemanticVersion,
    },
    google::protobuf::{Struct, Value, value::Kind},
};

use crate::fleet::world::Pod;

/// Envoy lists its built-in extensions, which makes its node about 61 KB.
static EXTENSIONS: LazyLock<Vec<Extension>> = LazyLock::new(|| {
    let extension = |number| Extension {
        name: format!("envoy.filters.network.built_in_{number:03}"),
        category: "envoy.filters.network".to_owned(),
        type_urls: vec![format!("envoy.extensions.filters.network.built_in_{number:03}.v3.Configuration")],
        ..Default::default()
    };
    (0..490).map(extension).collect()
});

/// The node of the bootstrap that `rbacd agent` writes.
pub fn node(pod: Pod) -> Node {
    let (namespace, name) = (pod.app.namespace_name(), pod.name());
    let workload = format!("{namespace}/{name}");
    let description = object([
        ("format", Kind::NumberValue(1.0)),
        ("workload", Kind::StringValue(workload.clone())),
        ("kind", Kind::StringValue("sidecar".to_owned())),
        ("certDir", Kind::StringValue("/var/run/rbacd/certs".to_owned())),
    ]);
    let version = Some(SemanticVersion { major_number: 1, minor_number: 40, patch: 0 });
    Node {
        id: format!("{name}.{namespace}"),
        cluster: workload,
        metadata: Some(object([("rbacd", Kind::StructValue(description))])),
        user_agent_name: "envoy".to_owned(),
        user_agent_version_type: Some(UserAgentVersionType::UserAgentBuildVersion(BuildVersion {
            version,
            metadata: None,
        })),
        extensions: EXTENSIONS.clone(),
        ..Default::default()
    }
}

fn object<const N: usize>(fields: [(&str, Kind); N]) -> Struct {
    Struct { fields: fields.into_iter().map(|(key, kind)| (key.to_owned(), Value { kind: Some(kind) })).collect() }
}
