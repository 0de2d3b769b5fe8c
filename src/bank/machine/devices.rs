//! Which devices a run has, and the states of a set of them.

use std::collections::{BTreeMap, BTreeSet};

use super::RunTransaction;
use super::events::{Action, Position, abridged};
use super::records::{Generator, Node};
use super::row_key::Rest;
use crate::base::error::{Result, bail, ensure, error};
use crate::model::names::check_node;
use crate::model::{
    Device, DeviceSet, DeviceState, GeneratorKind, check_device_counts, device_type,
};

impl RunTransaction<'_, '_> {
    pub fn declare_devices(&mut self, label: &str, counts: &BTreeMap<String, u32>) -> Result<()> {
        check_node(label)?;
        ensure!(!counts.is_empty(), InvalidArgument, "no device counts were given");
        let mut declared = BTreeMap::new();
        for (spelling, &count) in counts {
            let device_type = device_type(spelling)?;
            let repeated = declared.insert(device_type.clone(), count).is_some();
            ensure!(!repeated, InvalidArgument, "the device type {device_type:?} is given twice");
        }
        let is_declared_away = |device: &Device| {
            let count = declared.get(device.device_type()).filter(|_| device.node() == label);
            count.is_some_and(|&count| device.index() >= count.into())
        };
        self.need_generators(|it| matches!(it, GeneratorKind::Device(it) if is_declared_away(it)))?;
        let mut node = self.node(label)?;
        node.device_counts.extend(declared);
        check_device_counts(&node.device_counts)?;
        self.txn.put(&self.row.text(label), &node);
        self.update_header(|_| ())
    }

    pub fn get_rng_state_all(&mut self, set: &DeviceSet) -> Result<Vec<DeviceState>> {
        let members = self.members(set)?;
        let state_of = |device: Device| {
            let state = self.get_state(&device.clone().into())?;
            Ok(DeviceState { device: Some(device), state })
        };
        members.into_iter().map(state_of).collect()
    }

    pub fn set_rng_state_all(&mut self, set: &DeviceSet, states: &[DeviceState]) -> Result<()> {
        let members = self.members(set)?;
        ensure!(
            states.len() == members.len(),
            InvalidArgument,
            "got {} states for {} devices ({set}); a device counts once it is declared or used",
            states.len(),
            members.len()
        );
        let mut old = Vec::new();
        for (position, (device, entry)) in members.into_iter().zip(states).enumerate() {
            if let Some(origin) = entry.device.as_ref().filter(|&origin| *origin != device) {
                bail!(
                    InvalidArgument,
                    "state {position} is from {origin}, but the device in that place is {device}"
                );
            }
            old.push(self.swap_state(&device.into(), &entry.state)?);
        }
        let new: Vec<_> = states.iter().map(|it| Position::from(&it.state)).collect();
        self.note(Action::SetState, set, abridged(&old), abridged(&new))
    }

    pub(super) fn check_declared(&self, device: &Device) -> Result<()> {
        match self.declared_count(device)? {
            Some(count) if device.index() >= count => Err(error!(
                OutOfRange,
                "device index {} is out of range: node {:?} declared {count} {} devices",
                device.index(),
                device.node(),
                device.device_type()
            )),
            _ => Ok(()),
        }
    }

    /// The devices that have a generator, on one node or on all.
    pub(super) fn used_devices(&self, node: Option<&str>) -> Result<Vec<Device>> {
        let all = self.row.devices();
        let prefix = node.map_or_else(|| all.clone(), |label| all.text(label));
        let device = |(mut rest, _): (Rest, Generator)| {
            let label = node.map_or_else(|| rest.text(), |label| Ok(label.to_owned()))?;
            rest.device_on(&label)
        };
        self.txn.scan(&prefix)?.into_iter().map(device).collect()
    }

    pub(super) fn node(&self, label: &str) -> Result<Node> {
        Ok(self.txn.get(&self.row.text(label))?.unwrap_or_default())
    }

    fn declared_count(&self, device: &Device) -> Result<Option<i64>> {
        Ok(self.node(device.node())?.device_counts.get(device.device_type()).map(|&n| n.into()))
    }

    /// The declared devices of a set and, where nothing is declared, the used ones.
    fn members(&self, set: &DeviceSet) -> Result<BTreeSet<Device>> {
        let mut members = BTreeSet::new();
        for device in self.used_devices(set.node())? {
            if set.contains(&device) && self.declared_count(&device)?.is_none() {
                members.insert(device);
            }
        }
        let nodes = set.node().map_or_else(|| self.row.clone(), |label| self.row.text(label));
        for (mut rest, node) in self.txn.scan::<Node>(&nodes)? {
            let label = set.node().map_or_else(|| rest.text(), |label| Ok(label.to_owned()))?;
            for (device_type, &count) in node.device_counts.iter().filter(|it| set.has_type(it.0)) {
                for index in 0..count {
                    members.insert(Device::new(device_type, index.into())?.on_node(&label)?);
                }
            }
        }
        Ok(members)
    }
}
