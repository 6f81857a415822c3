//! Ways to compute a value once.

use std::{
    collections::HashMap,
    hash::Hash,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;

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

/// Hands out one value for equal keys, for as long as anyone holds it.
pub(crate) struct Interner<K, V> {
    values: HashMap<K, Weak<V>>,
    sweep_at: usize,
}

impl<K, V> Default for Interner<K, V> {
    fn default() -> Self {
        Self { values: HashMap::new(), sweep_at: 0 }
    }
}

impl<K: Clone + Eq + Hash, V> Interner<K, V> {
    pub fn get(&mut self, key: K, make: impl FnOnce(K) -> V) -> Arc<V> {
        if let Some(value) = self.values.get(&key).and_then(Weak::upgrade) {
            return value;
        }
        if self.values.len() >= self.sweep_at {
            self.values.retain(|_, value| value.strong_count() > 0);
            self.sweep_at = 2 * self.values.len() + 8;
        }
        let value = Arc::new(make(key.clone()));
        self.values.insert(key, Arc::downgrade(&value));
        value
    }
}
