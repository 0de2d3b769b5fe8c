//! The JSON of `state export`. Unlike a snapshot it has no checksum, so people may write one.

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::json::{count_children, malformed};
use super::objects::check_state_count;
use crate::base::error::{Result, ensure};
use crate::model::snapshot::{self, Decimal};
use crate::model::{Device, DeviceState, GeneratorState};

const FORMAT: &str = "seedbank-states";
const FORMAT_VERSION: u64 = 1;

/// What is looked at before anything takes memory.
#[derive(Deserialize)]
struct Preamble<'a> {
    format: Option<String>,
    #[serde(borrow)]
    format_version: Option<&'a RawValue>,
    #[serde(borrow)]
    states: Option<&'a RawValue>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    format: String,
    format_version: u64,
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

pub fn write(states: &[DeviceState]) -> Vec<u8> {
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

/// `None` for JSON that does not say it is ours.
pub fn read(json: &str) -> Result<Option<Vec<DeviceState>>> {
    let Ok(Preamble { format: Some(format), format_version, states }) = serde_json::from_str(json)
    else {
        return Ok(None);
    };
    ensure!(
        format != snapshot::FORMAT,
        InvalidArgument,
        "it is a snapshot of a whole run, which `seedbank snapshot inspect` and `restore` read"
    );
    if format != FORMAT {
        return Ok(None);
    }
    ensure!(
        format_version.is_some_and(|it| it.get().parse() == Ok(FORMAT_VERSION)),
        InvalidArgument,
        "the state file's format_version is not the number {FORMAT_VERSION} that this seedbank reads"
    );
    check_state_count(states.map_or(0, count_children))?;
    let document: Document = serde_json::from_str(json).map_err(malformed)?;
    document.states.into_iter().map(Entry::parse).collect::<Result<_>>().map(Some)
}

impl Entry {
    fn parse(self) -> Result<DeviceState> {
        let device =
            self.device.map(|name| name.parse::<Device>()?.on_node(self.node)).transpose()?;
        let engine = self.cpu_engine.as_deref().map(str::parse).transpose()?;
        let state = GeneratorState::from_parts(-1, self.seed.0, self.offset.0, engine);
        Ok(DeviceState { device, state })
    }
}
