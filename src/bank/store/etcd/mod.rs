//! The store that several servers share. Each run is a log of commits in etcd, which only its
//! owner may extend and which the owner holds in memory. `docs/formats.md` gives the layout.

mod connection;
mod keys;
mod log;
mod registry;
mod run_store;
mod sweep;

pub use connection::{Etcd, Login};
pub use registry::{Claim, Registration, Registry};
pub use run_store::RunStore;
