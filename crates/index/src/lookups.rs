//! The addresses that Kubernetes has yet to be asked about, and the proxies that wait for the answers.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    net::IpAddr,
    sync::{Arc, Weak},
};

use rbacd_turns::FairQueue;
use tokio::sync::Notify;

use crate::{Demand, Proxy};

const MAX_QUEUED_PER_NAMESPACE: usize = 1024;

/// An address that no known Pod or Service has.
#[derive(Clone, Debug, PartialEq)]
pub struct Lookup {
    /// Whose turn it takes.
    pub namespace: Arc<str>,
    pub address: IpAddr,
}

/// The resources that each proxy has asked for, with its serial number.
type Waiters = BTreeMap<(u64, Demand), Weak<Proxy>>;

/// Namespaces take turns, so a long queue delays only its own.
#[derive(Default)]
pub(crate) struct Lookups {
    /// `None` if there is nobody to ask.
    pub queued: Option<Arc<Notify>>,
    queue: FairQueue<VecDeque<IpAddr>>,
    waiters: HashMap<IpAddr, Waiters>,
}

impl Lookups {
    /// False if it will not be looked up.
    pub fn ask(&mut self, Lookup { namespace, address }: Lookup) -> bool {
        let Some(queued) = &self.queued else { return false };
        match self.queue.line(&namespace) {
            Some(line) if line.contains(&address) => return true,
            Some(line) if line.len() >= MAX_QUEUED_PER_NAMESPACE => return false,
            _ => self.queue.push(&namespace, address),
        }
        queued.notify_one();
        true
    }

    /// Keeps a request until `finish`. False if it is to be answered now.
    pub fn defer(&mut self, lookup: Lookup, proxy: &Arc<Proxy>, demand: &Demand) -> bool {
        let (address, request) = (lookup.address, (proxy.serial(), demand.clone()));
        let is_waiting = self.waiters.get(&address).is_some_and(|waiters| waiters.contains_key(&request));
        let is_deferred = is_waiting || self.ask(lookup);
        if is_deferred {
            self.waiters.entry(address).or_default().insert(request, Arc::downgrade(proxy));
        }
        is_deferred
    }

    /// It stays in its queue, so one that fails comes up again after all others.
    pub fn next(&mut self, may_ask: impl Fn(&str) -> bool) -> Option<Lookup> {
        let namespace = self.queue.next_turn(|namespace, _| may_ask(namespace))?;
        let address = self.queue.edit(&namespace, |line| {
            line.rotate_left(1);
            line.back().copied()
        })?;
        self.waiters.entry(address).and_modify(|waiters| waiters.retain(|_, proxy| proxy.strong_count() > 0));
        Some(Lookup { namespace, address })
    }

    /// Returns the requests that waited for it.
    pub fn finish(&mut self, Lookup { namespace, address }: &Lookup) -> Vec<(Arc<Proxy>, Demand)> {
        self.queue.edit(namespace, |line| line.retain(|queued| queued != address));
        let waiters = self.waiters.remove(address).into_iter().flatten();
        let live = waiters.filter_map(|((_, demand), proxy)| Some((proxy.upgrade()?, demand)));
        live.filter(|(proxy, _)| proxy.presence().1.is_none()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lookup(namespace: &str, number: usize) -> Lookup {
        Lookup { namespace: namespace.into(), address: IpAddr::V4((number as u32).into()) }
    }

    #[test]
    fn a_flood_is_cut_off_and_costs_another_namespace_one_turn() {
        let mut lookups = Lookups { queued: Some(Arc::default()), ..Lookups::default() };
        let accepted = (0..2 * MAX_QUEUED_PER_NAMESPACE).filter(|number| lookups.ask(lookup("scanner", *number)));
        assert_eq!(accepted.count(), MAX_QUEUED_PER_NAMESPACE);
        assert!(lookups.ask(lookup("shop", 900)));
        for expected in [lookup("scanner", 0), lookup("shop", 900), lookup("scanner", 1), lookup("scanner", 2)] {
            assert_eq!(lookups.next(|_| true).unwrap(), expected);
            lookups.finish(&expected);
        }
        assert_eq!(lookups.next(|namespace| namespace != "scanner"), None);
    }

    #[test]
    fn one_that_is_not_finished_comes_up_again() {
        let mut lookups = Lookups { queued: Some(Arc::default()), ..Lookups::default() };
        assert!(lookups.ask(lookup("shop", 1)) && lookups.ask(lookup("shop", 2)));
        assert_eq!([(); 3].map(|()| lookups.next(|_| true).unwrap()), [1, 2, 1].map(|it| lookup("shop", it)));
    }
}
