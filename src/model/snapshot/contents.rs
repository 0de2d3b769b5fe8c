//! What a snapshot says of its run, field for field as in the JSON.
//!
//! The checksum is computed from these types, so they must write back exactly what they read:
//! no defaults, no normalizing, and `null` spelled out. A field added later has to be left out
//! when it is absent, or older files will fail their checksum.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use serde_with::rust::{maps_duplicate_key_is_error, unwrap_or_skip};

use super::Decimal;
use super::members::Member;
use crate::base::error::{Result, error};
use crate::model::{Device, GeneratorKind, GeneratorState};
use crate::rng::Mt19937_64;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Contents {
    pub root_seed: Decimal,
    /// Only in a cut of a fenced run, whose offsets may have been handed out already.
    #[serde(default, skip_serializing_if = "Option::is_none", with = "unwrap_or_skip")]
    pub fenced: Option<bool>,
    /// Where a new generator starts, in a run that has been skipped ahead.
    #[serde(default, skip_serializing_if = "Option::is_none", with = "unwrap_or_skip")]
    pub first_offset: Option<Decimal>,
    /// Oldest first; the last one that matches a device wins.
    pub seed_overrides: Vec<SeedOverride>,
    #[serde(with = "maps_duplicate_key_is_error")]
    pub nodes: BTreeMap<String, Node>,
    pub generators: Vec<Generator>,
    /// Only in a checkpoint. They are no part of the run, so a restore does not install them.
    /// `null` is refused, since it would not be written back.
    #[serde(default, skip_serializing_if = "Option::is_none", with = "unwrap_or_skip")]
    pub members: Option<Vec<Member>>,
}

impl Contents {
    pub fn empty(root_seed: u64) -> Self {
        let (fenced, first_offset, seed_overrides, nodes, generators, members) = Default::default();
        Self {
            fenced,
            root_seed: Decimal(root_seed),
            first_offset,
            seed_overrides,
            nodes,
            generators,
            members,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SeedOverride {
    #[serde(deserialize_with = "Option::deserialize")]
    pub node: Option<String>,
    #[serde(rename = "type", deserialize_with = "Option::deserialize")]
    pub device_type: Option<String>,
    pub seed: Decimal,
    pub distinct: bool,
    #[serde(default, skip_serializing_if = "Option::is_none", with = "unwrap_or_skip")]
    pub first_offset: Option<Decimal>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Node {
    #[serde(with = "maps_duplicate_key_is_error")]
    pub device_counts: BTreeMap<String, u32>,
    #[serde(deserialize_with = "Option::deserialize")]
    pub derives_as: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Generator {
    pub id: Id,
    #[serde(deserialize_with = "Option::deserialize")]
    pub created_seed: Option<Decimal>,
    pub state_index: u32,
    pub states: Vec<State>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "snake_case")]
pub enum Id {
    Name(String),
    Device {
        node: String,
        #[serde(rename = "type")]
        device_type: String,
        index: Decimal,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct State {
    pub seed: Decimal,
    pub offset: Decimal,
    /// libstdc++'s text, or `None` while the engine is as the seed makes it.
    #[serde(deserialize_with = "Option::deserialize")]
    pub cpu_engine: Option<String>,
    #[serde(with = "maps_duplicate_key_is_error")]
    pub keys: BTreeMap<String, Key>,
    pub retired_prefixes: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Key {
    pub seed: Decimal,
    pub offset: Decimal,
    /// As asked for, before rounding.
    pub count: Decimal,
    pub alignment: u32,
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { seed, offset, count, alignment } = self;
        write!(f, "seed {seed}, offset {offset}, count {count}, alignment {alignment}")
    }
}

impl Id {
    pub fn kind(&self) -> Result<GeneratorKind> {
        match self {
            Self::Name(name) => GeneratorKind::named(name.clone()),
            Self::Device { node, device_type, index } => {
                let index = i64::try_from(index.0).map_err(|_| {
                    error!(InvalidArgument, "the device index {index} is too large")
                })?;
                Ok(GeneratorKind::Device(Device::new(device_type, index)?.on_node(node)?))
            }
        }
    }
}

impl From<GeneratorKind> for Id {
    fn from(kind: GeneratorKind) -> Self {
        match kind {
            GeneratorKind::Named(name) => Self::Name(name),
            GeneratorKind::Device(device) => Self::Device {
                node: device.node().to_owned(),
                device_type: device.device_type().to_owned(),
                index: Decimal(device.index().unsigned_abs()),
            },
        }
    }
}

impl State {
    /// The CPU engine, unless it is as the seed makes it.
    pub fn moved_engine(&self) -> Result<Option<Mt19937_64>> {
        let engine = self.cpu_engine.as_deref().map(str::parse).transpose()?;
        Ok(GeneratorState::from_parts(-1, self.seed.0, 0, engine).moved_engine().cloned())
    }
}
