//! Between a run's records and a snapshot's contents.

use super::RunTransaction;
use super::records::{
    Counter, ExpiredLeases, Generator, Key, Node, RetiredPrefix, SeedOverride, Seeding,
};
use super::row_key::{Rest, RowKey};
use crate::base::error::Result;
use crate::model::Attachment;
use crate::model::snapshot::Decimal;
use crate::model::snapshot::contents::{self, Contents};

impl RunTransaction<'_, '_> {
    /// Copies out the run. The root seed is drawn first if need be, so that a device first used
    /// after the cut has the same seed in every restored copy.
    pub(super) fn contents(&mut self, attachments: Vec<Attachment>) -> Result<Contents> {
        self.need_generators(|_| true)?;
        let root_seed = Decimal(self.root_seed()?);
        let (seeding, skipped) =
            (self.seeding()?, |offset| (offset != 0).then_some(Decimal(offset)));
        let seed_override = |SeedOverride { node, device_type, seed, distinct, first_offset }| {
            let (seed, first_offset) = (Decimal(seed), skipped(first_offset));
            contents::SeedOverride { node, device_type, seed, distinct, first_offset }
        };
        let node = |(mut rest, Node { device_counts, derives_as }): (Rest, Node)| {
            Ok((rest.text()?, contents::Node { device_counts, derives_as }))
        };
        let generators = self.txn.scan(&self.row)?.into_iter();
        let is_counted = generators.len() as u64 == self.header()?.generator_count;
        self.txn.assert(is_counted, "a run counts its generators")?;
        Ok(Contents {
            root_seed,
            fenced: self.header()?.is_fenced.then_some(true),
            first_offset: skipped(seeding.first_offset),
            seed_overrides: seeding.overrides.into_iter().map(seed_override).collect(),
            nodes: self.txn.scan(&self.row)?.into_iter().map(node).collect::<Result<_>>()?,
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
        let offset = |skipped: Option<Decimal>| skipped.map_or(0, |it| it.0);
        let seed_override = |rule| {
            let contents::SeedOverride { node, device_type, seed, distinct, first_offset } = rule;
            let (seed, first_offset) = (seed.0, offset(first_offset));
            SeedOverride { node, device_type, seed, distinct, first_offset }
        };
        let overrides = contents.seed_overrides.into_iter().map(seed_override).collect();
        let (root_seed, first_offset) = (Some(contents.root_seed.0), offset(contents.first_offset));
        self.txn.put(&self.row, &Seeding { root_seed, overrides, first_offset });
        for (label, contents::Node { device_counts, derives_as }) in contents.nodes {
            self.txn.put(&self.row.text(&label), &Node { device_counts, derives_as });
        }
        for generator in &contents.generators {
            let row = self.row.generator(&generator.id.kind()?);
            let record = Generator {
                state_index: generator.state_index,
                state_count: generator.states.len() as u32,
                created_seed: generator.created_seed.map(|seed| seed.0),
            };
            self.txn.put(&row, &record);
            for (index, state) in (0_u32..).zip(&generator.states) {
                self.install_state(&row.number(index), state)?;
            }
        }
        self.update_header(|header| {
            header.generator_count = contents.generators.len() as u64;
            header.is_fenced = contents.fenced == Some(true);
        })
    }

    pub(super) fn clear_contents(&mut self) -> Result<()> {
        self.need_generators(|_| true)?;
        self.txn.delete_under::<ExpiredLeases>(&self.row)?;
        self.txn.delete::<Seeding>(&self.row);
        self.txn.delete_under::<Node>(&self.row)?;
        self.delete_generators_under(&self.row.clone())
    }

    fn copy_generator(&self, (mut rest, record): (Rest, Generator)) -> Result<contents::Generator> {
        let kind = rest.generator()?;
        let row = self.row.generator(&kind);
        let states = (0..record.state_count).map(|index| self.copy_state(&row.number(index)));
        Ok(contents::Generator {
            id: kind.into(),
            created_seed: record.created_seed.map(Decimal),
            state_index: record.state_index,
            states: states.collect::<Result<_>>()?,
        })
    }

    fn copy_state(&self, row: &RowKey) -> Result<contents::State> {
        let counter: Counter = self.txn.expect(row)?;
        let key = |found: Result<(Rest, Key)>| {
            let (rest, Key { seed, offset, count, alignment }) = found?;
            let [seed, offset, count] = [seed, offset, count].map(Decimal);
            Ok((rest.tail()?, contents::Key { seed, offset, count, alignment }))
        };
        let retired = self.txn.scan_from::<RetiredPrefix>(row, &[]);
        Ok(contents::State {
            seed: Decimal(counter.seed),
            offset: Decimal(counter.offset),
            cpu_engine: self.moved_engine(row)?.map(|engine| engine.to_text()),
            keys: self.txn.scan_from(row, &[]).map(key).collect::<Result<_>>()?,
            retired_prefixes: retired.map(|found| found?.0.tail()).collect::<Result<_>>()?,
        })
    }

    fn install_state(&mut self, row: &RowKey, state: &contents::State) -> Result<()> {
        let mut counter = Counter {
            seed: state.seed.0,
            offset: state.offset.0,
            key_count: state.keys.len() as u64,
            ..Counter::default()
        };
        for (name, &contents::Key { seed, offset, count, alignment }) in &state.keys {
            let record = Key { seed: seed.0, offset: offset.0, count: count.0, alignment };
            self.txn.put(&row.tail(name), &record);
        }
        for prefix in &state.retired_prefixes {
            self.bar_prefix(prefix, row, &mut counter);
        }
        self.txn.put(row, &counter);
        if let Some(engine) = state.moved_engine()? {
            self.write_engine(row, Some(&engine));
        }
        Ok(())
    }
}
