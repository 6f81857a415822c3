//! How many streams one identity may hold open.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use rbacd_index::PeerIdentity;

/// An account, with the uid of a Pod that has a share of its own.
type Holder = (PeerIdentity, Option<String>);

pub struct StreamQuota {
    pub most: usize,
    open: Mutex<HashMap<Holder, usize>>,
}

/// One open stream's share of the quota.
pub struct Permit {
    quota: Arc<StreamQuota>,
    identity: Holder,
}

impl StreamQuota {
    pub fn new(most: usize) -> Arc<Self> {
        Arc::new(Self { most, open: Mutex::default() })
    }

    pub fn take(self: &Arc<Self>, identity: &Holder) -> Option<Permit> {
        let mut open = self.open.lock();
        let count = open.entry(identity.clone()).or_default();
        (*count < self.most).then(|| {
            *count += 1;
            Permit { quota: self.clone(), identity: identity.clone() }
        })
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut open = self.quota.open.lock();
        match open.get_mut(&self.identity) {
            Some(count) if *count > 1 => *count -= 1,
            _ => _ = open.remove(&self.identity),
        }
    }
}
