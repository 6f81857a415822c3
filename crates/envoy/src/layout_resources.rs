//! A layout's listeners, clusters and secrets.

use rbacd_policy::Transport;
use rbacd_xds::Resource;

use crate::{
    Epochs, Layout, Ports, Role, cluster,
    layout::Inbound,
    listener::{self, checkpoint, informer, tunnel_end},
    outbound, tls,
};

impl Layout {
    pub fn listeners(&self, epochs: &Epochs) -> Vec<Resource> {
        let mut listeners = match &self.role {
            Role::OwnListeners => Vec::new(),
            Role::Standalone { listen, .. } => {
                listen.iter().filter_map(|exposure| listener::standalone(self, exposure, epochs)).collect()
            }
            Role::Sidecar => listener::server_first(self, epochs)
                .into_iter()
                .chain([listener::captured(self, epochs)])
                .chain(outbound::listeners(&self.cluster_ranges))
                .collect(),
            Role::Waypoint { address } => vec![listener::for_tunnels(self, *address)],
        };
        listeners.extend(self.has_checkpoint().then(|| checkpoint::listener(self.is_waypoint())));
        listeners.extend(self.entrances.iter().map(|entrance| listener::entrance(self, entrance, epochs)));
        listeners.extend(self.opens_tunnels.then(outbound::tunnel::listener));
        // The informer is there before any provider is, or a first check could fail open.
        if self.takes_tunnels() {
            listeners.extend([tunnel_end::dispatcher(self), informer::listener()]);
        }
        listeners.into_iter().map(|listener| self.listener_resource(listener)).collect()
    }

    /// For a sidecar that has called something, in place of their namesakes among `listeners`.
    pub(crate) fn caller_listeners(&self, routes: &outbound::Routes) -> Vec<Resource> {
        let listeners = outbound::caller_listeners(&self.cluster_ranges, routes, self.mesh.protocol_detection_timeout);
        listeners.into_iter().map(|listener| self.listener_resource(listener)).collect()
    }

    pub fn clusters(&self) -> Vec<Resource> {
        let application = |inbound: &Inbound| {
            let name = inbound.cluster_name(Transport::Tcp);
            let cluster = match (&self.role, &inbound.ports) {
                (Role::Standalone { app_host, .. }, Ports::One(port)) => cluster::to_host(&name, app_host, *port),
                _ => cluster::to_captured_application(&name),
            };
            cluster::speaking_to_application(inbound.upstream, &self.limits, cluster)
        };
        let passthrough = (self.role == Role::Sidecar).then(|| cluster::to_original_destination(outbound::PASSTHROUGH));
        self.inbound
            .iter()
            .map(application)
            .chain(passthrough)
            .chain(self.tcp_ports().next().map(|_| cluster::to_internal_listener(cluster::HOLD, cluster::HOLD)))
            .chain(self.has_checkpoint().then(checkpoint::cluster))
            .chain(self.opens_tunnels.then(|| outbound::tunnel::cluster(&self.mesh)))
            .chain(
                self.takes_tunnels().then(|| [tunnel_end::to_dispatcher(), informer::cluster()]).into_iter().flatten(),
            )
            .chain(self.entrances.iter().flat_map(tunnel_end::to_entrance))
            .map(|cluster| self.cluster_resource(cluster))
            .collect()
    }

    pub fn secrets(&self) -> Vec<Resource> {
        self.cert_dir.as_deref().map(|folder| tls::secrets(folder, &self.revocations)).unwrap_or_default()
    }
}
