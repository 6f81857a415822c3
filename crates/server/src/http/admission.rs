//! Finds out who is asking, and gives the request their view.

use std::{
    net::{IpAddr, Ipv6Addr, SocketAddr},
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
use rbacd_api::{ADDRESSEE_HEADER, KEY_HEADER, TOKEN_HEADER};
use rbacd_identity::{Reason, TlsPeer};
use rbacd_kube::{FrontProxy, Reviews, User};
use rbacd_ports::Call;

use crate::{
    Access, Backend,
    error::ApiError,
    metrics::Limit,
    view::{View, Viewer},
};

#[derive(Clone)]
pub(super) enum Port {
    Plaintext,
    Tls,
    /// The part of the TLS port to which the API server relays.
    Aggregated(FrontProxy),
}

impl<S: Sync> FromRequestParts<S> for View {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, ApiError> {
        parts.extensions.get().cloned().ok_or_else(|| ApiError::internal("this route does not identify its callers"))
    }
}

/// Lets a request on only once its caller is known.
pub(super) async fn admit(
    State((backend, port)): State<(Arc<Backend>, Port)>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let (mut parts, body) = request.into_parts();
    if parts.headers.contains_key(rbacd_sources::KEY_FETCH_HEADER) {
        return Err(ApiError(StatusCode::FORBIDDEN, "a policy's URL cannot name rbacd's own API".to_owned()));
    }
    let addressee = text(&parts.headers, ADDRESSEE_HEADER);
    let replicas = &backend.fleet.replicas;
    // `None` for a caller who is trusted as a replica is: by its key, on loopback, or under --insecure.
    let user = match (port, &backend.access) {
        (Port::Tls, _) if text(&parts.headers, KEY_HEADER).is_some_and(|key| replicas.knows_key(key)) => None,
        (Port::Tls, Access::Kubernetes(reviews)) => {
            let user = reviews.identify(token(&parts.headers), source(&parts)).await;
            if user.as_ref().is_err_and(|refusal| refusal.reason == Reason::Overloaded) {
                backend.metrics.refusals(Limit::TokenReviews).inc();
            }
            Some(viewer_of(reviews, user?).await?)
        }
        (Port::Aggregated(front_proxy), Access::Kubernetes(reviews)) => {
            Some(viewer_of(reviews, relayed_user(&front_proxy, &parts)?).await?)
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
    if addressee.is_some_and(|name| Some(name) != replicas.own_name.as_deref()) {
        return Err(ApiError(StatusCode::MISDIRECTED_REQUEST, "another replica has its address".to_owned()));
    }
    let viewer = user.unwrap_or(if addressee.is_some() { Viewer::Replica } else { Viewer::Administrator });
    if let Some(call) = parts.extensions.get::<Call>() {
        call.vouch();
    }
    parts.extensions.insert(View::new(backend, viewer));
    Ok(next.run(Request::from_parts(parts, body)).await)
}

/// The right to read every namespace makes nobody a replica, because replicas can have connections drained.
async fn viewer_of(reviews: &Reviews, user: Arc<User>) -> Result<Viewer, ApiError> {
    let reads_all = reviews.may_read(&user, "").await?;
    Ok(if reads_all { Viewer::Administrator } else { Viewer::Tenant(reviews.clone(), user) })
}

fn relayed_user(front_proxy: &FrontProxy, request: &Parts) -> Result<Arc<User>, ApiError> {
    let peer = request.extensions.get::<ConnectInfo<TlsPeer>>();
    let user = peer.and_then(|peer| front_proxy.user(&peer.certificates, &request.headers));
    let refusal = || ApiError(StatusCode::UNAUTHORIZED, "this path is for the API server alone".to_owned());
    user.map(User::new).ok_or_else(refusal)
}

pub(super) fn source(request: &Parts) -> IpAddr {
    let plaintext = request.extensions.get::<ConnectInfo<SocketAddr>>().map(|peer| peer.ip());
    let tls = request.extensions.get::<ConnectInfo<TlsPeer>>().map(|peer| peer.address.ip());
    plaintext.or(tls).unwrap_or(Ipv6Addr::UNSPECIFIED.into())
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
pub(super) fn is_local(request: &Parts) -> bool {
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
