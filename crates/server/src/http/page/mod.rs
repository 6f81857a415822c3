//! The page at `/`.

pub(super) mod fleet;

use axum::{
    Router,
    http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS},
    routing::get,
};

/// With Trusted Types and no policy to make them, the browser refuses to turn any string into markup.
const SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";
const SCRIPT: &str = "text/javascript; charset=utf-8";
const ASSETS: [(&str, &str, &str); 10] = [
    ("/", "text/html; charset=utf-8", include_str!("assets/index.html")),
    ("/page/style.css", "text/css; charset=utf-8", include_str!("assets/style.css")),
    ("/page/icon.svg", "image/svg+xml", include_str!("assets/icon.svg")),
    ("/page/main.js", SCRIPT, include_str!("assets/main.js")),
    ("/page/api.js", SCRIPT, include_str!("assets/api.js")),
    ("/page/dom.js", SCRIPT, include_str!("assets/dom.js")),
    ("/page/fleet.js", SCRIPT, include_str!("assets/fleet.js")),
    ("/page/decisions.js", SCRIPT, include_str!("assets/decisions.js")),
    ("/page/graph.js", SCRIPT, include_str!("assets/graph.js")),
    ("/page/explain.js", SCRIPT, include_str!("assets/explain.js")),
];

/// They hold no data.
pub(super) fn assets() -> Router {
    ASSETS.into_iter().fold(Router::new(), |router, (route, kind, body)| {
        let headers = [
            (CONTENT_TYPE, kind),
            (CONTENT_SECURITY_POLICY, SECURITY_POLICY),
            (X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (REFERRER_POLICY, "no-referrer"),
            (CACHE_CONTROL, "no-cache"),
        ];
        router.route(route, get((headers, body)))
    })
}
