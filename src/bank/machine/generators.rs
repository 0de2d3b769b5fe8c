//! Creating, finding and deleting generators, and choosing among their states.

use super::events::{Action, Position};
use super::records::{Counter, Engine, Generator, Header, Key, RetiredPrefix};
use super::row_key::RowKey;
use super::{Page, PageRequest, RunTransaction};
use crate::base::error::{Error, Result, bail, ensure, error};
use crate::base::limits::{GENERATORS_PER_RUN, STATES_PER_GENERATOR};
use crate::model::{GeneratorId, GeneratorInfo, GeneratorKind, GeneratorState};

impl RunTransaction<'_, '_> {
    pub fn create_named(&mut self, name: String, seed: u64, exist_ok: bool) -> Result<()> {
        let kind = GeneratorKind::named(name)?;
        let row = self.row.generator(&kind);
        let Some(existing) = self.txn.get::<Generator>(&row)? else {
            let start = Position(seed, self.seeding()?.first_offset);
            return self.create(&row, start, Some(seed)).map(drop);
        };
        ensure!(exist_ok, AlreadyExists, "{kind} already exists in run {:?}", self.name);
        let created_seed = existing.created_seed.unwrap_or_default();
        ensure!(
            created_seed == seed,
            AlreadyExists,
            "{kind} already exists in run {:?}, created with seed {created_seed}, not {seed}",
            self.name
        );
        Ok(())
    }

    pub fn describe(&mut self, id: &GeneratorId) -> Result<GeneratorInfo> {
        let (row, generator) = self.generator(id)?;
        self.summarize(id.clone(), &row, &generator)
    }

    pub fn list_generators(&self, request: &PageRequest) -> Result<Page<GeneratorInfo>> {
        self.txn.page(&self.row, request)?.try_map(|(mut rest, generator)| {
            let kind = rest.generator()?;
            let row = self.row.generator(&kind);
            self.summarize(GeneratorId::current(kind), &row, &generator)
        })
    }

    pub fn delete_generator(&mut self, id: &GeneratorId) -> Result<()> {
        ensure!(
            id.state_index.is_none(),
            InvalidArgument,
            "a state cannot be deleted by itself; leave out the state index"
        );
        let row = self.row.generator(&id.kind);
        let Some(generator) = self.txn.get::<Generator>(&row)? else {
            bail!(NotFound, "run {:?} has no {id}", self.name);
        };
        self.need_generators(|kind| *kind == id.kind)?;
        let old: Counter = self.txn.expect(&row.number(generator.state_index))?;
        self.note(Action::DeleteGenerator, id, Position::from(&old), "")?;
        self.delete_generators_under(&row)?;
        self.update_header(|header| header.generator_count -= 1)
    }

    /// Adds `state`, or else a copy of the state that `id` picks, and switches to it.
    pub fn register_state_index(
        &mut self,
        id: &GeneratorId,
        state: Option<GeneratorState>,
    ) -> Result<u32> {
        self.need_generators(|kind| *kind == id.kind)?;
        let state = state.map_or_else(|| self.get_state(id), Ok)?;
        let (row, generator) = self.generator(id)?;
        let index = generator.state_count;
        ensure!(
            index < STATES_PER_GENERATOR,
            LimitExceeded,
            "{} has {STATES_PER_GENERATOR} states, which is the limit",
            id.kind
        );
        self.write_state(&row.number(index), &state);
        self.txn.put(&row, &Generator { state_index: index, state_count: index + 1, ..generator });
        Ok(index)
    }

    pub fn set_state_index(&mut self, id: &GeneratorId, index: u32) -> Result<()> {
        let (row, generator) = self.generator(id)?;
        check_state_index(&id.kind, &generator, index)?;
        self.need_generators(|kind| *kind == id.kind)?;
        self.txn.put(&row, &Generator { state_index: index, ..generator });
        Ok(())
    }

    /// The counter of the state that `id` picks.
    pub(super) fn counter(&mut self, id: &GeneratorId) -> Result<(RowKey, Counter)> {
        let row = self.state_row(id)?;
        let counter = self.needed_counter(&row)?;
        Ok((row, counter))
    }

    pub(super) fn state_row(&mut self, id: &GeneratorId) -> Result<RowKey> {
        let (row, generator) = self.generator(id)?;
        Ok(row.number(id.state_index.unwrap_or(generator.state_index)))
    }

    pub(super) fn delete_generators_under(&mut self, row: &RowKey) -> Result<()> {
        self.txn.delete_under::<Generator>(row)?;
        self.txn.delete_under::<Counter>(row)?;
        self.txn.delete_under::<Engine>(row)?;
        self.txn.delete_under::<Key>(row)?;
        self.txn.delete_under::<RetiredPrefix>(row).map(drop)
    }

    /// Finds a generator, making a device's default one on its first use.
    fn generator(&mut self, id: &GeneratorId) -> Result<(RowKey, Generator)> {
        if let Some(device) = id.device() {
            self.check_declared(device)?;
        }
        let row = self.row.generator(&id.kind);
        let generator = match (self.txn.get(&row)?, id.device()) {
            (Some(generator), _) => generator,
            (None, Some(device)) => {
                let start = self.default_position(device)?;
                self.create(&row, start, None)?
            }
            (None, None) => return Err(self.no_such_name(&id.kind)),
        };
        if let Some(index) = id.state_index {
            check_state_index(&id.kind, &generator, index)?;
        }
        Ok((row, generator))
    }

    fn create(
        &mut self,
        row: &RowKey,
        Position(seed, offset): Position,
        created_seed: Option<u64>,
    ) -> Result<Generator> {
        let existing = self.txn.get::<Header>(&self.row)?.map_or(0, |it| it.generator_count);
        ensure!(
            existing < GENERATORS_PER_RUN,
            LimitExceeded,
            "run {:?} has {GENERATORS_PER_RUN} generators, which is the limit",
            self.name
        );
        let generator = Generator { state_index: 0, state_count: 1, created_seed };
        self.txn.put(row, &generator);
        self.txn.put(&row.number(0_u32), &Counter { seed, offset, ..Counter::default() });
        self.update_header(|header| header.generator_count += 1)?;
        Ok(generator)
    }

    fn summarize(
        &self,
        id: GeneratorId,
        row: &RowKey,
        generator: &Generator,
    ) -> Result<GeneratorInfo> {
        let Generator { state_index, state_count, .. } = *generator;
        let Counter { seed, offset, key_count, .. } =
            self.needed_counter(&row.number(id.state_index.unwrap_or(state_index)))?;
        Ok(GeneratorInfo { id, seed, offset, state_index, state_count, key_count })
    }

    fn no_such_name(&self, kind: &GeneratorKind) -> Error {
        error!(
            NotFound,
            "run {:?} has no {kind}; create it with SetRandomSeedGenerator \
             (set_random_seed_generator, or `seedbank generator create NAME --seed N`)",
            self.name
        )
    }
}

fn check_state_index(kind: &GeneratorKind, generator: &Generator, index: u32) -> Result<()> {
    ensure!(
        index < generator.state_count,
        NotFound,
        "{kind} has no state index {index}; its last is {}",
        generator.state_count - 1
    );
    Ok(())
}
