//! Edits that are still settling, and sets that wait to be written.

use std::{
    collections::{HashMap, VecDeque},
    mem::take,
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use rbacd_history::{MAX_REVISIONS, PolicySet};
use rbacd_turns::FairQueue;
use tokio::time::Instant;

/// The objects of one `kubectl apply` make one revision.
const QUIET_TIME: Duration = Duration::from_secs(1);
/// For a namespace that is never quiet.
const LONGEST_DELAY: Duration = Duration::from_secs(10);

/// The oldest first.
pub(super) type Sets = Vec<(Timestamp, PolicySet)>;

#[derive(Default)]
pub(super) struct Backlog {
    settling: HashMap<Arc<str>, Settling>,
    /// One turn writes all of a namespace's.
    queue: FairQueue<VecDeque<(Timestamp, PolicySet)>>,
}

struct Settling {
    since: Instant,
    due: Instant,
}

impl Backlog {
    pub fn note_edit(&mut self, namespace: Arc<str>, now: Instant) {
        let settling = self.settling.entry(namespace).or_insert(Settling { since: now, due: now });
        settling.due = (now + QUIET_TIME).min(settling.since + LONGEST_DELAY);
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.settling.values().map(|settling| settling.due).min()
    }

    /// The edited namespaces that `is_wanted` picks, given when each is due.
    pub fn take_settled(&mut self, is_wanted: impl Fn(&str, Instant) -> bool) -> Vec<Arc<str>> {
        let wanted = self.settling.extract_if(|namespace, settling| is_wanted(namespace, settling.due));
        wanted.map(|(namespace, _)| namespace).collect()
    }

    pub fn push(&mut self, namespace: &Arc<str>, time: Timestamp, set: PolicySet) {
        self.queue.push(namespace, (time, set));
        self.trim(namespace);
    }

    pub fn pop(&mut self) -> Option<(Arc<str>, Sets)> {
        let namespace = self.queue.next_turn(|_, _| true)?;
        let sets = self.queue.edit(&namespace, take);
        Some((namespace, sets.into()))
    }

    /// After a failed write.
    pub fn put_back(&mut self, namespace: Arc<str>, sets: Sets) {
        self.queue.edit(&namespace, |line| sets.into_iter().rev().for_each(|set| line.push_front(set)));
        self.trim(&namespace);
    }

    fn trim(&mut self, namespace: &Arc<str>) {
        self.queue.edit(namespace, |line| drop(line.drain(..line.len().saturating_sub(MAX_REVISIONS))));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stream_of_edits_is_captured_once_in_ten_seconds_and_a_lone_one_after_a_second() {
        let (mut backlog, start) = (Backlog::default(), Instant::now());
        backlog.note_edit("calm".into(), start);
        let mut captured = Vec::new();
        for tick in 0..50 {
            let now = start + tick * Duration::from_millis(500);
            backlog.note_edit("busy".into(), now);
            captured.extend(backlog.take_settled(|_, due| due <= now).iter().map(|it| format!("{it} {tick}")));
        }
        assert_eq!(captured, ["calm 2", "busy 20", "busy 41"]);
    }

    #[test]
    fn a_busy_namespace_costs_another_one_write() {
        let mut backlog = Backlog::default();
        for namespace in ["busy", "busy", "quiet", "busy"] {
            backlog.push(&namespace.into(), Timestamp::now(), PolicySet::default());
        }
        let (busy, sets) = backlog.pop().unwrap();
        assert_eq!((&*busy, sets.len()), ("busy", 3));
        backlog.put_back(busy, sets);
        assert_eq!(&*backlog.pop().unwrap().0, "quiet");
    }

    #[test]
    fn what_cannot_be_written_stays_bounded() {
        let mut backlog = Backlog::default();
        for _ in 0..2 * MAX_REVISIONS {
            backlog.push(&"shop".into(), Timestamp::now(), PolicySet::default());
            let (namespace, sets) = backlog.pop().unwrap();
            backlog.put_back(namespace, sets);
        }
        assert_eq!(backlog.pop().unwrap().1.len(), MAX_REVISIONS);
        assert!(backlog.pop().is_none());
    }
}
