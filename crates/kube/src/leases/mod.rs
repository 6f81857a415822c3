//! Each replica announces itself in a Lease of its own, and one also holds the leader's.
//!
//! Our own, because the election libraries compare clocks and list no members.

mod departures;
mod member;
mod roster;
#[cfg(test)]
mod tests;

use std::{pin::pin, time::Duration};

use futures::{StreamExt, future::BoxFuture};
use jiff::Timestamp;
use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::MicroTime,
};
use kube::{
    Api, ResourceExt,
    api::{DeleteParams, ObjectMeta, Patch, PatchParams, PostParams, Preconditions},
    runtime::{WatchStreamExt, watcher},
};
use tokio::{
    sync::watch,
    time::{Instant, MissedTickBehavior, interval},
};
use tokio_util::sync::CancellationToken;

pub(crate) use self::member::LEASE_LABEL;
pub use self::{
    departures::{Departed, Departures},
    member::{Address, Member, StandaloneProxies},
    roster::RENEWAL_INTERVAL,
};
use self::{
    member::ANNOTATION,
    roster::{LAPSES_AFTER, Roster},
};
use crate::{
    cluster::{Cluster, Error, URGENT, within},
    fingerprint,
};

const LEADER_LEASE: &str = "rbacd-leader";
/// A leader that cannot renew steps down before another can take over.
const TERM: Duration = Duration::from_secs(7);

/// What this replica tells the others, and where it hears of them.
pub struct Replica {
    pub own: Member,
    /// Ends when it is ready to configure proxies. It does not lead before.
    pub ready: BoxFuture<'static, ()>,
    /// Counts its open streams.
    pub streams: Box<dyn Fn() -> usize + Send + Sync>,
    pub standalone: Box<dyn Fn() -> StandaloneProxies + Send + Sync>,
    pub departures: Departures,
    /// The live replicas that it works with. `None` until the Leases have been read.
    pub others: watch::Sender<Option<Vec<Member>>>,
    /// Two may think that they lead for a moment, so writes need preconditions.
    pub leading: watch::Sender<bool>,
}

/// Takes part until `stop`, and then gives its Leases up. `others` is `None` from this call on.
pub fn hold_leases(
    cluster: &Cluster,
    namespace: &str,
    Replica { own, ready, streams, standalone, departures, others, leading }: Replica,
    stop: CancellationToken,
) -> impl Future<Output = ()> + use<> {
    others.send_replace(None);
    let mut candidate = Candidate { departures, ..Candidate::new(cluster, namespace, own, others, leading) };
    async move {
        candidate.run(ready, streams, standalone, &stop).await;
        candidate.leave().await;
    }
}

struct Candidate {
    others: watch::Sender<Option<Vec<Member>>>,
    departures: Departures,
    leading: watch::Sender<bool>,
    api: Api<Lease>,
    namespace: String,
    own: Member,
    own_lease: String,
    roster: Roster,
    term_ends: Option<Instant>,
    write_fault: Option<Fault>,
    watch_fault: Option<Fault>,
}

#[derive(PartialEq)]
enum Fault {
    /// The namespace or a permission is missing.
    Refused,
    Failed,
}

impl Candidate {
    fn new(
        cluster: &Cluster,
        namespace: &str,
        own: Member,
        others: watch::Sender<Option<Vec<Member>>>,
        leading: watch::Sender<bool>,
    ) -> Self {
        let own_lease = format!("rbacd-replica-{}", &fingerprint(&own.name)[..16]);
        let (api, namespace, roster) =
            (cluster.namespaced(namespace), namespace.to_owned(), Roster::new(own_lease.clone()));
        let (departures, term_ends, write_fault, watch_fault) = Default::default();
        Self {
            others,
            departures,
            leading,
            api,
            namespace,
            own,
            own_lease,
            roster,
            term_ends,
            write_fault,
            watch_fault,
        }
    }

    async fn run(
        &mut self,
        mut ready: BoxFuture<'static, ()>,
        streams: impl Fn() -> usize,
        standalone: impl Fn() -> StandaloneProxies,
        stop: &CancellationToken,
    ) {
        let config = watcher::Config::default().labels(LEASE_LABEL).timeout(30);
        let mut events = pin!(watcher(self.api.clone(), config).default_backoff());
        let mut ticks = interval(RENEWAL_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let mut is_tick = false;
            tokio::select! {
                biased;
                // Only between writes: one that is cut off may still land, and `leave` would miss it.
                () = stop.cancelled() => return,
                _ = ticks.tick() => {
                    is_tick = true;
                    self.own.standalone = standalone();
                    self.announce(streams()).await;
                }
                () = &mut ready, if !self.own.ready => {
                    self.own.ready = true;
                    self.announce(streams()).await;
                }
                Some(event) = events.next() => self.observe(event, Instant::now()),
            }
            self.stand(is_tick, Instant::now()).await;
            self.publish(Instant::now());
        }
    }

    fn observe(&mut self, event: watcher::Result<watcher::Event<Lease>>, now: Instant) {
        match event {
            Ok(watcher::Event::Init) => self.roster.observe(watcher::Event::Init, now),
            Ok(event) => {
                self.watch_fault = None;
                self.roster.observe(event, now);
            }
            Err(watcher::Error::InitialListFailed(error) | watcher::Error::WatchStartFailed(error)) => {
                self.watch_fault = Some(self.report(&error.into(), self.watch_fault.as_ref()));
            }
            Err(error) => tracing::debug!("the watch of Leases begins again: {error}"),
        }
    }

    fn report(&self, error: &Error, last: Option<&Fault>) -> Fault {
        let fault = if matches!(error, Error::Status { code: 403 | 404, .. }) { Fault::Refused } else { Fault::Failed };
        if last != Some(&fault) {
            let effect = match fault {
                Fault::Refused if !self.own.advertised => "so this replica works as if it were the only one",
                _ => "by which replicas find each other and choose a leader",
            };
            tracing::warn!(cause = error.to_string(), "cannot use Leases in namespace {}, {effect}", self.namespace);
        }
        fault
    }

    fn publish(&self, now: Instant) {
        let is_refused = [&self.write_fault, &self.watch_fault].contains(&&Some(Fault::Refused));
        let is_alone = is_refused && !self.own.advertised;
        let peers = self.roster.others().filter(|other| other.advertised == self.own.advertised && !is_alone);
        let others: Option<Vec<Member>> = (self.roster.is_listed || is_alone).then(|| peers.collect());
        self.others.send_if_modified(|current| {
            // Under this lock, so that whoever misses a replica in one list finds it next in the other.
            let (before, after) = (current.as_deref().unwrap_or_default(), others.as_deref().unwrap_or_default());
            self.departures.update(before, after, Timestamp::now());
            std::mem::replace(current, others) != *current
        });
        let leads = is_alone || self.term_ends.is_some_and(|end| now < end);
        if self.leading.send_if_modified(|current| std::mem::replace(current, leads) != leads) {
            tracing::info!("this replica {} the leader", if leads { "is" } else { "is no longer" });
        }
    }

    async fn announce(&mut self, streams: usize) {
        self.own.streams = streams;
        let mut lease = self.lease(&self.own_lease, "replica");
        lease.annotations_mut().insert(ANNOTATION.to_owned(), serde_json::json!(self.own).to_string());
        let (params, patch) = (PatchParams::apply("rbacd").force(), Patch::Apply(lease));
        let written = within(URGENT, self.api.patch(&self.own_lease, &params, &patch)).await;
        self.write_fault = written.err().map(|error| self.report(&error, self.write_fault.as_ref()));
    }

    /// Takes the leader's Lease if it is free, and on a tick renews it.
    async fn stand(&mut self, is_tick: bool, now: Instant) {
        if !self.roster.is_listed || self.write_fault.is_some() {
            return;
        }
        let (current, holder) = self.roster.get(LEADER_LEASE).unzip();
        let is_own = holder.flatten() == Some(&self.own.name);
        // A server that someone starts beside an installation knows none of that installation's proxies.
        let may_lead = self.own.ready && (self.own.advertised || !self.roster.others().any(|other| other.advertised));
        if !may_lead || (holder.flatten().is_some() && !is_own) {
            self.term_ends = None;
            return;
        }
        if is_own && self.term_ends.is_some() && !is_tick {
            return;
        }
        let mut lease = self.lease(LEADER_LEASE, "leader");
        lease.metadata.resource_version = current.and_then(ResourceExt::resource_version);
        let written = match current {
            Some(_) => within(URGENT, self.api.replace(LEADER_LEASE, &PostParams::default(), &lease)).await,
            None => within(URGENT, self.api.create(&PostParams::default(), &lease)).await,
        };
        match written {
            Ok(lease) => {
                self.term_ends = Some(now + TERM);
                self.roster.put(lease);
            }
            Err(Error::Status { code: 409, .. }) => return,
            Err(error) => return self.write_fault = Some(self.report(&error, None)),
        }
        if let Some(lease) = self.roster.abandoned() {
            self.delete(&lease.name_any(), lease.resource_version()).await;
        }
    }

    async fn leave(&self) {
        self.leading.send_replace(false);
        if let Some((lease, _)) = self.roster.get(LEADER_LEASE).filter(|(_, holder)| *holder == Some(&self.own.name)) {
            self.delete(LEADER_LEASE, lease.resource_version()).await;
        }
        self.delete(&self.own_lease, None).await;
    }

    /// A Lease that stays lapses in the end.
    async fn delete(&self, name: &str, resource_version: Option<String>) {
        let params = DeleteParams::default().preconditions(Preconditions { resource_version, uid: None });
        let _ = within(URGENT, self.api.delete(name, &params)).await;
    }

    fn lease(&self, name: &str, role: &str) -> Lease {
        let labels = Some([(LEASE_LABEL.to_owned(), role.to_owned())].into());
        Lease {
            metadata: ObjectMeta { name: Some(name.to_owned()), labels, ..ObjectMeta::default() },
            spec: Some(LeaseSpec {
                holder_identity: Some(self.own.name.clone()),
                lease_duration_seconds: (RENEWAL_INTERVAL * LAPSES_AFTER).as_secs().try_into().ok(),
                renew_time: Some(MicroTime(Timestamp::now())),
                ..LeaseSpec::default()
            }),
        }
    }
}
