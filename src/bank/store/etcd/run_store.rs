//! One run's store, at its owner.
//!
//! 1. Every transaction holds only while the owner's key is still the one that this store began
//!    with, and the head is the one that it last wrote. So an owner that has been replaced can
//!    neither write nor confirm a read, whatever its clock says.
//! 2. A commit takes effect when the head moves. Parts written before that count for nothing.
//! 3. A transaction that timed out is sent again, and either copy may land at any later time. So
//!    one that deletes anything also moves the head or gives up the run, and can land only once. If
//!    the second copy's guard fails, the head says whether the first had landed.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use etcd_client::{Compare, CompareOp, DeleteOptions, Txn, TxnOp};
use prost::Message;

use super::connection::{Etcd, PATIENCE};
use super::keys::RunKeys;
use super::log::{self, Head, Loaded, found, passing};
use super::sweep::Sweeper;
use crate::bank::machine::{CatalogEntry, Changes, Records, is_archived};
use crate::bank::store::payload::Payload;
use crate::bank::store::{Store, View};
use crate::base::blocking;
use crate::base::error::{Result, ensure};

/// What etcd keeps of a transaction beside its values, roughly.
const REVISION_BYTES: usize = 1 << 10;

pub struct RunStore {
    etcd: Arc<Etcd>,
    keys: RunKeys,
    /// The revision at which this server wrote the owner's key.
    epoch: i64,
    /// Decoded, and as stored.
    head: Option<(Head, Vec<u8>)>,
    /// Copied by the first commit after a view is taken, if the view is still in use.
    records: Arc<BTreeMap<Bytes, Bytes>>,
    sweeper: Sweeper,
    /// Of the run's own records.
    bytes: u64,
    catalog: CatalogEntry,
}

impl RunStore {
    pub(super) async fn open(etcd: Arc<Etcd>, keys: RunKeys, epoch: i64) -> Result<Self> {
        let loaded = log::load(&etcd, &keys, true).await;
        if loaded.is_err() {
            // What a later owner has swept away is no damage.
            let [owner] = found(&etcd.read([TxnOp::get(keys.owner.as_str(), None)]).await?);
            let is_owner = owner.first().is_some_and(|it| it.mod_revision() == epoch);
            ensure!(is_owner, Unavailable, "run {:?} has a new owner", keys.run);
        }
        let Loaded { head, records, weight } = loaded?;
        let bytes = records.iter().map(|(key, value)| own_bytes(key, Some(value))).sum();
        let (sweeper, catalog) =
            (Sweeper::new(&records, weight), CatalogEntry::new(&records, &keys.run, bytes)?);
        Ok(Self { etcd, keys, epoch, head, records: Arc::new(records), sweeper, bytes, catalog })
    }

    fn sequence(&self) -> u64 {
        self.head.as_ref().map_or(0, |(head, _)| head.sequence)
    }

    /// Runs `operations` if this is still the run's owner. They may move the head to `new_head`.
    async fn guarded(&self, operations: Vec<TxnOp>, new_head: Option<&[u8]>) -> Result<()> {
        let RunKeys { run, owner, head, .. } = &self.keys;
        let is_owner = Compare::mod_revision(owner.as_str(), CompareOp::Equal, self.epoch);
        let is_current = match &self.head {
            Some((_, stored)) => Compare::value(head.as_str(), CompareOp::Equal, stored.clone()),
            None => Compare::version(head.as_str(), CompareOp::Equal, 0),
        };
        // The lookup is needed for more than settling: a member answers a transaction of nothing
        // but comparisons from its own state, without asking the quorum.
        let txn = Txn::new().when([is_owner, is_current]).and_then(operations);
        let txn = txn.or_else([TxnOp::get(head.as_str(), None)]);
        let reply = self.etcd.transact(txn, PATIENCE).await.map_err(passing)?;
        let has_landed =
            || found::<1>(&reply)[0].first().is_some_and(|it| Some(it.value()) == new_head);
        ensure!(
            reply.succeeded() || has_landed(),
            Unavailable,
            "this server no longer owns run {run:?}"
        );
        Ok(())
    }

    fn apply(&mut self, changes: &Changes) {
        let records = Arc::make_mut(&mut self.records);
        for (key, change) in changes {
            let old = match change {
                Some(value) => records.insert(key.clone(), value.clone()),
                None => records.remove(key),
            };
            self.bytes =
                self.bytes + own_bytes(key, change.as_ref()) - own_bytes(key, old.as_ref());
            self.sweeper.note_change(key, old.as_ref(), change.as_ref());
        }
    }

    /// Brings the run's line in the list of runs up to date, if it has changed.
    fn update_catalog(&mut self) -> Result<Vec<TxnOp>> {
        let entry = CatalogEntry::new(&*self.records, &self.keys.run, self.bytes)?;
        if entry == self.catalog {
            return Ok(Vec::new());
        }
        self.catalog = entry;
        let CatalogEntry { exists, records } = &self.catalog;
        let places = [(&self.keys.catalog, *exists), (&self.keys.deleted, !exists)];
        let update =
            |(key, is_its_place): (&String, bool)| match is_its_place && !records.is_empty() {
                true => TxnOp::put(key.as_str(), Payload::new(records).encode_to_vec(), None),
                false => TxnOp::delete(key.as_str(), None),
            };
        Ok(places.map(update).into())
    }
}

impl Store for RunStore {
    fn records(&self) -> &dyn Records {
        &*self.records
    }

    fn view(&self) -> View {
        Box::new(self.records.clone())
    }

    fn has_upkeep(&self) -> bool {
        self.sweeper.is_due()
    }

    async fn commit(&mut self, mut changes: Changes) -> Result<()> {
        if changes.is_empty() && !self.has_upkeep() {
            return self.guarded(Vec::new(), None).await;
        }
        let sequence = self.sequence() + 1;
        let is_large = changes.len() > 4096 || Arc::strong_count(&self.records) > 1;
        let mut prepare = || {
            // Early, which is safe since a store whose commit fails is never read again.
            self.apply(&changes);
            let first = self.sweeper.advance(&self.records, sequence, &mut changes);
            (first, log::encode(sequence, &changes))
        };
        let (first, (parts, weight)) =
            if is_large { blocking::in_place(prepare) } else { prepare() };
        drop(changes);
        self.sweeper.note_commit(weight);
        self.etcd.note_written(parts.iter().map(|part| part.len() + REVISION_BYTES).sum());

        let past_the_parts = self.keys.part(sequence, parts.len());
        let puts = parts.into_iter().enumerate();
        let mut puts: Vec<_> =
            puts.map(|(i, part)| TxnOp::put(self.keys.part(sequence, i), part, None)).collect();
        let mut last = Vec::from_iter(puts.pop());
        for put in puts {
            self.guarded(vec![put], None).await?;
        }
        let old_first = self.head.as_ref().map_or(1, |(head, _)| head.first);
        let head = Head { sequence, first: first.unwrap_or(old_first), epoch: self.epoch };
        let stored = head.encode_to_vec();
        last.push(TxnOp::put(self.keys.head.as_str(), stored.clone(), None));
        last.extend(
            first.map(|first| delete_range(self.keys.log.clone(), self.keys.commit(first))),
        );
        if self.head.as_ref().is_none_or(|(old, _)| old.epoch != self.epoch) {
            // What an earlier owner wrote of a commit that it never finished.
            last.push(delete_range(past_the_parts, self.keys.past_the_log()));
        }
        last.extend(self.update_catalog()?);
        self.guarded(last, Some(&stored)).await?;
        self.head = Some((head, stored));
        Ok(())
    }

    /// Gives the run up. Only now may an empty run's head go, since a stray copy of its first
    /// commit would pass the guard again while the owner's key stood.
    async fn close(&mut self) -> Result<()> {
        let mut operations = vec![TxnOp::delete(self.keys.owner.as_str(), None)];
        if self.records.is_empty() {
            operations.push(TxnOp::delete(self.keys.head.as_str(), None));
            operations.push(delete_range(self.keys.log.clone(), self.keys.past_the_log()));
        }
        self.guarded(operations, None).await
    }
}

fn own_bytes(key: &Bytes, value: Option<&Bytes>) -> u64 {
    value.filter(|_| is_archived(key[0])).map_or(0, |value| (key.len() + value.len()) as u64)
}

fn delete_range(start: String, end: String) -> TxnOp {
    TxnOp::delete(start, Some(DeleteOptions::new().with_range(end)))
}
