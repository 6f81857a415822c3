//! The two variants of the protocol, to and from the state machine's messages.

use std::sync::Arc;

use prost::Message;
use rbacd_index::{Connection, DataPlane, Peer};
use rbacd_xds::{Interest, Request, Resource, ResourceType, Response};
use tonic::Status;

use super::pb;

pub trait Wire: Message + Default + 'static {
    type Response: Message + 'static;
    const IS_DELTA: bool;

    fn take_node(&mut self) -> Option<pb::Node>;
    /// `None` for a type that the data plane does not serve.
    fn into_request(self, plane: &dyn DataPlane) -> Option<Request>;
    fn response_message(response: Response) -> Self::Response;
}

pub fn connection(plane: &dyn DataPlane, node: pb::Node, delta: bool, peer: Peer) -> Connection {
    let version = node.user_agent_build_version.and_then(|build| build.version);
    Connection {
        description: plane.describe(&node.id, &node.metadata),
        id: node.id,
        version: version.map(|version| (version.major_number, version.minor_number, version.patch)),
        delta,
        peer,
    }
}

impl Wire for pb::DiscoveryRequest {
    type Response = pb::DiscoveryResponse;
    const IS_DELTA: bool = false;

    fn take_node(&mut self) -> Option<pb::Node> {
        self.node.take()
    }

    fn into_request(self, plane: &dyn DataPlane) -> Option<Request> {
        let interest = Interest::StateOfTheWorld { names: self.resource_names, version: self.version_info };
        request(plane, &self.type_url, self.response_nonce, self.error_detail, interest)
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

    fn into_request(self, plane: &dyn DataPlane) -> Option<Request> {
        let interest = Interest::Delta {
            subscribe: self.resource_names_subscribe,
            unsubscribe: self.resource_names_unsubscribe,
            held: self.initial_resource_versions.into_iter().collect(),
        };
        request(plane, &self.type_url, self.response_nonce, self.error_detail, interest)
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

fn request(
    plane: &dyn DataPlane,
    type_url: &str,
    nonce: String,
    error: Option<pb::ErrorDetail>,
    interest: Interest,
) -> Option<Request> {
    let error = error.map(|detail| String::from_utf8_lossy(&detail.message).into_owned());
    Some(Request { kind: plane.resource_types().iter().find(|kind| kind.url == type_url)?, nonce, error, interest })
}

fn packed(kind: &'static ResourceType, resource: Resource) -> pb::Packed {
    pb::Packed { type_url: kind.url.to_owned(), value: resource.body.clone() }
}

/// The versions stay as they are: the salt is no part of the content.
pub fn salted(plane: &dyn DataPlane, mut response: Response) -> Result<Response, Status> {
    if response.needs_salt {
        for resource in &mut response.resources {
            let salted = plane.salted(response.kind, &resource.body, rand::random());
            Arc::make_mut(&mut resource.0).body = salted.map_err(|error| Status::internal(error.to_string()))?;
        }
    }
    Ok(response)
}
