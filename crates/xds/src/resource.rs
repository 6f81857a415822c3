use std::{fmt, sync::Arc};

use bytes::Bytes;
use ring::digest::{Context, SHA256};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Kind {
    Cluster,
    Secret,
    Listener,
    Extension,
}

impl Kind {
    /// Each kind before those that refer to it by name without subscribing.
    pub const ALL: [Self; 4] = [Self::Cluster, Self::Secret, Self::Listener, Self::Extension];

    pub fn type_url(self) -> &'static str {
        match self {
            Self::Cluster => "type.googleapis.com/envoy.config.cluster.v3.Cluster",
            Self::Secret => "type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.Secret",
            Self::Listener => "type.googleapis.com/envoy.config.listener.v3.Listener",
            Self::Extension => "type.googleapis.com/envoy.config.core.v3.TypedExtensionConfig",
        }
    }

    pub fn from_type_url(url: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.type_url() == url)
    }

    /// The usual short name of its discovery service.
    pub fn service(self) -> &'static str {
        match self {
            Self::Cluster => "cds",
            Self::Secret => "sds",
            Self::Listener => "lds",
            Self::Extension => "ecds",
        }
    }

    /// Envoy asks for all of these at once, and tries a rejected one afresh when it comes again. The others it asks
    /// for by name, and when their rejected bytes come again it acknowledges them without applying them.
    pub(crate) fn is_wildcard(self) -> bool {
        matches!(self, Self::Cluster | Self::Listener)
    }
}

/// A hash of content, and so the same in every process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Version(u64);

impl Version {
    pub(crate) fn of_parts<T: AsRef<[u8]>>(parts: impl IntoIterator<Item = T>) -> Self {
        let mut context = Context::new(&SHA256);
        parts.into_iter().for_each(|part| context.update(part.as_ref()));
        Self(context.finish().as_ref().iter().take(8).fold(0, |number, byte| number << 8 | u64::from(*byte)))
    }

    /// Of resources in name order. Each one's version already covers its name.
    pub(crate) fn of_set(versions: impl IntoIterator<Item = Self>) -> Self {
        Self::of_parts(versions.into_iter().map(|version| version.0.to_be_bytes()))
    }

    /// `None` for a version that another control plane made.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        u64::from_str_radix(text, 16).ok().filter(|_| text.len() == 16).map(Self)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// Cheap to clone: all proxies that are offered a resource share its bytes.
#[derive(Clone, Debug, PartialEq)]
pub struct Resource {
    pub name: Arc<str>,
    pub version: Version,
    /// The encoded message, which contains its own name.
    pub body: Bytes,
}

impl Resource {
    pub fn new(name: &str, body: impl Into<Bytes>) -> Self {
        let body = body.into();
        Self { name: name.into(), version: Version::of_parts([&body]), body }
    }
}
