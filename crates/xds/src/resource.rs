use std::{fmt, sync::Arc};

use bytes::Bytes;
use ring::digest::{Context, SHA256};

/// One type of resource, and how a data plane's proxies treat it.
#[derive(Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ResourceType {
    pub url: &'static str,
    /// The usual short name of its discovery service.
    pub service: &'static str,
    pub scope: Scope,
    /// After a NACK, the proxy still reports the old version of a resource that it did replace.
    pub misreports_after_nack: bool,
    /// The proxy rejects these for as long as one that they name, of this other type, stands rejected.
    pub depends_on: Option<&'static ResourceType>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Scope {
    /// The proxy asks for all at once, drops what is left out, and tries a rejected one afresh when it comes again.
    Wildcard,
    /// The proxy asks for each by name. When rejected bytes come again, it ACKs them without applying them.
    Named,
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
    pub fn of_set(versions: impl IntoIterator<Item = Self>) -> Self {
        Self::of_parts(versions.into_iter().map(|version| version.0.to_be_bytes()))
    }

    /// `None` for a version that another control plane made.
    pub fn parse(text: &str) -> Option<Self> {
        u64::from_str_radix(text, 16).ok().filter(|_| text.len() == 16).map(Self)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// One pointer, since every proxy that is offered a resource keeps it.
#[derive(Clone, Debug, PartialEq, derive_more::Deref)]
pub struct Resource(#[deref(forward)] pub Arc<Encoded>);

#[derive(Clone, Debug, PartialEq)]
pub struct Encoded {
    pub name: Arc<str>,
    pub version: Version,
    /// The encoded message, which contains its own name. Empty while it is kept elsewhere.
    pub body: Bytes,
    elsewhere: Option<BodySource>,
}

#[derive(Clone)]
struct BodySource(Arc<dyn Fn() -> Bytes + Send + Sync>);

impl fmt::Debug for BodySource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("BodySource")
    }
}

/// The version tells two bodies apart.
impl PartialEq for BodySource {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Resource {
    pub fn new(name: &str, body: impl Into<Bytes>) -> Self {
        let body = body.into();
        Self(Arc::new(Encoded { name: name.into(), version: Version::of_parts([&body]), body, elsewhere: None }))
    }

    /// The same resource without its body, which `source` gives back. It can be offered; `whole` makes it fit to send.
    pub fn with_body_from(&self, source: impl Fn() -> Bytes + Send + Sync + 'static) -> Self {
        let elsewhere = Some(BodySource(Arc::new(source)));
        Self(Arc::new(Encoded { body: Bytes::new(), elsewhere, ..Encoded::clone(self) }))
    }

    pub fn is_whole(&self) -> bool {
        self.elsewhere.is_none()
    }

    pub fn whole(&self) -> Self {
        let Some(BodySource(source)) = &self.elsewhere else { return self.clone() };
        Self(Arc::new(Encoded { body: source(), elsewhere: None, ..Encoded::clone(self) }))
    }
}
