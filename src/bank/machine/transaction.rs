//! Typed reads and writes that are not yet durable, and can be taken back.

use std::cell::{OnceCell, RefCell};
use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use itertools::Itertools;

use super::overlay::{Changes, Overlay, Records};
use super::records::{
    Event, EventLog, Generator, Header, LeaseCount, Node, Record, Session, SessionCount,
};
use super::row_key::{Rest, RowKey, first_key_past};
use crate::base::error::{Error, Result, ensure, error};

/// What a command may write on a full disk, if it leaves no more records than it found.
const REWRITE_BYTES: usize = 1 << 20;

pub struct Transaction<'s> {
    stored: &'s dyn Records,
    changes: Changes,
    /// For each write, what `changes` held for its key before.
    undo: Vec<(Bytes, Option<Option<Bytes>>)>,
    /// The last lookup in each of the tables that most commands read and few write.
    last_found: RefCell<BTreeMap<u8, (RowKey, Option<Bytes>)>>,
    /// The first failed read or broken invariant. It is kept here so that no caller can mistake it for a refusal
    /// and carry on.
    fault: OnceCell<Error>,
    /// Those of the lent states that the present command has looked at.
    pub needed_leases: RefCell<BTreeSet<u64>>,
    /// The bytes of new records that one command may add.
    pub room: u64,
    /// By all commands, taken back or not.
    written_bytes: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Savepoint(usize);

impl<'s> Transaction<'s> {
    pub fn new(stored: &'s dyn Records) -> Self {
        let (changes, undo, last_found, fault, needed_leases) = Default::default();
        Self {
            stored,
            changes,
            undo,
            last_found,
            fault,
            needed_leases,
            room: u64::MAX,
            written_bytes: 0,
        }
    }

    /// Goes on from changes that have not been stored yet, and that cannot be taken back.
    pub fn after(self, changes: Changes) -> Self {
        Self { changes, ..self }
    }

    pub fn get<R: Record>(&self, row: &RowKey) -> Result<Option<R>> {
        let found = match R::TABLE {
            Header::TABLE | Generator::TABLE | LeaseCount::TABLE | Node::TABLE => {
                self.find_again::<R>(row)
            }
            _ => self.overlay().get(&row.in_table::<R>()),
        };
        self.note_fault(found.and_then(|value| value.map(decode).transpose()))
    }

    /// A record that another record says is there.
    pub fn expect<R: Record>(&self, row: &RowKey) -> Result<R> {
        let missing =
            || error!(Storage, "a stored record of table {:?} is missing", R::TABLE as char);
        self.note_fault(self.get(row)?.ok_or_else(missing))
    }

    /// States an invariant. If it is broken, nothing of this commit is stored or answered.
    pub fn assert(&self, holds: bool, invariant: &str) -> Result<()> {
        let broken = || error!(Storage, "the stored records break an invariant: {invariant}");
        self.note_fault(holds.then_some(()).ok_or_else(broken))
    }

    /// The records whose row keys start with `prefix`, each with the rest of its row key.
    pub fn scan<R: Record>(&self, prefix: &RowKey) -> Result<Vec<(Rest, R)>> {
        self.scan_from(prefix, &[]).collect()
    }

    /// Like `scan`, but lazy, and from the first record whose rest is at least `start`.
    pub fn scan_from<R: Record>(
        &self,
        prefix: &RowKey,
        start: &[u8],
    ) -> impl Iterator<Item = Result<(Rest, R)>> {
        self.scan_encoded(&prefix.in_table::<R>(), start).map(|found| {
            let (rest, value) = found?;
            Ok((Rest::new(rest), self.note_fault(decode(value))?))
        })
    }

    /// Like `scan_from`, for a `prefix` that starts with any table's letter.
    pub fn scan_encoded<'t>(
        &'t self,
        prefix: &[u8],
        start: &[u8],
    ) -> impl Iterator<Item = Result<(Bytes, Bytes)>> + use<'t, 's> {
        let found = self.overlay().scan(&[prefix, start].concat(), &first_key_past(prefix));
        let skipped = prefix.len();
        found.map(move |it| self.note_fault(it).map(|(key, value)| (key.slice(skipped..), value)))
    }

    pub fn count<R: Record>(&self, prefix: &RowKey) -> Result<usize> {
        self.scan_from::<R>(prefix, &[]).try_fold(0, |count, found| found.map(|_| count + 1))
    }

    pub fn put<R: Record>(&mut self, row: &RowKey, record: &R) {
        self.write(
            Bytes::copy_from_slice(&row.in_table::<R>()),
            Some(record.encode_to_vec().into()),
        );
    }

    pub fn delete<R: Record>(&mut self, row: &RowKey) {
        self.write(Bytes::copy_from_slice(&row.in_table::<R>()), None);
    }

    /// Deletes the records whose row keys start with `prefix`, and counts them.
    pub fn delete_under<R: Record>(&mut self, prefix: &RowKey) -> Result<u64> {
        let prefix = prefix.in_table::<R>();
        let found = self.overlay().scan(&prefix, &first_key_past(&prefix));
        let keys: Vec<Bytes> = self.note_fault(found.map(|entry| Ok(entry?.0)).collect())?;
        let count = keys.len() as u64;
        keys.into_iter().for_each(|key| self.write(key, None));
        Ok(count)
    }

    pub fn savepoint(&self) -> Savepoint {
        Savepoint(self.undo.len())
    }

    /// Refuses what was written since `savepoint` if the disk has no room for it. Sessions and
    /// events are let through, since even a delete needs one of each.
    pub fn check_room(&self, savepoint: Savepoint) -> Result<()> {
        if self.written_bytes <= self.room {
            return Ok(());
        }
        let keys = self.undo[savepoint.0..].iter().map(|(key, _)| key);
        let keys = keys.filter(|key| {
            !matches!(key[0], Session::TABLE | SessionCount::TABLE | Event::TABLE | EventLog::TABLE)
        });
        let size = |key: &Bytes| self.changes[key].as_ref().map_or(0, |it| key.len() + it.len());
        let bytes: usize = keys.clone().map(size).sum();
        let is_rewrite = || -> Result<bool> {
            let mut added = 0;
            for key in keys.unique() {
                let was_there = self.note_fault(self.stored.get(key))?.is_some();
                added += i64::from(self.changes[key].is_some()) - i64::from(was_there);
            }
            Ok(added <= 0)
        };
        ensure!(
            bytes as u64 <= self.room || (bytes <= REWRITE_BYTES && is_rewrite()?),
            Overloaded,
            "the server's disk is too full to store {bytes} more bytes; delete snapshots, \
             purge runs, or free space on that disk"
        );
        Ok(())
    }

    pub fn roll_back(&mut self, savepoint: Savepoint) {
        for (key, before) in self.undo.drain(savepoint.0..).rev() {
            self.last_found.get_mut().remove(&key[0]);
            match before {
                Some(value) => self.changes.insert(key, value),
                None => self.changes.remove(&key),
            };
        }
    }

    pub fn into_changes(self) -> Result<Changes> {
        self.assert(self.needed_leases.borrow().is_empty(), "no command acts on a lent state")?;
        self.fault.into_inner().map_or(Ok(self.changes), Err)
    }

    fn find_again<R: Record>(&self, row: &RowKey) -> Result<Option<Bytes>> {
        let mut last_found = self.last_found.borrow_mut();
        if let Some((_, found)) = last_found.get(&R::TABLE).filter(|(last, _)| last == row) {
            return Ok(found.clone());
        }
        let found = self.overlay().get(&row.in_table::<R>())?;
        last_found.insert(R::TABLE, (row.clone(), found.clone()));
        Ok(found)
    }

    fn write(&mut self, key: Bytes, value: Option<Bytes>) {
        self.last_found.get_mut().remove(&key[0]);
        self.written_bytes += value.as_ref().map_or(0, |it| (key.len() + it.len()) as u64);
        let before = self.changes.insert(key.clone(), value);
        self.undo.push((key, before));
    }

    fn overlay(&self) -> Overlay<'_> {
        Overlay { changes: &self.changes, base: self.stored }
    }

    fn note_fault<T>(&self, read: Result<T>) -> Result<T> {
        read.inspect_err(|fault| _ = self.fault.set(fault.clone()))
    }
}

fn decode<R: Record>(value: Bytes) -> Result<R> {
    R::decode(value).map_err(|cause| error!(Storage, "a stored record is unreadable: {cause}"))
}
