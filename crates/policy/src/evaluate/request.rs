//! A request as a caller sends it, and as Envoy's filters then see it.

use std::net::{IpAddr, Ipv4Addr};

use serde_json::{Map, Value};

use super::{normalize_path, respelling};
use crate::{Profile, Verdicts};

/// Envoy joins repeated lines of these with commas, and keeps all others apart.
const JOINED_HEADERS: [&str; 12] = [
    "accept",
    "accept-encoding",
    "authorization",
    "cache-control",
    "content-type",
    "origin",
    "referer",
    "user-agent",
    "via",
    "x-forwarded-for",
    "x-forwarded-host",
    "x-forwarded-proto",
];

/// Whether policies see all lines of this header as one value. `name` is in lower case.
pub fn is_joined_header(name: &str) -> bool {
    JOINED_HEADERS.contains(&name)
}

#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    /// The workload's port.
    pub port: u16,
    /// The caller's identity, without `spiffe://`. `None` is plaintext.
    pub principal: Option<String>,
    pub source_ip: IpAddr,
    pub destination_ip: IpAddr,
    pub sni: String,
    /// `None` on an HTTP port stands for `GET /`.
    pub http: Option<HttpRequest>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct HttpRequest {
    pub method: String,
    /// As sent, with any query.
    pub path: String,
    pub host: String,
    pub headers: Vec<(String, String)>,
    /// The claims of a well-signed token in `Authorization: Bearer`.
    pub claims: Option<Map<String, Value>>,
}

impl Request {
    /// A plaintext connection from and to 127.0.0.1.
    pub fn to_port(port: u16) -> Self {
        let localhost = Ipv4Addr::LOCALHOST.into();
        Self { port, principal: None, source_ip: localhost, destination_ip: localhost, sni: String::new(), http: None }
    }
}

impl Default for HttpRequest {
    fn default() -> Self {
        Self {
            method: "GET".to_owned(),
            path: "/".to_owned(),
            host: "localhost".to_owned(),
            headers: Vec::new(),
            claims: None,
        }
    }
}

/// An HTTP request inside the filter chain.
#[derive(Clone, Debug)]
pub(super) struct SeenRequest {
    /// Lower-case names, pseudo-headers included.
    pub headers: Vec<(String, String)>,
    pub remote_ip: IpAddr,
    /// `remote_ip` is only the word of a caller that has no identity.
    pub is_remote_ip_doubted: bool,
    pub has_plain_path: bool,
    /// Set once a token has been verified.
    pub claims: Option<Map<String, Value>>,
}

impl SeenRequest {
    /// The error says why Envoy answers 400.
    pub fn new(profile: &Profile, request: &Request, http: &HttpRequest) -> Result<Self, &'static str> {
        if http.method.bytes().any(|byte| byte.is_ascii_lowercase()) || http.method.parse::<http::Method>().is_err() {
            return Err("the method is malformed or has lower-case letters");
        }
        if !http.host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._~!$&'()*+,;=:@[]%".contains(&byte)) {
            return Err("the host has a character that no host may have");
        }
        let path = normalize_path(&http.path, profile.mesh.path_normalization)
            .ok_or("the path does not start with a slash, or has %00, a space or a character outside ASCII")?;
        let mut seen = Self {
            headers: Vec::new(),
            remote_ip: request.source_ip,
            is_remote_ip_doubted: false,
            has_plain_path: respelling::is_plain(path.split('?').next().unwrap_or_default()),
            claims: None,
        };
        for (name, value) in [(":method", &http.method), (":path", &path), (":authority", &http.host)] {
            seen.add(name, value);
        }
        for (name, value) in &http.headers {
            seen.add(&name.to_ascii_lowercase(), value.trim_matches([' ', '\t']));
        }
        if request.principal.is_none() || profile.verdicts == Verdicts::Rbacd {
            seen.remove("x-forwarded-client-cert");
        }
        seen.apply_forwarding(profile, request);
        seen.is_remote_ip_doubted =
            profile.doubts_forwarded_addresses() && request.principal.is_none() && seen.remote_ip != request.source_ip;
        Ok(seen)
    }

    fn apply_forwarding(&mut self, profile: &Profile, request: &Request) {
        let trusted_hops = profile.trusted_hops;
        let from_right = trusted_hops.unwrap_or(1).checked_sub(1);
        let forwarded =
            from_right.and_then(|n| self.first("x-forwarded-for")?.rsplit(',').nth(n as usize)?.trim().parse().ok());
        self.remote_ip = forwarded.unwrap_or(request.source_ip);
        if trusted_hops.is_some() {
            self.add("x-forwarded-for", &request.source_ip.to_string());
        }
        if trusted_hops == Some(0) {
            self.remove("x-forwarded-proto");
        }
        if self.first("x-forwarded-proto").is_none() {
            // Only a gateway ends the caller's own TLS.
            let is_secure = request.principal.is_some() && profile.gateway.is_some();
            self.add("x-forwarded-proto", if is_secure { "https" } else { "http" });
        }
        let scheme = self.first("x-forwarded-proto").unwrap_or_default().to_owned();
        self.add(":scheme", &scheme);
    }

    pub fn add(&mut self, name: &str, value: &str) {
        match self.headers.iter_mut().find(|(known, _)| known == name && is_joined_header(name)) {
            Some((_, joined)) if joined.is_empty() => joined.push_str(value),
            Some(_) if value.is_empty() => {}
            Some((_, joined)) => *joined = format!("{joined},{value}"),
            None => self.headers.push((name.to_owned(), value.to_owned())),
        }
    }

    pub fn remove(&mut self, name: &str) {
        self.headers.retain(|(known, _)| !known.eq_ignore_ascii_case(name));
    }

    pub fn values<'a>(&'a self, name: &str) -> impl Iterator<Item = &'a str> {
        self.headers.iter().filter(move |(known, _)| known.eq_ignore_ascii_case(name)).map(|(_, value)| value.as_str())
    }

    pub fn first(&self, name: &str) -> Option<&str> {
        self.values(name).next()
    }

    /// The path and the query.
    pub fn target(&self) -> (&str, &str) {
        let target = self.first(":path").unwrap_or_default();
        target.split_once('?').unwrap_or((target, ""))
    }
}
