//! Between a run's records and a snapshot's contents.

use super::Run;
use super::path::{Path, Rest};
use super::records::{Generator, Key, Node, RetiredPrefix, SeedOverride, Seeding, Slot};
use crate::error::Result;
use crate::model::Attachment;
use crate::snapshot::Decimal;
use crate::snapshot::contents::{self, Contents};

impl Run<'_, '_> {
    /// Copies out the run. The root seed is drawn first if need be, so that a device first used
    /// after the cut has the same seed in every restored copy.
    pub(super) fn contents(&mut self, attachments: Vec<Attachment>) -> Result<Contents> {
        let root_seed = Decimal(self.root_seed()?);
        let seed_override = |SeedOverride { node, device_type, seed, distinct }| {
            contents::SeedOverride { node, device_type, seed: Decimal(seed), distinct }
        };
        let node = |(mut rest, Node { device_counts, derives_as }): (Rest, Node)| {
            Ok((rest.text()?, contents::Node { device_counts, derives_as }))
        };
        let generators = self.txn.scan(&self.path)?.into_iter();
        Ok(Contents {
            root_seed,
            seed_overrides: self.seeding()?.overrides.into_iter().map(seed_override).collect(),
            nodes: self.txn.scan(&self.path)?.into_iter().map(node).collect::<Result<_>>()?,
            generators: generators
                .map(|found| self.copy_generator(found))
                .collect::<Result<_>>()?,
            members: (!attachments.is_empty())
                .then(|| attachments.into_iter().map(Into::into).collect()),
        })
    }

    /// Replaces everything that a snapshot holds.
    pub(super) fn install(&mut self, contents: Contents) -> Result<()> {
        self.clear_contents()?;
        let seed_override = |contents::SeedOverride { node, device_type, seed, distinct }| {
            SeedOverride { node, device_type, seed: seed.0, distinct }
        };
        let overrides = contents.seed_overrides.into_iter().map(seed_override).collect();
        self.txn.put(&self.path, &Seeding { root_seed: Some(contents.root_seed.0), overrides });
        for (label, contents::Node { device_counts, derives_as }) in contents.nodes {
            self.txn.put(&self.path.text(&label), &Node { device_counts, derives_as });
        }
        for generator in &contents.generators {
            let path = self.path.generator(&generator.id.kind()?);
            let record = Generator {
                state_index: generator.state_index,
                state_count: generator.states.len() as u32,
                created_seed: generator.created_seed.map(|seed| seed.0),
            };
            self.txn.put(&path, &record);
            for (index, state) in (0_u32..).zip(&generator.states) {
                self.install_state(&path.number(index), state)?;
            }
        }
        self.update_header(|header| header.generator_count = contents.generators.len() as u64)
    }

    pub(super) fn clear_contents(&mut self) -> Result<()> {
        self.txn.delete::<Seeding>(&self.path);
        self.txn.delete_under::<Node>(&self.path)?;
        self.delete_generators_under(&self.path.clone())
    }

    fn copy_generator(&self, (mut rest, record): (Rest, Generator)) -> Result<contents::Generator> {
        let kind = rest.generator()?;
        let path = self.path.generator(&kind);
        let states = (0..record.state_count).map(|index| self.copy_state(&path.number(index)));
        Ok(contents::Generator {
            id: kind.into(),
            created_seed: record.created_seed.map(Decimal),
            state_index: record.state_index,
            states: states.collect::<Result<_>>()?,
        })
    }

    fn copy_state(&self, path: &Path) -> Result<contents::State> {
        let slot: Slot = self.txn.expect(path)?;
        let key = |found: Result<(Rest, Key)>| {
            let (rest, Key { seed, offset, count, alignment }) = found?;
            let [seed, offset, count] = [seed, offset, count].map(Decimal);
            Ok((rest.tail()?, contents::Key { seed, offset, count, alignment }))
        };
        let retired = self.txn.scan_from::<RetiredPrefix>(path, &[]);
        Ok(contents::State {
            seed: Decimal(slot.seed),
            offset: Decimal(slot.offset),
            cpu_engine: self.moved_engine(path)?.map(|engine| engine.to_text()),
            keys: self.txn.scan_from(path, &[]).map(key).collect::<Result<_>>()?,
            retired_prefixes: retired.map(|found| found?.0.tail()).collect::<Result<_>>()?,
        })
    }

    fn install_state(&mut self, path: &Path, state: &contents::State) -> Result<()> {
        let mut slot = Slot {
            seed: state.seed.0,
            offset: state.offset.0,
            key_count: state.keys.len() as u64,
            retired_lengths: Vec::new(),
        };
        for (name, &contents::Key { seed, offset, count, alignment }) in &state.keys {
            let record = Key { seed: seed.0, offset: offset.0, count: count.0, alignment };
            self.txn.put(&path.tail(name), &record);
        }
        for prefix in &state.retired_prefixes {
            self.bar_prefix(prefix, path, &mut slot);
        }
        self.txn.put(path, &slot);
        if let Some(engine) = state.moved_engine()? {
            self.write_engine(path, Some(&engine));
        }
        Ok(())
    }
}
