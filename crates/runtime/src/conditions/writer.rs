//! The leader's loop: count what has changed, and write the statuses that differ.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use rbacd_kube::{Departed, Member, Statuses, StoredStatus, WriteFault};
use rbacd_policy::{Key, Name, Object, Verdicts};
use rbacd_server::Fleet;
use rbacd_status::{Ledger, Tally, merge, unguarded_targets};
use serde_json::Value;
use tokio::{
    sync::{mpsc, watch},
    task::{JoinSet, yield_now},
    time::{Instant, sleep_until},
};

use super::{
    agenda::{Agenda, Turn},
    facts::{Facts, withdrawn},
    feed::{Feed, follow},
    followers::Followers,
    schedule::Schedule,
};
use crate::while_leading;

const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(2);
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(30);
/// A status costs the API server, and every watcher, as much as writing the whole policy. So a namespace gets 100 KB a second.
const PAUSE_PER_BYTE: Duration = Duration::from_micros(10);
/// This many workloads at once are a start or a large push, to which routine writes yield.
const CROWD: usize = 50;

/// Writes whenever this replica leads.
pub async fn write(fleet: Arc<Fleet>, statuses: Arc<Statuses>, leading: watch::Receiver<bool>) {
    while_leading(leading, || Writer::new(&fleet, &statuses).run()).await;
}

struct Writer<'a> {
    fleet: &'a Arc<Fleet>,
    statuses: &'a Arc<Statuses>,
    followers: Followers,
    departed: Vec<Departed>,
    /// The workloads of which one of those had a proxy.
    orphaned: BTreeSet<Name>,
    /// The policies that have been labelled for another revision, and whose status may still be ours.
    relabelled: BTreeSet<Key>,
    agenda: Agenda,
    ledger: Ledger,
    schedule: Schedule,
    writes: JoinSet<(Key, Option<WriteFault>)>,
    /// Of the namespaces whose last write failed.
    faults: HashMap<Arc<str>, WriteFault>,
}

struct Update {
    stored: Arc<StoredStatus>,
    status: Value,
    is_settled: bool,
}

impl<'a> Writer<'a> {
    fn new(fleet: &'a Arc<Fleet>, statuses: &'a Arc<Statuses>) -> Self {
        let (ledger, schedule) = (Ledger::default(), Schedule::new(Instant::now()));
        Self {
            fleet,
            statuses,
            followers: Followers::default(),
            departed: Vec::new(),
            orphaned: BTreeSet::new(),
            relabelled: BTreeSet::new(),
            agenda: Agenda::default(),
            ledger,
            schedule,
            writes: JoinSet::new(),
            faults: HashMap::new(),
        }
    }

    async fn run(mut self) {
        let (reporter, mut reports) = mpsc::channel(1);
        let mut others = self.fleet.replicas.others.subscribe();
        let mut departed = self.fleet.replicas.departed.subscribe();
        self.follow(&reporter);
        let mut page = self.read_journal(0);
        loop {
            let (unasked, now) = (self.followers.unasked(), Instant::now());
            let next = self.schedule.next(now);
            if let Some((_, policy)) = next.as_ref().filter(|(due, _)| *due <= now) {
                self.start_write(policy);
            }
            let due = next.as_ref().map_or(now, |(due, _)| *due);
            tokio::select! {
                () = self.fleet.journal.until_due(page) => page = self.read_journal(page),
                Some((process, report)) = reports.recv() => {
                    let workloads = self.followers.hear(&process, report);
                    self.count(workloads);
                }
                Ok(()) = others.changed() => {
                    let workloads = self.follow(&reporter);
                    self.count(workloads);
                }
                Ok(()) = departed.changed() => {
                    let workloads = self.follow(&reporter);
                    self.count(workloads);
                }
                policies = self.statuses.changed() => self.agenda.review(policies),
                Some(Ok((policy, fault))) = self.writes.join_next() => self.end_write(&policy, fault),
                () = sleep_until(due), if next.is_some() => {}
                () = yield_now(), if !self.agenda.is_empty() => {}
            }
            if self.followers.unasked() != unasked {
                self.hold(self.all_policies());
            }
            self.take_turn();
        }
    }

    fn all_policies(&self) -> BTreeSet<Key> {
        let catalog = self.fleet.index.catalog();
        catalog.security_resources().map(|(kind, meta)| Key { kind, name: meta.name.clone() }).collect()
    }

    /// Keeps a feed for each other replica. Returns the workloads that a departure bears on, or no longer does.
    fn follow(&mut self, reporter: &Feed) -> BTreeSet<Name> {
        let replicas = &self.fleet.replicas;
        // Apart, since `serving` borrows it too, and a second borrow waits for a sender that waits for the first.
        let are_known = replicas.others.borrow().is_some();
        let serving = are_known.then(|| replicas.serving());
        let start = |member: &Member| tokio::spawn(follow(self.fleet.clone(), member.clone(), reporter.clone()));
        let mut workloads = self.followers.keep(serving, start);
        let departed = replicas.departed.borrow().clone();
        if departed != self.departed {
            workloads.append(&mut self.orphaned);
            (self.departed, self.orphaned) = (departed, replicas.orphaned_workloads(&self.fleet.index.catalog()));
            workloads.extend(self.orphaned.iter().cloned());
        }
        workloads
    }

    fn read_journal(&mut self, page: u64) -> u64 {
        let (marks, next_page) = self.fleet.journal.take(page);
        let mut workloads = marks.workloads(&self.fleet.index.catalog());
        let mut policies: BTreeSet<Key> = marks.policies().cloned().collect();
        policies.iter().for_each(|policy| self.schedule.note_edit(policy, Instant::now()));
        self.note_relabelled(&policies);
        if marks.everything {
            self.orphaned = self.fleet.replicas.orphaned_workloads(&self.fleet.index.catalog());
            workloads.extend(self.ledger.workloads().cloned());
            policies = self.all_policies();
        }
        self.count(workloads);
        self.hold(policies);
        next_page
    }

    /// Their status is withdrawn only once, since it may be another installation's to write.
    fn note_relabelled(&mut self, edited: &BTreeSet<Key>) {
        let catalog = self.fleet.index.catalog();
        let mut gone = BTreeSet::from_iter(edited.iter().filter(|policy| catalog.object(policy).is_none()).cloned());
        gone.append(&mut self.relabelled);
        if !gone.is_empty() {
            self.relabelled = catalog.of_other_revisions().map(Object::key).filter(|it| gone.contains(it)).collect();
        }
    }

    fn count(&mut self, workloads: BTreeSet<Name>) {
        if workloads.len() >= CROWD {
            self.schedule.note_busy(Instant::now());
        }
        self.agenda.count(workloads);
    }

    fn hold(&mut self, policies: BTreeSet<Key>) {
        self.agenda.hold(policies, &self.fleet.index.catalog());
    }

    fn take_turn(&mut self) {
        let policies_in = |namespace: &str| self.fleet.index.read().catalog().security_resources_in(namespace).count();
        let Some(Turn { to_count, to_review }) = self.agenda.next_turn(policies_in) else { return };
        if !to_count.is_empty() {
            self.recount(&to_count);
        }
        for policy in to_review {
            let update = self.update(&policy);
            if update.is_none() {
                self.relabelled.remove(&policy);
            }
            match update {
                Some(update) => self.schedule.request(&policy, update.is_settled, Instant::now()),
                None if self.statuses.get(&policy).is_none() => self.schedule.forget(&policy),
                None => self.schedule.cancel(&policy),
            }
        }
    }

    fn recount(&mut self, workloads: &[Name]) {
        let (catalog, own) = (self.fleet.index.catalog(), self.fleet.own_proxies_of(workloads));
        let (mut proxies, mut changed) = (merge(own, self.followers.proxies_of(workloads)), BTreeSet::new());
        let orphaned = workloads.iter().filter(|workload| self.orphaned.contains(*workload));
        self.fleet.replicas.add_orphans(&catalog, orphaned, &mut proxies);
        self.ledger.recount(&catalog, workloads, &proxies, &mut changed);
        self.agenda.review(changed);
    }

    /// `None` if there is nothing to write, or not until its workloads have been counted.
    fn update(&self, policy: &Key) -> Option<Update> {
        let Some(object) = self.fleet.index.read().catalog().object(policy) else {
            let stored = self.statuses.get(policy).filter(|_| self.relabelled.contains(policy))?;
            return Some(Update { status: withdrawn(&stored.value(), Timestamp::now())?, stored, is_settled: true });
        };
        let meta = object.meta()?;
        // The tally of an earlier revision must never be written under this one's generation.
        if self.fleet.journal.is_marked(policy) || self.agenda.is_held(policy) {
            return None;
        }
        let stored = self.statuses.get(policy).filter(|stored| stored.is_of(meta))?;
        let nobody = Tally::default();
        let tally = self.ledger.tally(policy).unwrap_or(&nobody);
        let narrowings = match &object {
            Object::AuthorizationPolicy(policy) if tally.by_ztunnel > 0 => policy.narrowings(Verdicts::Rbacd),
            _ => Vec::new(),
        };
        let facts = Facts {
            meta,
            is_dry_run: matches!(&object, Object::AuthorizationPolicy(policy) if policy.dry_run),
            tally,
            narrowings: narrowings.iter().map(ToString::to_string).collect(),
            unguarded_targets: unguarded_targets(self.fleet.index.read().catalog(), &object),
            unasked: self.followers.unasked(),
        };
        let status = facts.update(&stored.value(), Timestamp::now())?;
        Some(Update { stored, status, is_settled: facts.is_settled() })
    }

    fn start_write(&mut self, policy: &Key) {
        let Some(Update { stored, status, .. }) = self.update(policy) else { return self.schedule.cancel(policy) };
        self.schedule.start_write(policy, Instant::now());
        let (statuses, policy) = (self.statuses.clone(), policy.clone());
        self.writes.spawn(async move { (policy, statuses.write(&stored, status).await.err()) });
    }

    fn size_of(&self, policy: &Key) -> u32 {
        let object = self.fleet.index.read().catalog().object(policy);
        object.as_ref().and_then(Object::meta).map_or(0, |meta| meta.spec.len() as u32)
    }

    fn end_write(&mut self, policy: &Key, fault: Option<WriteFault>) {
        let (pause, cause) = match &fault {
            None | Some(WriteFault::Overtaken) => {
                self.faults.remove(&policy.name.namespace);
                return self.schedule.end_write(policy, PAUSE_PER_BYTE * self.size_of(policy), Instant::now());
            }
            Some(WriteFault::Forbidden) => {
                (PAUSE_AFTER_REFUSAL, "rbacd's account may not patch the status subresource")
            }
            Some(WriteFault::Failed(cause)) => (PAUSE_AFTER_FAILURE, cause.as_str()),
        };
        if !self.faults.values().any(|known| Some(known) == fault.as_ref()) {
            tracing::warn!("cannot write the status of {policy}: {cause}");
        }
        self.schedule.end_write(policy, pause, Instant::now());
        self.schedule.request(policy, true, Instant::now());
        self.faults.extend(fault.map(|fault| (policy.name.namespace.clone(), fault)));
    }
}
