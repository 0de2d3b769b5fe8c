//! The values that callers and the state machine share, snapshots among them.

mod audit;
mod device;
mod generator;
mod info;
mod member;
pub(crate) mod names;
mod path;
mod reservation;
pub(crate) mod snapshot;
mod state;

pub use audit::AuditRecord;
pub(crate) use audit::{NO_UPDATE, source};
pub use device::{Device, DeviceSet};
pub(crate) use device::{check_device_counts, device_type};
pub use generator::GeneratorId;
pub(crate) use generator::GeneratorKind;
pub use info::{GeneratorInfo, Reseeded, RunInfo, SnapshotInfo};
pub use member::{Attachment, LocalState, Member, SharedState};
pub use path::ScopePath;
pub use reservation::{Reservation, Reserve};
pub use state::{DeviceState, GeneratorState};
