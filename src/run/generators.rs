//! Creating, finding and deleting generators, and choosing among their state slots.

use super::path::Path;
use super::records::{Engine, Generator, Header, Key, RetiredPrefix, Slot};
use super::{Page, PageRequest, Run};
use crate::error::{Error, Result, ensure, error};
use crate::limits::{GENERATORS_PER_RUN, STATE_SLOTS};
use crate::model::{GeneratorId, GeneratorInfo, GeneratorKind, GeneratorState};

impl Run<'_, '_> {
    pub fn create_named(&mut self, name: String, seed: u64, exist_ok: bool) -> Result<()> {
        let kind = GeneratorKind::named(name)?;
        let path = self.path.generator(&kind);
        let Some(existing) = self.txn.get::<Generator>(&path)? else {
            return self.create(&path, seed, Some(seed)).map(drop);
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
        let (path, generator) = self.generator(id)?;
        self.summarize(id.clone(), &path, &generator)
    }

    pub fn list_generators(&self, request: &PageRequest) -> Result<Page<GeneratorInfo>> {
        self.txn.page(&self.path, request)?.try_map(|(mut rest, generator)| {
            let kind = rest.generator()?;
            let path = self.path.generator(&kind);
            self.summarize(GeneratorId::current(kind), &path, &generator)
        })
    }

    pub fn delete_generator(&mut self, id: &GeneratorId) -> Result<()> {
        ensure!(
            id.state_index.is_none(),
            InvalidArgument,
            "a state slot cannot be deleted by itself; leave out the state index"
        );
        let path = self.path.generator(&id.kind);
        let exists = self.txn.get::<Generator>(&path)?.is_some();
        ensure!(exists, NotFound, "run {:?} has no {id}", self.name);
        self.delete_generators_under(&path)?;
        self.update_header(|header| header.generator_count -= 1)
    }

    /// Adds a slot holding `state`, or else a copy of the slot that `id` picks, and switches to it.
    pub fn register_state_index(
        &mut self,
        id: &GeneratorId,
        state: Option<GeneratorState>,
    ) -> Result<u32> {
        let state = state.map_or_else(|| self.get_state(id), Ok)?;
        let (path, generator) = self.generator(id)?;
        let index = generator.state_count;
        ensure!(
            index < STATE_SLOTS,
            LimitExceeded,
            "{} has {STATE_SLOTS} state slots, which is the limit",
            id.kind
        );
        self.write_state(&path.number(index), &state);
        self.txn.put(&path, &Generator { state_index: index, state_count: index + 1, ..generator });
        Ok(index)
    }

    pub fn set_state_index(&mut self, id: &GeneratorId, index: u32) -> Result<()> {
        let (path, generator) = self.generator(id)?;
        check_state_index(&id.kind, &generator, index)?;
        self.txn.put(&path, &Generator { state_index: index, ..generator });
        Ok(())
    }

    /// The slot that `id` picks.
    pub(super) fn slot(&mut self, id: &GeneratorId) -> Result<(Path, Slot)> {
        let (path, generator) = self.generator(id)?;
        let path = path.number(id.state_index.unwrap_or(generator.state_index));
        let slot = self.txn.expect(&path)?;
        Ok((path, slot))
    }

    pub(super) fn delete_generators_under(&mut self, path: &Path) -> Result<()> {
        self.txn.delete_under::<Generator>(path)?;
        self.txn.delete_under::<Slot>(path)?;
        self.txn.delete_under::<Engine>(path)?;
        self.txn.delete_under::<Key>(path)?;
        self.txn.delete_under::<RetiredPrefix>(path).map(drop)
    }

    /// Finds a generator, making a device's default one on its first use.
    fn generator(&mut self, id: &GeneratorId) -> Result<(Path, Generator)> {
        if let Some(device) = id.device() {
            self.check_declared(device)?;
        }
        let path = self.path.generator(&id.kind);
        let generator = match (self.txn.get(&path)?, id.device()) {
            (Some(generator), _) => generator,
            (None, Some(device)) => {
                let seed = self.default_seed(device)?;
                self.create(&path, seed, None)?
            }
            (None, None) => return Err(self.no_such_name(&id.kind)),
        };
        if let Some(index) = id.state_index {
            check_state_index(&id.kind, &generator, index)?;
        }
        Ok((path, generator))
    }

    fn create(&mut self, path: &Path, seed: u64, created_seed: Option<u64>) -> Result<Generator> {
        let existing = self.txn.get::<Header>(&self.path)?.map_or(0, |it| it.generator_count);
        ensure!(
            existing < GENERATORS_PER_RUN,
            LimitExceeded,
            "run {:?} has {GENERATORS_PER_RUN} generators, which is the limit",
            self.name
        );
        let generator = Generator { state_index: 0, state_count: 1, created_seed };
        self.txn.put(path, &generator);
        self.txn.put(&path.number(0_u32), &Slot { seed, ..Slot::default() });
        self.update_header(|header| header.generator_count += 1)?;
        Ok(generator)
    }

    fn summarize(
        &self,
        id: GeneratorId,
        path: &Path,
        generator: &Generator,
    ) -> Result<GeneratorInfo> {
        let Generator { state_index, state_count, .. } = *generator;
        let Slot { seed, offset, key_count, .. } =
            self.txn.expect(&path.number(id.state_index.unwrap_or(state_index)))?;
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
