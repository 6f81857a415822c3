//! A layout's listeners, clusters and secrets.

use rbacd_xds::Resource;

use crate::{
    Epochs, Layout, Ports, Role, cluster,
    layout::Inbound,
    listener::{self, checkpoint},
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
        };
        listeners.extend(self.has_checkpoint().then(checkpoint::listener));
        listeners.into_iter().map(|listener| self.listener_resource(listener)).collect()
    }

    /// For a sidecar that has called something, in place of their namesakes among `listeners`.
    pub(crate) fn caller_listeners(&self, routes: &outbound::Routes) -> Vec<Resource> {
        let listeners = outbound::caller_listeners(&self.cluster_ranges, routes, self.mesh.protocol_detection_timeout);
        listeners.into_iter().map(|listener| self.listener_resource(listener)).collect()
    }

    pub fn clusters(&self) -> Vec<Resource> {
        let application = |inbound: &Inbound| {
            let name = inbound.cluster_name();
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
            .map(|cluster| self.cluster_resource(cluster))
            .collect()
    }

    pub fn secrets(&self) -> Vec<Resource> {
        self.cert_dir.as_deref().map(|folder| tls::secrets(folder, &self.revocations)).unwrap_or_default()
    }
}
