//! Reading, replacing, seeding and drawing from the state in one slot.

use super::Run;
use super::path::Path;
use super::records::{Engine, Key, RetiredPrefix, Slot};
use crate::error::{Result, ensure};
use crate::limits::RANDOM_VALUES;
use crate::model::{GeneratorId, GeneratorState};
use crate::rng::Mt19937_64;

impl Run<'_, '_> {
    pub fn get_state(&mut self, id: &GeneratorId) -> Result<GeneratorState> {
        let (path, slot) = self.slot(id)?;
        let engine = self.moved_engine(&path)?;
        Ok(GeneratorState::from_parts(id.kind.device_number(), slot.seed, slot.offset, engine))
    }

    pub fn set_state(&mut self, id: &GeneratorId, state: &GeneratorState) -> Result<()> {
        let (path, slot) = self.slot(id)?;
        self.replace_state(&path, &slot, state)
    }

    pub fn manual_seed(&mut self, id: &GeneratorId, seed: u64) -> Result<()> {
        self.set_state(id, &GeneratorState::new(seed, 0))
    }

    /// Picks a random seed. The offset carries on, so the keys stay valid.
    pub fn seed(&mut self, id: &GeneratorId) -> Result<u64> {
        let (path, slot) = self.slot(id)?;
        let seed = self.random_seed();
        self.txn.put(&path, &Slot { seed, ..slot });
        self.write_engine(&path, None);
        Ok(seed)
    }

    pub fn random(&mut self, id: &GeneratorId, count: u32) -> Result<Vec<u64>> {
        ensure!(
            (1..=RANDOM_VALUES).contains(&count),
            InvalidArgument,
            "the count is {count}; draw 1 to {RANDOM_VALUES} values at a time"
        );
        self.draw(id, |engine| (0..count).map(|_| engine.next_u64()).collect())
    }

    /// Lets `draws` move the CPU engine.
    pub fn draw<T>(
        &mut self,
        id: &GeneratorId,
        draws: impl FnOnce(&mut Mt19937_64) -> T,
    ) -> Result<T> {
        let (path, slot) = self.slot(id)?;
        let mut engine =
            self.moved_engine(&path)?.unwrap_or_else(|| Mt19937_64::from_seed_seq(slot.seed));
        let before = engine.clone();
        let drawn = draws(&mut engine);
        // After an empty draw the engine may still be fresh, and such a one is never stored.
        if engine != before {
            self.write_engine(&path, Some(&engine));
        }
        Ok(drawn)
    }

    /// Starts a new life of the slot, which the old one's keys have no part in.
    pub(super) fn replace_state(
        &mut self,
        path: &Path,
        old: &Slot,
        new: &GeneratorState,
    ) -> Result<()> {
        if old.key_count > 0 {
            self.txn.delete_under::<Key>(path)?;
        }
        if !old.retired_lengths.is_empty() {
            self.txn.delete_under::<RetiredPrefix>(path)?;
        }
        self.write_state(path, new);
        Ok(())
    }

    /// Fills a slot that has no keys.
    pub(super) fn write_state(&mut self, path: &Path, state: &GeneratorState) {
        self.txn.put(path, &Slot { seed: state.seed(), offset: state.offset(), ..Slot::default() });
        self.write_engine(path, state.moved_engine());
    }

    pub(super) fn write_engine(&mut self, path: &Path, moved: Option<&Mt19937_64>) {
        match moved {
            Some(engine) => {
                let position = engine.position() as u32;
                self.txn.put(path, &Engine { words: engine.words().to_vec(), position });
            }
            None => self.txn.delete::<Engine>(path),
        }
    }

    pub(super) fn moved_engine(&self, path: &Path) -> Result<Option<Mt19937_64>> {
        let stored = self.txn.get::<Engine>(path)?;
        stored.map(|it| Mt19937_64::from_parts(&it.words, it.position as usize)).transpose()
    }
}
