//! What calls report back.

use std::time::SystemTime;

use super::GeneratorId;

/// A summary of a run.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RunInfo {
    /// The run's name.
    pub name: String,
    /// The token that every restore replaces.
    pub incarnation: u64,
    /// When the run was first written.
    pub created_at: SystemTime,
    /// The seed that devices derive theirs from, once it has been given or needed.
    pub root_seed: Option<u64>,
    /// Named and device generators together.
    pub generator_count: u64,
    /// Snapshots stored on the server.
    pub snapshot_count: u64,
    /// Whether it has come from a backup, and hands out nothing until it is restored or skipped ahead.
    pub is_fenced: bool,
    /// The id of the backup that it has come from.
    pub backup: Option<u64>,
    /// When a call last changed it, to within a minute. An older server does not say.
    pub active_at: Option<SystemTime>,
    /// What its records take, if [`Client::measure_runs`](crate::Client::measure_runs) has asked.
    pub stored_bytes: Option<u64>,
}

/// A generator and one of its states, without the CPU engine.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GeneratorInfo {
    /// Which generator this is.
    pub id: GeneratorId,
    /// The state's seed.
    pub seed: u64,
    /// The state's next unreserved offset.
    pub offset: u64,
    /// The current state.
    pub state_index: u32,
    /// How many states there are.
    pub state_count: u32,
    /// How many keys the state remembers.
    pub key_count: u64,
}

/// A snapshot stored on the server.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SnapshotInfo {
    /// Its label within the run.
    pub label: String,
    /// When the cut was taken.
    pub created_at: SystemTime,
    /// Named and device generators together.
    pub generator_count: u64,
    /// Keys over all states.
    pub key_count: u64,
    /// The members that attached their states, or 0 unless it is a checkpoint.
    pub member_count: u32,
    /// What it takes on the server. An older server says 0.
    pub stored_bytes: u64,
}

/// The outcome of seeding a set of devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Reseeded {
    /// The seed that was given or picked.
    pub seed: u64,
    /// How many generators already in use were reseeded.
    pub generator_count: u64,
}
