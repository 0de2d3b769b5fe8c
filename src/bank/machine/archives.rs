//! A whole run as a row of pieces, which is how backups and deleted runs are kept.
//!
//! Packing copies the records as they are. Unpacking trusts none of them, since a backup comes from
//! outside: they are first read as a bank of their own, where a fault harms nobody.

use std::collections::BTreeMap;

use bytes::Bytes;
use itertools::Itertools;
use prost::Message;

use super::histories::by_id;
use super::records::{
    Archive, ArchivePiece, ArchivedRecord, Header, MemberReply, Receipt, Record, Session,
    SessionCount,
};
use super::row_key::{Rest, RowKey};
use super::{Bank, RunTransaction, system_time};
use crate::base::error::{Result, ensure, error};
use crate::base::limits::{DELETED_RUNS_KEPT, UPLOADS_KEPT};

/// With its key, just under a power of two, which is what stores allocate in.
const PIECE_BYTES: usize = 255 << 10;
/// The most that a record's tags and lengths take.
const FRAMING_BYTES: usize = 16;

/// Where the next piece starts: at a table's letter, and the rest of a row key.
#[derive(Clone, Default)]
pub struct Cursor(u8, Bytes);

/// Whether a table holds a part of the run itself, and not what serves the retries of its callers.
pub fn is_archived(table: u8) -> bool {
    let for_retries = [MemberReply::TABLE, SessionCount::TABLE, Session::TABLE, Receipt::TABLE];
    table.is_ascii_alphabetic() && !for_retries.contains(&table)
}

impl RunTransaction<'_, '_> {
    /// An encoded piece, and where the next starts unless that was the last.
    pub fn export_piece(&self, from: &Cursor) -> Result<(Bytes, Option<Cursor>)> {
        self.pack(from).map(|(piece, next)| (piece.encode_to_vec().into(), next))
    }

    pub(super) fn pack(&self, from: &Cursor) -> Result<(ArchivePiece, Option<Cursor>)> {
        let (mut piece, mut bytes) = (ArchivePiece::default(), 0);
        for table in (from.0..=b'z').filter(|&it| is_archived(it)) {
            let start = if table == from.0 { &from.1[..] } else { &[] };
            for found in self.txn.scan_encoded(&[&[table], self.row.as_bytes()].concat(), start) {
                let (rest, value) = found?;
                bytes += rest.len() + value.len() + FRAMING_BYTES;
                if bytes > PIECE_BYTES && !piece.records.is_empty() {
                    return Ok((piece, Some(Cursor(table, rest))));
                }
                piece.records.push(ArchivedRecord { table: table.into(), rest, value });
            }
        }
        Ok((piece, None))
    }

    pub(super) fn append_piece(&mut self, id: u64, archive: &mut Archive, piece: &ArchivePiece) {
        self.txn.put(&self.row.number(id).number(archive.piece_count), piece);
        archive.piece_count += 1;
        archive.bytes += piece.encoded_len() as u64;
        archive.stored_at_ms = self.now_ms;
        self.txn.put(&self.row.number(id), archive);
    }

    /// Turns an archive into the run, which must not exist, under a new incarnation.
    pub(super) fn unpack(&mut self, id: u64) -> Result<()> {
        let mut records = BTreeMap::<Bytes, Bytes>::new();
        for found in self.txn.scan_from::<ArchivePiece>(&self.row.number(id), &[]) {
            for ArchivedRecord { table, rest, value } in found?.1.records {
                let table = u8::try_from(table).ok().filter(|&it| is_archived(it));
                let table = table.ok_or_else(|| self.invalid("a record is of no known table"))?;
                records.insert([&[table], self.row.as_bytes(), &rest].concat().into(), value);
            }
        }
        self.discard_archive(id)?;
        self.update_header(|_| ())?;
        let mut no_entropy = || 0;
        let mut bank = Bank::new(&records, system_time(self.now_ms), &mut no_entropy);
        self.adopt(&mut bank.run(&self.name)?).map_err(|cause| self.invalid(cause))
    }

    fn adopt(&mut self, source: &mut RunTransaction) -> Result<()> {
        let (header, seeding) = (source.header()?, source.seeding()?);
        let is_countable = header.last_snapshot.max(header.last_undo) < u64::MAX / 2;
        ensure!(is_countable, InvalidSnapshot, "its snapshots' numbers are out of range");
        self.install(source.verified_cut()?.into_contents())?;
        // The cut has drawn a root seed if the run had none.
        self.txn.put(&self.row, &seeding);
        self.adopt_snapshots(source)?;
        self.adopt_histories(source)?;
        self.adopt_events(source)?;
        let incarnation = self.incarnation()?;
        self.update_header(|it| *it = Header { incarnation, stored_bytes: None, ..header })
    }

    /// Copies the records under `prefix`, each of which has to pass `check` with the rest of its key.
    pub(super) fn adopt_records<R: Record, T>(
        &mut self,
        source: &RunTransaction,
        prefix: &RowKey,
        check: impl Fn(&mut Rest) -> Result<T>,
    ) -> Result<()> {
        for found in source.txn.scan_from::<R>(prefix, &[]) {
            let (rest, record) = found?;
            check(&mut rest.clone())?;
            self.txn.put(&prefix.join(&rest), &record);
        }
        Ok(())
    }

    pub(super) fn invalid(&self, cause: impl std::fmt::Display) -> crate::Error {
        error!(InvalidSnapshot, "the copy of run {:?} is invalid: {cause}", self.name)
    }

    pub(super) fn check_absent(&self, remedy: &str) -> Result<()> {
        ensure!(
            self.incarnation()? == 0,
            AlreadyExists,
            "there is already a run {:?}; {remedy}",
            self.name
        );
        Ok(())
    }

    /// By their ids, oldest first.
    pub(super) fn archives(&self) -> Result<Vec<(u64, Archive)>> {
        let all = by_id::<Archive>(self.txn.scan(&self.row)?)?;
        Ok(all.sorted_by_key(|(_, it)| it.number).collect())
    }

    pub(super) fn discard_archive(&mut self, id: u64) -> Result<()> {
        self.txn.delete_under::<Archive>(&self.row.number(id))?;
        self.txn.delete_under::<ArchivePiece>(&self.row.number(id)).map(drop)
    }
}

impl Archive {
    pub(super) fn kept_until_ms(&self) -> u64 {
        let kept = if self.deleted.is_some() { DELETED_RUNS_KEPT } else { UPLOADS_KEPT };
        self.stored_at_ms + kept.as_millis() as u64
    }
}
