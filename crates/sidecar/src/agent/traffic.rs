//! `GET /stats/prometheus`: the requests, errors and latency of the workload's own ports.
//!
//! Anyone may ask, so nothing of the request reaches Envoy, and no statistic names a rule, a caller or a destination.

use std::{sync::Arc, time::Duration};

use axum::{
    Router,
    body::Bytes,
    extract::State,
    http::{StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
    routing::get,
};
use tokio::{sync::Mutex, time::Instant};

use super::admin::Admin;

const SHOWN: &str = concat!(
    r"^(http\.(inbound_[0-9._]+|InboundPassthroughCluster)\.downstream_rq_(total|[1-5]xx|time|active)",
    r"|tcp\.(inbound\|[0-9]+\|\||InboundPassthroughCluster)\.downstream_cx_(total|[rt]x_bytes_total))$",
);
/// Envoy answers on the thread that takes its configuration, and reports to rbacd each time, so it is asked no more
/// often than this.
const MAX_AGE: Duration = Duration::from_secs(1);

struct Traffic {
    admin: Admin,
    /// No text if Envoy did not answer.
    last: Mutex<Option<(Instant, Option<Bytes>)>>,
}

pub fn routes(admin: Admin) -> Router {
    Router::new()
        .route("/stats/prometheus", get(answer))
        .with_state(Arc::new(Traffic { admin, last: Mutex::default() }))
}

async fn answer(State(traffic): State<Arc<Traffic>>) -> Response {
    // In a task of its own, so that a caller who hangs up cannot make the next one ask again.
    match tokio::spawn(async move { traffic.text().await }).await {
        Ok(Some(text)) => ([(CONTENT_TYPE, "text/plain; version=0.0.4")], text).into_response(),
        _ => (StatusCode::SERVICE_UNAVAILABLE, "Envoy does not answer\n").into_response(),
    }
}

impl Traffic {
    async fn text(&self) -> Option<Bytes> {
        let mut last = self.last.lock().await;
        if last.as_ref().is_none_or(|(time, _)| time.elapsed() >= MAX_AGE) {
            let text = self.admin.prometheus_stats(SHOWN).await.ok().map(Bytes::from);
            *last = Some((Instant::now(), text));
        }
        last.as_ref()?.1.clone()
    }
}
