//! A run's log as etcd holds it, and reading it back.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use etcd_client::{GetOptions, GetResponse, KeyValue, Txn, TxnOp, TxnOpResponse, TxnResponse};
use prost::Message;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::connection::{Etcd, revision_of};
use super::keys::RunKeys;
use crate::bank::machine::Changes;
use crate::bank::store::payload::Payload;
use crate::base::blocking;
use crate::base::error::{Error, Result, error};

/// With a key and a head beside it, far within etcd's 1.5 MiB.
const PART_BYTES: usize = 512 << 10;
const PARTS_PER_PAGE: i64 = 32;
const PAGE_PATIENCE: Duration = Duration::from_secs(15);
/// What a smaller commit counts as, which bounds the number of keys in a log.
const LEAST_WEIGHT: usize = 4 << 10;

/// Says which commits count. Replaying `first` to `sequence` gives every record.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Head {
    #[prost(uint64, tag = "1")]
    pub sequence: u64,
    #[prost(uint64, tag = "2")]
    pub first: u64,
    /// Of the owner that wrote it, so that no other owner's head can equal it.
    #[prost(int64, tag = "3")]
    pub epoch: i64,
}

#[derive(Message)]
struct Part {
    /// How many the commit has. Any beyond that are from an attempt that never took effect.
    #[prost(uint32, tag = "1")]
    count: u32,
    /// XXH3-64 of the commit's whole payload, seeded with its sequence number.
    #[prost(fixed64, tag = "2")]
    checksum: u64,
    #[prost(bytes = "bytes", tag = "3")]
    data: Bytes,
}

/// A run as of its head.
#[derive(Default)]
pub struct Loaded {
    /// Decoded, and as stored.
    pub head: Option<(Head, Vec<u8>)>,
    pub records: BTreeMap<Bytes, Bytes>,
    pub weight: usize,
}

/// Returns the values of a commit's parts, and its weight.
pub fn encode(sequence: u64, changes: &Changes) -> (Vec<Vec<u8>>, usize) {
    let payload = Bytes::from(Payload::new(changes).encode_to_vec());
    let checksum = xxh3_64_with_seed(&payload, sequence);
    let count = payload.len().div_ceil(PART_BYTES).max(1);
    let part = |index: usize| {
        let data = payload.slice(index * PART_BYTES..payload.len().min((index + 1) * PART_BYTES));
        Part { count: count as u32, checksum, data }.encode_to_vec()
    };
    ((0..count).map(part).collect(), payload.len().max(LEAST_WEIGHT))
}

/// A reader that is not the owner reads every page at one revision, since the log moves on.
pub async fn load(etcd: &Etcd, keys: &RunKeys, is_owner: bool) -> Result<Loaded> {
    let one_key = GetOptions::new().with_range(keys.past_the_log()).with_limit(1).with_keys_only();
    let lookups = [
        TxnOp::get(keys.head.as_str(), None),
        TxnOp::get(keys.catalog.as_str(), None),
        TxnOp::get(keys.commit(2), Some(one_key)),
    ];
    let reply = etcd.read(lookups).await?;
    let [head, catalog, later_commits] = found(&reply);
    let Some(stored) = head.first().map(KeyValue::value) else {
        return (catalog.is_empty() && later_commits.is_empty())
            .then(Loaded::default)
            .ok_or_else(|| damaged(keys, "its head is missing"));
    };
    let head = Head::decode(stored).ok().filter(|head| (1..=head.sequence).contains(&head.first));
    let head = head.ok_or_else(|| damaged(keys, "its head is unreadable"))?;

    let loaded = Loaded { head: Some((head, stored.to_vec())), ..Loaded::default() };
    let mut replay = Replay { keys, loaded, sequence: head.first, index: 0, payload: Vec::new() };
    let revision = if is_owner { 0 } else { revision_of(&reply) };
    while replay.sequence <= head.sequence {
        let range = GetOptions::new().with_range(keys.commit(head.sequence + 1));
        let page = range.with_limit(PARTS_PER_PAGE).with_revision(revision);
        let request = Txn::new().and_then([TxnOp::get(replay.next_key(), Some(page))]);
        let [parts] = found(&etcd.transact(request, PAGE_PATIENCE).await.map_err(passing)?);
        if parts.first().is_none_or(|part| part.key() != replay.next_key().as_bytes()) {
            return Err(replay.damaged("is missing"));
        }
        blocking::in_place(|| parts.iter().try_for_each(|part| replay.take(part)))?;
    }
    Ok(replay.loaded)
}

struct Replay<'a> {
    keys: &'a RunKeys,
    loaded: Loaded,
    /// The part that has to come next.
    sequence: u64,
    index: usize,
    payload: Vec<u8>,
}

impl Replay<'_> {
    /// Passes over any other part. If the right one was missing, the next page shows it.
    fn take(&mut self, stored: &KeyValue) -> Result<()> {
        if stored.key() != self.next_key().as_bytes() {
            return Ok(());
        }
        let part = Part::decode(stored.value()).map_err(|_| self.damaged("is unreadable"))?;
        self.payload.extend_from_slice(&part.data);
        self.index += 1;
        if self.index < part.count as usize {
            return Ok(());
        }
        let is_sound = xxh3_64_with_seed(&self.payload, self.sequence) == part.checksum;
        let payload = Payload::decode(&self.payload[..]).ok().filter(|_| is_sound);
        let payload = payload.ok_or_else(|| self.damaged("fails its checksum"))?;
        for (key, change) in payload.into_changes() {
            match change {
                Some(value) => self.loaded.records.insert(key, value),
                None => self.loaded.records.remove(&key),
            };
        }
        self.loaded.weight += self.payload.len().max(LEAST_WEIGHT);
        self.payload.clear();
        (self.sequence, self.index) = (self.sequence + 1, 0);
        Ok(())
    }

    fn next_key(&self) -> String {
        self.keys.part(self.sequence, self.index)
    }

    fn damaged(&self, how: &str) -> Error {
        damaged(self.keys, &format!("commit {} {how}", self.sequence))
    }
}

/// The replies to a transaction's first `N` lookups.
pub fn lookups<const N: usize>(reply: &TxnResponse) -> [Option<GetResponse>; N] {
    let mut lookups = reply.op_responses().into_iter().filter_map(|operation| match operation {
        TxnOpResponse::Get(lookup) => Some(lookup),
        _ => None,
    });
    std::array::from_fn(|_| lookups.next())
}

/// What each of them found.
pub fn found<const N: usize>(reply: &TxnResponse) -> [Vec<KeyValue>; N] {
    lookups(reply).map(|lookup| lookup.map(|mut it| it.take_kvs()).unwrap_or_default())
}

/// For a refusal that a later attempt need not meet, such as of a revision that has been compacted.
pub fn passing(cause: Error) -> Error {
    error!(Unavailable, "{cause}")
}

fn damaged(keys: &RunKeys, how: &str) -> Error {
    error!(
        Storage,
        "run {:?} is damaged in etcd: {how}; remove its keys, as the manual's operations page \
         says, and restore it from a snapshot file",
        keys.run
    )
}
