//! `rbacd validate` for one resource on its way into the cluster.

use std::{
    net::IpAddr,
    sync::{Arc, LazyLock},
    time::Duration,
};

use kube::{ResourceExt, api::DynamicObject, core::admission::AdmissionResponse};
use rbacd_analysis::{validate_resource, validate_resource_within};
use rbacd_policy::{Diagnostic, Object, read_document};
use rbacd_turns::FairPermits;
use serde_json::json;
use tokio::time::timeout;

use super::{Request, intake::Parsed};
use crate::{
    Access, Backend,
    background::{half_the_cores, in_turn, in_turn_with_head_start, off_thread},
};

/// Lints only advise. They may neither use up the API server's ten seconds nor take the processors from pushes.
const LINT_TIMEOUT: Duration = Duration::from_secs(3);
const REVIEW_TIMEOUT: Duration = Duration::from_secs(1);
/// Apart from the API's analyses, which may take much longer.
static LINTERS: LazyLock<FairPermits> = LazyLock::new(|| FairPermits::new(half_the_cores(), 3));
/// The turn of all Pods that call this port themselves. It is no namespace's name.
const PODS: &str = "direct callers";
const MOST_FINDINGS: usize = 20;

pub(super) async fn review(backend: &Backend, review: Parsed, caller: IpAddr) -> AdmissionResponse {
    let review = Arc::new(review);
    let request = &review.request;
    let mut response = AdmissionResponse::from(request);
    let is_edit = |new: &&DynamicObject| request.sub_resource.is_none() && new.metadata.deletion_timestamp.is_none();
    let Some(new) = request.object.as_ref().filter(is_edit) else { return response };

    let shared = review.clone();
    let read = move || read_document(&json!(shared.request.object).into(), None);
    let reading = match if review.is_heavy { off_thread(read).await } else { Ok(read()) } {
        Ok(reading) => reading,
        Err(error) => return response.deny(error.1),
    };
    let mut found = reading.diagnostics;
    let mut notes = Vec::new();
    if let Some((object, _)) = reading.objects.into_iter().next() {
        match timeout(LINT_TIMEOUT, lint(backend, object, &review, caller)).await {
            Ok(Some(all)) => found = all,
            _ => notes.push("rbacd had no time for its lints; `rbacd validate --kube` shows them".to_owned()),
        }
    }
    // Controllers and tools must be able to keep their own labels on something that is already stored.
    let is_bookkeeping = request.old_object.as_ref().is_some_and(|old| meaning(old) == meaning(new));
    let (errors, warnings): (Vec<_>, Vec<_>) = found.iter().partition(|found| found.is_error() && !is_bookkeeping);
    response.warnings = Some(notes.into_iter().chain(lines(&warnings)).collect());
    if errors.is_empty() { response } else { response.deny(lines(&errors).join("\n")) }
}

async fn lint(backend: &Backend, object: Object, review: &Parsed, caller: IpAddr) -> Option<Vec<Diagnostic>> {
    let namespace = object.key().name.namespace;
    // The API server shows no credentials, and a Pod that calls this port itself could pose as anyone.
    let readable = if backend.fleet.index.read().is_pod_address(caller.to_canonical()) {
        Readable::Nothing
    } else if sees_all(backend, &review.request).await {
        Readable::Everything
    } else {
        Readable::OwnNamespace
    };
    let turn = LINTERS.acquire(if matches!(readable, Readable::Nothing) { PODS } else { &namespace }).await;
    let catalog = backend.fleet.index.catalog();
    let lint = move || match readable {
        Readable::Everything => validate_resource(&catalog, &object),
        Readable::OwnNamespace => validate_resource_within(&catalog, &[&namespace], &object),
        Readable::Nothing => validate_resource(&catalog.within(&[]), &object),
    };
    let linted = if review.is_heavy { in_turn(turn, lint).await } else { in_turn_with_head_start(turn, lint).await };
    linted.ok()
}

async fn sees_all(backend: &Backend, request: &Request) -> bool {
    match &backend.access {
        Access::Open => true,
        Access::Kubernetes(reviews) => {
            matches!(timeout(REVIEW_TIMEOUT, reviews.sees_all(request.user_info.clone())).await, Ok(Ok(true)))
        }
        Access::LoopbackOnly => false,
    }
}

/// What the warnings may draw on.
enum Readable {
    Everything,
    OwnNamespace,
    Nothing,
}

fn meaning(object: &DynamicObject) -> impl PartialEq {
    (&object.data["spec"], object.annotations().get("istio.io/dry-run"))
}

/// The API server drops a warning that holds a control character.
fn lines(found: &[&Diagnostic]) -> Vec<String> {
    let line = |found: &&Diagnostic| {
        format!("{} [{}]; {}", found.message, found.code, found.remedy).replace(char::is_control, " ")
    };
    let rest = found.len().saturating_sub(MOST_FINDINGS);
    let more = (rest > 0).then(|| format!("and {rest} more; `rbacd validate` shows all"));
    found.iter().take(MOST_FINDINGS).map(line).chain(more).collect()
}
