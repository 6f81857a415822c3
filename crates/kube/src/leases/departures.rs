//! The replicas that have gone, for as long as their proxies may be missed.

use jiff::{SignedDuration, Timestamp};
use tokio::sync::watch;

use super::Member;

#[derive(Clone, Debug, PartialEq)]
pub struct Departed {
    /// As its Lease last described it.
    pub member: Member,
    pub noticed: Timestamp,
}

#[derive(Default)]
pub struct Departures {
    /// Only those that had standalone proxies.
    pub departed: watch::Sender<Vec<Departed>>,
    pub retention: SignedDuration,
}

impl Departures {
    pub(super) fn update(&self, before: &[Member], after: &[Member], now: Timestamp) {
        let is_present = |member: &Member| after.iter().any(|other| other.is_same(member));
        let gone = before.iter().filter(|member| !is_present(member) && !member.standalone.is_empty());
        self.departed.send_if_modified(|departed| {
            let known = departed.len();
            departed.retain(|it| !is_present(&it.member) && now.duration_since(it.noticed) < self.retention);
            let kept = departed.len();
            departed.extend(gone.map(|member| Departed { member: member.clone(), noticed: now }));
            kept != known || kept != departed.len()
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_replica_is_remembered_until_it_is_back_or_the_retention_ends() {
        let departures = Departures { retention: SignedDuration::from_secs(300), ..Departures::default() };
        let process = |key: &str| {
            let standalone = [("uid".to_owned(), ["mark".to_owned()].into())].into();
            [Member { name: "a".to_owned(), key_fingerprint: key.to_owned(), standalone, ..Member::default() }]
        };
        let remembered = |before: &[Member], after: &[Member], second| {
            departures.update(before, after, Timestamp::from_second(second).unwrap());
            departures.departed.borrow().len()
        };
        let (first, restarted) = (process("first"), process("restarted"));
        assert_eq!(remembered(&first, &[], 0), 1);
        assert_eq!(remembered(&[], &first, 1), 0);
        assert_eq!(remembered(&first, &restarted, 2), 1);
        assert_eq!(remembered(&restarted, &restarted, 301), 1);
        assert_eq!(remembered(&restarted, &restarted, 302), 0);
    }
}
