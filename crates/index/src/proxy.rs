//! One proxy: who it is, what it should hold, and how far it has come.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    sync::Arc,
    task::{Context, Poll, Waker},
};

use jiff::{SignedDuration, Timestamp};
use parking_lot::{Mutex, MutexGuard};
use rbacd_envoy::{CLUSTER, DestinationName, MINIMUM_ENVOY, NodeDescription, Role};
use rbacd_policy::Name;
use rbacd_xds::{Request, Resource, Response, SyncState, TooManyNames};

use crate::{PolicyRevision, RefusedStream, delivery::Delivery, target::Target};

const MAX_ID_CHARACTERS: usize = 1024;

/// What the first request of a stream tells.
#[derive(Clone, Debug)]
pub struct Hello {
    pub id: String,
    /// The node metadata under the key `rbacd`, or null.
    pub metadata: serde_json::Value,
    pub envoy_version: Option<(u32, u32, u32)>,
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
pub struct Outcome {
    /// The proxy rejected a response, for this reason.
    pub rejection: Option<Arc<str>>,
    /// The proxy has caught up with a change that came this long ago.
    pub caught_up_after: Option<SignedDuration>,
    /// `Index::watch_destinations` must be called before the next response is pulled.
    pub wants_destinations: bool,
}

#[derive(Clone, PartialEq)]
pub(crate) enum Assignment {
    /// The first load is not complete.
    Waiting,
    Unknown(String),
    Refused(String),
    Serve(Target),
}

pub struct Proxy {
    pub(crate) serial: u64,
    pub(crate) id: String,
    pub(crate) node: Result<NodeDescription, String>,
    pub(crate) envoy_version: Option<(u32, u32, u32)>,
    pub(crate) delta: bool,
    pub(crate) peer: Peer,
    pub(crate) connected_since: Timestamp,
    /// Held while compiling, so the index never locks it. Lock it before `inbox`.
    progress: Mutex<Progress>,
    inbox: Mutex<Inbox>,
}

/// All that the index reads and writes of a proxy. It is never held for long.
struct Inbox {
    assignment: Assignment,
    /// When `assignment` first changed after the progress last took it.
    assigned_at: Option<Timestamp>,
    /// On-demand clusters that the proxy has asked for and the directory has yet to hear of.
    wanted: Vec<DestinationName>,
    watched: BTreeSet<DestinationName>,
    new_destinations: BTreeMap<Arc<str>, Resource>,
    last_heard: Timestamp,
    disconnected_at: Option<Timestamp>,
    waker: Option<Waker>,
}

pub(crate) struct Progress {
    pub assignment: Assignment,
    pub delivery: Delivery,
    /// The policies of the last target that the proxy held in full. `None` until it has held one on this stream.
    pub enforced: Option<Arc<[PolicyRevision]>>,
    /// Policies that differed in a target which the proxy may hold in part, and which has been replaced since.
    pub overtaken: BTreeSet<Name>,
    pub disconnected_at: Option<Timestamp>,
    /// The oldest change that it has yet to catch up with.
    changed_at: Option<Timestamp>,
    needs_offer: bool,
}

impl Proxy {
    pub(crate) fn new(serial: u64, hello: Hello, now: Timestamp) -> Self {
        let progress = Progress {
            assignment: Assignment::Waiting,
            delivery: Delivery::new(),
            enforced: None,
            overtaken: BTreeSet::new(),
            disconnected_at: None,
            changed_at: None,
            needs_offer: false,
        };
        let inbox = Mutex::new(Inbox {
            assignment: Assignment::Waiting,
            assigned_at: None,
            wanted: Vec::new(),
            watched: BTreeSet::new(),
            new_destinations: BTreeMap::new(),
            last_heard: now,
            disconnected_at: None,
            waker: None,
        });
        let Hello { id, metadata, envoy_version, delta, peer } = hello;
        let node = NodeDescription::read(&id, metadata);
        let id = id.chars().take(MAX_ID_CHARACTERS).collect();
        Self {
            serial,
            id,
            node,
            envoy_version,
            delta,
            peer,
            connected_since: now,
            progress: Mutex::new(progress),
            inbox,
        }
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    /// The workload that it claims to serve.
    pub fn workload(&self) -> Option<&Name> {
        self.node.as_ref().ok().map(|node| &node.workload)
    }

    /// Why it is being served nothing, unless that is only because the first load is not complete.
    pub fn refusal(&self) -> Option<String> {
        match &self.inbox.lock().assignment {
            Assignment::Unknown(reason) | Assignment::Refused(reason) => Some(reason.clone()),
            Assignment::Waiting | Assignment::Serve(_) => self.too_old(),
        }
    }

    /// Whether it claims a workload that its certificate is not for.
    pub fn is_impostor(&self) -> bool {
        matches!(self.inbox.lock().assignment, Assignment::Refused(_))
    }

    /// Its configuration is so large that `receive` and `poll_response` may take long.
    pub fn is_heavy(&self) -> bool {
        matches!(&self.inbox.lock().assignment, Assignment::Serve(target) if target.is_heavy())
    }

    /// Does the slow part of the next `poll_response` ahead of it.
    pub fn compile(&self) {
        drop(self.progress());
    }

    pub fn receive(&self, request: Request, now: Timestamp) -> Result<Outcome, TooManyNames> {
        let kind = request.kind;
        self.inbox.lock().last_heard = now;
        let mut progress = self.read_inbox();
        let receipt = progress.delivery.stream.receive(request, now)?;
        if receipt.interest_changed {
            progress.reconsider_all();
        }
        let wants_destinations = receipt.interest_changed && kind == CLUSTER && self.has_role(&Role::Sidecar);
        if wants_destinations {
            let wanted = progress.delivery.unserved_destinations();
            self.inbox.lock().wanted = wanted;
        }
        // An offer without the destinations would not match what a returning sidecar holds.
        let changed_at = if wants_destinations { None } else { self.advance(&mut progress) };
        progress.delivery.settle(now);
        Ok(Outcome {
            caught_up_after: changed_at
                .filter(|_| receipt.answer.is_some())
                .map(|changed_at| now.duration_since(changed_at)),
            rejection: receipt.answer.and_then(Result::err),
            wants_destinations,
        })
    }

    /// The response counts as sent, so poll only when the transport has room for it.
    pub fn poll_response(&self, context: &mut Context<'_>, now: Timestamp) -> Poll<Response> {
        // Before the inbox is read, so that no change falls between the two.
        self.inbox.lock().waker = Some(context.waker().clone());
        self.progress().delivery.next(now).map_or(Poll::Pending, Poll::Ready)
    }

    /// Has the proxy drain the chain of a stream that it reported. False if there is no need to, or no need yet.
    pub fn end_stream(&self, stream: &RefusedStream, now: Timestamp) -> bool {
        let mut progress = self.progress();
        let is_ending = progress.disconnected_at.is_none() && progress.delivery.end_stream(stream, now);
        if is_ending {
            progress.reconsider_all();
            self.inbox.lock().wake();
        }
        is_ending
    }

    /// Whether it is connected, with this id and, if one is given, from this address.
    pub fn is_connected_as(&self, id: &str, host: Option<IpAddr>) -> bool {
        let own_host = self.peer.address.map(|address| address.ip().to_canonical());
        id.chars().take(MAX_ID_CHARACTERS).eq(self.id.chars())
            && host.is_none_or(|host| own_host == Some(host.to_canonical()))
            && self.presence().1.is_none()
    }

    /// Its progress, with any new target taken into account.
    pub(crate) fn progress(&self) -> MutexGuard<'_, Progress> {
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
        let destinations = std::mem::take(&mut inbox.new_destinations);
        drop(inbox);
        if let Some((assignment, since)) = assigned {
            progress.assign(assignment, since);
        }
        if !destinations.is_empty() {
            progress.reconsider_all();
        }
        progress.delivery.destinations.extend(destinations);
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

    /// From now on they count as watched.
    pub(crate) fn wanted_destinations(&self) -> Vec<DestinationName> {
        let mut inbox = self.inbox.lock();
        let wanted = std::mem::take(&mut inbox.wanted);
        inbox.watched.extend(&wanted);
        wanted
    }

    pub(crate) fn set_destination(&self, cluster: Resource) {
        let mut inbox = self.inbox.lock();
        inbox.new_destinations.insert(cluster.name.clone(), cluster);
        inbox.wake();
    }

    pub(crate) fn destinations(&self) -> Vec<DestinationName> {
        self.inbox.lock().watched.iter().copied().collect()
    }

    pub(crate) fn mark_disconnected(&self, now: Timestamp) {
        let mut inbox = self.inbox.lock();
        (inbox.disconnected_at, inbox.waker) = (Some(now), None);
    }

    pub(crate) fn too_old(&self) -> Option<String> {
        let (major, minor, patch) = self.envoy_version.filter(|(major, minor, _)| (*major, *minor) < MINIMUM_ENVOY)?;
        let (least_major, least_minor) = MINIMUM_ENVOY;
        Some(format!("Envoy {major}.{minor}.{patch} is too old; rbacd needs {least_major}.{least_minor} or later"))
    }

    fn has_role(&self, role: &Role) -> bool {
        self.node.as_ref().is_ok_and(|node| node.role == *role)
    }

    /// Brings the offers up to date. If the proxy holds them all, returns the time of the change it caught up with.
    fn advance(&self, progress: &mut Progress) -> Option<Timestamp> {
        if std::mem::take(&mut progress.needs_offer) && self.too_old().is_none() {
            match &progress.assignment {
                Assignment::Waiting => {}
                Assignment::Unknown(_) | Assignment::Refused(_) => progress.delivery.lock_down(),
                Assignment::Serve(target) => progress.delivery.offer(target, self.has_role(&Role::OwnListeners)),
            }
        }
        let Assignment::Serve(target) = &progress.assignment else { return None };
        if progress.delivery.state() != SyncState::Synced {
            return None;
        }
        progress.enforced = Some(target.plan.policies.clone());
        progress.overtaken.clear();
        progress.changed_at.take()
    }
}

impl Progress {
    fn reconsider_all(&mut self) {
        self.needs_offer = true;
        self.delivery.reconsider_all();
    }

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
        let excess =
            if let Assignment::Serve(target) = &self.assignment { target.plan.profile.excess.as_ref() } else { None };
        excess.into_iter().flat_map(|excess| excess.left_out()).map(|(_, meta)| &meta.name)
    }

    /// The policies whose revision in the target is not the one last enforced.
    pub fn changing_policies(&self) -> impl Iterator<Item = &Name> {
        let wanted: &[PolicyRevision] =
            if let Assignment::Serve(target) = &self.assignment { &target.plan.policies } else { &[] };
        let held = self.enforced.as_deref().unwrap_or_default();
        let (wanted, held) = if std::ptr::eq(wanted, held) {
            Default::default()
        } else {
            (BTreeSet::from_iter(wanted), BTreeSet::from_iter(held))
        };
        let differing: Vec<&PolicyRevision> = wanted.symmetric_difference(&held).copied().collect();
        differing.into_iter().map(|policy| &policy.name)
    }
}

impl Inbox {
    fn wake(&mut self) {
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }
}
