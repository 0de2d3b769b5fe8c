//! A few values that were made lately.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

pub struct Recent<K, V> {
    most: usize,
    /// The newest is first.
    entries: Mutex<VecDeque<(K, Arc<V>)>>,
}

impl<K: PartialEq, V> Recent<K, V> {
    pub fn new(most: usize) -> Self {
        Self { most, entries: Mutex::default() }
    }

    pub fn get(&self, key: &K) -> Option<Arc<V>> {
        let entries = self.entries.lock().expect("no holder panics");
        entries.iter().find(|(it, _)| it == key).map(|(_, value)| value.clone())
    }

    pub fn put(&self, key: K, value: V) -> Arc<V> {
        let (mut entries, value) =
            (self.entries.lock().expect("no holder panics"), Arc::new(value));
        entries.retain(|(it, _)| *it != key);
        entries.push_front((key, value.clone()));
        entries.truncate(self.most);
        value
    }
}
