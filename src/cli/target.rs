//! The arguments that pick a generator, or a set of devices.

use super::number;
use super::remote::Remote;
use crate::base::error::{Result, bail, ensure};
use crate::client::Generator;
use crate::model::{Device, DeviceSet, GeneratorId};

#[derive(clap::Args)]
pub struct Target {
    /// A named generator
    #[arg(conflicts_with_all = ["device", "node"])]
    pub name: Option<String>,
    /// A device's default generator: cpu, cuda:0, xpu:1, ...
    #[arg(long)]
    pub device: Option<Device>,
    /// The label of the device's node
    #[arg(long, value_name = "LABEL")]
    pub node: Option<String>,
    /// Act on the state with this index, without switching to it
    #[arg(long, value_name = "N", value_parser = number::small, allow_negative_numbers = true)]
    pub state_index: Option<u32>,
}

#[derive(clap::Args)]
pub struct TargetOrAll {
    #[command(flatten)]
    pub target: Target,
    /// Act on every accelerator of the run, or of --node
    #[arg(long, conflicts_with_all = ["name", "device", "state_index"])]
    all: bool,
    /// With --all, act on devices of this type instead, such as cuda or cpu
    #[arg(long = "type", value_name = "TYPE")]
    device_type: Option<String>,
}

impl Target {
    pub fn id(&self) -> Result<GeneratorId> {
        let id = match (&self.name, self.device.clone()) {
            (Some(name), _) => GeneratorId::named(name)?,
            (None, Some(device)) => device.on_node(self.node.clone().unwrap_or_default())?.into(),
            (None, None) => bail!(InvalidArgument, "name a generator, or give --device"),
        };
        Ok(GeneratorId { state_index: self.state_index, ..id })
    }

    pub async fn generator(self, remote: &mut Remote) -> Result<Generator> {
        let id = self.id()?;
        Ok(remote.run().await?.generator(id))
    }
}

impl TargetOrAll {
    /// The devices that `--all` means, if it was given.
    pub fn set(&self) -> Result<Option<DeviceSet>> {
        ensure!(self.all || self.device_type.is_none(), InvalidArgument, "--type needs --all");
        let set = || DeviceSet::new(self.target.node.as_deref(), self.device_type.as_deref());
        self.all.then(set).transpose()
    }
}
