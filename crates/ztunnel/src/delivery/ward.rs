//! The policies of one Pod on one stream.

use std::{collections::BTreeSet, sync::Arc};

use rbacd_index::Target;
use rbacd_policy::Name;
use rbacd_status::PolicyRevision;
use rbacd_xds::{SyncState, Version};

use crate::{
    directory::Serial,
    plan::Plan,
    rules::{CLOSED, Rules},
};

pub(super) struct Ward {
    pub wanted: Arc<Plan>,
    /// The state of the directory in which it is no longer on the node.
    pub left_at: Option<Serial>,
    /// ztunnel knows the Pod, and so which policies are its.
    pub is_listed: bool,
    /// `None` while ztunnel holds nothing, something unknown, or rules that close the Pod.
    held: Option<Arc<Plan>>,
    /// Of the last rules that were sent, whatever became of them.
    sent: Option<Version>,
    /// With `None` for rules that close the Pod.
    unanswered: Option<Option<Arc<Plan>>>,
    rejected: Option<(Version, Arc<str>)>,
}

impl Ward {
    pub fn new(wanted: Arc<Plan>) -> Self {
        Self { wanted, left_at: None, is_listed: false, held: None, sent: None, unanswered: None, rejected: None }
    }

    pub fn want(&mut self, plan: &Arc<Plan>) {
        (self.wanted, self.left_at) = (plan.clone(), None);
        self.note_if_unchanged();
    }

    /// ztunnel has brought the wanted rules from an earlier stream.
    pub fn recognize(&mut self) {
        (self.sent, self.held) = (Some(self.wanted.rules().version), Some(self.wanted.clone()));
    }

    /// Many edits change nothing that ztunnel can check.
    fn note_if_unchanged(&mut self) {
        if self.unanswered.is_none() && self.held.is_some() && self.sent == Some(self.wanted.rules().version) {
            self.held = Some(self.wanted.clone());
        }
    }

    fn rejection(&self) -> Option<&Arc<str>> {
        let (version, reason) = self.rejected.as_ref()?;
        (*version == self.wanted.rules().version).then_some(reason)
    }

    /// After a rejection ztunnel may hold a new ALLOW with an old DENY, so the Pod is closed.
    fn must_close(&self, is_locked_down: bool) -> bool {
        is_locked_down || self.rejection().is_some()
    }

    /// The rules that have yet to be sent.
    pub fn due(&self, is_locked_down: bool) -> Option<&Rules> {
        let rules = if self.must_close(is_locked_down) { &*CLOSED } else { self.wanted.rules() };
        let is_concerned = self.left_at.is_none() && (self.sent.is_some() || !is_locked_down);
        // What closed the Pod may be the very rules that are now wanted.
        let is_unconfirmed = self.held.is_none() && !self.must_close(is_locked_down);
        (is_concerned && (self.sent != Some(rules.version) || is_unconfirmed)).then_some(rules)
    }

    pub fn note_sent(&mut self, is_locked_down: bool) {
        let plan = (!self.must_close(is_locked_down)).then(|| self.wanted.clone());
        self.sent = Some(plan.as_ref().map_or(CLOSED.version, |plan| plan.rules().version));
        self.unanswered = Some(plan);
    }

    pub fn note_answer(&mut self, rejection: Option<&Arc<str>>) {
        let plan = self.unanswered.take().flatten();
        if let Some(plan) = &plan {
            self.rejected = rejection.map(|reason| (plan.rules().version, reason.clone()));
        }
        self.held = plan.filter(|_| rejection.is_none());
        self.note_if_unchanged();
    }

    pub fn holds_wanted(&self) -> bool {
        self.unanswered.is_none() && self.held.as_ref().is_some_and(|held| Arc::ptr_eq(held, &self.wanted))
    }

    pub fn state(&self) -> SyncState {
        match self.rejection() {
            Some(reason) => SyncState::Nacked(reason.clone()),
            None if self.holds_wanted() && self.is_listed => SyncState::Synced,
            None => SyncState::Pending,
        }
    }

    pub fn enforced(&self) -> Option<Arc<[PolicyRevision]>> {
        self.held.as_ref().filter(|_| self.is_listed).map(|plan| plan.policies().clone())
    }

    /// The policies whose revision is not the same in all that ztunnel should and may hold.
    pub fn pending_policies(&self) -> BTreeSet<Name> {
        if self.holds_wanted() && self.is_listed {
            return BTreeSet::new();
        }
        let enforced = self.enforced().unwrap_or_default();
        let held = BTreeSet::from_iter(enforced.iter());
        let unanswered = self.unanswered.iter().map(|plan| plan.as_ref().map_or(&[][..], |plan| plan.policies()));
        let differences =
            unanswered.chain([&self.wanted.policies()[..]]).flat_map(|it| &BTreeSet::from_iter(it) ^ &held);
        differences.map(|policy| policy.name.clone()).collect()
    }
}
