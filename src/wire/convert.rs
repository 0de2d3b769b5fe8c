//! Between messages and model values. Going to the model is where input is checked.

use std::time::SystemTime;

use super::pb::{self, generator_id::Kind, reservation_result};
use crate::base::error::{Error, Result, error};
use crate::model::{
    Device, DeviceSet, DeviceState, GeneratorId, GeneratorInfo, GeneratorKind, GeneratorState,
    Reservation, Reserve, RunInfo, SnapshotInfo,
};
use crate::rng::Mt19937_64;

/// A field that protobuf lets a sender leave out, and we do not.
pub fn required<T>(field: Option<T>, name: &str) -> Result<T> {
    field.ok_or_else(|| error!(InvalidArgument, "the {name} is missing"))
}

pub fn generator_id(field: Option<pb::GeneratorId>) -> Result<GeneratorId> {
    let pb::GeneratorId { kind, state_index } = field.unwrap_or_default();
    let kind = match required(kind, "generator's name or device")? {
        Kind::Name(name) => GeneratorKind::named(name)?,
        Kind::Device(device) => GeneratorKind::Device(device.try_into()?),
    };
    Ok(GeneratorId { kind, state_index })
}

impl From<&GeneratorId> for pb::GeneratorId {
    fn from(id: &GeneratorId) -> Self {
        let kind = match &id.kind {
            GeneratorKind::Named(name) => Kind::Name(name.clone()),
            GeneratorKind::Device(device) => Kind::Device(device.into()),
        };
        Self { kind: Some(kind), state_index: id.state_index }
    }
}

impl TryFrom<pb::Device> for Device {
    type Error = Error;

    fn try_from(device: pb::Device) -> Result<Self> {
        Self::new(&device.r#type, device.index)?.on_node(device.node)
    }
}

impl From<&Device> for pb::Device {
    fn from(device: &Device) -> Self {
        let (node, r#type) = (device.node().to_owned(), device.device_type().to_owned());
        Self { node, r#type, index: device.index() }
    }
}

impl TryFrom<pb::DeviceSet> for DeviceSet {
    type Error = Error;

    fn try_from(set: pb::DeviceSet) -> Result<Self> {
        Self::new(set.node.as_deref(), Some(set.r#type.as_str()).filter(|it| !it.is_empty()))
    }
}

impl From<&DeviceSet> for pb::DeviceSet {
    fn from(set: &DeviceSet) -> Self {
        let r#type = set.device_type().unwrap_or_default().to_owned();
        Self { node: set.node().map(str::to_owned), r#type }
    }
}

impl TryFrom<pb::GeneratorState> for GeneratorState {
    type Error = Error;

    fn try_from(state: pb::GeneratorState) -> Result<Self> {
        let engine = state.cpu_engine.map(TryInto::try_into);
        Ok(Self::from_parts(state.device, state.seed, state.offset, engine.transpose()?))
    }
}

/// Leaves out an engine that is as its seed makes it.
impl From<&GeneratorState> for pb::GeneratorState {
    fn from(state: &GeneratorState) -> Self {
        let cpu_engine = state.moved_engine().map(Into::into);
        Self { device: state.device(), seed: state.seed(), offset: state.offset(), cpu_engine }
    }
}

impl TryFrom<pb::CpuEngine> for Mt19937_64 {
    type Error = Error;

    fn try_from(engine: pb::CpuEngine) -> Result<Self> {
        Self::from_parts(&engine.words, engine.position as usize)
    }
}

impl From<&Mt19937_64> for pb::CpuEngine {
    fn from(engine: &Mt19937_64) -> Self {
        Self { words: engine.words().to_vec(), position: engine.position() as u32 }
    }
}

impl TryFrom<pb::DeviceState> for DeviceState {
    type Error = Error;

    fn try_from(entry: pb::DeviceState) -> Result<Self> {
        let device = entry.device.map(TryInto::try_into).transpose()?;
        Ok(Self { device, state: required(entry.state, "state")?.try_into()? })
    }
}

impl From<&DeviceState> for pb::DeviceState {
    fn from(entry: &DeviceState) -> Self {
        Self { device: entry.device.as_ref().map(Into::into), state: Some((&entry.state).into()) }
    }
}

impl pb::ReservationRequest {
    /// `request` must have been checked, or an empty key would turn into no key.
    pub fn new(id: &GeneratorId, request: Reserve) -> Self {
        let Reserve { count, alignment, key, existing_only, seed_bits } = request;
        let key = key.unwrap_or_default();
        Self { generator: Some(id.into()), count, alignment, key, existing_only, seed_bits }
    }

    /// What is asked of the generator. This leaves the key behind empty.
    pub fn take_request(&mut self) -> Reserve {
        let key = Some(std::mem::take(&mut self.key)).filter(|key| !key.is_empty());
        let Self { existing_only, seed_bits, .. } = *self;
        Reserve {
            key,
            existing_only,
            seed_bits,
            ..Reserve::new(self.count).alignment(self.alignment)
        }
    }
}

impl pb::ReservationResult {
    pub fn is_range(&self) -> bool {
        matches!(self.result, Some(reservation_result::Result::Reservation(_)))
    }
}

impl TryFrom<pb::Reservation> for Reservation {
    type Error = Error;

    fn try_from(range: pb::Reservation) -> Result<Self> {
        let (seed, offset) = (required(range.seed, "seed")?, required(range.offset, "offset")?);
        Ok(Self { seed, offset, count: range.count })
    }
}

impl From<Reservation> for pb::Reservation {
    fn from(Reservation { seed, offset, count }: Reservation) -> Self {
        Self { seed: Some(seed), offset: Some(offset), count }
    }
}

impl TryFrom<pb::ReservationResult> for Reservation {
    type Error = Error;

    fn try_from(outcome: pb::ReservationResult) -> Result<Self> {
        match required(outcome.result, "result")? {
            reservation_result::Result::Reservation(range) => range.try_into(),
            reservation_result::Result::Refusal(refusal) => Err(refusal.into()),
        }
    }
}

impl From<Result<pb::Reservation>> for pb::ReservationResult {
    fn from(outcome: Result<pb::Reservation>) -> Self {
        let result = match outcome {
            Ok(range) => reservation_result::Result::Reservation(range),
            Err(refusal) => reservation_result::Result::Refusal(refusal.into()),
        };
        Self { result: Some(result) }
    }
}

impl TryFrom<pb::GeneratorInfo> for GeneratorInfo {
    type Error = Error;

    fn try_from(info: pb::GeneratorInfo) -> Result<Self> {
        Ok(Self {
            id: generator_id(info.generator)?,
            seed: required(info.seed, "seed")?,
            offset: required(info.offset, "offset")?,
            state_index: required(info.state_index, "state index")?,
            state_count: info.state_count,
            key_count: info.key_count,
        })
    }
}

impl From<GeneratorInfo> for pb::GeneratorInfo {
    fn from(info: GeneratorInfo) -> Self {
        Self {
            generator: Some((&info.id).into()),
            seed: Some(info.seed),
            offset: Some(info.offset),
            state_index: Some(info.state_index),
            state_count: info.state_count,
            key_count: info.key_count,
        }
    }
}

impl TryFrom<pb::RunInfo> for RunInfo {
    type Error = Error;

    fn try_from(info: pb::RunInfo) -> Result<Self> {
        Ok(Self {
            name: info.name,
            incarnation: info.incarnation,
            created_at: system_time(info.created_at)?,
            root_seed: info.root_seed,
            generator_count: info.generator_count,
            snapshot_count: info.snapshot_count,
            is_fenced: info.fenced,
            backup: (info.backup != 0).then_some(info.backup),
            active_at: system_time(info.active_at).ok(),
            stored_bytes: info.stored_bytes,
        })
    }
}

impl From<RunInfo> for pb::RunInfo {
    fn from(info: RunInfo) -> Self {
        Self {
            name: info.name,
            incarnation: info.incarnation,
            created_at: Some(info.created_at.into()),
            root_seed: info.root_seed,
            generator_count: info.generator_count,
            snapshot_count: info.snapshot_count,
            fenced: info.is_fenced,
            backup: info.backup.unwrap_or_default(),
            active_at: info.active_at.map(Into::into),
            stored_bytes: info.stored_bytes,
        }
    }
}

impl TryFrom<pb::SnapshotInfo> for SnapshotInfo {
    type Error = Error;

    fn try_from(info: pb::SnapshotInfo) -> Result<Self> {
        let pb::SnapshotInfo {
            label,
            created_at,
            generator_count,
            key_count,
            member_count,
            stored_bytes,
        } = info;
        let created_at = system_time(created_at)?;
        Ok(Self { label, created_at, generator_count, key_count, member_count, stored_bytes })
    }
}

impl From<SnapshotInfo> for pb::SnapshotInfo {
    fn from(info: SnapshotInfo) -> Self {
        let SnapshotInfo {
            label,
            created_at,
            generator_count,
            key_count,
            member_count,
            stored_bytes,
        } = info;
        let created_at = Some(created_at.into());
        Self { label, created_at, generator_count, key_count, member_count, stored_bytes }
    }
}

pub fn system_time(field: Option<prost_types::Timestamp>) -> Result<SystemTime> {
    required(field, "time")?.try_into().map_err(|cause| error!(InvalidArgument, "{cause}"))
}
