//! Ways to compute a value once.

use std::{collections::HashMap, hash::Hash};

use parking_lot::Mutex;
pub(crate) use rbacd_index::{Interner, WeakSet};

/// Proxies choose the keys, so it starts afresh when it is full.
pub(crate) struct Memo<K, V> {
    values: Mutex<HashMap<K, V>>,
    capacity: usize,
}

impl<K: Clone + Eq + Hash, V: Clone> Memo<K, V> {
    pub fn new(capacity: usize) -> Self {
        Self { values: Mutex::default(), capacity }
    }

    pub fn get(&self, key: &K, make: impl FnOnce() -> V) -> V {
        let mut values = self.values.lock();
        if let Some(value) = values.get(key) {
            return value.clone();
        }
        if values.len() >= self.capacity {
            values.clear();
        }
        values.entry(key.clone()).or_insert_with(make).clone()
    }
}
