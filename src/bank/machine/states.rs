//! Reading, replacing, seeding and drawing from one of a generator's states.

use super::RunTransaction;
use super::events::{Action, Position};
use super::records::{Counter, Engine, Key, RetiredPrefix};
use super::row_key::RowKey;
use crate::base::error::{Result, ensure};
use crate::base::limits::RANDOM_VALUES;
use crate::model::{GeneratorId, GeneratorState};
use crate::rng::Mt19937_64;

impl RunTransaction<'_, '_> {
    pub fn get_state(&mut self, id: &GeneratorId) -> Result<GeneratorState> {
        let (row, Counter { seed, offset, .. }) = self.counter(id)?;
        let engine = self.moved_engine(&row)?;
        Ok(GeneratorState::from_parts(id.kind.device_number(), seed, offset, engine))
    }

    pub fn set_state(&mut self, id: &GeneratorId, state: &GeneratorState) -> Result<()> {
        let old = self.swap_state(id, state)?;
        self.note(Action::SetState, id, old, Position::from(state))
    }

    pub fn manual_seed(&mut self, id: &GeneratorId, seed: u64) -> Result<()> {
        let old = self.swap_state(id, &GeneratorState::new(seed, 0))?;
        self.note(Action::Reseed, id, old, Position(seed, 0))
    }

    /// Picks a random seed. The offset carries on, so the keys stay valid.
    pub fn seed(&mut self, id: &GeneratorId) -> Result<u64> {
        let (row, counter) = self.counter(id)?;
        let seed = self.random_seed();
        self.note(Action::Reseed, id, Position::from(&counter), Position(seed, counter.offset))?;
        self.txn.put(&row, &Counter { seed, ..counter });
        self.write_engine(&row, None);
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
        self.check_unfenced()?;
        // The engine is no part of a lease, and the seed stays as it is during one.
        let row = self.state_row(id)?;
        let counter: Counter = self.txn.expect(&row)?;
        let mut engine =
            self.moved_engine(&row)?.unwrap_or_else(|| Mt19937_64::from_seed_seq(counter.seed));
        let before = engine.clone();
        let drawn = draws(&mut engine);
        // After an empty draw the engine may still be fresh, and such a one is never stored.
        if engine != before {
            self.write_engine(&row, Some(&engine));
        }
        Ok(drawn)
    }

    /// Returns where the state was.
    pub(super) fn swap_state(
        &mut self,
        id: &GeneratorId,
        new: &GeneratorState,
    ) -> Result<Position> {
        let (row, counter) = self.counter(id)?;
        self.replace_state(&row, &counter, new).map(|()| Position::from(&counter))
    }

    /// Starts a new life of the state, which the old one's keys have no part in.
    pub(super) fn replace_state(
        &mut self,
        row: &RowKey,
        old: &Counter,
        new: &GeneratorState,
    ) -> Result<()> {
        if old.key_count > 0 {
            let deleted = self.txn.delete_under::<Key>(row)?;
            self.txn.assert(deleted == old.key_count, "a state counts its keys")?;
        }
        if !old.retired_lengths.is_empty() {
            self.txn.delete_under::<RetiredPrefix>(row)?;
        }
        self.write_state(row, new);
        Ok(())
    }

    /// Writes a state at an index that has no keys.
    pub(super) fn write_state(&mut self, row: &RowKey, state: &GeneratorState) {
        let (seed, offset) = (state.seed(), state.offset());
        self.txn.put(row, &Counter { seed, offset, ..Counter::default() });
        self.write_engine(row, state.moved_engine());
    }

    pub(super) fn write_engine(&mut self, row: &RowKey, moved: Option<&Mt19937_64>) {
        match moved {
            Some(engine) => {
                let position = engine.position() as u32;
                self.txn.put(row, &Engine { words: engine.words().to_vec(), position });
            }
            None => self.txn.delete::<Engine>(row),
        }
    }

    pub(super) fn moved_engine(&self, row: &RowKey) -> Result<Option<Mt19937_64>> {
        let stored = self.txn.get::<Engine>(row)?;
        stored.map(|it| Mt19937_64::from_parts(&it.words, it.position as usize)).transpose()
    }
}
