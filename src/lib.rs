//! seedbank holds the random-number state of distributed training jobs. This crate is its async
//! client, its [snapshot](Snapshot) format, its [engines](rng), the [samples](sample) they give on
//! a CPU or a [GPU](gpu), and other libraries' [saved states](formats). The `seedbank` binary is
//! the server.
//!
//! ```no_run
//! use seedbank::{Client, Device, Reserve};
//!
//! # async fn worker() -> seedbank::Result<()> {
//! let run = Client::connect("127.0.0.1:50051").await?.run("exp42")?;
//!
//! let dropout = run.ensure_random_seed_generator("dropout", 7).await?;
//! let range = dropout.reserve(1024).await?;
//! println!("curand_init({}, thread, {})", range.seed, range.offset);
//!
//! let gpu = run.default_generator(Device::new("cuda", 1)?.on_node("node0")?);
//! gpu.reserve(Reserve::new(50257).alignment(4).key("step17/slot3")).await?;
//!
//! run.snapshot().await?.save("step17.json")?;
//! # Ok(())
//! # }
//! ```

#[cfg(target_endian = "big")]
compile_error!("arrays are written as they lie in memory, and every format here is little-endian");

mod blocking;
#[doc(hidden)]
pub mod cli;
mod client;
mod entropy;
mod error;
mod files;
pub mod formats;
pub mod gpu;
mod inspect;
mod limits;
mod model;
pub mod rng;
mod run;
pub mod sample;
mod server;
#[cfg(test)]
mod simulation;
mod snapshot;
mod store;
#[cfg(test)]
mod testing;
mod text;
mod tls;
mod wire;

pub use client::{
    Auditor, Checkpoint, Checkpointed, Client, ClientBuilder, DiffPoint, Generator, Restore,
    Restored, Resume, Resumed, Run, RunDiff,
};
pub use error::{Error, ErrorKind, Result};
pub use inspect::{InspectedState, Inspection, Warning, WarningKind};
pub use model::{
    Attachment, AuditRecord, Device, DeviceSet, DeviceState, GeneratorId, GeneratorInfo,
    GeneratorState, LocalState, Member, Reseeded, Reservation, Reserve, RunInfo, ScopePath,
    SharedState, SnapshotInfo,
};
pub use snapshot::{Difference, Snapshot};
