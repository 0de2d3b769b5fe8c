//! The values that callers, the state machine and snapshots share.

mod device;
mod generator;
mod info;
pub(crate) mod names;
mod reservation;
mod state;

pub use device::{Device, DeviceSet};
pub(crate) use device::{check_device_counts, device_type};
pub use generator::GeneratorId;
pub(crate) use generator::GeneratorKind;
pub use info::{GeneratorInfo, Reseeded, RunInfo, SnapshotInfo};
pub use reservation::{Reservation, Reserve};
pub use state::{DeviceState, GeneratorState};
