//! What is stored, as protobuf messages. These bytes outlive releases: add fields and tables,
//! and never renumber or reuse one. Each comment gives the record's row key after the run's name,
//! or for the tables of the audit, after the history. A new table of a run's own has to be
//! [unpacked](super::archives) too, and makes a new version of backup files.

use std::collections::BTreeMap;

use bytes::Bytes;
use prost::Message;

use crate::wire::pb;

pub trait Record: Message + Default {
    /// The first byte of the keys of all such records.
    const TABLE: u8;
}

macro_rules! tables {
    ($($letter:literal => $record:ty,)+) => {
        $(impl Record for $record { const TABLE: u8 = $letter; })+
    };
}

tables! {
    b'1' => Archive,
    b'2' => ArchivePiece,
    b'3' => EventLog,
    b'a' => Audit,
    b'b' => AuditSummary,
    b'c' => SnapshotChunk,
    b'd' => Seeding,
    b'e' => Engine,
    b'f' => AuditStep,
    b'g' => Generator,
    b'h' => Header,
    b'i' => History,
    b'j' => HistoryCut,
    b'k' => Key,
    b'l' => Label,
    b'm' => MemberReply,
    b'n' => Node,
    b'o' => Lease,
    b'p' => RetiredPrefix,
    b'q' => LeaseCount,
    b'r' => ExpiredLeases,
    b's' => Counter,
    b't' => StepPiece,
    b'u' => TensorNames,
    b'v' => Attempt,
    b'w' => Event,
    b'x' => SessionCount,
    b'y' => Session,
    b'y' => LastUse,
    b'z' => Receipt,
}

/// Nothing more. A run exists exactly when it has one.
#[derive(Message)]
pub struct Header {
    #[prost(fixed64, tag = "1")]
    pub incarnation: u64,
    #[prost(uint64, tag = "2")]
    pub created_at_ms: u64,
    #[prost(uint64, tag = "3")]
    pub generator_count: u64,
    #[prost(uint64, tag = "4")]
    pub snapshot_count: u64,
    /// The number in the label of the newest undo snapshot.
    #[prost(uint64, tag = "5")]
    pub last_undo: u64,
    /// The number of the newest stored snapshot.
    #[prost(uint64, tag = "6")]
    pub last_snapshot: u64,
    /// The id of the audit's current history.
    #[prost(fixed64, tag = "7")]
    pub history: u64,
    /// It has come from a backup, so its offsets may have been handed out already.
    #[prost(bool, tag = "8")]
    pub is_fenced: bool,
    /// The id of the backup that it has come from, or 0.
    #[prost(fixed64, tag = "9")]
    pub backup: u64,
    /// When a call last changed it, or 0 if that was not noted.
    #[prost(uint64, tag = "10")]
    pub active_at_ms: u64,
    /// Only in a catalog that is kept apart from the run's records.
    #[prost(uint64, optional, tag = "11")]
    pub stored_bytes: Option<u64>,
}

/// Nothing more. Decides the seed of a device on its first use.
#[derive(Message)]
pub struct Seeding {
    #[prost(fixed64, optional, tag = "1")]
    pub root_seed: Option<u64>,
    /// Oldest first; the last one that matches wins.
    #[prost(message, repeated, tag = "2")]
    pub overrides: Vec<SeedOverride>,
    /// Where a new generator starts, unless an override seeds it. Only a skip raises it.
    #[prost(uint64, tag = "3")]
    pub first_offset: u64,
}

#[derive(Message)]
pub struct SeedOverride {
    #[prost(string, optional, tag = "1")]
    pub node: Option<String>,
    #[prost(string, optional, tag = "2")]
    pub device_type: Option<String>,
    #[prost(fixed64, tag = "3")]
    pub seed: u64,
    #[prost(bool, tag = "4")]
    pub distinct: bool,
    #[prost(uint64, tag = "5")]
    pub first_offset: u64,
}

/// The node's label.
#[derive(Message)]
pub struct Node {
    #[prost(btree_map = "string, uint32", tag = "1")]
    pub device_counts: BTreeMap<String, u32>,
    /// The label that its devices derive their seeds from, if a restore renamed it.
    #[prost(string, optional, tag = "2")]
    pub derives_as: Option<String>,
}

/// The generator.
#[derive(Message)]
pub struct Generator {
    #[prost(uint32, tag = "1")]
    pub state_index: u32,
    #[prost(uint32, tag = "2")]
    pub state_count: u32,
    /// For named generators, what `exist_ok` compares with.
    #[prost(fixed64, optional, tag = "3")]
    pub created_seed: Option<u64>,
}

/// The generator and the state's index. An unkeyed reservation rewrites this and nothing else.
#[derive(Message)]
pub struct Counter {
    #[prost(fixed64, tag = "1")]
    pub seed: u64,
    #[prost(uint64, tag = "2")]
    pub offset: u64,
    #[prost(uint64, tag = "3")]
    pub key_count: u64,
    /// The distinct lengths of the retired prefixes, so that a new key costs one lookup for each
    /// length, however many prefixes there are.
    #[prost(uint32, repeated, tag = "4")]
    pub retired_lengths: Vec<u32>,
    /// The id of its lease, or 0. While it has one, `offset` is the mark.
    #[prost(fixed64, tag = "5")]
    pub lease: u64,
    /// When its last lease began, unless the holder gave that up unasked.
    #[prost(uint64, tag = "6")]
    pub lent_at_ms: u64,
    /// How many leases in a row a rival has cut short.
    #[prost(uint32, tag = "7")]
    pub contests: u32,
}

/// The lease's id.
#[derive(Message)]
pub struct Lease {
    /// The state's row key, after the run's name.
    #[prost(bytes = "bytes", tag = "1")]
    pub state: Bytes,
    /// The state's offset when it was lent.
    #[prost(uint64, tag = "2")]
    pub start: u64,
    #[prost(message, optional, tag = "3")]
    pub holder: Option<pb::Actor>,
}

/// Nothing more.
#[derive(Message)]
pub struct LeaseCount {
    #[prost(uint64, tag = "1")]
    pub open: u64,
}

/// Nothing more. It lets a holder that was only paused learn that it has left a gap.
#[derive(Message)]
pub struct ExpiredLeases {
    /// The oldest is first.
    #[prost(message, repeated, tag = "1")]
    pub all: Vec<Expiry>,
}

#[derive(Message)]
pub struct Expiry {
    #[prost(fixed64, tag = "1")]
    pub lease: u64,
    #[prost(uint64, tag = "2")]
    pub start: u64,
    #[prost(uint64, tag = "3")]
    pub mark: u64,
}

/// As its state. Absent while the engine is as the state's seed makes it.
#[derive(Message)]
pub struct Engine {
    #[prost(fixed64, repeated, tag = "1")]
    pub words: Vec<u64>,
    #[prost(uint32, tag = "2")]
    pub position: u32,
}

/// The state and the key.
#[derive(Message)]
pub struct Key {
    /// Kept with the key, since `Seed` changes the state's.
    #[prost(fixed64, tag = "1")]
    pub seed: u64,
    #[prost(uint64, tag = "2")]
    pub offset: u64,
    /// As asked for, before rounding.
    #[prost(uint64, tag = "3")]
    pub count: u64,
    #[prost(uint32, tag = "4")]
    pub alignment: u32,
}

/// The state and the prefix.
#[derive(Message)]
pub struct RetiredPrefix {}

/// The snapshot's label.
#[derive(Clone, Message)]
pub struct Label {
    #[prost(uint64, tag = "1")]
    pub created_at_ms: u64,
    #[prost(uint64, tag = "2")]
    pub generator_count: u64,
    #[prost(uint64, tag = "3")]
    pub key_count: u64,
    #[prost(uint32, tag = "4")]
    pub member_count: u32,
    /// The one that the cut was taken in.
    #[prost(fixed64, tag = "5")]
    pub incarnation: u64,
    /// Says which snapshots are older, as a clock cannot be trusted to.
    #[prost(uint64, tag = "6")]
    pub number: u64,
    /// A restore has gone back behind it, so it is no part of the run's present history.
    #[prost(bool, tag = "7")]
    pub is_abandoned: bool,
    /// The length of its chunks together, or 0 if that was not noted.
    #[prost(uint64, tag = "8")]
    pub stored_bytes: u64,
}

/// The snapshot's label and the chunk's number.
#[derive(Message)]
pub struct SnapshotChunk {
    #[prost(bytes = "bytes", tag = "1")]
    pub data: Bytes,
}

/// Nothing more.
#[derive(Message)]
pub struct SessionCount {
    #[prost(uint64, tag = "1")]
    pub open: u64,
}

/// The session's id.
#[derive(Message)]
pub struct Session {
    #[prost(uint64, tag = "1")]
    pub last_used_ms: u64,
    #[prost(message, optional, tag = "2")]
    pub actor: Option<pb::Actor>,
}

/// What every call reads of its [`Session`]. Decoding no more spares it two allocations.
#[derive(Message)]
pub struct LastUse {
    #[prost(uint64, tag = "1")]
    pub at_ms: u64,
}

/// The session's id and the lane. The outcome of the lane's last call.
#[derive(Message)]
pub struct Receipt {
    #[prost(uint64, tag = "1")]
    pub sequence: u64,
    #[prost(fixed64, tag = "2")]
    pub fingerprint: u64,
    /// The encoded reply, unless the call was refused.
    #[prost(bytes = "bytes", optional, tag = "3")]
    pub reply: Option<Bytes>,
    #[prost(string, tag = "4")]
    pub refusal_reason: String,
    #[prost(string, tag = "5")]
    pub refusal_message: String,
}

/// The member's index. Its reply to the run's last collective call.
#[derive(Message)]
pub struct MemberReply {
    #[prost(fixed64, tag = "1")]
    pub token: u64,
    #[prost(bytes = "bytes", tag = "2")]
    pub reply: Bytes,
}

/// The scope's path and the source.
#[derive(Message)]
pub struct Audit {
    /// The one that the fingerprints were sent in.
    #[prost(fixed64, tag = "1")]
    pub incarnation: u64,
    #[prost(string, repeated, tag = "2")]
    pub fingerprints: Vec<String>,
    #[prost(fixed64, tag = "3")]
    pub made_at_ns: u64,
    #[prost(string, tag = "4")]
    pub detail: String,
    /// When its fingerprints last changed, by the clock that dates snapshots.
    #[prost(uint64, tag = "5")]
    pub received_at_ms: u64,
}

/// The step. A digest of its audit records, which stays when they are folded away.
#[derive(Message)]
pub struct AuditStep {
    #[prost(message, repeated, tag = "1")]
    pub streams: Vec<AuditStream>,
    /// The latest of any record's.
    #[prost(uint64, tag = "2")]
    pub received_at_ms: u64,
    /// The latest of any folded record's.
    #[prost(uint64, optional, tag = "3")]
    pub folded_received_at_ms: Option<u64>,
}

/// As the message of this name in `audit.proto`.
#[derive(Message)]
pub struct AuditStream {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub source: String,
    #[prost(fixed64, tag = "3")]
    pub sum: u64,
    #[prost(uint32, tag = "4")]
    pub records: u32,
    #[prost(uint32, tag = "5")]
    pub blank_records: u32,
    #[prost(uint64, tag = "6")]
    pub order: u64,
}

/// Nothing more.
#[derive(Message)]
pub struct AuditSummary {
    /// Of the records that are not folded, where a long detail counts as several.
    #[prost(uint64, tag = "1")]
    pub count: u64,
    /// Whether a client or the server has ever dropped a record.
    #[prost(bool, tag = "2")]
    pub incomplete: bool,
    /// How many digests there are. Absent where the records were stored without any.
    #[prost(uint64, optional, tag = "3")]
    pub steps: Option<u64>,
    /// The row key, after the run's name, from which records are folded next.
    #[prost(bytes = "vec", optional, tag = "4")]
    pub fold_from: Option<Vec<u8>>,
    #[prost(bool, tag = "5")]
    pub has_folded: bool,
}

/// The history's id. It is absent while the history is current and has no training step.
#[derive(Message)]
pub struct History {
    /// The step after the last one.
    #[prost(uint64, tag = "1")]
    pub steps: u64,
    /// Of the pieces that are not folded.
    #[prost(uint64, tag = "2")]
    pub bytes: u64,
    /// The step from which pieces are folded next.
    #[prost(uint64, optional, tag = "3")]
    pub fold_from: Option<u64>,
    #[prost(uint64, tag = "4")]
    pub set_aside_at_ms: u64,
    /// Says which were set aside earlier, as a clock cannot be trusted to.
    #[prost(uint64, tag = "5")]
    pub number: u64,
    /// The run's, when it was set aside.
    #[prost(fixed64, tag = "6")]
    pub root_seed: u64,
}

/// The time at which a snapshot was cut in this history. It outlasts the stored snapshot.
#[derive(Message)]
pub struct HistoryCut {}

/// By the step, the kind of state or `u32::MAX` for the step's work, and the group of members.
#[derive(Message)]
pub struct StepPiece {
    #[prost(message, required, tag = "1")]
    pub piece: pb::StepPiece,
    /// A hash of each part that has been joined, so that a retry adds nothing.
    #[prost(fixed64, repeated, tag = "2")]
    pub parts: Vec<u64>,
}

/// The list's id.
#[derive(Message)]
pub struct TensorNames {
    #[prost(message, repeated, tag = "1")]
    pub names: Vec<pb::TensorName>,
}

/// The attempt's id.
#[derive(Message)]
pub struct Attempt {
    /// Higher for one that began later.
    #[prost(uint64, tag = "1")]
    pub number: u64,
    #[prost(uint64, tag = "2")]
    pub first_step: u64,
    #[prost(message, optional, tag = "3")]
    pub start: Option<pb::Start>,
    /// The members that have sent their last record, in order.
    #[prost(uint32, repeated, tag = "4")]
    pub ended: Vec<u32>,
    #[prost(uint64, tag = "5")]
    pub ended_at_step: u64,
    #[prost(message, optional, tag = "6")]
    pub verdict: Option<pb::Verdict>,
}

/// The deleted run's last incarnation, or the id of the backup that is being uploaded.
#[derive(Message)]
pub struct Archive {
    /// Absent for an upload.
    #[prost(message, optional, tag = "1")]
    pub deleted: Option<Header>,
    /// When it was deleted, or when its latest piece was uploaded.
    #[prost(uint64, tag = "2")]
    pub stored_at_ms: u64,
    #[prost(uint32, tag = "3")]
    pub piece_count: u32,
    #[prost(uint64, tag = "4")]
    pub bytes: u64,
    /// Says which was deleted later, as a clock cannot be trusted to.
    #[prost(uint64, tag = "5")]
    pub number: u64,
}

/// The archive's id and the piece's number. Backup files hold these too.
#[derive(Message)]
pub struct ArchivePiece {
    #[prost(message, repeated, tag = "1")]
    pub records: Vec<ArchivedRecord>,
}

#[derive(Message)]
pub struct ArchivedRecord {
    #[prost(uint32, tag = "1")]
    pub table: u32,
    /// Its row key, after the run's name.
    #[prost(bytes = "bytes", tag = "2")]
    pub rest: Bytes,
    #[prost(bytes = "bytes", tag = "3")]
    pub value: Bytes,
}

/// Nothing more. It outlives the run.
#[derive(Message)]
pub struct EventLog {
    /// Of the events that concern the whole run or a snapshot.
    #[prost(uint64, tag = "1")]
    pub run_events: u64,
    #[prost(uint64, tag = "2")]
    pub generator_events: u64,
    #[prost(uint64, tag = "3")]
    pub last_at_ms: u64,
}

/// Which of the two rings it is in, and its place there.
#[derive(Message)]
pub struct Event {
    #[prost(message, required, tag = "1")]
    pub event: pb::Event,
}
