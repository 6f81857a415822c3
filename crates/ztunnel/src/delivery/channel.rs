//! The requests and responses of one type. One response at a time awaits its answer.

use std::{collections::HashMap, sync::Arc};

use jiff::Timestamp;
use rbacd_index::type_status;
use rbacd_status::TypeStatus;
use rbacd_xds::{Exchange, Interest, Request, Resource, ResourceType, Response, SyncState, Version};

const MAX_REASON_CHARACTERS: usize = 2_000;

/// The names and versions that a ztunnel brings from an earlier stream.
pub(super) type Inherited = HashMap<String, Option<Version>>;

/// `T` is what a response was about.
pub(super) struct Channel<T> {
    is_open: bool,
    /// ztunnel is not ready until it has accepted a response of each type.
    owes_response: bool,
    /// `None` once it has been taken.
    pub inherited: Option<Inherited>,
    unanswered: Option<(T, Vec<Arc<str>>)>,
    sent: Option<Exchange>,
    accepted: Option<Exchange>,
}

/// ztunnel's reason for each resource that it rejected. It has applied the rest of the response.
pub(super) type Rejections = HashMap<Arc<str>, Arc<str>>;

impl<T> Default for Channel<T> {
    fn default() -> Self {
        Self { is_open: false, owes_response: true, inherited: None, unanswered: None, sent: None, accepted: None }
    }
}

impl<T> Channel<T> {
    pub fn may_send(&self) -> bool {
        self.is_open && self.unanswered.is_none()
    }

    pub fn owes_response(&self) -> bool {
        self.owes_response
    }

    pub fn is_idle(&self) -> bool {
        self.may_send() && !self.owes_response
    }

    /// Returns what the request answers. ztunnel speaks only delta, and wants everything.
    pub fn receive(&mut self, request: Request, now: Timestamp) -> Option<(T, Rejections)> {
        let Interest::Delta { held, .. } = request.interest else { return None };
        if !std::mem::replace(&mut self.is_open, true) {
            self.inherited = Some(held.into_iter().map(|(name, version)| (name, Version::parse(&version))).collect());
        }
        let sent = self.sent.filter(|sent| request.nonce.parse() == Ok(sent.nonce))?;
        let (subject, names) = self.unanswered.take()?;
        let Some(error) = request.error else {
            (self.accepted, self.owes_response) = (Some(Exchange { at: now, ..sent }), false);
            return Some((subject, Rejections::new()));
        };
        // Another empty one would fare no better.
        self.owes_response &= !names.is_empty();
        Some((subject, rejections(&error, names)))
    }

    pub fn send(
        &mut self,
        (kind, nonce, now): (&'static ResourceType, u64, Timestamp),
        subject: T,
        resources: Vec<Resource>,
        removed: Vec<Arc<str>>,
    ) -> Response {
        let version = Version::of_set(resources.iter().map(|resource| resource.version));
        self.unanswered = Some((subject, resources.iter().map(|resource| resource.name.clone()).collect()));
        self.sent = Some(Exchange { nonce, version, at: now });
        Response { kind, nonce, version, resources, removed, needs_salt: false }
    }

    /// `None` unless ztunnel has asked for the type.
    pub fn status(&self, state: SyncState) -> Option<TypeStatus> {
        self.is_open.then(|| type_status(self.sent, self.accepted, state))
    }
}

/// `error` has the form `NAME: reason; NAME: reason`. One that names none of `sent` is taken to be about all.
fn rejections(error: &str, sent: Vec<Arc<str>>) -> Rejections {
    let reasons: HashMap<&str, &str> = error.split("; ").filter_map(|part| part.split_once(": ")).collect();
    let shortened = |reason: &str| Arc::from(reason.chars().take(MAX_REASON_CHARACTERS).collect::<String>());
    let named = sent.iter().filter_map(|name| Some((name.clone(), shortened(reasons.get(&**name)?))));
    let named: Rejections = named.collect();
    if !named.is_empty() {
        return named;
    }
    // Its text may be about another tenant's Pod.
    let reason: Arc<str> = "ztunnel rejected a whole response; rbacd's log has its reason".into();
    sent.into_iter().map(|name| (name, reason.clone())).collect()
}
