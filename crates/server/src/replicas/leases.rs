//! Each replica announces itself in a Lease of its own, and one also holds the leader's.

use std::{pin::pin, sync::Arc, time::Duration};

use futures::StreamExt;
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
use tokio::time::{Instant, MissedTickBehavior, interval, timeout};

use super::{
    Address, Member,
    balance::Balance,
    fingerprint,
    member::{ANNOTATION, LEASE_LABEL},
    roster::{LAPSES_AFTER, RENEWAL_INTERVAL, Roster},
};
use crate::Control;

const LEADER_LEASE: &str = "rbacd-leader";
/// A leader that cannot renew steps down before another can take over.
const TERM: Duration = Duration::from_secs(7);
const API_TIMEOUT: Duration = Duration::from_secs(3);

/// Takes part until the control plane stops, and then gives its Leases up.
pub fn join_replicas(
    control: Arc<Control>,
    client: kube::Client,
    namespace: &str,
    name: String,
    address: Address,
) -> impl Future<Output = ()> + use<> {
    let own = control.replicas.introduce(name, address);
    let own_lease = format!("rbacd-replica-{}", &fingerprint(&own.name)[..16]);
    let mut candidate = Candidate {
        api: Api::namespaced(client, namespace),
        namespace: namespace.to_owned(),
        roster: Roster::new(own_lease.clone()),
        own,
        own_lease,
        control,
        term_ends: None,
        write_fault: None,
        watch_fault: None,
    };
    async move {
        candidate.control.stop.clone().run_until_cancelled(candidate.run()).await;
        candidate.leave().await;
    }
}

struct Candidate {
    control: Arc<Control>,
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
    async fn run(&mut self) {
        let config = watcher::Config::default().labels(LEASE_LABEL).timeout(30);
        let mut events = pin!(watcher(self.api.clone(), config).default_backoff());
        let (mut ticks, mut balance, control) = (interval(RENEWAL_INTERVAL), Balance::default(), self.control.clone());
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let mut is_tick = false;
            tokio::select! {
                _ = ticks.tick() => {
                    is_tick = true;
                    self.announce().await;
                    balance.shed_excess(&control);
                }
                () = control.until_ready(), if !self.own.ready => {
                    self.own.ready = true;
                    self.announce().await;
                }
                Some(event) = events.next() => self.observe(event),
            }
            if self.roster.is_listed && self.write_fault.is_none() {
                self.stand(is_tick).await;
            }
            self.publish();
        }
    }

    fn observe(&mut self, event: watcher::Result<watcher::Event<Lease>>) {
        match event {
            Ok(watcher::Event::Init) => self.roster.observe(watcher::Event::Init),
            Ok(event) => {
                self.watch_fault = None;
                self.roster.observe(event);
            }
            Err(watcher::Error::InitialListFailed(error) | watcher::Error::WatchStartFailed(error)) => {
                self.watch_fault = Some(self.report(&error, self.watch_fault.as_ref()));
            }
            Err(error) => tracing::debug!("the watch of Leases begins again: {error}"),
        }
    }

    fn report(&self, error: &kube::Error, last: Option<&Fault>) -> Fault {
        let (fault, cause) = match error {
            kube::Error::Api(status) if matches!(status.code, 403 | 404) => (Fault::Refused, status.message.clone()),
            error => (Fault::Failed, error.to_string()),
        };
        if last != Some(&fault) {
            let effect = match fault {
                Fault::Refused if !self.own.advertised => "so this replica works as if it were the only one",
                _ => "by which replicas find each other and choose a leader",
            };
            tracing::warn!(cause, "cannot use Leases in namespace {}, {effect}", self.namespace);
        }
        fault
    }

    fn publish(&self) {
        let is_refused = [&self.write_fault, &self.watch_fault].contains(&&Some(Fault::Refused));
        let is_alone = is_refused && !self.own.advertised;
        let peers = self.roster.others().filter(|other| other.advertised == self.own.advertised && !is_alone);
        self.control.replicas.set_others((self.roster.is_listed || is_alone).then(|| peers.collect()));
        let leads = is_alone || self.term_ends.is_some_and(|end| Instant::now() < end);
        if self.control.replicas.leading.send_if_modified(|current| std::mem::replace(current, leads) != leads) {
            tracing::info!("this replica {} the leader", if leads { "is" } else { "is no longer" });
        }
    }

    async fn announce(&mut self) {
        self.own.streams = self.control.streams.count();
        let mut lease = self.lease(&self.own_lease, "replica");
        lease.annotations_mut().insert(ANNOTATION.to_owned(), serde_json::json!(self.own).to_string());
        let (params, patch) = (PatchParams::apply("rbacd").force(), Patch::Apply(lease));
        let written = in_time(self.api.patch(&self.own_lease, &params, &patch)).await;
        self.write_fault = written.err().map(|error| self.report(&error, self.write_fault.as_ref()));
    }

    /// Takes the leader's Lease if it is free, and on a tick renews it.
    async fn stand(&mut self, is_tick: bool) {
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
        let (mut lease, asked_at) = (self.lease(LEADER_LEASE, "leader"), Instant::now());
        lease.metadata.resource_version = current.and_then(ResourceExt::resource_version);
        let written = match current {
            Some(_) => in_time(self.api.replace(LEADER_LEASE, &PostParams::default(), &lease)).await,
            None => in_time(self.api.create(&PostParams::default(), &lease)).await,
        };
        match written {
            Ok(lease) => {
                self.term_ends = Some(asked_at + TERM);
                self.roster.put(lease);
            }
            Err(kube::Error::Api(status)) if status.code == 409 => return,
            Err(error) => return self.write_fault = Some(self.report(&error, None)),
        }
        if let Some(lease) = self.roster.abandoned() {
            self.delete(&lease.name_any(), lease.resource_version()).await;
        }
    }

    async fn leave(&self) {
        self.control.replicas.leading.send_replace(false);
        if let Some((lease, _)) = self.roster.get(LEADER_LEASE).filter(|(_, holder)| *holder == Some(&self.own.name)) {
            self.delete(LEADER_LEASE, lease.resource_version()).await;
        }
        self.delete(&self.own_lease, None).await;
    }

    /// A Lease that stays lapses in the end.
    async fn delete(&self, name: &str, resource_version: Option<String>) {
        let params = DeleteParams::default().preconditions(Preconditions { resource_version, uid: None });
        let _ = in_time(self.api.delete(name, &params)).await;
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

async fn in_time<T>(request: impl Future<Output = kube::Result<T>>) -> kube::Result<T> {
    timeout(API_TIMEOUT, request).await.unwrap_or_else(|elapsed| Err(kube::Error::Service(elapsed.into())))
}
