//! The real binary, driven through the Rust client, raw gRPC and the command line.

mod array_files;
mod checkpoints;
mod cli;
mod compatibility;
mod crashes;
mod devices;
mod diff;
mod generators;
mod grpc;
mod harness;
mod lifecycle;
mod proxy;
mod reservations;
mod retries;
mod sampling;
mod snapshot_files;
mod snapshots;
mod state_files;
