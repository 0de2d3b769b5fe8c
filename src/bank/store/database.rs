//! All records as of one commit, in redb.

use std::fs::File;
use std::iter;
use std::ops::Bound;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use redb::{
    CompactionError, CompactionMode, CursorError, ReadOnlyTable, ReadableDatabase, ReadableTable,
    Table, TableDefinition, WriteTransaction,
};

use super::checked_file::CheckedFile;
use super::medium::StoreFile;
use super::meta::Meta;
use super::staging::MARKS;
use super::{damaged, failed};
use crate::bank::machine::{Changes, Records, Scan};
use crate::base::error::{Error, Result, ensure};

const FORMAT_VERSION: u64 = 1;
/// Only while a staged change is half applied, which a reader of version 1 would take for whole.
const STAGED_FORMAT_VERSION: u64 = 2;

const META: TableDefinition<&str, u64> = TableDefinition::new("meta");
const RECORDS: TableDefinition<&[u8], &[u8]> = TableDefinition::new("records");

pub struct Database {
    path: PathBuf,
    meta: Meta,
    redb: redb::Database,
    /// Of the records that have been deleted since someone last reset this.
    pub freed_bytes: usize,
}

/// The records as of one flush. redb keeps their pages for as long as this lasts.
pub struct Reader {
    path: PathBuf,
    table: ReadOnlyTable<&'static [u8], &'static [u8]>,
}

impl Database {
    /// Writes an empty database, over whatever `path` holds.
    pub fn create(path: &Path, meta: Meta) -> Result<()> {
        let create = || -> Result<(), redb::Error> {
            File::create(path)?;
            let database = redb::Database::create(path)?;
            commit(&database, meta, &Changes::new())?;
            Ok(database.close()?)
        };
        create().map_err(|cause| failed("create", path, cause))
    }

    /// Opens the database after verifying all of it.
    pub fn open(StoreFile { path, medium }: StoreFile, cache_bytes: usize) -> Result<Self> {
        // redb would take an empty file for a new database.
        if medium.len().is_ok_and(|length| length == 0) {
            return Err(damaged(&path, "it is empty"));
        }
        let database = redb::Database::builder()
            .set_cache_size(cache_bytes)
            .set_check_integrity_on_open(true)
            .create_with_backend(CheckedFile::new(medium))
            .map_err(|cause| classify("read", &path, cause))?;
        let meta = read_meta(&database, &path)?;
        Ok(Self { path, meta, redb: database, freed_bytes: 0 })
    }

    pub fn reader(&self) -> Result<Reader> {
        let open = || Ok::<_, redb::Error>(self.redb.begin_read()?.open_table(RECORDS)?);
        let table = open().map_err(|cause| classify("read", &self.path, cause))?;
        Ok(Reader { path: self.path.clone(), table })
    }

    pub fn meta(&self) -> Meta {
        self.meta
    }

    /// Durably applies `changes`, which bring the database up to commit `sequence`.
    pub fn advance(&mut self, sequence: u64, changes: &Changes) -> Result<()> {
        self.meta.sequence = sequence;
        self.write_ahead(sequence, changes)
    }

    /// The same, for commits that the journal keeps until the next flush.
    pub fn write_ahead(&mut self, sequence: u64, changes: &Changes) -> Result<()> {
        self.meta.written_through = sequence;
        let freed = commit(&self.redb, self.meta, changes);
        self.freed_bytes += freed.map_err(|cause| classify("write", &self.path, cause))?;
        Ok(())
    }

    /// Moves the records to the start of the file and cuts off the rest, unless it has a reader.
    pub fn shrink(&mut self) -> Result<()> {
        match self.redb.compact(CompactionMode::Balanced) {
            Ok(_) => self.freed_bytes = 0,
            Err(CompactionError::TransactionInProgress) => {}
            Err(cause) => return Err(classify("shrink", &self.path, cause)),
        }
        Ok(())
    }
}

impl Records for Reader {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        let found = self.table.get(key).map_err(|cause| classify("read", &self.path, cause))?;
        Ok(found.map(|value| Bytes::copy_from_slice(value.value())))
    }

    fn scan(&self, start: &[u8], end: &[u8]) -> Scan<'_> {
        match self.table.range(start..end) {
            Ok(range) => Box::new(range.map(|found| {
                let (key, value) = found.map_err(|cause| classify("read", &self.path, cause))?;
                Ok((Bytes::copy_from_slice(key.value()), Bytes::copy_from_slice(value.value())))
            })),
            Err(cause) => Box::new(iter::once(Err(classify("read", &self.path, cause)))),
        }
    }
}

/// Returns the bytes of the records that it has deleted.
fn commit(database: &redb::Database, meta: Meta, changes: &Changes) -> Result<usize, redb::Error> {
    let mut transaction = database.begin_write()?;
    // With one phase, redb takes damage to the last commit for a torn write and drops it.
    transaction.set_two_phase_commit(true);
    let mut records = transaction.open_table(RECORDS)?;
    let freed = apply(&mut records, changes)?;
    let first = records.range(MARKS..)?.next().transpose()?;
    let has_mark = first.is_some_and(|(key, _)| key.value().starts_with(MARKS));
    drop(records);
    write_meta(&transaction, meta, if has_mark { STAGED_FORMAT_VERSION } else { FORMAT_VERSION })?;
    transaction.commit()?;
    Ok(freed)
}

fn apply(records: &mut Table<&[u8], &[u8]>, changes: &Changes) -> Result<usize, redb::Error> {
    let (mut changes, mut freed) = (changes.iter().peekable(), 0);
    while let Some((key, change)) = changes.next() {
        let Some(value) = change else {
            freed += records.remove(&**key)?.map_or(0, |old| key.len() + old.value().len());
            continue;
        };
        if records.insert(&**key, &**value)?.is_some() {
            continue;
        }
        // New records tend to be neighbours, and a cursor adds those in a third of the time.
        let mut gap = records.lower_bound_mut(Bound::Excluded(&**key))?;
        while let Some((key, Some(value))) = changes.peek() {
            match gap.insert_before(&***key, &**value) {
                Ok(()) => changes.next(),
                Err(CursorError::UnorderedKey) => break,
                Err(cause) => return Err(cause.into()),
            };
        }
        gap.close()?;
    }
    Ok(freed)
}

fn write_meta(transaction: &WriteTransaction, meta: Meta, version: u64) -> Result<(), redb::Error> {
    let mut table = transaction.open_table(META)?;
    table.insert("format_version", version)?;
    table.insert("store_id", meta.store_id)?;
    table.insert("journal_sectors", meta.journal_sectors)?;
    table.insert("sequence", meta.sequence)?;
    table.insert("written_through", meta.written_through)?;
    Ok(())
}

fn read_meta(database: &redb::Database, path: &Path) -> Result<Meta> {
    let read = |name: &str| -> Result<Option<u64>, redb::Error> {
        Ok(database.begin_read()?.open_table(META)?.get(name)?.map(|found| found.value()))
    };
    let field = |name: &str| {
        let value = read(name).map_err(|cause| classify("read", path, cause))?;
        value.ok_or_else(|| damaged(path, format!("it has no {name}")))
    };
    let version = field("format_version")?;
    ensure!(
        (FORMAT_VERSION..=STAGED_FORMAT_VERSION).contains(&version),
        Storage,
        "{} has format version {version}, and this seedbank reads up to {STAGED_FORMAT_VERSION}; \
         upgrade seedbank",
        path.display()
    );
    Ok(Meta {
        store_id: field("store_id")?,
        journal_sectors: field("journal_sectors")?,
        sequence: field("sequence")?,
        written_through: read("written_through")
            .map_err(|cause| classify("read", path, cause))?
            .unwrap_or(0),
    })
}

/// Tells a file that cannot be reached from one whose contents are wrong.
fn classify(action: &str, path: &Path, cause: impl Into<redb::Error>) -> Error {
    match cause.into() {
        redb::Error::Io(cause) if cause.raw_os_error().is_some() => failed(action, path, cause),
        // The flusher's write has failed, and redb now refuses everything.
        redb::Error::PreviousIo => failed(action, path, "an earlier write to it has failed"),
        cause => damaged(path, cause),
    }
}
