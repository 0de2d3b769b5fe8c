//! The store in a local directory: a journal for speed, in front of redb for size.

use std::mem;
use std::path::Path;

use bytes::Bytes;

use super::Store;
use super::checkpoint::Checkpoint;
use super::directory::Directory;
use super::journal::Journal;
use crate::error::Result;
use crate::run::{Changes, Overlay, Records, Scan};

/// 1 MiB. Also bounds `recent`, and so the time that a checkpoint holds up replies.
const JOURNAL_SECTORS: u64 = 2048;
const CACHE_BYTES: usize = 64 << 20;

pub struct EmbeddedStore {
    checkpoint: Checkpoint,
    journal: Journal,
    /// What the journal holds and the checkpoint lacks.
    recent: Changes,
    last_sequence: u64,
    /// Declared last, so that the lock outlasts the files.
    _directory: Directory,
}

impl EmbeddedStore {
    /// Opens or creates the store. It has exactly the acknowledged state, or this fails.
    pub fn open(path: &Path) -> Result<Self> {
        Self::open_sized(path, JOURNAL_SECTORS, CACHE_BYTES)
    }

    /// The journal's size matters only for a new store.
    pub(super) fn open_sized(
        path: &Path,
        journal_sectors: u64,
        cache_bytes: usize,
    ) -> Result<Self> {
        let directory = Directory::open(path, journal_sectors)?;
        let checkpoint = Checkpoint::open(&directory.checkpoint(), cache_bytes)?;
        let (journal, commits) = Journal::open(&directory.journal(), checkpoint.meta())?;
        let mut store = Self {
            last_sequence: checkpoint.meta().sequence + commits.len() as u64,
            checkpoint,
            journal,
            recent: Changes::new(),
            _directory: directory,
        };
        if commits.is_empty() {
            // The store is new, or a crash came between a checkpoint and its lap.
            store.start_lap()?;
        } else {
            // This checkpoint takes the number of any torn commit, whose remains become harmless.
            store.commit_by_checkpoint(commits.into_iter().flatten().collect())?;
        }
        Ok(store)
    }

    fn commit_by_checkpoint(&mut self, mut changes: Changes) -> Result<()> {
        let mut all = mem::take(&mut self.recent);
        all.append(&mut changes);
        self.last_sequence += 1;
        self.checkpoint.advance(self.last_sequence, &all)?;
        self.start_lap()
    }

    fn start_lap(&mut self) -> Result<()> {
        self.last_sequence += 1;
        self.journal.start_lap(self.last_sequence)
    }

    fn overlay(&self) -> Overlay<'_> {
        Overlay { changes: &self.recent, base: &self.checkpoint }
    }
}

impl Records for EmbeddedStore {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        self.overlay().get(key)
    }

    fn scan(&self, start: &[u8], end: &[u8]) -> Scan<'_> {
        self.overlay().scan(start, end)
    }
}

impl Store for EmbeddedStore {
    fn commit(&mut self, changes: Changes) -> Result<()> {
        if !self.journal.append(self.last_sequence + 1, &changes)? {
            return self.commit_by_checkpoint(changes);
        }
        self.last_sequence += 1;
        self.recent.extend(changes);
        Ok(())
    }

    fn close(&mut self) -> Result<()> {
        self.commit_by_checkpoint(Changes::new())
    }
}
