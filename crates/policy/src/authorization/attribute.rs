//! What a condition can look at, and the values that each attribute takes.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::{Code, Diagnostic, Template};

/// A regex built from a value stays below the program size that the bootstrap allows.
const MAX_REGEX_COST: usize = 16_000;
const REGEX_COST_OF_STAR: usize = 16;
const REGEX_COST_OF_SLASH: usize = 80;
const MAX_SERVICE_ACCOUNT_LENGTH: usize = 320;

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Attribute {
    Principal,
    Namespace,
    /// Values are `namespace/account`.
    ServiceAccount,
    TrustDomain,
    SourceIp,
    RemoteIp,
    RequestPrincipal,
    /// The path to a claim of the token.
    Claim(Vec<String>),
    Header(String),
    Host,
    Method,
    Path,
    Port,
    DestinationIp,
    Sni,
    Metadata {
        filter: String,
        key: String,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, derive_more::Display)]
pub enum Value {
    Text(String),
    Range(IpNet),
    Port(u16),
    Template(Template),
}

impl Value {
    pub fn text(&self) -> Option<&str> {
        match self {
            Self::Text(text) => Some(text),
            _ => None,
        }
    }
}

pub(super) const PLAIN_KEYS: [(&str, Attribute); 10] = [
    ("source.principal", Attribute::Principal),
    ("source.namespace", Attribute::Namespace),
    ("source.serviceAccount", Attribute::ServiceAccount),
    ("source.trustDomain", Attribute::TrustDomain),
    ("source.ip", Attribute::SourceIp),
    ("remote.ip", Attribute::RemoteIp),
    ("request.auth.principal", Attribute::RequestPrincipal),
    ("destination.port", Attribute::Port),
    ("destination.ip", Attribute::DestinationIp),
    ("connection.sni", Attribute::Sni),
];

pub(super) enum KeyFault {
    Unknown,
    /// Passes Istio's validation, yet Istio cannot translate it either.
    Untranslatable,
}

impl Attribute {
    pub fn is_http_only(&self) -> bool {
        self.is_token() || matches!(self, Self::Header(_) | Self::Host | Self::Method | Self::Path)
    }

    /// Read from the caller's certificate, so absent in plaintext.
    pub fn is_peer_identity(&self) -> bool {
        matches!(self, Self::Principal | Self::Namespace | Self::ServiceAccount | Self::TrustDomain)
    }

    pub fn is_token(&self) -> bool {
        matches!(self, Self::RequestPrincipal | Self::Claim(_))
    }

    /// Host names have no case, however the condition spells the header.
    pub fn is_host(&self) -> bool {
        match self {
            Self::Header(name) => name.eq_ignore_ascii_case(":authority") || name.eq_ignore_ascii_case("host"),
            other => *other == Self::Host,
        }
    }

    pub(super) fn from_field(positive_name: &str) -> Option<Self> {
        Some(match positive_name {
            "principals" => Self::Principal,
            "namespaces" => Self::Namespace,
            "serviceAccounts" => Self::ServiceAccount,
            "trustDomains" => Self::TrustDomain,
            "ipBlocks" => Self::SourceIp,
            "remoteIpBlocks" => Self::RemoteIp,
            "requestPrincipals" => Self::RequestPrincipal,
            "hosts" => Self::Host,
            "methods" => Self::Method,
            "paths" => Self::Path,
            "ports" => Self::Port,
            _ => return None,
        })
    }

    pub(super) fn from_key(key: &str) -> Result<Self, KeyFault> {
        match key {
            "request.auth.audiences" => return Ok(Self::Claim(vec!["aud".to_owned()])),
            "request.auth.presenter" => return Ok(Self::Claim(vec!["azp".to_owned()])),
            _ => {}
        }
        if let Some((_, attribute)) = PLAIN_KEYS.iter().find(|(name, _)| *name == key) {
            return Ok(attribute.clone());
        }
        let (stem, inner) = key.strip_suffix(']').and_then(|key| key.split_once('[')).ok_or(KeyFault::Unknown)?;
        if inner.is_empty() || key.contains(char::is_control) {
            return Err(KeyFault::Unknown);
        }
        match stem {
            "request.headers" => Ok(Self::Header(inner.to_owned())),
            "request.auth.claims" => claim_path(inner).map(Self::Claim).ok_or(KeyFault::Untranslatable),
            _ if stem.starts_with("request.headers") || stem.starts_with("request.auth.claims") => {
                Err(KeyFault::Untranslatable)
            }
            _ => match stem.strip_prefix("experimental.").filter(|filter| filter.starts_with("envoy.filters.")) {
                Some(filter) => Ok(Self::Metadata { filter: filter.to_owned(), key: inner.to_owned() }),
                None => Err(KeyFault::Unknown),
            },
        }
    }

    /// `namespace` is the policy's, which a bare service account belongs to.
    pub(super) fn read_value(&self, text: &str, namespace: &str) -> Result<Value, Box<Diagnostic>> {
        let refuse = |code, reason: &str, remedy: &str| {
            let shown: String = text.chars().take(100).collect();
            Box::new(Diagnostic::error(code, format!("{shown:?} {reason}"), remedy))
        };
        if text.is_empty() {
            return Err(refuse(Code::EmptyValue, "is empty", "remove it, or write \"*\" for any value"));
        }
        let regex_cost = match self {
            Self::Path => text.len() + REGEX_COST_OF_SLASH * text.matches('/').count(),
            _ if self.is_peer_identity() => text.len() + REGEX_COST_OF_STAR * text.matches('*').count(),
            _ => 0,
        };
        if regex_cost > MAX_REGEX_COST {
            return Err(refuse(Code::LimitExceeded, "is too long for Envoy to match", "shorten it"));
        }
        match self {
            Self::SourceIp | Self::RemoteIp | Self::DestinationIp => {
                read_range(text).map(Value::Range).ok_or_else(|| {
                    let remedy = "write it like 192.0.2.7, 192.0.2.0/24 or 2001:db8::/32, without leading zeros";
                    refuse(Code::InvalidAddress, "is not an IP address or range", remedy)
                })
            }
            Self::Port => text.parse().ok().filter(|_| !text.starts_with('+')).map(Value::Port).ok_or_else(|| {
                refuse(Code::InvalidPort, "is not a port", "write the workload's port as a number from 0 to 65535")
            }),
            Self::Path if text.contains(['{', '}']) => Template::parse(text)
                .map(Value::Template)
                .map_err(|reason| refuse(Code::InvalidTemplate, reason, "write a template like /users/{*}/files/{**}")),
            Self::ServiceAccount => {
                let (namespace, account) = text.split_once('/').unwrap_or((namespace, text));
                let malformed =
                    namespace.is_empty() || account.is_empty() || account.contains('/') || text.contains('*');
                if malformed || text.len() > MAX_SERVICE_ACCOUNT_LENGTH {
                    let remedy = "write NAMESPACE/ACCOUNT or ACCOUNT, in at most 320 characters and without a star";
                    return Err(refuse(Code::InvalidServiceAccount, "is not a service account", remedy));
                }
                Ok(Value::Text(format!("{namespace}/{account}")))
            }
            Self::TrustDomain if text.matches('*').count() > 1 || text.trim_matches('*').contains('*') => {
                Err(refuse(Code::InvalidTrustDomain, "has a misplaced star", "use at most one star, at either end"))
            }
            _ => Ok(Value::Text(text.to_owned())),
        }
    }
}

/// `a][b` is a nested claim. If the brackets do not pair up, all of it is one name.
fn claim_path(inner: &str) -> Option<Vec<String>> {
    let names: Vec<String> = inner.split("][").map(str::to_owned).collect();
    if names.iter().any(|name| name.contains(['[', ']'])) {
        return Some(vec![inner.to_owned()]);
    }
    (!names.iter().any(String::is_empty)).then_some(names)
}

fn read_range(text: &str) -> Option<IpNet> {
    // `IpNet`'s own parser takes leading zeros, which other tools read as octal.
    let Some((address, length)) = text.split_once('/') else {
        return text.parse::<IpAddr>().ok().map(IpNet::from);
    };
    let bits: u8 = length.parse().ok().filter(|bits: &u8| bits.to_string() == length)?;
    IpNet::new(address.parse().ok()?, bits).ok()
}
