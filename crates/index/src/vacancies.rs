//! The addresses that Kubernetes has said are no Pod's and no Service's. That holds until a watch brings a claim.

use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    net::IpAddr,
    sync::Arc,
};

/// Each namespace has its own, so that none can push another's out.
const MAX_PER_NAMESPACE: usize = 4096;

#[derive(Default)]
pub(crate) struct Vacancies {
    users: HashMap<IpAddr, BTreeSet<Arc<str>>>,
    /// Oldest first.
    by_namespace: HashMap<Arc<str>, VecDeque<IpAddr>>,
}

impl Vacancies {
    pub fn contains(&self, address: IpAddr) -> bool {
        self.users.contains_key(&address)
    }

    /// Past the limit, the namespace lets go of its oldest address, unless that `is_needed`.
    pub fn insert(&mut self, namespace: &Arc<str>, address: IpAddr, is_needed: impl Fn(IpAddr) -> bool) {
        if !self.users.entry(address).or_default().insert(namespace.clone()) {
            return;
        }
        let own = self.by_namespace.entry(namespace.clone()).or_default();
        own.push_back(address);
        if own.len() > MAX_PER_NAMESPACE
            && let Some(place) = own.iter().position(|address| !is_needed(*address))
            && let Some(oldest) = own.remove(place)
            && let Some(users) = self.users.get_mut(&oldest)
        {
            users.remove(namespace);
            if users.is_empty() {
                self.users.remove(&oldest);
            }
        }
    }

    pub fn remove(&mut self, address: IpAddr) {
        for namespace in self.users.remove(&address).unwrap_or_default() {
            self.by_namespace.entry(namespace).or_default().retain(|own| *own != address);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_namespace_past_its_limit_forgets_only_its_own() {
        let (mut vacancies, address) = (Vacancies::default(), |number: usize| IpAddr::V4((number as u32).into()));
        vacancies.insert(&"shop".into(), address(0), |_| false);
        for number in 0..MAX_PER_NAMESPACE + 2 {
            vacancies.insert(&"scanner".into(), address(number), |it| it == address(1));
        }
        assert_eq!([0, 1, 2, 3].map(|number| vacancies.contains(address(number))), [true, true, false, true]);
    }
}
