//! Reads an AdmissionReview. Anyone can send one, and parsed it can take a hundred times its length.

use std::net::IpAddr;

use axum::{Json, extract::rejection::BytesRejection, http::StatusCode};
use bytes::Bytes;
use kube::{api::DynamicObject, core::admission::AdmissionReview};
use rbacd_ports::{Share, Shares};
use serde::Deserialize;

use super::Request;
use crate::background::off_thread;

/// An update carries two objects, and the API server accepts 3 MiB for one.
pub(super) const LARGEST_REVIEW: usize = 8 << 20;
const HEAVIEST_REVIEW: usize = 128 << 20;
/// Reviews up to this weight never wait for a heavier one.
const LIGHT: usize = 1 << 20;
const MAX_NAMESPACE_CHARS: usize = 63;

pub(super) struct Intake {
    light: Lane,
    heavy: Lane,
}

struct Lane {
    /// The API server calls for all tenants from one address.
    namespaces: Shares<(IpAddr, String)>,
    callers: Shares,
}

/// Hold it for as long as the request.
type Turn = [Share; 2];

pub(super) struct Parsed {
    pub request: Request,
    /// Work on it gives way to pushes and to other reviews.
    pub is_heavy: bool,
    _turn: Turn,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Fault {
    #[error("an AdmissionReview has at most {LARGEST_REVIEW} bytes, and takes at most {HEAVIEST_REVIEW} when parsed")]
    TooLarge,
    #[error("this is no AdmissionReview: {0}")]
    Malformed(String),
}

impl Intake {
    pub fn new() -> Self {
        let lane = |namespace, caller, all| Lane {
            namespaces: Shares::new(namespace, u32::MAX),
            callers: Shares::new(caller, all),
        };
        Self { light: lane(4 << 20, 16 << 20, 32 << 20), heavy: lane(16 << 20, 32 << 20, 48 << 20) }
    }

    pub async fn read(&self, body: Result<Bytes, BytesRejection>, caller: IpAddr) -> Result<Parsed, Fault> {
        let body = body.map_err(|rejection| match rejection.status() {
            StatusCode::PAYLOAD_TOO_LARGE => Fault::TooLarge,
            _ => Fault::Malformed(rejection.body_text()),
        })?;
        let weight = weight(&body);
        if weight > HEAVIEST_REVIEW {
            return Err(Fault::TooLarge);
        }
        if weight <= LIGHT {
            let turn = self.light.take(caller, &body, weight).await;
            return Ok(Parsed { request: parse(&body)?, is_heavy: false, _turn: turn });
        }
        let turn = self.heavy.take(caller, &body, weight).await;
        let parsed = off_thread(move || Ok(Parsed { request: parse(&body)?, is_heavy: true, _turn: turn })).await;
        parsed.map_err(|error| Fault::Malformed(error.1))?
    }
}

impl Lane {
    async fn take(&self, caller: IpAddr, review: &[u8], weight: usize) -> Turn {
        let own = self.namespaces.take((caller, namespace(review).unwrap_or_default()), weight).await;
        [own, self.callers.take(caller, weight).await]
    }
}

/// Skips the rest of the review, and so takes no memory for it.
fn namespace(json: &[u8]) -> Option<String> {
    #[derive(Deserialize)]
    struct Review {
        request: Subject,
    }
    #[derive(Deserialize)]
    struct Subject {
        namespace: String,
    }
    let review: Review = serde_json::from_slice(json).ok()?;
    Some(review.request.namespace.chars().take(MAX_NAMESPACE_CHARS).collect())
}

/// About the bytes that `json` takes when parsed.
fn weight(json: &[u8]) -> usize {
    let weigh = |byte: &u8| match byte {
        b'{' => 640,
        b'[' => 128,
        b',' => 64,
        _ => 1,
    };
    json.iter().map(weigh).sum()
}

fn parse(json: &[u8]) -> Result<Request, Fault> {
    let review = Json::<AdmissionReview<DynamicObject>>::from_bytes(json);
    let Json(review) = review.map_err(|rejection| Fault::Malformed(rejection.body_text()))?;
    review.try_into().map_err(|error| Fault::Malformed(format!("{error}")))
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn one_namespace_cannot_take_the_whole_share_of_the_api_server() {
        let (intake, api_server) = (Intake::new(), IpAddr::from([10, 0, 0, 1]));
        for (lane, weight, fitting) in [(&intake.light, LIGHT, 4), (&intake.heavy, 8 * LIGHT, 2)] {
            let take = |namespace: &str| {
                let review = format!(r#"{{"request": {{"object": {{}}, "namespace": "{namespace}"}}}}"#);
                lane.take(api_server, review.as_bytes(), weight).now_or_never()
            };
            let held: Vec<_> = (0..100).filter_map(|_| take("greedy")).collect();
            assert_eq!(held.len(), fitting);
            assert!(take("modest").is_some());
        }
    }
}
