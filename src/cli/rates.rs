//! How fast generators move, from two readings of them.

use std::collections::HashMap;
use std::time::Instant;

use crate::model::{GeneratorId, GeneratorInfo};

/// Generators of one incarnation at one moment.
pub struct Reading {
    pub generators: HashMap<GeneratorId, GeneratorInfo>,
    at: Instant,
}

impl Reading {
    pub fn now(generators: impl IntoIterator<Item = GeneratorInfo>) -> Self {
        let generators = generators.into_iter().map(|it| (it.id.clone(), it)).collect();
        Self { generators, at: Instant::now() }
    }

    /// In offsets a second. None for a generator that is new, reseeded or on another state.
    pub fn rate_since(&self, then: &Self, id: &GeneratorId) -> Option<u64> {
        let (old, new) = (then.generators.get(id)?, self.generators.get(id)?);
        let is_same_state = (old.seed, old.state_index) == (new.seed, new.state_index);
        let moved = new.offset.checked_sub(old.offset).filter(|_| is_same_state)?;
        Some((moved as f64 / (self.at - then.at).as_secs_f64()).round() as u64)
    }
}
