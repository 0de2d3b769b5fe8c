//! Bounds on what a caller may ask for. `docs/api.md` lists them for users.

use std::time::Duration;

/// Run names, generator names, node labels and snapshot labels.
pub const NAME_BYTES: usize = 256;
pub const DEVICE_TYPE_BYTES: usize = 64;
/// Reservation keys and their prefixes.
pub const KEY_BYTES: usize = 512;

pub const DECLARED_TYPES: usize = 16;
pub const DECLARED_DEVICES: u32 = 1024;
pub const STATES_PER_GENERATOR: u32 = 4096;
/// Keeps the reply within the 4 MiB that gRPC clients accept by default.
pub const RANDOM_VALUES: u32 = 1 << 18;
/// The widest seed that an order can cover.
pub const SEED_BITS: u32 = 62;
/// Those of one reservation, which are held in memory.
pub const SEEDS: u64 = 1 << 24;
/// Requests in one batch or stream message.
pub const BATCH_LENGTH: usize = 1 << 16;
pub const PAGE_LENGTH: usize = 1000;

pub const RUNS: usize = 10_000;
pub const GENERATORS_PER_RUN: u64 = 1_000_000;
pub const KEYS_PER_STATE: u64 = 4_000_000;
/// A restore stores what it overwrites even past this.
pub const SNAPSHOTS_PER_RUN: u64 = 10_000;

/// For health and reflection, which need no token.
pub const PUBLIC_MESSAGE_BYTES: usize = 4 << 10;
pub const MESSAGE_BYTES: usize = 4 << 20;
/// Its own, each entry of a list counting as one.
pub const MESSAGE_FIELDS: usize = 1 << 18;
pub const BATCH_MESSAGE_BYTES: usize = 16 << 20;
/// Fits `SetRngStateAll` for 25,000 devices that have all drawn from their CPU engine.
pub const LARGE_MESSAGE_BYTES: usize = 64 << 20;
pub const SNAPSHOT_FILE_BYTES: usize = 1 << 30;
/// Snapshots of what a restore overwrote, per run.
pub const UNDO_SNAPSHOTS: u64 = 5;

pub const DELETED_RUNS_KEPT: Duration = Duration::from_hours(7 * 24);
/// A delete holds its copy in memory.
pub const DELETED_RUN_BYTES: u64 = 2 << 30;
pub const DELETED_RUNS_PER_NAME: usize = 100;
/// How long the pieces of an unfinished `backup restore` are kept.
pub const UPLOADS_KEPT: Duration = Duration::from_hours(1);
/// Runs that are being read for backups. Each keeps the store's records as they were.
pub const EXPORTS: usize = 8;
/// A run has one ring of events for itself, and one for its generators.
pub const EVENTS_PER_RING: u64 = 500;

pub const SESSIONS_PER_RUN: u64 = 100_000;
/// Names that have sessions, which come before a run's first write and outlive its delete.
pub const NAMES_WITH_SESSIONS: usize = 2 * RUNS;
pub const LANES_PER_SESSION: u32 = 64;
pub const SESSION_IDLE: Duration = Duration::from_secs(3600);

/// How long a holder may go on without hearing from the server, and a recall waits for its answer.
pub const LEASE_TERM: Duration = Duration::from_secs(3);

/// As many as NumPy 1 can load.
pub const DIMENSIONS: usize = 32;
pub const SAMPLE_VALUES: u64 = 1 << 33;
/// For an array that the server computes, or draws a hosted generator through.
pub const REMOTE_SAMPLE_VALUES: u64 = 1 << 30;
/// A pool is held in memory.
pub const POOL_FILE_BYTES: u64 = 1 << 30;

/// A file of settings, tokens, certificates or a password.
pub const SETTINGS_FILE_BYTES: usize = 16 << 20;
/// A state file that is text, or that comes through a pipe.
pub const STATE_TEXT_BYTES: u64 = 256 << 20;
/// The objects of one pickle or JSON file. Weights do not count, since they are skipped.
pub const STATE_FILE_MEMORY: usize = 1 << 30;
pub const STATE_FILE_DEPTH: usize = 200;
pub const STATE_FILE_STATES: usize = 100_000;

pub const MEMBERS: u32 = 100_000;
/// What one member attaches to a checkpoint.
pub const ATTACHMENT_BYTES: usize = 1 << 20;
pub const COLLECTIVE_WAIT: Duration = Duration::from_hours(24);

pub const PATH_ELEMENTS: usize = 32;
pub const AUDIT_BATCH: usize = 4096;
pub const AUDIT_DETAIL_BYTES: usize = 4096;
/// Records that the server keeps for one run, before it folds steps.
pub const AUDIT_RECORDS: u64 = 1_000_000;
pub const AUDIT_STEPS: u64 = 10_000_000;
/// Streams that the digest of a step tells apart.
pub const AUDIT_STREAMS: usize = 32;
/// Records and parts of steps that a client holds while the server is away.
pub const AUDIT_BUFFER: usize = 1 << 16;
pub const AUDIT_BUFFER_BYTES: usize = 256 << 20;
/// Of the training steps that a history keeps whole, as a store allocates them.
pub const HISTORY_BYTES: u64 = 96 << 20;
/// What up to 16 members record of one step.
pub const STEP_PIECE_BYTES: usize = 16 << 20;
pub const STEP_STREAMS: usize = 256;
/// The latest ones that were set aside. The longest is kept too.
pub const EARLIER_HISTORIES: usize = 3;
/// Fresh starts whose checkpoints stay on the server.
pub const EARLIER_CHECKPOINT_SETS: usize = 2;
pub const ATTEMPTS_PER_HISTORY: usize = 1000;
pub const SETTINGS_BYTES: usize = 32 << 10;

pub const CONNECTIONS: usize = 1 << 16;
/// Calls and streams in progress.
pub const CALLS: usize = 1 << 17;
pub const CALLS_PER_CONNECTION: usize = 4096;
pub const PUBLIC_CALLS_PER_CONNECTION: usize = 64;
/// Commands that wait for one store.
pub const QUEUED_COMMANDS: usize = 1 << 16;
/// Large requests, snapshots being downloaded, and arrays being sampled.
pub const HELD_BYTES: usize = 4 << 30;
pub const HELD_BYTES_PER_CONNECTION: usize = SNAPSHOT_FILE_BYTES + (256 << 20);
/// Large replies that a connection has not read.
pub const UNREAD_BYTES: usize = 128 << 20;
/// How long a request or a download may stand still.
pub const STALL: Duration = Duration::from_secs(30);
