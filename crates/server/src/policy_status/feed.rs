//! The leader's view of another replica's proxies: all of them at first, then those that changed.

use std::{sync::Arc, time::Duration};

use axum::{Json, extract::State, http::Method};
use rbacd_index::ProxyStatus;
use rbacd_policy::Name;
use serde::{Deserialize, Serialize};
use tokio::{
    sync::mpsc,
    time::{sleep, timeout},
};

use super::WORKLOADS_AT_ONCE;
use crate::{
    Control,
    api::{ApiError, Viewer, off_thread},
    replicas::{Member, answer},
};

pub(crate) const FEED_ROUTE: &str = "/internal/v1/feed";
/// An answer is held back this long while there is nothing to tell.
const LONG_POLL: Duration = Duration::from_secs(4);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_PAUSE: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
pub(crate) struct Question {
    page: Option<u64>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Report {
    next_page: u64,
    /// It replaces all earlier reports.
    pub(super) complete: bool,
    pub(super) workloads: Vec<(Name, Vec<ProxyStatus>)>,
}

pub(crate) async fn post_feed(
    State(control): State<Arc<Control>>,
    viewer: Viewer,
    Json(Question { page }): Json<Question>,
) -> Result<Json<Report>, ApiError> {
    viewer.require_replica()?;
    let _ = timeout(LONG_POLL, control.stop.run_until_cancelled(control.journal.ripe(page))).await;
    let (marks, next_page) = control.journal.take(page);
    off_thread(move || {
        let names = Vec::from_iter(marks.workloads(&control));
        let workloads = names.chunks(WORKLOADS_AT_ONCE).flat_map(|some| own_proxies(&control, some));
        let workloads = workloads.filter(|(_, proxies)| !marks.everything || !proxies.is_empty()).collect();
        Json(Report { next_page, complete: marks.everything, workloads })
    })
    .await
}

pub(super) fn own_proxies(control: &Control, workloads: &[Name]) -> Vec<(Name, Vec<ProxyStatus>)> {
    let proxies: Vec<_> = {
        let index = control.index.read();
        workloads.iter().map(|workload| index.proxies_of(workload)).collect()
    };
    let statuses = proxies.iter().map(|proxies| proxies.iter().map(|proxy| proxy.brief_status()).collect());
    workloads.iter().cloned().zip(statuses).collect()
}

/// Passes on each report of `member`, or `None` when it could not be asked.
pub(super) async fn follow(control: Arc<Control>, member: Member, reports: mpsc::Sender<(String, Option<Report>)>) {
    let (mut page, mut has_warned) = (None, false);
    loop {
        let ask = async {
            let request = control.replicas.request(&member, Method::POST, FEED_ROUTE)?;
            answer::<Report>(request.json(&Question { page }).timeout(ANSWER_TIMEOUT)).await
        };
        let report = ask.await;
        if let Err(reason) = &report
            && !has_warned
        {
            tracing::warn!(replica = member.name, reason, "a replica could not be asked for its proxies");
        }
        has_warned = report.is_err();
        page = report.as_ref().ok().map(|report| report.next_page);
        if reports.send((member.name.clone(), report.ok())).await.is_err() {
            return;
        }
        if page.is_none() {
            sleep(RETRY_PAUSE).await;
        }
    }
}
