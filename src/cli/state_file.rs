//! The JSON of `state export`. Unlike a snapshot it has no checksum, so people may write one.

use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::error::{Result, ensure, error};
use crate::model::{Device, DeviceState, GeneratorState};
use crate::snapshot::Decimal;
use crate::{files, text};

const FORMAT: &str = "seedbank-states";
const FORMAT_VERSION: u32 = 1;

#[derive(Deserialize)]
struct Preamble {
    format: Option<String>,
    format_version: Option<u32>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    format: String,
    format_version: u32,
    states: Vec<Entry>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    #[serde(skip_serializing_if = "Option::is_none")]
    device: Option<String>,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    node: String,
    seed: Decimal,
    offset: Decimal,
    /// libstdc++'s text, or `None` while the engine is as the seed makes it.
    cpu_engine: Option<String>,
}

pub fn to_json(states: &[DeviceState]) -> Vec<u8> {
    let entry = |DeviceState { device, state }: &DeviceState| Entry {
        device: device.as_ref().map(Device::local_name),
        node: device.as_ref().map_or("", Device::node).to_owned(),
        seed: Decimal(state.seed()),
        offset: Decimal(state.offset()),
        cpu_engine: state.moved_engine().map(ToString::to_string),
    };
    let states = states.iter().map(entry).collect();
    let document = Document { format: FORMAT.to_owned(), format_version: FORMAT_VERSION, states };
    (serde_json::to_string_pretty(&document).expect("there are no maps") + "\n").into()
}

pub fn read(path: &Path) -> Result<Vec<DeviceState>> {
    from_json(&files::read(path)?).map_err(|cause| cause.within(path.display()))
}

pub fn read_one(path: &Path) -> Result<GeneratorState> {
    let mut states = read(path)?;
    let count = states.len();
    ensure!(
        count == 1,
        InvalidArgument,
        "{} holds {count} states, and a generator takes 1",
        path.display()
    );
    Ok(states.remove(0).state)
}

fn from_json(bytes: &[u8]) -> Result<Vec<DeviceState>> {
    let json =
        text::decode(bytes).ok_or_else(|| error!(InvalidArgument, "the state file is not text"))?;
    let malformed = |cause: serde_json::Error| {
        error!(
            InvalidArgument,
            "the state file is malformed: {}",
            text::abridge(&cause.to_string())
        )
    };
    let Preamble { format, format_version } = serde_json::from_str(&json).map_err(malformed)?;
    ensure!(
        format.as_deref() == Some(FORMAT),
        InvalidArgument,
        "this is not a state file: its \"format\" is not {FORMAT:?}"
    );
    ensure!(
        format_version == Some(FORMAT_VERSION),
        InvalidArgument,
        "the state file's format_version is not the {FORMAT_VERSION} that this seedbank reads"
    );
    let document: Document = serde_json::from_str(&json).map_err(malformed)?;
    document.states.into_iter().map(Entry::parse).collect()
}

impl Entry {
    fn parse(self) -> Result<DeviceState> {
        let device =
            self.device.map(|name| name.parse::<Device>()?.on_node(self.node)).transpose()?;
        let engine = self.cpu_engine.as_deref().map(str::parse).transpose()?;
        Ok(DeviceState {
            device,
            state: GeneratorState::from_parts(-1, self.seed.0, self.offset.0, engine),
        })
    }
}
