//! Who is asking, and which namespaces they may see.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use axum::{
    extract::{ConnectInfo, FromRequestParts, Request, State},
    http::{
        HeaderMap, StatusCode,
        header::{AUTHORIZATION, FORWARDED, HOST},
        request::Parts,
        uri::Authority,
    },
    middleware::Next,
    response::Response,
};
use futures::{StreamExt, TryStreamExt, stream};
use rbacd_identity::{Reason, Refusal, TlsPeer};
use rbacd_kube::{FrontProxy, Reviews, User};

use super::ApiError;
use crate::{
    Control,
    replicas::{ADDRESSEE_HEADER, KEY_HEADER},
};

/// Carries a token through the API server's proxy, which removes `Authorization`.
pub const TOKEN_HEADER: &str = "x-rbacd-token";
const CONCURRENT_REVIEWS: usize = 8;

/// How callers other than those on loopback are treated.
pub enum Access {
    LoopbackOnly,
    /// Everyone sees everything.
    Open,
    /// Over TLS, Kubernetes says who they are and what they may read.
    Kubernetes(Reviews),
}

#[derive(Clone)]
pub(super) enum Port {
    Plaintext,
    Tls,
    /// The part of the TLS port to which the API server relays.
    Aggregated(FrontProxy),
}

/// The caller of a route. Every route that shows something of a namespace must ask it first.
#[derive(Clone)]
pub(crate) struct Viewer {
    /// `None` sees everything.
    tenant: Option<(Reviews, Arc<User>)>,
    is_replica: bool,
}

impl Viewer {
    pub fn sees_all(&self) -> bool {
        self.tenant.is_none()
    }

    /// Another replica wants this one's own answer. It sees everything, and filters for its own caller.
    pub fn is_replica(&self) -> bool {
        self.is_replica
    }

    pub fn require_replica(&self) -> Result<(), ApiError> {
        let refusal = || ApiError(StatusCode::FORBIDDEN, "this route is for rbacd's replicas".to_owned());
        self.is_replica.then_some(()).ok_or_else(refusal)
    }

    pub async fn may_read(&self, namespace: &str) -> Result<bool, ApiError> {
        match &self.tenant {
            None => Ok(true),
            // To Kubernetes the empty namespace means all of them.
            Some(_) if namespace.is_empty() => Ok(false),
            Some((reviews, user)) => Ok(reviews.may_read(user, namespace).await?),
        }
    }

    /// Refuses with 403 unless `may_read`.
    pub async fn require(&self, namespace: &str) -> Result<(), ApiError> {
        if self.may_read(namespace).await? {
            return Ok(());
        }
        let user = self.tenant.as_ref().map_or("", |(_, user)| user.name());
        Err(ApiError(StatusCode::FORBIDDEN, format!("{user} may not list AuthorizationPolicies in {namespace:?}")))
    }

    /// Those of `namespaces` that it may read.
    pub async fn readable(&self, namespaces: BTreeSet<String>) -> Result<BTreeSet<String>, ApiError> {
        let verdicts = stream::iter(namespaces)
            .map(|namespace| async move { Ok(self.may_read(&namespace).await?.then_some(namespace)) })
            .buffer_unordered(CONCURRENT_REVIEWS);
        verdicts.try_filter_map(|namespace| std::future::ready(Ok(namespace))).try_collect().await
    }
}

impl From<Refusal> for ApiError {
    fn from(refusal: Refusal) -> Self {
        let status = match refusal.reason {
            Reason::Overloaded => StatusCode::TOO_MANY_REQUESTS,
            Reason::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::UNAUTHORIZED,
        };
        Self(status, refusal.to_string())
    }
}

impl<S: Sync> FromRequestParts<S> for Viewer {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, ApiError> {
        parts.extensions.get().cloned().ok_or_else(|| ApiError::internal("this route does not identify its callers"))
    }
}

/// Lets a request on only once its caller is known.
pub(super) async fn admit(
    State((control, port)): State<(Arc<Control>, Port)>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let (mut parts, body) = request.into_parts();
    if parts.headers.contains_key(rbacd_sources::KEY_FETCH_HEADER) {
        return Err(ApiError(StatusCode::FORBIDDEN, "a policy's URL cannot name rbacd's own API".to_owned()));
    }
    let addressee = text(&parts.headers, ADDRESSEE_HEADER);
    let tenant = match (port, control.access.get().unwrap_or(&Access::LoopbackOnly)) {
        (Port::Tls, _) if text(&parts.headers, KEY_HEADER).is_some_and(|key| control.replicas.knows_key(key)) => None,
        (Port::Tls, Access::Kubernetes(reviews)) => {
            as_tenant(reviews, reviews.identify(token(&parts.headers)).await?).await?
        }
        (Port::Aggregated(front_proxy), Access::Kubernetes(reviews)) => {
            as_tenant(reviews, relayed_user(&front_proxy, &parts)?).await?
        }
        (_, Access::Open) => None,
        (Port::Plaintext, _) if is_local(&parts) => None,
        (_, access) => {
            let remedy = match access {
                Access::Kubernetes(_) => "use `--kube`, or send a token to the port of --tls-http-addr",
                _ => "`rbacd serve --insecure` opens it to everyone",
            };
            let message =
                format!("this port answers only direct requests to localhost or a loopback address; {remedy}");
            return Err(ApiError(StatusCode::FORBIDDEN, message));
        }
    };
    // An address can pass from one replica to another.
    if addressee.is_some_and(|name| Some(name) != control.replicas.own_name()) {
        return Err(ApiError(StatusCode::MISDIRECTED_REQUEST, "another replica has its address".to_owned()));
    }
    let viewer = Viewer { is_replica: addressee.is_some() && tenant.is_none(), tenant };
    parts.extensions.insert(viewer);
    Ok(next.run(Request::from_parts(parts, body)).await)
}

/// `None` for a user who may read every namespace.
async fn as_tenant(reviews: &Reviews, user: Arc<User>) -> Result<Option<(Reviews, Arc<User>)>, ApiError> {
    Ok((!reviews.may_read(&user, "").await?).then(|| (reviews.clone(), user)))
}

fn relayed_user(front_proxy: &FrontProxy, request: &Parts) -> Result<Arc<User>, ApiError> {
    let peer = request.extensions.get::<ConnectInfo<TlsPeer>>();
    let user = peer.and_then(|peer| front_proxy.user(&peer.certificates, &request.headers));
    let refusal = || ApiError(StatusCode::UNAUTHORIZED, "this path is for the API server alone".to_owned());
    user.map(User::new).ok_or_else(refusal)
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

fn token(headers: &HeaderMap) -> &str {
    let bearer = || {
        let (scheme, token) = text(headers, AUTHORIZATION.as_str())?.split_once(' ')?;
        scheme.eq_ignore_ascii_case("bearer").then_some(token.trim())
    };
    text(headers, TOKEN_HEADER).or_else(bearer).unwrap_or_default()
}

/// A browser that a web page sent here by DNS rebinding comes from loopback too, but names that page's host.
fn is_local(request: &Parts) -> bool {
    let is_loopback = |ip: IpAddr| ip.to_canonical().is_loopback();
    let names_loopback = |authority: Authority| {
        let host = authority.host().trim_matches(['[', ']']);
        // No name server can make a page's origin 0.0.0.0, which is what `--http-addr` often says.
        host.eq_ignore_ascii_case("localhost") || host.parse().is_ok_and(|ip| is_loopback(ip) || ip.is_unspecified())
    };
    let host = text(&request.headers, HOST.as_str()).or(request.uri.authority().map(Authority::as_str));
    let is_relayed = request.headers.contains_key(FORWARDED) || request.headers.contains_key("x-forwarded-for");
    request.extensions.get::<ConnectInfo<SocketAddr>>().is_some_and(|peer| is_loopback(peer.ip()))
        && host.is_none_or(|host| host.parse().is_ok_and(names_loopback))
        && !is_relayed
}

#[cfg(test)]
mod tests {
    use super::*;

    fn local(peer: &str, headers: &[(&str, &str)]) -> bool {
        let request = Request::builder().extension(ConnectInfo(peer.parse::<SocketAddr>().unwrap()));
        let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        is_local(&request.body(()).unwrap().into_parts().0)
    }

    #[test]
    fn only_a_direct_request_from_and_to_loopback_is_local() {
        for host in ["localhost:15014", "LOCALHOST", "127.9.9.9:1", "[::1]:15014", "0.0.0.0:15014"] {
            assert!(local("127.0.0.2:9", &[("host", host)]), "{host}");
            assert!(local("[::ffff:127.0.0.1]:9", &[("host", host)]), "{host}");
            assert!(!local("192.0.2.1:9", &[("host", host)]), "{host}");
        }
        for host in ["example.com", "localhost.example.com", "127.0.0.1.example.com:15014", "192.0.2.1", ""] {
            assert!(!local("127.0.0.1:9", &[("host", host)]), "{host}");
        }
        assert!(!local("127.0.0.1:9", &[("host", "localhost"), ("x-forwarded-for", "192.0.2.1")]));
    }
}
