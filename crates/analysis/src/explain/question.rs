//! A request as a person describes it, and the exact request that it stands for.

use std::{borrow::Cow, collections::BTreeMap, net::IpAddr};

use rbacd_policy::{Catalog, HttpRequest, Labels, MtlsMode, Name, Profile, Protocol, Request, Via, Workload};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Question {
    pub workload: Name,
    /// Describes a workload that the input does not hold, or replaces the labels of one that it does.
    pub labels: Option<Labels>,
    /// The workload's, unless `via` names a Service.
    pub port: u16,
    /// Without it, a caller that honours waypoints dials a Service that has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub via: Option<Via>,
    pub method: Option<String>,
    pub path: Option<String>,
    pub host: Option<String>,
    #[serde(default)]
    pub headers: BTreeMap<String, HeaderLines>,
    /// A principal, or a workload as `namespace/name`. `None` is plaintext.
    pub from: Option<String>,
    pub source_ip: Option<IpAddr>,
    pub destination_ip: Option<IpAddr>,
    pub sni: Option<String>,
    pub jwt: Option<Token>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged, expecting = "a header's value must be a string in quotes, or a list of them")]
pub enum HeaderLines {
    One(String),
    Repeated(Vec<String>),
}

/// A token in `Authorization: Bearer`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged, expecting = "expected a mapping of claims, `invalid` or `expired`")]
pub enum Token {
    WellSigned(Map<String, Value>),
    Bad(BadToken),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum BadToken {
    Invalid,
    Expired,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}; {remedy}")]
pub struct QuestionError {
    pub(crate) message: String,
    pub(crate) remedy: String,
}

fn refuse(message: String, remedy: &str) -> QuestionError {
    QuestionError { message, remedy: remedy.to_owned() }
}

impl Question {
    pub(crate) fn target<'a>(&self, catalog: &'a Catalog) -> Result<Cow<'a, Workload>, QuestionError> {
        match (catalog.workload(&self.workload), self.labels.clone()) {
            (Some(known), None) => Ok(Cow::Borrowed(known)),
            (Some(known), Some(labels)) => Ok(Cow::Owned(Workload { labels, ..(**known).clone() })),
            (None, Some(labels)) => Ok(Cow::Owned(Workload::described(self.workload.clone(), labels))),
            (None, None) => Err(unknown_workload(catalog, &self.workload, "add its manifest, or give its labels")),
        }
    }

    pub(crate) fn request(
        &self,
        catalog: &Catalog,
        target: &Workload,
        (via, profile, port): (Option<&Via>, &Profile, u16),
    ) -> Result<Request, QuestionError> {
        if self.port == 0 {
            return Err(refuse("0 is not a port".to_owned(), "give the workload's port, from 1 to 65535"));
        }
        let defaults = Request::to_port(port);
        let (principal, address) = self.caller(catalog, profile, port)?;
        let is_http = self.names_http() || profile.protocol(port) == Protocol::Http;
        Ok(Request {
            principal,
            source_ip: self.source_ip.or(address).unwrap_or(defaults.source_ip),
            destination_ip: self.destination_ip.unwrap_or(defaults.destination_ip),
            sni: self.sni.clone().unwrap_or_default(),
            http: is_http
                .then(|| self.http(default_host(catalog, target, self.via.as_ref().or(via), port)))
                .transpose()?,
            ..defaults
        })
    }

    /// A principal is taken to be that of a caller in ambient mode.
    pub(crate) fn caller_honours_waypoints(&self, catalog: &Catalog) -> bool {
        self.from.as_ref().is_some_and(|from| {
            from.parse().ok().and_then(|name| catalog.workload(&name)).is_none_or(|it| catalog.honours_waypoints(it))
        })
    }

    pub(crate) fn names_http(&self) -> bool {
        self.method.is_some() || self.path.is_some() || self.host.is_some()
    }

    pub(crate) fn has_headers(&self) -> bool {
        !self.headers.is_empty() || self.jwt.is_some()
    }

    /// The caller's principal, and its address if it is a workload that has one.
    fn caller(
        &self,
        catalog: &Catalog,
        profile: &Profile,
        port: u16,
    ) -> Result<(Option<String>, Option<IpAddr>), QuestionError> {
        let Some(from) = &self.from else { return Ok((None, None)) };
        if let Ok(name) = from.parse() {
            let remedy = "add its manifest, or give a principal such as cluster.local/ns/web/sa/front";
            let caller = catalog.workload(&name).ok_or_else(|| unknown_workload(catalog, &name, remedy))?;
            return Ok((catalog.principal_of(caller, profile, port), caller.addresses.first().copied()));
        }
        let principal = from.strip_prefix("spiffe://").unwrap_or(from);
        if !principal.contains('/') {
            let remedy = "write NAMESPACE/NAME, or a principal such as cluster.local/ns/web/sa/front";
            return Err(refuse(format!("the caller {from:?} is neither a workload nor a principal"), remedy));
        }
        // A gateway that ends TLS asks for no certificate, and without a proxy nobody does.
        let is_at_edge = profile.gateway.is_some() && profile.mtls_mode(Some(port)) == MtlsMode::Disable;
        let is_known = !is_at_edge && !profile.unguarded.contains(port);
        Ok((is_known.then(|| principal.to_owned()), None))
    }

    fn http(&self, default_host: Option<String>) -> Result<HttpRequest, QuestionError> {
        let mut http = HttpRequest::default();
        http.method = self.method.clone().unwrap_or(http.method);
        http.path = self.path.clone().unwrap_or(http.path);
        http.host = self.host.clone().or(default_host).unwrap_or(http.host);
        for (name, lines) in &self.headers {
            let values = match lines {
                HeaderLines::One(value) => std::slice::from_ref(value),
                HeaderLines::Repeated(values) => values,
            };
            check_header(name, values)?;
            http.headers.extend(values.iter().map(|value| (name.clone(), value.clone())));
        }
        match &self.jwt {
            Some(Token::WellSigned(claims)) => http.claims = Some(claims.clone()),
            Some(Token::Bad(_)) => http.headers.push(("authorization".to_owned(), "Bearer bad.token".to_owned())),
            None => {}
        }
        Ok(http)
    }
}

/// That of the Service which is dialled, or else of one that leads to the workload's `port`.
fn default_host(catalog: &Catalog, target: &Workload, via: Option<&Via>, port: u16) -> Option<String> {
    let named = |name: &str| Name::new(&target.name.namespace, name);
    let service = match via {
        Some(Via::Entry(name)) => return catalog.service_entry(&named(name))?.hosts.first().cloned(),
        Some(Via::Service(name)) => catalog.service(&named(name)),
        _ => catalog.services_in(&target.name.namespace).find(|service| {
            service.selects(target) && service.ports.iter().any(|own| own.target_on(target) == Some(port))
        }),
    };
    service.map(|service| service.host())
}

fn check_header(name: &str, values: &[String]) -> Result<(), QuestionError> {
    if name.starts_with(':') || name.eq_ignore_ascii_case("host") {
        return Err(refuse(format!("{name:?} cannot be given as a header"), "give the method, path or host instead"));
    }
    let is_sendable = |value: &String| http::HeaderValue::from_bytes(value.as_bytes()).is_ok();
    if http::HeaderName::try_from(name).is_err() || !values.iter().all(is_sendable) {
        let remedy = "remove spaces from its name, and control characters from its value";
        return Err(refuse(format!("no client can send the header {name:?}"), remedy));
    }
    Ok(())
}

fn unknown_workload(catalog: &Catalog, name: &Name, otherwise: &str) -> QuestionError {
    let remedy = catalog.near_miss(name).map(|similar| format!("did you mean {similar}?"));
    refuse(format!("there is no workload {name}"), remedy.as_deref().unwrap_or(otherwise))
}
