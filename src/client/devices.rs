//! torch.cuda's calls over sets of devices. Each is atomic.

use std::collections::BTreeMap;

use super::Run;
use crate::base::blocking;
use crate::base::error::{Result, ensure};
use crate::gpu;
use crate::model::{DeviceSet, DeviceState, Reseeded};
use crate::wire::{pb, required};

impl Run {
    /// Says how many devices of each type a node has, so that an index past that is refused.
    pub async fn declare_devices(&self, node: &str, counts: &[(&str, u32)]) -> Result<()> {
        let mut device_counts = BTreeMap::new();
        for &(device_type, count) in counts {
            let repeated = device_counts.insert(device_type.to_owned(), count).is_some();
            ensure!(!repeated, InvalidArgument, "the device type {device_type:?} is given twice");
        }
        let node = node.to_owned();
        let request = pb::DeclareDevicesRequest { node, device_counts, ..Default::default() };
        self.caller.call(request).await.map(drop)
    }

    /// Declares this machine's CPU and the GPUs that this process can see.
    pub async fn declare_local_devices(&self, node: &str) -> Result<()> {
        let gpus = blocking::run(gpu::devices).await??;
        self.declare_devices(node, &[("cpu", 1), ("cuda", gpus.len() as u32)]).await
    }

    /// The current state of each device in `set`, ordered by node, type and index. That means
    /// the declared devices and, where nothing is declared, those that have been used.
    pub async fn get_rng_state_all(&self, set: &DeviceSet) -> Result<Vec<DeviceState>> {
        let request = pb::GetRngStateAllRequest { devices: Some(set.into()), ..Default::default() };
        self.caller.call(request).await?.states.into_iter().map(TryInto::try_into).collect()
    }

    /// Replaces those states. There must be one for each device.
    pub async fn set_rng_state_all(&self, set: &DeviceSet, states: &[DeviceState]) -> Result<()> {
        let (devices, states) = (Some(set.into()), states.iter().map(Into::into).collect());
        let request = pb::SetRngStateAllRequest { devices, states, ..Default::default() };
        self.caller.call(request).await.map(drop)
    }

    /// Gives every device in `set` the same seed, those first used later included.
    ///
    /// They will all draw the same numbers. Most jobs want
    /// [`manual_seed_all_distinct`](Self::manual_seed_all_distinct).
    pub async fn manual_seed_all(&self, set: &DeviceSet, seed: u64) -> Result<Reseeded> {
        self.seed_devices(set, Some(seed), false).await
    }

    /// Gives every device in `set` its own seed, derived from `root_seed`.
    ///
    /// For [`DeviceSet::accelerators`] this sets the run's root seed, which reseeds the CPUs too.
    pub async fn manual_seed_all_distinct(
        &self,
        set: &DeviceSet,
        root_seed: u64,
    ) -> Result<Reseeded> {
        self.seed_devices(set, Some(root_seed), true).await
    }

    /// [`manual_seed_all`](Self::manual_seed_all) with a seed of 53 random bits.
    pub async fn seed_all(&self, set: &DeviceSet) -> Result<Reseeded> {
        self.seed_devices(set, None, false).await
    }

    /// [`manual_seed_all_distinct`](Self::manual_seed_all_distinct) with a seed of 53 random bits.
    pub async fn seed_all_distinct(&self, set: &DeviceSet) -> Result<Reseeded> {
        self.seed_devices(set, None, true).await
    }

    pub(crate) async fn seed_devices(
        &self,
        set: &DeviceSet,
        seed: Option<u64>,
        distinct: bool,
    ) -> Result<Reseeded> {
        let devices = Some(set.into());
        let (seed, reseeded) = if seed.is_some() {
            let request =
                pb::ManualSeedAllRequest { devices, seed, distinct, ..Default::default() };
            (seed, self.caller.call(request).await?.reseeded)
        } else {
            let request = pb::SeedAllRequest { devices, distinct, ..Default::default() };
            let reply = self.caller.call(request).await?;
            (reply.seed, reply.reseeded)
        };
        let (seed, generator_count) = (required(seed, "seed")?, required(reseeded, "count")?);
        Ok(Reseeded { seed, generator_count })
    }
}
