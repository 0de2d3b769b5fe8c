//! The store in a local directory: a journal for speed, in front of redb for size.

use std::collections::BTreeMap;
use std::future::ready;
use std::mem;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;

use super::database::Database;
use super::directory::{self, Directory, Files};
use super::flusher::Flusher;
use super::journal::Journal;
use super::reserve::Reserve;
use super::{Store, View, staging};
use crate::bank::machine::{Changes, Overlay, Records, Scan, lay_over};
use crate::base::blocking;
use crate::base::error::Result;

/// 4 MiB.
const JOURNAL_SECTORS: u64 = 8192;
/// Bounds the time that a flush holds up replies, should the flusher fall behind.
const RECENT_RECORDS: usize = 1 << 15;
/// The flusher has no use of the disk's reserve, so it rests while there is less room than this.
const ROOM_TO_WRITE_AHEAD: u64 = 32 << 20;
const CACHE_BYTES: usize = 64 << 20;
/// A reader mostly goes through once, and fresh memory would cost it more than a cache saves.
const GLANCE_CACHE_BYTES: usize = 2 << 20;
/// Less than this is not worth giving back, unless the disk is full.
const SHRINK_AFTER_BYTES: usize = 8 << 20;
const SHRINK_WHEN_FULL_AFTER_BYTES: usize = 256 << 10;
/// Shrinking holds up every run, for a time that grows with the weight of the records that remain.
const SHRINK_UP_TO_WEIGHT: usize = 32 << 20;

pub struct EmbeddedStore {
    /// Declared before the flusher, whose database must be dropped last to close cleanly.
    contents: Contents,
    flusher: Flusher,
    journal: Journal,
    id: u64,
    last_sequence: u64,
    /// This many recent records go to the flusher. With 4,096, a flush takes a few milliseconds.
    batch_length: usize,
    reserve: Reserve,
    /// Declared last, so that the lock outlasts the files.
    _directory: Option<Directory>,
}

#[derive(Clone)]
struct Contents {
    reader: Arc<dyn Records + Send + Sync>,
    /// What the flusher is writing, which is older than `recent`.
    writing: Arc<Changes>,
    /// What the journal holds and the database lacks. A commit copies it if a view has it too.
    recent: Arc<Changes>,
}

impl EmbeddedStore {
    /// Opens or creates the store. It has exactly the acknowledged state, or this fails.
    pub fn open(path: &Path, reserve_bytes: u64) -> Result<Self> {
        Self::open_sized(path, JOURNAL_SECTORS, CACHE_BYTES, reserve_bytes)
    }

    /// Opens the store as `open` would, but writes nothing to it, now or later.
    pub fn open_read_only(path: &Path) -> Result<Self> {
        let directory = Directory::lock(path)?;
        Ok(Self { _directory: Some(directory), ..Self::glance(path)? })
    }

    /// As `open_read_only`, beside a server that may be using the directory. What is read is as of
    /// one commit. If the server overwrites a part before it is read, that looks like damage.
    pub fn glance(path: &Path) -> Result<Self> {
        Self::recover(directory::read_only_files(path)?, GLANCE_CACHE_BYTES)
    }

    /// The journal's size matters only for a new store.
    pub(super) fn open_sized(
        path: &Path,
        journal_sectors: u64,
        cache_bytes: usize,
        reserve_bytes: u64,
    ) -> Result<Self> {
        let directory = Directory::open(path, journal_sectors)?;
        let mut reserve = Reserve::open(path, reserve_bytes);
        let store = Self::recover(directory.files()?, cache_bytes)?;
        reserve.refill();
        Ok(Self { reserve, _directory: Some(directory), ..store })
    }

    pub(super) fn recover(files: Files, cache_bytes: usize) -> Result<Self> {
        let database = Database::open(files.database, cache_bytes)?;
        let (journal, commits) = Journal::open(files.journal, database.meta())?;
        let mut store = Self {
            contents: Contents {
                reader: Arc::new(database.reader()?),
                writing: Arc::default(),
                recent: Arc::default(),
            },
            id: database.meta().store_id,
            last_sequence: database.meta().sequence + commits.len() as u64,
            batch_length: database.meta().journal_sectors as usize / 2,
            flusher: Flusher::new(database),
            journal,
            reserve: Reserve::default(),
            _directory: None,
        };
        if commits.is_empty() {
            // The store is new, or a crash came between a flush and its lap.
            store.start_lap()?;
        } else {
            // This flush takes the number of any torn commit, whose remains become harmless.
            store.flush_with(commits.into_iter().flatten().collect())?;
        }
        for step in staging::unfinished(&store.contents)? {
            store.write(step.changes(&store.contents)?)?;
        }
        Ok(store)
    }

    /// It was drawn when the directory was created.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// [`Store::commit`], which for this store blocks. A sync is brief, and on two cores, handing
    /// it to another thread costs 64 streams a tenth of their rate.
    pub fn write(&mut self, changes: Changes) -> Result<()> {
        if changes.is_empty() {
            return Ok(());
        }
        let has_room = self.contents.recent.len() + changes.len() <= RECENT_RECORDS;
        // The format version, which tells of a staged change, is in the database alone.
        let suits_journal = has_room && !staging::has_step(&changes);
        if !(suits_journal && self.journal.append(self.last_sequence + 1, &changes)?) {
            return blocking::in_place(|| self.flush_with(changes));
        }
        self.last_sequence += 1;
        Arc::make_mut(&mut self.contents.recent).extend(changes);
        if self.flusher.is_busy() { Ok(()) } else { self.write_ahead() }
    }

    fn write_ahead(&mut self) -> Result<()> {
        self.finish_writing()?;
        let Contents { writing, recent, .. } = &mut self.contents;
        if recent.len() >= self.batch_length
            && self.reserve.room() >= ROOM_TO_WRITE_AHEAD
            && self.flusher.start(self.last_sequence, recent.clone())
        {
            *writing = mem::take(recent);
        }
        Ok(())
    }

    fn finish_writing(&mut self) -> Result<()> {
        if let Some(reader) = self.flusher.finish()? {
            (self.contents.reader, self.contents.writing) = (Arc::new(reader), Arc::default());
            self.reserve.refill();
        }
        Ok(())
    }

    pub fn empty_journal(&mut self) -> Result<()> {
        self.flush_with(Changes::new())
    }

    fn flush_with(&mut self, mut changes: Changes) -> Result<()> {
        self.finish_writing()?;
        let mut all = Arc::unwrap_or_clone(mem::take(&mut self.contents.recent));
        all.append(&mut changes);
        self.last_sequence += 1;
        self.reserve.lend(|| self.flusher.database().advance(self.last_sequence, &all))?;
        self.contents.reader = Arc::new(self.flusher.database().reader()?);
        self.start_lap()
    }

    fn give_back_space(&mut self) -> Result<()> {
        if self.flusher.is_busy() {
            return Ok(());
        }
        self.finish_writing()?;
        let is_full = self.room() == 0;
        if is_full && self.contents.recent.values().any(Option::is_none) {
            self.empty_journal()?;
        }
        let worthwhile = if is_full { SHRINK_WHEN_FULL_AFTER_BYTES } else { SHRINK_AFTER_BYTES };
        let freed_bytes = self.flusher.database().freed_bytes;
        if freed_bytes < worthwhile || staging::is_under_way(&self.contents) {
            return Ok(());
        }
        blocking::in_place(|| {
            if is_full || self.is_light()? {
                return self.shrink();
            }
            self.flusher.database().freed_bytes = 0;
            Ok(())
        })
    }

    fn is_light(&self) -> Result<bool> {
        let mut weight = 0;
        for record in self.contents.scan(&[], &[u8::MAX]) {
            weight += record.map(|(key, value)| staging::weight(&key, &value))?;
            if weight > SHRINK_UP_TO_WEIGHT {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub(super) fn shrink(&mut self) -> Result<()> {
        self.finish_writing()?;
        // The store's own reader would prevent it too.
        self.contents.reader = Arc::new(BTreeMap::new());
        self.reserve.lend(|| self.flusher.database().shrink())?;
        self.contents.reader = Arc::new(self.flusher.database().reader()?);
        Ok(())
    }

    fn start_lap(&mut self) -> Result<()> {
        self.last_sequence += 1;
        self.journal.start_lap(self.last_sequence)
    }
}

impl Records for Contents {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        match self.recent.get(key).or_else(|| self.writing.get(key)) {
            Some(changed) => Ok(changed.clone()),
            None => self.reader.get(key),
        }
    }

    fn scan(&self, start: &[u8], end: &[u8]) -> Scan<'_> {
        let older = Overlay { changes: &self.writing, base: &*self.reader }.scan(start, end);
        lay_over(&self.recent, older, start, end)
    }
}

impl Store for EmbeddedStore {
    const IS_SHARED: bool = true;

    fn records(&self) -> &dyn Records {
        &self.contents
    }

    fn view(&self) -> View {
        Box::new(self.contents.clone())
    }

    fn commit(&mut self, changes: Changes) -> impl Future<Output = Result<()>> + Send {
        ready(self.write(changes))
    }

    fn room(&self) -> u64 {
        self.reserve.room()
    }

    fn tidy(&mut self) -> Result<()> {
        self.reserve.refill();
        self.give_back_space()
    }

    fn close(&mut self) -> impl Future<Output = Result<()>> + Send {
        ready(self.empty_journal())
    }
}
