use rbacd_xds::Resource;

use super::{
    http::{HTTP_LISTENER, carrying_requests},
    members::{Endpoint, to_members},
    name::{DestinationName, Stage},
    sniffer::PACER,
};
use crate::{
    cluster::hand_over,
    proto::resource,
    tls::{HTTP_ALPN, TCP_ALPN},
};

/// Where connections to an address go. Without endpoints they are closed.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Destination {
    pub endpoints: Vec<Endpoint>,
    pub sni: String,
    /// A meshed endpoint needs to be told whether each connection is HTTP.
    pub needs_sniffing: bool,
    /// The Service declares the port as HTTP or gRPC, so it is requests that are balanced.
    pub is_http: bool,
}

impl Destination {
    pub fn cluster(&self, name: DestinationName) -> Resource {
        let text = name.to_string();
        let members = |alpn: &[&str]| to_members(&text, &self.endpoints, alpn, &self.sni);
        let cluster = match name.stage {
            Stage::Dialled | Stage::Lookup(_) if self.is_http => hand_over(&text, HTTP_LISTENER),
            Stage::Dialled | Stage::Lookup(_) if self.needs_sniffing => hand_over(&text, PACER),
            Stage::Dialled | Stage::Lookup(_) | Stage::Sniffed => members(&TCP_ALPN[..1]),
            // The far side's codec tells the HTTP versions apart by itself.
            Stage::Http => carrying_requests(members(&HTTP_ALPN[..1])),
        };
        resource(&text, &cluster)
    }
}

/// The stage that follows a destination's `cluster`, unless that holds the endpoints itself.
pub fn next_stage(cluster: &Resource) -> Option<Stage> {
    let leads_to = |listener| *cluster == resource(&cluster.name, &hand_over(&cluster.name, listener));
    [(Stage::Http, HTTP_LISTENER), (Stage::Sniffed, PACER)]
        .into_iter()
        .find_map(|(stage, listener)| leads_to(listener).then_some(stage))
}
