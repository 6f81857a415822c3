//! How a data plane shares what it has compiled.

use std::{
    collections::HashMap,
    hash::{BuildHasher, Hash},
    sync::{Arc, Weak},
};

/// Hands out one value for equal keys, for as long as anyone holds it. A key is kept for a while longer.
pub struct Interner<K, V> {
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
pub struct WeakSet<V>(Interner<u64, V>);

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
