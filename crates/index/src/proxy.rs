//! One proxy: who it is, what it should hold, and how far it has come.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    sync::Arc,
    task::{Context, Poll, Waker},
    time::Duration,
};

use jiff::{SignedDuration, Timestamp};
use parking_lot::{Mutex, MutexGuard};
use rbacd_policy::Name;
use rbacd_status::PolicyRevision;
use rbacd_xds::{Request, Resource, Response, SyncState, TooManyNames};

use crate::{Delivery, Demand, Description, PlaneError, RefusedStream, Target};

const MAX_ID_CHARACTERS: usize = 1024;
/// Whoever holds a proxy's progress for longer is compiling.
const READERS_PATIENCE: Duration = Duration::from_millis(10);

/// What the first request of a stream tells.
pub struct Connection {
    pub id: String,
    pub description: Result<Box<dyn Description>, PlaneError>,
    pub version: Option<(u32, u32, u32)>,
    pub delta: bool,
    pub peer: Peer,
}

#[derive(Clone, Debug, Default)]
pub struct Peer {
    pub address: Option<SocketAddr>,
    /// What its certificate proves. With one, it is served only a workload of that account.
    pub identity: Option<PeerIdentity>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PeerIdentity {
    pub namespace: String,
    pub service_account: String,
}

impl PeerIdentity {
    /// The reason for refusing it a workload.
    pub fn is_not_for(&self, workload: &Name) -> String {
        let Self { namespace, service_account } = self;
        format!("its certificate is for account {namespace}/{service_account}, which {workload} does not run as")
    }
}

/// What a request brought about.
#[derive(Debug, Default)]
pub struct Received {
    /// The proxy rejected a response, for this reason.
    pub nack: Option<Arc<str>>,
    /// The proxy has caught up with a change that came this long ago.
    pub caught_up_after: Option<SignedDuration>,
    /// If there are any, pass them to `Index::watch` before the next response is pulled.
    pub unsupplied: Vec<Demand>,
    /// The Pods of its node that it has answered for.
    pub wards: Vec<Name>,
}

#[derive(Clone, Default)]
pub(crate) enum Assignment {
    /// The first load is not complete.
    #[default]
    Waiting,
    /// Other sidecars may not know its Pod's address yet.
    Held,
    Unknown(String),
    Refused(String),
    Serve(Arc<dyn Target>),
}

impl PartialEq for Assignment {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Waiting, Self::Waiting) | (Self::Held, Self::Held) => true,
            (Self::Unknown(a), Self::Unknown(b)) | (Self::Refused(a), Self::Refused(b)) => a == b,
            (Self::Serve(a), Self::Serve(b)) => Arc::ptr_eq(a, b),
            _ => false,
        }
    }
}

pub struct Proxy {
    pub(crate) serial: u64,
    pub(crate) connection: Connection,
    /// Why its version is served nothing.
    pub(crate) unsupported: Option<String>,
    pub(crate) connected_since: Timestamp,
    /// Held while compiling, so the index never locks it. Lock it before `inbox`.
    progress: Mutex<Progress>,
    inbox: Mutex<Inbox>,
}

/// All that the index reads and writes of a proxy. It is never held for long.
#[derive(Default)]
struct Inbox {
    assignment: Assignment,
    /// When `assignment` first changed after the progress last took it.
    assigned_at: Option<Timestamp>,
    /// What the delivery has yet to be supplied with, by name.
    supplies: BTreeMap<Arc<str>, Resource>,
    last_heard: Timestamp,
    disconnected_at: Option<Timestamp>,
    waker: Option<Waker>,
}

pub(crate) struct Progress {
    pub assignment: Assignment,
    pub delivery: Box<dyn Delivery>,
    /// The policies of the last target that the proxy held in full. `None` until it has held one on this stream.
    pub enforced: Option<Arc<[PolicyRevision]>>,
    /// Policies that differed in a target which the proxy may hold in part, and which has been replaced since.
    pub overtaken: BTreeSet<Name>,
    pub disconnected_at: Option<Timestamp>,
    /// The oldest change that it has yet to catch up with.
    changed_at: Option<Timestamp>,
    needs_offer: bool,
}

pub(crate) enum Glance<'a> {
    Current(MutexGuard<'a, Progress>),
    /// Its new target has yet to be compiled, and nothing of that has been sent.
    Behind(MutexGuard<'a, Progress>),
    Compiling,
}

impl Proxy {
    pub(crate) fn new(
        serial: u64,
        mut connection: Connection,
        delivery: Box<dyn Delivery>,
        unsupported: Option<String>,
        now: Timestamp,
    ) -> Self {
        let progress = Progress {
            assignment: Assignment::Waiting,
            delivery,
            enforced: None,
            overtaken: BTreeSet::new(),
            disconnected_at: None,
            changed_at: None,
            needs_offer: false,
        };
        let inbox = Mutex::new(Inbox { last_heard: now, ..Inbox::default() });
        connection.id = connection.id.chars().take(MAX_ID_CHARACTERS).collect();
        Self { serial, connection, unsupported, connected_since: now, progress: Mutex::new(progress), inbox }
    }

    /// No other proxy of this index has it.
    pub fn serial(&self) -> u64 {
        self.serial
    }

    pub fn description(&self) -> Option<&dyn Description> {
        self.connection.description.as_deref().ok()
    }

    pub fn id(&self) -> &str {
        &self.connection.id
    }

    pub fn address(&self) -> Option<SocketAddr> {
        self.connection.peer.address
    }

    pub fn connected_since(&self) -> Timestamp {
        self.connected_since
    }

    pub fn disconnected_at(&self) -> Option<Timestamp> {
        self.presence().1
    }

    /// The workload that it claims to serve.
    pub fn workload(&self) -> Option<&Name> {
        self.description().map(Description::workload)
    }

    /// The Node for whose Pods it claims to enforce.
    pub fn node(&self) -> Option<&str> {
        self.description()?.node()
    }

    /// Why it is being served nothing, unless that is only because the first load is not complete.
    pub fn refusal(&self) -> Option<String> {
        match &self.inbox.lock().assignment {
            Assignment::Unknown(reason) | Assignment::Refused(reason) => Some(reason.clone()),
            Assignment::Waiting | Assignment::Held | Assignment::Serve(_) => self.unsupported.clone(),
        }
    }

    /// Whether it claims a workload that its certificate is not for.
    pub fn is_impostor(&self) -> bool {
        matches!(self.inbox.lock().assignment, Assignment::Refused(_))
    }

    pub fn target(&self) -> Option<Arc<dyn Target>> {
        if let Assignment::Serve(target) = &self.inbox.lock().assignment { Some(target.clone()) } else { None }
    }

    /// Whether it has acknowledged every change up to `time`. `None` unless it is connected and served.
    pub fn has_caught_up_with(&self, time: Timestamp) -> Option<bool> {
        let Glance::Current(progress) = self.glance() else { return self.presence().1.is_none().then_some(false) };
        let is_served = matches!(progress.assignment, Assignment::Serve(_)) && self.unsupported.is_none();
        let has_caught_up = progress.enforced.is_some() && progress.changed_at.is_none_or(|oldest| oldest > time);
        (is_served && progress.disconnected_at.is_none()).then_some(has_caught_up)
    }

    /// Its configuration is so large that `receive` may take long, and `poll_response` needs `compile` before it.
    pub fn is_heavy(&self) -> bool {
        matches!(&self.inbox.lock().assignment, Assignment::Serve(target) if target.is_heavy())
    }

    /// Does the slow part of the next `poll_response` ahead of it.
    pub fn compile(&self, now: Timestamp) {
        self.progress().delivery.prepare(now);
    }

    pub fn receive(&self, request: Request, now: Timestamp) -> Result<Received, TooManyNames> {
        self.inbox.lock().last_heard = now;
        let mut progress = self.read_inbox();
        let receipt = progress.delivery.receive(request, now)?;
        progress.needs_offer |= receipt.interest_changed;
        let unsupplied = progress.delivery.take_demands();
        // An offer without them would not match what a returning proxy holds.
        let changed_at = if unsupplied.is_empty() { self.advance(&mut progress) } else { None };
        progress.delivery.settle(now);
        Ok(Received {
            caught_up_after: changed_at
                .filter(|_| receipt.answer.is_some())
                .map(|changed_at| now.duration_since(changed_at)),
            nack: receipt.answer.and_then(Result::err),
            unsupplied,
            wards: progress.delivery.take_answered_wards(),
        })
    }

    /// The response counts as sent, so poll only when the transport has room for it.
    pub fn poll_response(&self, context: &mut Context<'_>, now: Timestamp) -> Poll<Response> {
        // Before the inbox is read, so that no change falls between the two.
        self.inbox.lock().waker = Some(context.waker().clone());
        let response = match self.glance() {
            Glance::Current(mut progress) => return progress.delivery.next(now).map_or(Poll::Pending, Poll::Ready),
            Glance::Behind(mut progress) => progress.delivery.next(now),
            Glance::Compiling => None,
        };
        // Its caller is to `compile` again.
        context.waker().wake_by_ref();
        response.map_or(Poll::Pending, Poll::Ready)
    }

    /// Has the proxy drain the chain of a stream that it reported. False if there is no need to, or no need yet.
    pub fn end_stream(&self, stream: &RefusedStream, now: Timestamp) -> bool {
        let mut progress = self.progress();
        let is_ending = progress.disconnected_at.is_none() && progress.delivery.end_stream(stream, now);
        if is_ending {
            progress.needs_offer = true;
            self.inbox.lock().wake();
        }
        is_ending
    }

    /// Whether it is connected, with this id and, if one is given, from this address.
    pub fn is_connected_as(&self, id: &str, host: Option<IpAddr>) -> bool {
        let own_host = self.connection.peer.address.map(|address| address.ip().to_canonical());
        id.chars().take(MAX_ID_CHARACTERS).eq(self.id().chars())
            && host.is_none_or(|host| own_host == Some(host.to_canonical()))
            && self.presence().1.is_none()
    }

    /// For threads that serve all namespaces, and so must neither compile a heavy target nor wait for that.
    pub(crate) fn glance(&self) -> Glance<'_> {
        if !self.is_heavy() {
            return Glance::Current(self.progress());
        }
        let Some(mut progress) = self.progress.try_lock_for(READERS_PATIENCE) else { return Glance::Compiling };
        let inbox = self.inbox.lock();
        progress.disconnected_at = inbox.disconnected_at;
        let is_behind = progress.needs_offer || inbox.assigned_at.is_some() || !inbox.supplies.is_empty();
        if is_behind { Glance::Behind(progress) } else { Glance::Current(progress) }
    }

    /// Its progress, with any new target taken into account.
    fn progress(&self) -> MutexGuard<'_, Progress> {
        let mut progress = self.read_inbox();
        if progress.needs_offer {
            self.advance(&mut progress);
        }
        progress
    }

    fn read_inbox(&self) -> MutexGuard<'_, Progress> {
        let mut progress = self.progress.lock();
        let mut inbox = self.inbox.lock();
        progress.disconnected_at = inbox.disconnected_at;
        let assigned = inbox.assigned_at.take().map(|since| (inbox.assignment.clone(), since));
        let supplies = std::mem::take(&mut inbox.supplies);
        drop(inbox);
        if let Some((assignment, since)) = assigned {
            progress.assign(assignment, since);
        }
        progress.needs_offer |= !supplies.is_empty();
        supplies.into_values().for_each(|resource| progress.delivery.supply(resource));
        progress
    }

    /// When it was last heard from, and when it disconnected.
    pub(crate) fn presence(&self) -> (Timestamp, Option<Timestamp>) {
        let inbox = self.inbox.lock();
        (inbox.last_heard, inbox.disconnected_at)
    }

    pub(crate) fn assign(&self, assignment: Assignment, now: Timestamp) {
        let mut inbox = self.inbox.lock();
        if inbox.assignment != assignment {
            inbox.assignment = assignment;
            inbox.assigned_at.get_or_insert(now);
            inbox.wake();
        }
    }

    /// Hands its delivery a resource that is no part of a target.
    pub fn supply(&self, resource: Resource) {
        let mut inbox = self.inbox.lock();
        inbox.supplies.insert(resource.name.clone(), resource);
        inbox.wake();
    }

    pub(crate) fn mark_disconnected(&self, now: Timestamp) {
        let mut inbox = self.inbox.lock();
        (inbox.disconnected_at, inbox.waker) = (Some(now), None);
    }

    /// Brings the offers up to date. If the proxy holds them all, returns the time of the change it caught up with.
    fn advance(&self, progress: &mut Progress) -> Option<Timestamp> {
        if std::mem::take(&mut progress.needs_offer) && self.unsupported.is_none() {
            match &progress.assignment {
                Assignment::Waiting | Assignment::Held => {}
                Assignment::Unknown(_) | Assignment::Refused(_) => progress.delivery.lock_down(),
                Assignment::Serve(target) => progress.delivery.offer(&**target),
            }
        }
        let Assignment::Serve(target) = &progress.assignment else { return None };
        if progress.delivery.state() != SyncState::Synced {
            return None;
        }
        progress.enforced = Some(target.policies().clone());
        progress.overtaken.clear();
        progress.changed_at.take()
    }
}

impl Progress {
    fn assign(&mut self, assignment: Assignment, since: Timestamp) {
        if self.assignment == assignment {
            return;
        }
        if !self.needs_offer {
            let unsettled: Vec<Name> = self.changing_policies().cloned().collect();
            self.overtaken.extend(unsettled);
        }
        if self.enforced.is_some() {
            self.changed_at.get_or_insert(since);
        }
        if !matches!(assignment, Assignment::Serve(_)) {
            self.enforced = None;
        }
        (self.assignment, self.needs_offer) = (assignment, true);
    }

    /// The policies that select its workload, but that a limit keeps from it.
    pub fn left_out(&self) -> impl Iterator<Item = &Name> {
        let target = if let Assignment::Serve(target) = &self.assignment { Some(target) } else { None };
        let own = target.and_then(|it| it.excess()).into_iter().flat_map(|excess| excess.left_out());
        own.map(|(_, meta)| &meta.name).chain(target.and_then(|it| it.kept_from_guests()).into_iter().flatten())
    }

    /// The policies whose revision in the target is not the one last enforced.
    pub fn changing_policies(&self) -> impl Iterator<Item = &Name> {
        let wanted: &[PolicyRevision] =
            if let Assignment::Serve(target) = &self.assignment { target.policies() } else { &[] };
        let held = self.enforced.as_deref().unwrap_or_default();
        let set = |policies| if std::ptr::eq(wanted, held) { BTreeSet::new() } else { BTreeSet::from_iter(policies) };
        (&set(wanted) ^ &set(held)).into_iter().map(|policy: &PolicyRevision| &policy.name)
    }
}

impl Inbox {
    fn wake(&mut self) {
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }
}
