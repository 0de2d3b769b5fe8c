//! seedbank holds the random-number state of distributed training jobs. This crate is its async
//! client, its [snapshot](Snapshot) format and its [engines](rng); the `seedbank` binary is the
//! server.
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

mod blocking;
#[doc(hidden)]
pub mod cli;
mod client;
mod error;
mod files;
mod limits;
mod model;
pub mod rng;
mod run;
mod server;
mod snapshot;
mod store;
#[cfg(test)]
mod testing;
mod text;
mod wire;

pub use client::{Client, ClientBuilder, Generator, Restore, Restored, Run};
pub use error::{Error, ErrorKind, Result};
pub use model::{
    Device, DeviceSet, DeviceState, GeneratorId, GeneratorInfo, GeneratorState, Reseeded,
    Reservation, Reserve, RunInfo, SnapshotInfo,
};
pub use snapshot::{Difference, Snapshot};
