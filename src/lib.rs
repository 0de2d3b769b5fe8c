//! seedbank holds the random-number state of distributed training jobs. This crate is its async
//! client, its [snapshot](Snapshot) format, its [engines](rng), the [samples](sample) they give on
//! a CPU or a [GPU](gpu), and other libraries' [saved states](formats). The `seedbank` binary is
//! the server. It is behind the default feature `server`, which nothing documented here needs.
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

#![cfg_attr(
    not(feature = "server"),
    allow(dead_code, unused_imports, reason = "the modules that are left serve the server too")
)]

#[cfg(target_endian = "big")]
compile_error!("arrays are written as they lie in memory, and every format here is little-endian");

#[cfg(feature = "server")]
mod bank;
mod base;
#[cfg(feature = "server")]
mod cli;
mod client;
#[cfg(feature = "server")]
#[allow(missing_docs, reason = "only `internal` exports it")]
mod evidence;
mod files;
pub mod formats;
pub mod gpu;
#[doc(hidden)]
pub mod internal;
mod model;
pub mod rng;
pub mod sample;
#[cfg(feature = "server")]
mod server;
#[allow(missing_docs, reason = "only `internal` exports it")]
mod wire;

pub use base::error::{Error, ErrorKind, Result};
pub use client::{
    Checkpoint, Checkpointed, Client, ClientBuilder, Generator, Lease, Restore, Restored, Resume,
    Resumed, Run,
};
pub use model::snapshot::Snapshot;
pub use model::{
    Attachment, Device, DeviceSet, DeviceState, GeneratorId, GeneratorInfo, GeneratorState,
    LocalState, Member, Reseeded, Reservation, Reserve, RunInfo, SharedState, SnapshotInfo,
};
