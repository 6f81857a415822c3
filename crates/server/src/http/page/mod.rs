//! The page at `/`. Its script only fetches the parts that are rendered here, and puts them in place.

mod address;
mod decisions;
mod explain;
mod frame;
mod graph;
mod layout;
mod map;
mod policies;
mod proxies;
mod scene;
mod views;
mod widgets;
mod workloads;

use axum::{
    Router,
    http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS},
    response::{IntoResponse, Response},
    routing::get,
};
use maud::Markup;
use rbacd_analysis::text::is_unprintable;

use crate::{error::ApiError, view::View};

/// With Trusted Types and no policy to make them, the browser refuses to turn any string into markup.
const SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";
const HTML: &str = "text/html; charset=utf-8";
const SCRIPT: &str = "text/javascript; charset=utf-8";
const ASSETS: [(&str, &str, &str); 6] = [
    ("/", HTML, include_str!("assets/index.html")),
    ("/page/style.css", "text/css; charset=utf-8", include_str!("assets/style.css")),
    ("/page/icon.svg", "image/svg+xml", include_str!("assets/icon.svg")),
    ("/page/main.js", SCRIPT, include_str!("assets/main.js")),
    ("/page/parts.js", SCRIPT, include_str!("assets/parts.js")),
    ("/page/morph.js", SCRIPT, include_str!("assets/morph.js")),
];

/// They hold no data.
pub(super) fn assets() -> Router {
    let mut router = Router::new();
    for (route, kind, body) in ASSETS {
        router = router.route(route, get(move || async move { respond(kind, body) }));
    }
    router
}

/// Each takes the page's own address as its query.
pub(super) fn parts() -> Router {
    Router::new()
        .route("/page/view", get(async |view: View, address| part(views::get(view, address).await)))
        .route("/page/graph", get(async |view: View, address| part(graph::get(view, address).await)))
        .route("/page/answer", get(async |view: View, address| part(Ok(explain::answer(&view, &address).await))))
}

/// Spells out the characters that would hide text, or reverse what follows them.
fn part(markup: Result<Markup, ApiError>) -> Result<Response, ApiError> {
    let mut visible = String::new();
    for character in markup?.into_string().chars() {
        match is_unprintable(character) && !character.is_ascii_whitespace() {
            true => visible.extend(character.escape_unicode()),
            false => visible.push(character),
        }
    }
    Ok(respond(HTML, visible))
}

fn respond(kind: &'static str, body: impl IntoResponse) -> Response {
    let headers = [
        (CONTENT_TYPE, kind),
        (CONTENT_SECURITY_POLICY, SECURITY_POLICY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (REFERRER_POLICY, "no-referrer"),
        (CACHE_CONTROL, "no-store"),
    ];
    (headers, body).into_response()
}
