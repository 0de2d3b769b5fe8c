//! The real binary, driven through the Rust client, raw gRPC and the command line.
//!
//! With `SEEDBANK_TEST_STORE=etcd` and `--features etcd`, the same tests run over a real etcd.

mod access;
mod array_files;
mod backups;
mod certificates;
mod checkpoints;
mod cli;
#[cfg(feature = "etcd")]
mod cluster;
mod compatibility;
mod crashes;
mod deleting;
mod devices;
mod diff;
mod etcd;
mod events;
mod generators;
mod grpc;
mod harness;
mod leases;
mod lifecycle;
mod limits;
mod monitoring;
mod proxy;
mod reloads;
mod reservations;
mod retries;
mod sampling;
mod seeds;
mod server;
mod settings;
mod snapshot_files;
mod snapshots;
mod state_files;
mod tls;
mod ui;
mod vanished_members;
