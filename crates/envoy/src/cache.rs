//! Ways to compute a value once.

use std::{
    collections::HashMap,
    hash::{BuildHasher, Hash},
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

/// Hands out one value for equal keys, for as long as anyone holds it. A key is kept for a while longer.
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
        self.find(&key).unwrap_or_else(|| self.insert(key.clone(), make(key)))
    }

    fn find(&self, key: &K) -> Option<Arc<V>> {
        self.values.get(key).and_then(Weak::upgrade)
    }

    fn insert(&mut self, key: K, value: V) -> Arc<V> {
        if self.values.len() >= self.sweep_at {
            self.values.retain(|_, value| value.strong_count() > 0);
            self.sweep_at = 2 * self.values.len() + 8;
        }
        let value = Arc::new(value);
        self.values.insert(key, Arc::downgrade(&value));
        value
    }
}

/// An `Interner` for values that hold their own key, which therefore goes when they do. For keys that hold policies.
pub(crate) struct WeakSet<V>(Interner<u64, V>);

impl<V> Default for WeakSet<V> {
    fn default() -> Self {
        Self(Interner::default())
    }
}

impl<V> WeakSet<V> {
    pub fn get<K: Eq + Hash>(&mut self, key: K, key_of: impl Fn(&V) -> &K, make: impl FnOnce(K) -> V) -> Arc<V> {
        let hash = self.0.values.hasher().hash_one(&key);
        if let Some(value) = self.0.find(&hash).filter(|value| *key_of(value) == key) {
            return value;
        }
        self.0.insert(hash, make(key))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_weak_set_shares_a_value_and_keeps_no_key_beyond_it() {
        let (mut set, key) = (WeakSet::<(Arc<str>,)>::default(), Arc::<str>::from("policy"));
        let values = [key.clone(), key.clone(), "other".into()].map(|key| set.get(key, |it| &it.0, |key| (key,)));
        assert!(Arc::ptr_eq(&values[0], &values[1]) && !Arc::ptr_eq(&values[0], &values[2]));
        drop(values);
        assert_eq!(Arc::strong_count(&key), 1);
    }
}
