//! The two variants of the protocol, to and from the state machine's messages.

use envoy_types::pb::google::protobuf::{self, Struct, value::Kind as ValueKind};
use prost::{Message, bytes::Bytes};
use rbacd_envoy::{RESOURCE_TYPES, SECRET, salted_filter, salted_secret};
use rbacd_index::{Hello, Peer};
use rbacd_xds::{Interest, Request, Resource, ResourceType, Response};
use serde_json::Value;
use tonic::Status;

use super::pb;

pub trait Wire: Message + Default + 'static {
    type Response: Message + 'static;
    const IS_DELTA: bool;

    fn take_node(&mut self) -> Option<pb::Node>;
    /// `None` for a type that rbacd does not serve.
    fn into_request(self) -> Option<Request>;
    fn response_message(response: Response) -> Self::Response;

    fn hello(&mut self, peer: Peer) -> Result<Hello, Status> {
        let node = self.take_node().ok_or_else(|| Status::invalid_argument("the first request has no node"))?;
        hello(node, Self::IS_DELTA, peer)
    }
}

/// From the encoded node of a stream that is not ADS.
pub fn read_hello(node: Bytes, peer: Peer) -> Result<Hello, Status> {
    hello(pb::Node::decode(node).map_err(|error| Status::invalid_argument(error.to_string()))?, false, peer)
}

fn hello(node: pb::Node, delta: bool, peer: Peer) -> Result<Hello, Status> {
    let mut metadata = Struct::decode(&*node.metadata).map_err(|error| Status::invalid_argument(error.to_string()))?;
    let version = node.user_agent_build_version.and_then(|build| build.version);
    Ok(Hello {
        id: node.id,
        metadata: metadata.fields.remove("rbacd").map_or(Value::Null, to_json),
        envoy_version: version.map(|version| (version.major_number, version.minor_number, version.patch)),
        delta,
        peer,
    })
}

impl Wire for pb::DiscoveryRequest {
    type Response = pb::DiscoveryResponse;
    const IS_DELTA: bool = false;

    fn take_node(&mut self) -> Option<pb::Node> {
        self.node.take()
    }

    fn into_request(self) -> Option<Request> {
        let interest = Interest::StateOfTheWorld { names: self.resource_names, version: self.version_info };
        request(&self.type_url, self.response_nonce, self.error_detail, interest)
    }

    fn response_message(Response { kind, nonce, version, resources, .. }: Response) -> Self::Response {
        pb::DiscoveryResponse {
            version_info: version.to_string(),
            resources: resources.into_iter().map(|resource| packed(kind, resource)).collect(),
            type_url: kind.url.to_owned(),
            nonce: nonce.to_string(),
        }
    }
}

impl Wire for pb::DeltaDiscoveryRequest {
    type Response = pb::DeltaDiscoveryResponse;
    const IS_DELTA: bool = true;

    fn take_node(&mut self) -> Option<pb::Node> {
        self.node.take()
    }

    fn into_request(self) -> Option<Request> {
        let interest = Interest::Delta {
            subscribe: self.resource_names_subscribe,
            unsubscribe: self.resource_names_unsubscribe,
            held: self.initial_resource_versions.into_iter().collect(),
        };
        request(&self.type_url, self.response_nonce, self.error_detail, interest)
    }

    fn response_message(Response { kind, nonce, version, resources, removed, .. }: Response) -> Self::Response {
        let versioned = |resource: Resource| pb::Resource {
            name: resource.name.to_string(),
            version: resource.version.to_string(),
            resource: Some(packed(kind, resource)),
        };
        pb::DeltaDiscoveryResponse {
            system_version_info: version.to_string(),
            resources: resources.into_iter().map(versioned).collect(),
            type_url: kind.url.to_owned(),
            nonce: nonce.to_string(),
            removed_resources: removed.iter().map(ToString::to_string).collect(),
        }
    }
}

fn request(type_url: &str, nonce: String, error: Option<pb::ErrorDetail>, interest: Interest) -> Option<Request> {
    let error = error.map(|detail| String::from_utf8_lossy(&detail.message).into_owned());
    Some(Request { kind: RESOURCE_TYPES.into_iter().find(|kind| kind.url == type_url)?, nonce, error, interest })
}

fn packed(kind: &'static ResourceType, resource: Resource) -> pb::Packed {
    pb::Packed { type_url: kind.url.to_owned(), value: resource.body }
}

/// The versions stay as they are: the salt is no part of the content.
pub fn salted(mut response: Response) -> Result<Response, Status> {
    if response.needs_salt {
        let add_salt = if response.kind == SECRET { salted_secret } else { salted_filter };
        for resource in &mut response.resources {
            resource.body =
                add_salt(&resource.body, rand::random()).map_err(|error| Status::internal(error.to_string()))?.into();
        }
    }
    Ok(response)
}

pub fn to_json(value: protobuf::Value) -> Value {
    match value.kind {
        None | Some(ValueKind::NullValue(_)) => Value::Null,
        Some(ValueKind::NumberValue(number)) if number.fract() == 0.0 => (number as i64).into(),
        Some(ValueKind::NumberValue(number)) => number.into(),
        Some(ValueKind::StringValue(text)) => text.into(),
        Some(ValueKind::BoolValue(flag)) => flag.into(),
        Some(ValueKind::StructValue(map)) => map.fields.into_iter().map(|(key, value)| (key, to_json(value))).collect(),
        Some(ValueKind::ListValue(list)) => list.values.into_iter().map(to_json).collect(),
    }
}
