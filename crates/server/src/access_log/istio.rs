//! The access logs of Istio's sidecars. They hold every request, so they give both evidence and the counts of rules.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use rbacd_counts::{Hit, Outcome, Use, Window};
use rbacd_evidence::{Call, Held, IstioEntry, IstioReport, Kind, Verdict, admissions, has_istios_sidecar};
use rbacd_index::{Description, Peer};
use rbacd_policy::{Name, Object, Profile, Transport, Workload};
use tonic::Status;

use super::{AccessLogs, pb};
use crate::Fleet;

/// For an edit to reach a sidecar: the longest that istiod holds a push back by default.
const DELIVERY: SignedDuration = SignedDuration::from_secs(10);
/// Envoy sends its entries each second, and their ages are rounded down.
const DELAY: Duration = Duration::from_secs(2);

/// When the policies of each namespace last changed. Istio's entries do not say which ones they met.
pub(crate) struct Edits {
    started: Timestamp,
    by_namespace: Mutex<HashMap<Arc<str>, Timestamp>>,
}

impl Edits {
    pub fn follow(fleet: &Fleet) -> Arc<Self> {
        let edits = Arc::new(Self { started: Timestamp::now(), by_namespace: Mutex::default() });
        let follower = edits.clone();
        fleet.index.subscribe(move |applied| {
            let digest = |object: &Option<Object>| object.as_ref()?.meta().map(|meta| meta.digest.clone());
            for edit in applied.edits.iter().filter(|edit| digest(&edit.before) != digest(&edit.after)) {
                follower.by_namespace.lock().insert(edit.key.name.namespace.clone(), Timestamp::now());
            }
        });
        edits
    }

    fn last_reaching(&self, Subject { workload, profile }: &Subject) -> Timestamp {
        let (by_namespace, namespaces) =
            (self.by_namespace.lock(), [&*workload.name.namespace, &profile.mesh.root_namespace]);
        namespaces.into_iter().filter_map(|it| by_namespace.get(it).copied()).fold(self.started, Timestamp::max)
    }
}

pub(super) struct Subject {
    workload: Workload,
    profile: Profile,
}

impl AccessLogs {
    pub(super) async fn read_istio(
        &self,
        edits: &Edits,
        subject: Arc<Subject>,
        message: pb::StreamAccessLogsMessage,
    ) -> Result<(), Status> {
        let workload = &subject.workload;
        let (reports, unreadable) = self.in_turn(workload, || self.read(workload, message)).await;
        self.count(&subject, &reports, unreadable > 0).await?;
        self.in_turn(workload, || self.keep(&subject, edits.last_reaching(&subject), reports, unreadable)).await;
        Ok(())
    }

    pub(super) fn istio_subject(&self, node: &dyn Description, peer: &Peer) -> Result<Subject, Status> {
        let (workload, index) = (self.workload(node, peer)?, self.grpc.fleet.index.read());
        if !has_istios_sidecar(index.catalog(), &workload) {
            return Err(Status::permission_denied("this port is for Istio's sidecars"));
        }
        Ok(Subject { profile: index.catalog().effective_profile(&workload), workload })
    }

    /// The calls to `workload`, and how many entries cannot be read.
    fn read(&self, workload: &Workload, message: pb::StreamAccessLogsMessage) -> (Vec<IstioReport>, usize) {
        let plane = self.grpc.fleet.index.read().plane().clone();
        // A Pod can be called before the kubelet has told its address.
        let is_inbound =
            |it: &IstioReport| workload.addresses.is_empty() || workload.addresses.contains(&it.destination);
        let (mut reports, mut unreadable) = (Vec::new(), 0);
        for (transport, entries) in [(Transport::Http, message.http_logs), (Transport::Tcp, message.tcp_logs)] {
            for entry in entries.into_iter().flat_map(|entries| entries.log_entry) {
                self.grpc.metrics.reports.inc();
                match plane.read_istio_entry(transport, entry) {
                    Some(IstioEntry::Report(report)) if is_inbound(&report) => reports.push(*report),
                    Some(_) => {}
                    None => unreadable += 1,
                }
            }
        }
        (reports, unreadable)
    }

    async fn count(&self, subject: &Subject, reports: &[IstioReport], follows_loss: bool) -> Result<(), Status> {
        let (fleet, now) = (&self.grpc.fleet, Timestamp::now());
        if reports.is_empty() && !follows_loss {
            return Ok(());
        }
        let mut counted = rbacd_counts::Report { follows_loss, ..Default::default() };
        let (mut named, mut unnamed) = (HashMap::<&(Name, usize), u64>::new(), HashMap::<Call, u64>::new());
        for IstioReport { report, last_rule, .. } in reports {
            let outcome = match report.sighting.verdict {
                Verdict::Passed => Outcome::Allowed,
                Verdict::Unauthenticated => Outcome::Unauthenticated,
                Verdict::NoAllowRule | Verdict::RefusedBy(_) => Outcome::Denied,
            };
            counted.outcomes[outcome as usize] += 1;
            match last_rule {
                _ if outcome != Outcome::Allowed || !subject.profile.denies_by_default() => {}
                Some(rule) => *named.entry(rule).or_default() += 1,
                None => *unnamed.entry(report.sighting.call.clone()).or_default() += 1,
            }
        }
        for ((policy, index), times) in named {
            counted.hits.push(Hit { policy: policy.clone(), index: *index, digest: None, used: Use::Admitted(times) });
        }
        if !unnamed.is_empty() {
            let profile = subject.profile.clone();
            let replay = move || Vec::from_iter(unnamed.iter().flat_map(|(call, times)| hits(&profile, call, *times)));
            counted.hits.extend(self.turns.take(&subject.workload.name.namespace, replay).await?);
        }
        let start = reports.iter().map(|report| decided_after(report, now)).min().unwrap_or(now);
        let window = Window { start, received: now, is_late: false, is_behind: false };
        fleet.counts.record(fleet.index.read().catalog(), &subject.workload, &counted, window);
        let owner = subject.workload.owner_name();
        fleet.counts.decisions.add(&owner, counted.outcomes, now);
        fleet.counts.istio.hear((!reports.is_empty()).then_some((owner, now)));
        Ok(())
    }

    fn keep(
        &self,
        Subject { workload, profile }: &Subject,
        edited: Timestamp,
        reports: Vec<IstioReport>,
        unreadable: usize,
    ) {
        let (held, now) = (Held::of(profile), Timestamp::now());
        let mut by_kind = BTreeMap::<Kind, Vec<_>>::new();
        for mut one in reports {
            if decided_after(&one, now) > edited && one.fits(profile) {
                one.report.sighting.under = held.clone();
            }
            by_kind.entry(one.report.sighting.kind()).or_default().push(one.report);
        }
        let mut store = self.grpc.fleet.evidence.lock();
        store.count_dropped(workload, Kind::Tried, unreadable, now);
        for (kind, mut offered) in by_kind {
            offered.truncate(store.admit(workload, kind, offered.len(), now));
            offered.into_iter().for_each(|report| store.record(workload, report, now));
        }
    }
}

/// The sidecar that decided it held every edit from before this time.
fn decided_after(report: &IstioReport, received: Timestamp) -> Timestamp {
    let began = received.checked_sub(report.age.saturating_add(DELAY));
    began.and_then(|began| began.checked_sub(DELIVERY)).unwrap_or_default()
}

fn hits(profile: &Profile, call: &Call, times: u64) -> Vec<Hit> {
    let hits = admissions(profile, call).into_iter().map(|rule| Hit {
        policy: rule.policy,
        index: rule.index,
        digest: Some(rule.digest),
        used: Use::Admitted(if rule.is_certain { times } else { 0 }),
    });
    hits.collect()
}
