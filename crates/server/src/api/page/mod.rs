//! The page at `/`. Its own routes answer with a screenful at a time, and may change with it.

mod fleet;
mod graph;
mod policies;
mod snapshot;

use std::sync::Arc;

use axum::{
    Extension, Router,
    http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS},
    routing::{get, post},
};
use serde::Serialize;
use tokio::sync::Semaphore;

use crate::Control;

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

/// Keeps the cost of the page the same however many people have it open.
struct Shared {
    snapshots: snapshot::Cache,
    drawing: Arc<Semaphore>,
}

/// They hold no data.
pub(super) fn assets() -> Router<Arc<Control>> {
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

pub(super) fn data() -> Router<Arc<Control>> {
    let shared = Shared { snapshots: snapshot::Cache::default(), drawing: Arc::new(Semaphore::new(1)) };
    Router::new()
        .route("/page/fleet", get(fleet::get))
        .route("/page/graph", get(graph::get))
        .route(snapshot::PART_ROUTE, post(snapshot::post_part))
        .layer(Extension(Arc::new(shared)))
}

/// A part of a long list.
#[derive(Serialize)]
struct Slice<T> {
    rows: Vec<T>,
    offset: usize,
    size: usize,
    total: usize,
}

impl<T> Slice<T> {
    /// Past the end, as when the list has shrunk, it is the last part.
    fn of(all: Vec<T>, offset: usize, size: usize) -> Self {
        let total = all.len();
        let offset = offset.min(total.saturating_sub(1) / size * size);
        Self { rows: all.into_iter().skip(offset).take(size).collect(), offset, size, total }
    }

    fn map<U>(self, convert: impl FnMut(T) -> U) -> Slice<U> {
        let Self { rows, offset, size, total } = self;
        Slice { rows: rows.into_iter().map(convert).collect(), offset, size, total }
    }
}
