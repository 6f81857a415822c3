use std::{
    any::Any,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::Timestamp;
use rbacd_policy::{Excess, Name};
use rbacd_status::{Drain, PolicyRevision, TypeStatus};
use rbacd_xds::{Receipt, Request, Resource, Response, SyncState, TooManyNames};

use crate::RefusedStream;

/// What some proxies should hold. A proxy that is given the same `Arc` again is left alone.
pub trait Target: Any + Send + Sync {
    fn policies(&self) -> &Arc<[PolicyRevision]>;

    /// What a limit keeps out of it.
    fn excess(&self) -> Option<&Excess>;

    /// The policies that limits keep from other namespaces than its own, which fail closed by themselves.
    fn kept_from_guests(&self) -> Option<&BTreeSet<Name>> {
        None
    }

    /// Why a proxy that holds it refuses more than its policies seem to say.
    fn caveat(&self) -> Option<String>;

    /// Compiling it may take long.
    fn is_heavy(&self) -> bool;
}

/// A resource that a proxy asks for on demand.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Demand {
    pub name: Arc<str>,
    pub origin: Origin,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Origin {
    /// A call waits for it.
    Call,
    /// It holds it from an earlier stream.
    Held,
    /// It asked on an earlier stream, and may have no use for it now.
    EarlierRequest,
}

/// By the short name of each type that a proxy asks for.
pub type Types = BTreeMap<String, TypeStatus>;

/// How far a node's proxy has come for one of the Pods that it enforces for.
pub struct Ward {
    pub workload: Name,
    pub state: SyncState,
    /// The last set that was acknowledged in full.
    pub policies: Option<Arc<[PolicyRevision]>>,
    /// The policies of which the proxy may hold another revision than `target`'s.
    pub pending_policies: BTreeSet<Name>,
    pub target: Arc<dyn Target>,
}

/// Takes one stream from target to target, in an order that is safe.
pub trait Delivery: Send {
    fn types(&self) -> Types;

    fn receive(&mut self, request: Request, now: Timestamp) -> Result<Receipt, TooManyNames>;

    /// What the last request asked for on demand.
    fn take_demands(&mut self) -> Vec<Demand>;

    /// A resource that is no part of a target. It goes out with the next offer. An empty one withdraws its namesake.
    fn supply(&mut self, resource: Resource);

    fn offer(&mut self, target: &dyn Target);

    /// Closes a proxy whose workload is gone. One that never held anything is sent nothing.
    fn lock_down(&mut self);

    /// Notes what the proxy has come to hold by now.
    fn settle(&mut self, now: Timestamp);

    /// Does the work of `next` ahead of it. The response counts as sent.
    fn prepare(&mut self, now: Timestamp);

    /// The next response that is due. It counts as sent.
    fn next(&mut self, now: Timestamp) -> Option<Response>;

    /// True if the stream is to be ended, which takes a new offer.
    fn end_stream(&mut self, stream: &RefusedStream, now: Timestamp) -> bool;

    /// Synced once the proxy holds all of the last target.
    fn state(&self) -> SyncState;

    fn has_offered(&self) -> bool;

    /// Why the offers fall short of the target.
    fn shortfall(&self) -> Option<&str>;

    fn draining(&self) -> &BTreeSet<Drain>;

    /// By then the proxy's reports show whether its rules refuse a stream that was open before they changed.
    fn streams_checked_by(&self) -> Option<Timestamp>;

    /// Those of the last target that `is_wanted`.
    fn wards(&self, _is_wanted: &dyn Fn(&Name) -> bool) -> Vec<Ward> {
        Vec::new()
    }

    /// Those that the last request acknowledged or rejected something for.
    fn take_answered_wards(&mut self) -> Vec<Name> {
        Vec::new()
    }
}
