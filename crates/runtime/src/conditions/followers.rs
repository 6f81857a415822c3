//! What the leader has heard from the other replicas.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use rbacd_api::OwnProxies;
use rbacd_kube::Member;
use rbacd_policy::Name;
use rbacd_status::ProxyStatus;
use tokio::task::JoinHandle;
use tokio_util::task::AbortOnDropHandle;

/// Why some proxies are unknown.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Unasked {
    LeasesNotRead,
    Replica(String),
}

#[derive(Default)]
pub(super) struct Followers {
    /// By key fingerprint, which tells a process from an earlier one of its name.
    by_process: BTreeMap<String, Follower>,
    has_read_leases: bool,
}

struct Follower {
    name: String,
    proxies: HashMap<Name, Vec<ProxyStatus>>,
    answers: bool,
    _feed: AbortOnDropHandle<()>,
}

impl Followers {
    pub fn unasked(&self) -> Option<Unasked> {
        if !self.has_read_leases {
            return Some(Unasked::LeasesNotRead);
        }
        self.by_process.values().find(|it| !it.answers).map(|follower| Unasked::Replica(follower.name.clone()))
    }

    /// `serving` is `None` until the Leases have been read. Returns the workloads of those that have left.
    pub fn keep(&mut self, serving: Option<Vec<Member>>, feed: impl Fn(&Member) -> JoinHandle<()>) -> BTreeSet<Name> {
        self.has_read_leases = serving.is_some();
        let serving = serving.unwrap_or_default();
        let has_left = |process: &String, _: &mut Follower| !serving.iter().any(|it| it.key_fingerprint == *process);
        let orphans = self.by_process.extract_if(.., has_left).flat_map(|(_, left)| left.proxies.into_keys()).collect();
        for member in serving {
            self.by_process.entry(member.key_fingerprint.clone()).or_insert_with(|| {
                let _feed = AbortOnDropHandle::new(feed(&member));
                Follower { name: member.name, proxies: HashMap::new(), answers: false, _feed }
            });
        }
        orphans
    }

    /// Returns the workloads that the answer is about.
    pub fn hear(&mut self, process: &str, answer: Option<OwnProxies>) -> BTreeSet<Name> {
        let mut changed = BTreeSet::new();
        let Some(follower) = self.by_process.get_mut(process) else { return changed };
        follower.answers = answer.is_some();
        let Some(mut answer) = answer else { return changed };
        let replaced = answer.workloads.take().unwrap_or_else(|| follower.proxies.keys().cloned().collect());
        changed.extend(replaced.into_iter().filter(|workload| follower.proxies.remove(workload).is_some()));
        for proxy in answer.unpack() {
            let Some(workload) = proxy.workload.clone() else { continue };
            follower.proxies.entry(workload.clone()).or_default().push(proxy);
            changed.insert(workload);
        }
        changed
    }

    /// A list for each replica.
    pub fn proxies_of(&self, workloads: &[Name]) -> impl Iterator<Item = Vec<ProxyStatus>> {
        let of = |it: &Follower| workloads.iter().filter_map(|name| it.proxies.get(name)).flatten().cloned().collect();
        self.by_process.values().map(of)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn keep(followers: &mut Followers, processes: Option<&[&str]>) {
        let member = |key: &&str| Member { name: "b".into(), key_fingerprint: (*key).into(), ..Member::default() };
        followers.keep(processes.map(|keys| keys.iter().map(member).collect()), |_| tokio::spawn(async {}));
    }

    #[tokio::test]
    async fn unread_leases_are_not_taken_for_no_other_replica() {
        let mut followers = Followers::default();
        keep(&mut followers, None);
        assert_eq!(followers.unasked(), Some(Unasked::LeasesNotRead));
        keep(&mut followers, Some(&[]));
        assert_eq!(followers.unasked(), None);
    }

    #[tokio::test]
    async fn a_late_answer_does_not_count_for_a_successor_of_the_same_name() {
        let mut followers = Followers::default();
        keep(&mut followers, Some(&["first"]));
        keep(&mut followers, Some(&["restarted"]));
        followers.hear("first", Some(OwnProxies::default()));
        assert_eq!(followers.unasked(), Some(Unasked::Replica("b".into())));
        followers.hear("restarted", Some(OwnProxies::default()));
        assert_eq!(followers.unasked(), None);
    }
}
