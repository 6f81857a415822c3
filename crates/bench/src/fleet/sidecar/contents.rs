//! What a sidecar needs to know of a resource.

use std::{collections::HashMap, sync::Arc};

use anyhow::Result;
use envoy_types::pb::envoy::{
    config::{
        cluster::v3::Cluster,
        core::v3::{TransportSocket, transport_socket},
        listener::v3::{Listener, filter},
    },
    extensions::{
        filters::network::http_connection_manager::v3::{HttpConnectionManager, http_filter},
        transport_sockets::tls::v3::{CommonTlsContext, common_tls_context::ValidationContextType},
    },
};
use parking_lot::Mutex;
use prost::{Message, Name};

use crate::fleet::marker::Marker;

const MAX_REMEMBERED: usize = 10_000;
const LARGEST_REMEMBERED: usize = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Kind {
    Cluster,
    Listener,
    Filter,
    Secret,
}

impl Kind {
    pub const ALL: [Self; 4] = [Self::Cluster, Self::Listener, Self::Filter, Self::Secret];

    pub fn type_url(self) -> &'static str {
        match self {
            Self::Cluster => "type.googleapis.com/envoy.config.cluster.v3.Cluster",
            Self::Listener => "type.googleapis.com/envoy.config.listener.v3.Listener",
            Self::Filter => "type.googleapis.com/envoy.config.core.v3.TypedExtensionConfig",
            Self::Secret => "type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.Secret",
        }
    }

    /// The others are asked for by name.
    pub fn is_wildcard(self) -> bool {
        matches!(self, Self::Cluster | Self::Listener)
    }
}

#[derive(Default)]
pub struct Contents {
    pub references: Vec<(Kind, String)>,
    pub markers: Vec<Marker>,
}

/// Parses equal bytes once for all sidecars.
#[derive(Default)]
pub struct Parser(Mutex<HashMap<Vec<u8>, Arc<Contents>>>);

impl Parser {
    pub fn parse(&self, kind: Kind, body: Vec<u8>) -> Result<Arc<Contents>> {
        if kind == Kind::Filter && body.len() > LARGEST_REMEMBERED {
            return Ok(Arc::new(Contents { markers: Marker::all_in(&body), ..Contents::default() }));
        }
        if let Some(known) = self.0.lock().get(&body) {
            return Ok(known.clone());
        }
        let mut contents = Contents { markers: Marker::all_in(&body), ..Contents::default() };
        match kind {
            Kind::Cluster => contents.follow_socket(Cluster::decode(&*body)?.transport_socket)?,
            Kind::Listener => contents.follow_listener(Listener::decode(&*body)?)?,
            Kind::Filter | Kind::Secret => {}
        }
        let (contents, mut known) = (Arc::new(contents), self.0.lock());
        if known.len() >= MAX_REMEMBERED {
            known.clear();
        }
        known.insert(body, contents.clone());
        Ok(contents)
    }
}

/// The field that the upstream and the downstream TLS context share.
#[derive(Clone, PartialEq, Message)]
struct TlsContext {
    #[prost(message, optional, tag = "1")]
    common: Option<CommonTlsContext>,
}

impl Contents {
    fn follow_listener(&mut self, listener: Listener) -> Result<()> {
        for chain in listener.filter_chains.into_iter().chain(listener.default_filter_chain) {
            self.follow_socket(chain.transport_socket)?;
            for filter in chain.filters {
                match filter.config_type {
                    Some(filter::ConfigType::ConfigDiscovery(_)) => self.references.push((Kind::Filter, filter.name)),
                    Some(filter::ConfigType::TypedConfig(any)) if any.type_url == HttpConnectionManager::type_url() => {
                        self.follow_http(HttpConnectionManager::decode(&*any.value)?);
                    }
                    _ => {}
                }
            }
        }
        Ok(())
    }

    fn follow_http(&mut self, manager: HttpConnectionManager) {
        for filter in manager.http_filters {
            if let Some(http_filter::ConfigType::ConfigDiscovery(_)) = filter.config_type {
                self.references.push((Kind::Filter, filter.name));
            }
        }
    }

    fn follow_socket(&mut self, socket: Option<TransportSocket>) -> Result<()> {
        let tls = socket.filter(|socket| socket.name == "envoy.transport_sockets.tls");
        let Some(transport_socket::ConfigType::TypedConfig(any)) = tls.and_then(|socket| socket.config_type) else {
            return Ok(());
        };
        let common = TlsContext::decode(&*any.value)?.common.unwrap_or_default();
        let roots = match common.validation_context_type {
            Some(ValidationContextType::CombinedValidationContext(both)) => both.validation_context_sds_secret_config,
            Some(ValidationContextType::ValidationContextSdsSecretConfig(roots)) => Some(roots),
            _ => None,
        };
        let secrets = common.tls_certificate_sds_secret_configs.into_iter().chain(roots);
        self.references.extend(secrets.map(|secret| (Kind::Secret, secret.name)));
        Ok(())
    }
}
