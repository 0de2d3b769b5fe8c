//! Where a device's seed comes from: the root seed, unless a seed was set for all.

use super::RunTransaction;
use super::events::{Action, Position, abridged};
use super::records::{Generator, SeedOverride, Seeding};
use crate::base::error::{Result, ensure};
use crate::model::{Device, DeviceSet, GeneratorKind, GeneratorState};
use crate::rng::Derivation;

impl RunTransaction<'_, '_> {
    /// Seeds the devices of `set`, now and on later first use, and counts those in use now.
    pub fn manual_seed_all(&mut self, set: &DeviceSet, seed: u64, distinct: bool) -> Result<u64> {
        let is_root_seed = distinct && set.is_whole_run();
        let old = self.seeding()?;
        let old_root_seed = old.root_seed.filter(|_| is_root_seed);
        let seeding =
            if is_root_seed { old.rooted(seed)? } else { old.overridden(set, seed, distinct)? };
        self.txn.put(&self.row, &seeding);
        self.update_header(|_| ())?;

        // A device's seed must not depend on whether it was first used before this call or
        // after it, so a new root seed reaches the CPUs too.
        let mut devices = self.used_devices(set.node())?;
        devices.retain(|device| is_root_seed || set.contains(device));
        let mut were = Vec::new();
        for device in &devices {
            let seed = if distinct { self.derived_seed(seed, device)? } else { seed };
            were.push(self.reseed(device, seed)?);
        }
        let old = old_root_seed.map_or_else(|| abridged(&were), |it| format!("root seed {it}"));
        let kind = if is_root_seed {
            "root "
        } else if distinct {
            "seeds derived from "
        } else {
            ""
        };
        self.note(Action::Reseed, set, old, format_args!("{kind}seed {seed}"))?;
        Ok(devices.len() as u64)
    }

    /// Returns the root seed, which is `wanted` if the run has none yet.
    pub fn join(&mut self, wanted: Option<u64>) -> Result<u64> {
        let seeding = self.seeding()?;
        if seeding.root_seed.is_none() {
            self.txn.put(&self.row, &Seeding { root_seed: wanted, ..seeding });
            self.update_header(|_| ())?;
        }
        let root_seed = self.root_seed()?;
        let (name, wanted) = (&self.name, wanted.unwrap_or(root_seed));
        ensure!(
            root_seed == wanted,
            AlreadyExists,
            "run {name:?} already has the root seed {root_seed}, not {wanted}; use another name for \
             another experiment"
        );
        Ok(root_seed)
    }

    /// Where `device` starts if it is first used now.
    pub(super) fn default_position(&mut self, device: &Device) -> Result<Position> {
        let seeding = self.seeding()?;
        for rule in seeding.overrides.iter().rev() {
            if rule.devices()?.contains(device) {
                let seed =
                    if rule.distinct { self.derived_seed(rule.seed, device)? } else { rule.seed };
                return Ok(Position(seed, rule.first_offset));
            }
        }
        let root_seed = self.root_seed()?;
        Ok(Position(self.derived_seed(root_seed, device)?, seeding.first_offset))
    }

    /// The root seed, drawn now if nobody has given one.
    pub(super) fn root_seed(&mut self) -> Result<u64> {
        let seeding = self.seeding()?;
        Ok(seeding.root_seed.unwrap_or_else(|| {
            let drawn = self.random_seed();
            self.txn.put(&self.row, &Seeding { root_seed: Some(drawn), ..seeding });
            drawn
        }))
    }

    pub(super) fn seeding(&self) -> Result<Seeding> {
        Ok(self.txn.get(&self.row)?.unwrap_or_default())
    }

    fn derived_seed(&self, root_seed: u64, device: &Device) -> Result<u64> {
        let derives_as = self.node(device.node())?.derives_as;
        let label = derives_as.as_deref().unwrap_or(device.node());
        let row = [label.into(), device.device_type().into(), device.index().into()];
        Ok(Derivation::v1(root_seed, "device", &row).seed())
    }

    /// Unlike `manual_seed`, this reaches a device that its node has since declared away, which
    /// would otherwise come back with its old seed.
    fn reseed(&mut self, device: &Device, seed: u64) -> Result<Position> {
        let row = self.row.generator(&GeneratorKind::Device(device.clone()));
        let row = row.number(self.txn.expect::<Generator>(&row)?.state_index);
        let counter = self.needed_counter(&row)?;
        self.replace_state(&row, &counter, &GeneratorState::new(seed, 0))?;
        Ok(Position::from(&counter))
    }
}

impl Seeding {
    /// Seeding starts a device at offset 0. After a skip that takes overrides, since named
    /// generators still have to start further on.
    fn rooted(self, seed: u64) -> Result<Self> {
        let rooted = Self { root_seed: Some(seed), overrides: Vec::new(), ..self };
        if rooted.first_offset == 0 {
            return Ok(rooted);
        }
        let rooted = rooted.overridden(&DeviceSet::new(None, None)?, seed, true)?;
        rooted.overridden(&DeviceSet::new(None, Some("cpu"))?, seed, true)
    }

    /// Drops the overrides that the new one hides, so that reseeding does not pile them up.
    fn overridden(self, set: &DeviceSet, seed: u64, distinct: bool) -> Result<Self> {
        let mut overrides = Vec::new();
        for rule in self.overrides {
            if !set.covers(&rule.devices()?) {
                overrides.push(rule);
            }
        }
        let node = set.node().map(str::to_owned);
        let device_type = set.device_type().map(str::to_owned);
        overrides.push(SeedOverride { node, device_type, seed, distinct, first_offset: 0 });
        Ok(Self { overrides, ..self })
    }
}

impl SeedOverride {
    fn devices(&self) -> Result<DeviceSet> {
        DeviceSet::new(self.node.as_deref(), self.device_type.as_deref())
    }
}
