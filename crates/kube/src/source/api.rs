//! Lists and watches, each request with a deadline.

use std::{collections::HashSet, fmt::Display, time::Duration};

use bytes::Bytes;
use futures::{AsyncBufReadExt, Stream, StreamExt};
use http::{
    Request,
    header::{ACCEPT, CONTENT_TYPE},
};
use kube::core::Status;
use rbacd_policy::Name;
use rbacd_sources::root_cause;
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::task::spawn_blocking;

use super::{
    heads,
    item::{Head, Item, Metadata, Version},
    resource::{Resource, VERSION},
};
use crate::cluster::{BULK, Cluster, Error, PROBE, within};

/// The server ends each watch after this long, so a connection that stays silent for longer is dead.
pub(super) const WATCH_DURATION: Duration = Duration::from_secs(60);
const JSON: &str = "application/json";
/// Reading an event of this size would keep a worker from its pushes for some milliseconds.
const LARGE_EVENT_BYTES: usize = 32 << 10;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Fault {
    /// Its CRD is not installed.
    NotServed,
    /// Its CRD is from before `v1`. That is not the same as having no such objects.
    Outdated,
    Forbidden {
        verb: &'static str,
    },
    /// The version to go on from is too old, which only a new list mends.
    Expired,
    Unreachable(String),
}

impl Fault {
    fn of(error: Error, verb: &'static str) -> Self {
        match error {
            Error::Status { code: 401, .. } => Self::Unreachable("it refuses the credentials".to_owned()),
            Error::Status { code: 403, .. } => Self::Forbidden { verb },
            Error::Status { code: 404, .. } => Self::NotServed,
            Error::Status { code: 409 | 410, .. } => Self::Expired,
            Error::Status { code, message, .. } => {
                Self::Unreachable(format!("it answers {code}: {}", message.escape_debug()))
            }
            Error::Timeout(waited) => Self::silence(waited),
            Error::Unreachable(cause) => Self::Unreachable(cause),
            other => Self::Unreachable(other.to_string()),
        }
    }

    fn unreadable(error: impl Display) -> Self {
        Self::Unreachable(format!("its answer cannot be read: {error}"))
    }

    pub fn silence(waited: Duration) -> Self {
        // The client retries a 429 by itself, so throttling looks like silence from here.
        Self::Unreachable(format!("no answer in {} s; it hangs, or throttles rbacd", waited.as_secs()))
    }

    /// Whether it only means that there is no `resource` to read.
    pub fn is_absence_of(&self, resource: &Resource) -> bool {
        match self {
            Self::NotServed => resource.is_optional(),
            Self::Outdated => resource.is_advisory(),
            Self::Forbidden { verb: "list" } => resource.may_be_withheld(),
            _ => false,
        }
    }

    pub fn describe(&self, resource: &Resource) -> String {
        match self {
            Self::NotServed => format!("the CRD {resource} is not installed; apply deploy/crds.yaml or Istio's CRDs"),
            Self::Outdated => format!("the CRD {resource} does not serve {VERSION}; install Istio's of 1.22 or later"),
            Self::Forbidden { verb } => format!("no permission to {verb} {resource}; grant it to rbacd's account"),
            Self::Expired => format!("the list of {resource} expired while it was read"),
            Self::Unreachable(cause) => format!("the Kubernetes API is unreachable: {cause}"),
        }
    }
}

impl From<serde_json::Error> for Fault {
    fn from(error: serde_json::Error) -> Self {
        Self::unreadable(error)
    }
}

pub(super) struct List<T> {
    pub version: Version,
    pub items: Vec<T>,
}

/// Which objects exist at `version`, and the version of the one that was written last.
pub(super) struct Inventory {
    pub version: Version,
    pub newest: Version,
    pub names: HashSet<Name>,
}

pub(super) enum Event {
    Put(Box<Item>),
    Delete(Name, Version),
    Bookmark(Version),
}

impl Event {
    pub fn version(&self) -> Version {
        match self {
            Self::Put(item) => item.version,
            Self::Delete(_, version) | Self::Bookmark(version) => *version,
        }
    }

    fn read(resource: &Resource, line: &str) -> Result<Self, Fault> {
        #[derive(Deserialize)]
        struct Line<'a> {
            r#type: &'a str,
            object: &'a RawValue,
        }
        let Line { r#type, object } = serde_json::from_str(line)?;
        let metadata = || serde_json::from_str(object.get()).map(|head: Head| head.metadata);
        match r#type {
            "ADDED" | "MODIFIED" => Ok(Self::Put(Item::read(resource, object)?.into())),
            "DELETED" => Ok(metadata().and_then(|gone| Ok(Self::Delete(gone.name(), gone.version()?)))?),
            "BOOKMARK" => Ok(Self::Bookmark(metadata()?.version()?)),
            _ => Err(Fault::of(kube::Error::Api(serde_json::from_str(object.get())?).into(), "watch")),
        }
    }
}

#[derive(Deserialize)]
struct Page<'a> {
    metadata: Metadata,
    #[serde(borrow)]
    items: Option<Vec<&'a RawValue>>,
}

/// How the pages of a list are asked for and read.
struct Format<T> {
    media_type: &'static str,
    page_size: &'static str,
    read: fn(&Resource, &[u8]) -> ReadPage<T>,
}

type ReadPage<T> = anyhow::Result<(Metadata, Vec<T>)>;

const OBJECTS: Format<Item> = Format { media_type: JSON, page_size: "500", read: read_objects };
const HEADS: Format<(Name, Version)> =
    Format { media_type: heads::MEDIA_TYPE, page_size: "5000", read: |_, page| heads::read(page) };

#[derive(Clone)]
pub(super) struct Api(kube::Client);

impl Api {
    pub fn new(cluster: &Cluster) -> Self {
        Self(cluster.client.clone())
    }

    /// Any answer at all shows that the server lives.
    pub async fn probe(&self) -> Result<(), Fault> {
        match within(PROBE, self.0.request_text(get("/version", JSON)?)).await {
            Ok(_) | Err(Error::Status { .. }) => Ok(()),
            Err(error) => Err(Fault::of(error, "get")),
        }
    }

    pub async fn list(&self, resource: &Resource) -> Result<List<Item>, Fault> {
        self.list_pages(resource, None, None, OBJECTS).await
    }

    pub async fn list_in(&self, resource: &Resource, namespace: &str) -> Result<List<Item>, Fault> {
        self.list_pages(resource, Some(namespace), None, OBJECTS).await
    }

    pub async fn inventory(&self, resource: &Resource, namespace: Option<&str>) -> Result<Inventory, Fault> {
        let List { version, items } = self.list_pages(resource, namespace, None, HEADS).await?;
        let newest = items.iter().map(|(_, version)| *version).max().unwrap_or_default();
        Ok(Inventory { version, newest, names: items.into_iter().map(|(name, _)| name).collect() })
    }

    /// The version of the last write to any object that a field selector matches, or 0.
    pub async fn newest(&self, resource: &Resource, selector: Option<&str>) -> Result<Version, Fault> {
        let list = self.list_pages(resource, None, selector, HEADS).await?;
        Ok(list.items.into_iter().map(|(_, version)| version).max().unwrap_or_default())
    }

    async fn list_pages<T: Send + 'static>(
        &self,
        resource: &Resource,
        namespace: Option<&str>,
        selector: Option<&str>,
        format: Format<T>,
    ) -> Result<List<T>, Fault> {
        let (mut items, mut next) = (Vec::new(), String::new());
        loop {
            // Naming no resourceVersion asks for the latest state, never a cache's older one.
            let mut query = vec![("limit", format.page_size), ("continue", &next)];
            query.extend(selector.map(|selector| ("fieldSelector", selector)));
            let url = resource.url(VERSION, namespace, &query);
            let page = match in_time(self.fetch(get(&url, format.media_type)?), "list").await {
                Err(Fault::NotServed) => {
                    let older = resource.url("v1beta1", None, &[("limit", "1")]);
                    in_time(self.fetch(get(&older, heads::MEDIA_TYPE)?), "list").await?;
                    return Err(Fault::Outdated);
                }
                page => page?,
            };
            let resource = resource.clone();
            let (metadata, page) =
                off_thread(move || (format.read)(&resource, &page).map_err(Fault::unreadable)).await?;
            items.extend(page);
            if metadata.r#continue.is_empty() {
                return Ok(List { version: metadata.version()?, items });
            }
            next = metadata.r#continue;
        }
    }

    /// The client's own calls take every answer for text.
    async fn fetch(&self, request: Request<Vec<u8>>) -> kube::Result<Bytes> {
        let (head, body) = self.0.send(request.map(Into::into)).await?.into_parts();
        let body = body.collect_bytes().await?;
        if head.status.is_success() {
            return Ok(body);
        }
        let bare = || Status::failure(head.status.canonical_reason().unwrap_or_default(), "");
        let status = serde_json::from_slice(&body).unwrap_or_else(|_| bare());
        Err(kube::Error::Api(status.with_code(head.status.as_u16()).boxed()))
    }

    /// A merge patch. A conflict counts as `Expired`.
    pub async fn patch(&self, url: &str, patch: &serde_json::Value) -> Result<(), Fault> {
        let request = Request::patch(url).header(CONTENT_TYPE, "application/merge-patch+json").header(ACCEPT, JSON);
        let request = request.body(patch.to_string().into()).map_err(|error| Fault::Unreachable(error.to_string()))?;
        in_time(self.0.request_text(request), "patch").await.map(drop)
    }

    /// The events after `version`.
    pub async fn watch<'a>(
        &self,
        resource: &'a Resource,
        version: Version,
    ) -> Result<impl Stream<Item = Result<Event, Fault>> + use<'a>, Fault> {
        let (version, seconds) = (version.to_string(), WATCH_DURATION.as_secs().to_string());
        let query = [
            ("watch", "true"),
            ("allowWatchBookmarks", "true"),
            ("resourceVersion", &version),
            ("timeoutSeconds", &seconds),
        ];
        let body = in_time(self.0.request_stream(get(&resource.url(VERSION, None, &query), JSON)?), "watch").await?;
        Ok(body.lines().then(move |line| async move {
            let line = line.map_err(|error| Fault::Unreachable(root_cause(&error)))?;
            if line.len() < LARGE_EVENT_BYTES {
                return Event::read(resource, &line);
            }
            let resource = resource.clone();
            off_thread(move || Event::read(&resource, &line)).await
        }))
    }
}

fn read_objects(resource: &Resource, page: &[u8]) -> ReadPage<Item> {
    let page: Page = serde_json::from_slice(page)?;
    let items = page.items.into_iter().flatten().map(|json| Item::read(resource, json));
    Ok((page.metadata, items.collect::<Result<_, _>>()?))
}

/// The runtime's workers have pushes to make.
async fn off_thread<T: Send + 'static>(read: impl FnOnce() -> Result<T, Fault> + Send + 'static) -> Result<T, Fault> {
    spawn_blocking(read).await.map_err(|error| Fault::Unreachable(error.to_string()))?
}

fn get(url: &str, accept: &str) -> Result<Request<Vec<u8>>, Fault> {
    Request::get(url).header(ACCEPT, accept).body(Vec::new()).map_err(|error| Fault::Unreachable(error.to_string()))
}

async fn in_time<T>(request: impl Future<Output = kube::Result<T>>, verb: &'static str) -> Result<T, Fault> {
    within(BULK, request).await.map_err(|error| Fault::of(error, verb))
}
