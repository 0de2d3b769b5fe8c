//! Writing the journal's commits to the database ahead of a flush, while replies go on.
//!
//! The database's `sequence` stays that of the last flush, so a start-up replays those commits again.
//! That does no harm, since a commit gives whole values.

use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{Builder, JoinHandle};

use super::database::{Database, Reader};
use crate::bank::machine::Changes;
use crate::base::error::{Result, error};

pub struct Flusher {
    database: Arc<Mutex<Database>>,
    writing: Option<JoinHandle<Result<Reader>>>,
}

impl Flusher {
    pub fn new(database: Database) -> Self {
        Self { database: Arc::new(Mutex::new(database)), writing: None }
    }

    /// Starts to write the `changes` of the commits up to `sequence`, unless no thread can be had.
    /// The last write must have been finished.
    pub fn start(&mut self, sequence: u64, changes: Arc<Changes>) -> bool {
        let database = self.database.clone();
        let write = move || {
            let mut database = database.lock().expect("no holder panics");
            database.write_ahead(sequence, &changes).and_then(|()| database.reader())
        };
        self.writing = Builder::new().name("seedbank-flush".into()).spawn(write).ok();
        // A seeded test needs the disk to see its operations in one order.
        while cfg!(test) && self.is_busy() {
            std::thread::yield_now();
        }
        self.writing.is_some()
    }

    pub fn is_busy(&self) -> bool {
        self.writing.as_ref().is_some_and(|it| !it.is_finished())
    }

    /// Waits for the write that was started, if any, and returns a reader that sees it.
    pub fn finish(&mut self) -> Result<Option<Reader>> {
        let joined = self.writing.take().map(JoinHandle::join).transpose();
        joined.map_err(|_| error!(Storage, "a write to the database has panicked"))?.transpose()
    }

    /// The last write must have been finished.
    pub fn database(&self) -> MutexGuard<'_, Database> {
        self.database.lock().expect("no holder panics")
    }
}

impl Drop for Flusher {
    fn drop(&mut self) {
        _ = self.finish();
    }
}
