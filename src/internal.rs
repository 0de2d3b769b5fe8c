//! What the command, the Python package, the tests and the benchmarks need beyond the documented
//! API. Any release may change it.

#[cfg(feature = "server")]
pub use crate::bank::store::damage_in;
#[cfg(feature = "server")]
pub use crate::cli::main as run_command;
pub use crate::client::{Auditor, OpenSockets};
#[cfg(feature = "server")]
pub use crate::evidence::{
    Elsewhere, Place, Repeated, Side, compare_repeated, locate, patiently, slots, timeline,
};
pub use crate::model::snapshot::{Difference, differences};
pub use crate::model::{AuditRecord, ScopePath};
pub use crate::rng::simd::Level as SimdLevel;
pub use crate::wire::tls::PINNED_NAME;
pub use crate::wire::{DEFAULT_ADDRESS, pb};
