//! Edits that are still settling, and sets that wait to be written.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use rbacd_history::{MAX_REVISIONS, PolicySet};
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
    /// Each namespace once, so that a busy one cannot starve the others.
    queue: VecDeque<(Arc<str>, Sets)>,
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

    pub fn capture(&mut self, is_wanted: impl Fn(&str, Instant) -> bool, read: impl Fn(&str) -> PolicySet) {
        let wanted = Vec::from_iter(self.settling.extract_if(|namespace, settling| is_wanted(namespace, settling.due)));
        for (namespace, _) in wanted {
            let set = read(&namespace);
            self.edit_queued(namespace, |queued| queued.push((Timestamp::now(), set)));
        }
    }

    pub fn pop(&mut self) -> Option<(Arc<str>, Sets)> {
        self.queue.pop_front()
    }

    /// After a failed write.
    pub fn put_back(&mut self, namespace: Arc<str>, sets: Sets) {
        self.edit_queued(namespace, |queued| drop(queued.splice(..0, sets)));
    }

    fn edit_queued(&mut self, namespace: Arc<str>, edit: impl FnOnce(&mut Sets)) {
        let place = self.queue.iter().position(|(own, _)| *own == namespace).unwrap_or_else(|| {
            self.queue.push_back((namespace, Sets::new()));
            self.queue.len() - 1
        });
        let (_, queued) = &mut self.queue[place];
        edit(queued);
        queued.drain(..queued.len().saturating_sub(MAX_REVISIONS));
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
            backlog.capture(|_, due| due <= now, |_| PolicySet::default());
            captured.extend(backlog.pop().map(|(namespace, _)| format!("{namespace} {tick}")));
        }
        assert_eq!(captured, ["calm 2", "busy 20", "busy 41"]);
    }

    #[test]
    fn what_cannot_be_written_stays_bounded() {
        let mut backlog = Backlog::default();
        for _ in 0..2 * MAX_REVISIONS {
            backlog.note_edit("shop".into(), Instant::now());
            backlog.capture(|_, _| true, |_| PolicySet::default());
            let (namespace, sets) = backlog.pop().unwrap();
            backlog.put_back(namespace, sets);
        }
        assert_eq!(backlog.pop().unwrap().1.len(), MAX_REVISIONS);
        assert!(backlog.pop().is_none());
    }
}
