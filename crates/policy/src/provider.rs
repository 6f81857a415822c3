//! Extension providers: the external authorizers of CUSTOM policies.

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use self::ProviderFault::{LoneStar, Misconfigured};
use crate::{
    Code, Name, Node, Service,
    diagnostic::Diagnostics,
    document::{
        Shape::{self, Any, Bool, Closed, Integer, List, Map, Open, Text},
        read_duration,
    },
};

const BODY: Shape = Closed(&[("maxRequestBytes", Integer), ("allowPartialMessage", Bool), ("packAsBytes", Bool)]);
const AUTHORIZER: Shape = Open(&[
    ("service", Text),
    ("port", Integer),
    ("timeout", Text),
    ("failOpen", Bool),
    ("statusOnError", Any),
    ("includeRequestBodyInCheck", BODY),
    ("pathPrefix", Text),
    ("includeHeadersInCheck", List(&Text)),
    ("includeRequestHeadersInCheck", List(&Text)),
    ("includeAdditionalHeadersInCheck", Map(&Text)),
    ("headersToUpstreamOnAllow", List(&Text)),
    ("headersToDownstreamOnDeny", List(&Text)),
    ("headersToDownstreamOnAllow", List(&Text)),
]);
pub(crate) const PROVIDER: Shape =
    Open(&[("name", Text), ("envoyExtAuthzHttp", AUTHORIZER), ("envoyExtAuthzGrpc", AUTHORIZER)]);

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Clone, Debug, PartialEq)]
pub struct Provider {
    pub name: String,
    pub authorizer: Result<Authorizer, ProviderFault>,
}

/// Why a provider cannot be used, as the end of a sentence.
#[derive(Clone, Debug, PartialEq, Eq, Hash, thiserror::Error)]
pub enum ProviderFault {
    #[error("{0}")]
    Misconfigured(&'static str),
    #[error("has a lone star in `{0}`")]
    LoneStar(&'static str),
    #[error("names the Service {0}, which does not exist")]
    NoService(Name),
}

/// Why the CUSTOM rules of a workload deny instead of asking.
#[derive(Clone, Debug, PartialEq, Eq, Hash, thiserror::Error)]
pub enum AuthorizerError {
    #[error("the provider {0:?} {1}")]
    Provider(String, ProviderFault),
    #[error("a workload can have only one provider, but has {}", .0.join(" and "))]
    SeveralProviders(Vec<String>),
    #[error("the authorizer takes only mTLS, and this proxy has no --cert-dir")]
    NoCertificate,
    #[error("ztunnel cannot ask an authorizer")]
    Ztunnel,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Authorizer {
    pub host: String,
    /// Of a `service` that is written NAMESPACE/HOST.
    pub namespace: Option<String>,
    /// The ServiceEntry that says where `host` is, once resolved.
    pub entry: Option<Name>,
    pub port: u16,
    pub timeout: Duration,
    pub fail_open: bool,
    pub status_on_error: Option<u16>,
    pub body: Option<RequestBody>,
    pub protocol: AuthorizerProtocol,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RequestBody {
    pub max_bytes: u32,
    pub allow_partial: bool,
    pub as_bytes: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum AuthorizerProtocol {
    Grpc,
    Http(HttpAuthorizer),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct HttpAuthorizer {
    pub path_prefix: String,
    pub request_headers: Vec<String>,
    pub additional_headers: BTreeMap<String, String>,
    pub upstream_on_allow: Vec<String>,
    pub downstream_on_deny: Vec<String>,
    pub downstream_on_allow: Vec<String>,
}

impl Provider {
    /// A faulty provider is a warning: the mesh stays usable, and the provider's rules deny.
    pub(crate) fn read_all(list: &Node, report: &mut Diagnostics) -> Vec<Self> {
        let read = |node: &Node| {
            let name = node.get("name").string();
            let (http, grpc) = (node.get("envoyExtAuthzHttp"), node.get("envoyExtAuthzGrpc"));
            if http.is_null() && grpc.is_null() {
                return Self { name, authorizer: Err(Misconfigured("is not an external authorizer")) };
            }
            let authorizer = if list.items().iter().filter(|other| other.get("name").text() == Some(&name)).count() > 1
            {
                Err(Misconfigured("is defined more than once"))
            } else if !Name::new(&name, "x").is_legal() {
                Err(Misconfigured("needs a name of at most 63 lower-case letters, digits and inner hyphens"))
            } else if http.is_null() {
                Authorizer::read(grpc, AuthorizerProtocol::Grpc)
            } else {
                HttpAuthorizer::read(http)
                    .and_then(|settings| Authorizer::read(http, AuthorizerProtocol::Http(settings)))
            };
            if let Err(reason) = &authorizer {
                let message = format!("the provider {name:?} {reason}, so the CUSTOM rules that name it deny");
                report.warn(node.position, Code::FaultyProvider, message, "correct the provider");
            }
            Self { name, authorizer }
        };
        list.items().iter().map(read).collect()
    }
}

impl Authorizer {
    /// The Service that a cluster-local host names.
    pub fn service_name(&self) -> Option<Name> {
        Service::named_by(&self.host)
    }

    fn read(node: &Node, protocol: AuthorizerProtocol) -> Result<Self, ProviderFault> {
        let service = node.get("service").string();
        let (namespace, host) = service.split_once('/').map_or((None, &*service), |(own, host)| (Some(own), host));
        if !is_host(host) {
            return Err(Misconfigured("needs a `service` written HOST or NAMESPACE/HOST"));
        }
        let port = node
            .get("port")
            .integer()
            .filter(|port| *port != 0)
            .ok_or(Misconfigured("needs a `port` from 1 to 65535"))?;
        let timeout = node.get("timeout").text().map_or(Some(DEFAULT_TIMEOUT), read_duration);
        let status = node.get("statusOnError");
        let status_on_error = match status.text().map_or(status.integer(), |text| text.parse().ok()) {
            Some(code) if is_envoy_status(code) => Some(code),
            None if status.is_null() || status.text() == Some("") => None,
            _ => return Err(Misconfigured("has a `statusOnError` that is no HTTP status")),
        };
        let body = node.entry("includeRequestBodyInCheck").map(|entry| RequestBody {
            max_bytes: entry.value.get("maxRequestBytes").integer().unwrap_or_default(),
            allow_partial: entry.value.get("allowPartialMessage").is_true(),
            as_bytes: entry.value.get("packAsBytes").is_true(),
        });
        if body.as_ref().is_some_and(|body| body.max_bytes == 0) {
            return Err(Misconfigured("needs a `maxRequestBytes` above zero"));
        }
        Ok(Self {
            host: host.to_owned(),
            namespace: namespace.map(str::to_owned),
            entry: None,
            port,
            timeout: timeout.ok_or(Misconfigured("has a `timeout` that is no duration"))?,
            fail_open: node.get("failOpen").is_true(),
            status_on_error,
            body,
            protocol,
        })
    }
}

pub(crate) fn is_host(text: &str) -> bool {
    Name::new("x", &text.to_ascii_lowercase().replace('_', "x")).is_legal() || text.parse::<IpAddr>().is_ok()
}

/// The codes in Envoy's status enum.
fn is_envoy_status(code: u16) -> bool {
    matches!(code, 100 | 200..=208 | 226 | 300..=305 | 307 | 308 | 400..=417 | 421..=424 | 426 | 428 | 429 | 431)
        || matches!(code, 500..=508 | 510 | 511)
}

impl HttpAuthorizer {
    fn read(node: &Node) -> Result<Self, ProviderFault> {
        let path_prefix = node.get("pathPrefix").string();
        if !path_prefix.is_empty() && (!path_prefix.starts_with('/') || path_prefix.contains(char::is_control)) {
            return Err(Misconfigured("has a `pathPrefix` that is not a path starting with a slash"));
        }
        let headers = |key: &'static str| {
            let names = node.get(key).strings();
            if names.iter().any(|name| name == "*") { Err(LoneStar(key)) } else { Ok(names) }
        };
        let additional_headers = node.get("includeAdditionalHeadersInCheck").string_map();
        let is_sendable = |(name, value): (&String, &String)| {
            http::HeaderName::try_from(name).is_ok()
                && http::HeaderValue::try_from(value).is_ok()
                && value.len() <= 16384
        };
        if !additional_headers.iter().all(is_sendable) {
            return Err(Misconfigured("has a malformed header in `includeAdditionalHeadersInCheck`"));
        }
        let mut request_headers = headers("includeRequestHeadersInCheck")?;
        if request_headers.is_empty() {
            request_headers = headers("includeHeadersInCheck")?;
        }
        Ok(Self {
            path_prefix,
            request_headers,
            additional_headers,
            upstream_on_allow: headers("headersToUpstreamOnAllow")?,
            downstream_on_deny: headers("headersToDownstreamOnDeny")?,
            downstream_on_allow: headers("headersToDownstreamOnAllow")?,
        })
    }
}
