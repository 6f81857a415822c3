//! The leader's loop: count what has changed, and write the statuses that differ.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use jiff::Timestamp;
use rbacd_kube::{Departed, Member, Statuses, StoredStatus, WriteFault};
use rbacd_policy::{Key, Name, Object};
use rbacd_server::Fleet;
use rbacd_status::{Ledger, Tally, merge};
use serde_json::Value;
use tokio::{
    sync::{mpsc, watch},
    task::yield_now,
    time::{Instant, sleep_until},
};

use super::{
    facts::Facts,
    feed::{Feed, follow},
    followers::Followers,
    schedule::Schedule,
};
use crate::while_leading;

const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(2);
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(30);
/// This many workloads at once are a start or a large push, to which routine writes yield.
const CROWD: usize = 50;
/// Bounds how long a worker is taken.
const WORKLOADS_AT_ONCE: usize = 100;

/// Writes whenever this replica leads.
pub async fn write(fleet: Arc<Fleet>, statuses: Arc<Statuses>, leading: watch::Receiver<bool>) {
    while_leading(leading, || Writer::new(&fleet, &statuses).run()).await;
}

struct Writer<'a> {
    fleet: &'a Arc<Fleet>,
    statuses: &'a Statuses,
    followers: Followers,
    departed: Vec<Departed>,
    /// The workloads of which one of those had a proxy.
    orphaned: BTreeSet<Name>,
    ledger: Ledger,
    schedule: Schedule,
    last_fault: Option<WriteFault>,
}

struct Update {
    stored: Arc<StoredStatus>,
    status: Value,
    is_settled: bool,
}

impl<'a> Writer<'a> {
    fn new(fleet: &'a Arc<Fleet>, statuses: &'a Statuses) -> Self {
        let (ledger, schedule) = (Ledger::default(), Schedule::new(Instant::now()));
        Self {
            fleet,
            statuses,
            followers: Followers::default(),
            departed: Vec::new(),
            orphaned: BTreeSet::new(),
            ledger,
            schedule,
            last_fault: None,
        }
    }

    async fn run(mut self) {
        let (reporter, mut reports) = mpsc::channel(1);
        let mut others = self.fleet.replicas.others.subscribe();
        let mut departed = self.fleet.replicas.departed.subscribe();
        self.follow(&reporter);
        let mut page = self.read_journal(0).await;
        loop {
            let (unasked, next) = (self.followers.unasked(), self.schedule.next(Instant::now()));
            let due = next.as_ref().map_or_else(Instant::now, |(due, _)| *due);
            tokio::select! {
                () = self.fleet.journal.until_due(page) => page = self.read_journal(page).await,
                Some((process, report)) = reports.recv() => {
                    let workloads = self.followers.hear(&process, report);
                    self.recount(workloads, BTreeSet::new()).await;
                }
                Ok(()) = others.changed() => {
                    let workloads = self.follow(&reporter);
                    self.recount(workloads, BTreeSet::new()).await;
                }
                Ok(()) = departed.changed() => {
                    let workloads = self.follow(&reporter);
                    self.recount(workloads, BTreeSet::new()).await;
                }
                policies = self.statuses.changed() => self.review(policies).await,
                () = sleep_until(due), if next.is_some() => {
                    if let Some((_, policy)) = next {
                        self.write(&policy).await;
                    }
                }
            }
            if self.followers.unasked() != unasked {
                self.review(self.all_policies()).await;
            }
        }
    }

    fn all_policies(&self) -> BTreeSet<Key> {
        let catalog = self.fleet.index.catalog();
        catalog.security_resources().map(|(kind, meta)| Key { kind, name: meta.name.clone() }).collect()
    }

    /// Keeps a feed for each other replica. Returns the workloads that a departure bears on, or no longer does.
    fn follow(&mut self, reporter: &Feed) -> BTreeSet<Name> {
        let replicas = &self.fleet.replicas;
        let serving = replicas.others.borrow().is_some().then(|| replicas.serving());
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

    async fn read_journal(&mut self, page: u64) -> u64 {
        let (marks, next_page) = self.fleet.journal.take(page);
        let mut workloads = marks.workloads(&self.fleet.index.catalog());
        let mut policies: BTreeSet<Key> = marks.policies().cloned().collect();
        policies.iter().for_each(|policy| self.schedule.note_edit(policy, Instant::now()));
        if marks.everything {
            self.orphaned = self.fleet.replicas.orphaned_workloads(&self.fleet.index.catalog());
            workloads.extend(self.ledger.workloads().cloned());
            policies = self.all_policies();
        }
        self.recount(workloads, policies).await;
        next_page
    }

    async fn recount(&mut self, workloads: BTreeSet<Name>, mut policies: BTreeSet<Key>) {
        if workloads.len() >= CROWD {
            self.schedule.note_busy(Instant::now());
        }
        for (round, some) in Vec::from_iter(workloads).chunks(WORKLOADS_AT_ONCE).enumerate() {
            if round > 0 {
                yield_now().await;
            }
            let (catalog, own) = (self.fleet.index.catalog(), self.fleet.own_proxies_of(some));
            let mut proxies = merge(own, self.followers.proxies_of(some));
            let orphaned = some.iter().filter(|workload| self.orphaned.contains(*workload));
            self.fleet.replicas.add_orphans(&catalog, orphaned, &mut proxies);
            self.ledger.recount(&catalog, some, &proxies, &mut policies);
        }
        self.review(policies).await;
    }

    async fn review(&mut self, policies: BTreeSet<Key>) {
        for policy in policies {
            match self.update(&policy) {
                Some(update) => self.schedule.request(&policy, update.is_settled, Instant::now()),
                None if self.statuses.get(&policy).is_none() => self.schedule.forget(&policy),
                None => self.schedule.cancel(&policy),
            }
            tokio::task::coop::consume_budget().await;
        }
    }

    /// `None` if there is nothing to write, or not until the journal has been read.
    fn update(&self, policy: &Key) -> Option<Update> {
        let object = self.fleet.index.read().catalog().object(policy)?;
        let meta = object.meta()?;
        // The tally of an earlier revision must never be written under this one's generation.
        if self.fleet.journal.is_marked(policy) {
            return None;
        }
        let stored = self.statuses.get(policy).filter(|stored| stored.is_of(meta))?;
        let nobody = Tally::default();
        let facts = Facts {
            meta,
            is_dry_run: matches!(&object, Object::AuthorizationPolicy(policy) if policy.dry_run),
            tally: self.ledger.tally(policy).unwrap_or(&nobody),
            unasked: self.followers.unasked(),
        };
        let status = facts.update(&stored.value(), Timestamp::now())?;
        Some(Update { stored, status, is_settled: facts.is_settled() })
    }

    async fn write(&mut self, policy: &Key) {
        let Some(Update { stored, status, .. }) = self.update(policy) else { return self.schedule.cancel(policy) };
        self.schedule.note_write(policy, Instant::now());
        let fault = self.statuses.write(&stored, status).await.err();
        let (pause, cause) = match &fault {
            None | Some(WriteFault::Overtaken) => return self.last_fault = None,
            Some(WriteFault::Forbidden) => {
                (PAUSE_AFTER_REFUSAL, "rbacd's account may not patch the status subresource")
            }
            Some(WriteFault::Failed(cause)) => (PAUSE_AFTER_FAILURE, cause.as_str()),
        };
        if fault != self.last_fault {
            tracing::warn!("cannot write the status of {policy}: {cause}");
        }
        self.schedule.pause_until(Instant::now() + pause);
        self.schedule.request(policy, true, Instant::now());
        self.last_fault = fault;
    }
}
