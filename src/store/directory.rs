//! The data directory: its lock, its file names, and creating it in one step.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use super::checkpoint::{Checkpoint, Meta};
use super::journal::Journal;
use super::{damaged, failed};
use crate::error::{Result, error};
use crate::files::parent_directory;

/// A data directory that holds a store, and that no other process is using.
pub struct Directory {
    path: PathBuf,
    /// Holds the lock, which the kernel drops with the process.
    handle: File,
}

impl Directory {
    /// Locks the directory, and gives it an empty store if it has never had one.
    pub fn open(path: &Path, journal_sectors: u64) -> Result<Self> {
        fs::create_dir_all(path)
            .map_err(|cause| failed("create the data directory", path, cause))?;
        let handle = File::open(path).map_err(|cause| failed("open", path, cause))?;
        handle.try_lock().map_err(|cause| match cause {
            TryLockError::WouldBlock => {
                error!(Storage, "the data directory {} is in use by another server", path.display())
            }
            TryLockError::Error(cause) => failed("lock", path, cause),
        })?;
        let directory = Self { path: path.to_owned(), handle };
        if !exists(&directory.checkpoint())? {
            directory.create_store(journal_sectors)?;
        }
        Ok(directory)
    }

    pub fn checkpoint(&self) -> PathBuf {
        self.path.join("state.redb")
    }

    pub fn journal(&self) -> PathBuf {
        self.path.join("journal")
    }

    /// The draft appears first and is renamed last. So a journal beside a draft is an interrupted
    /// creation, and a journal by itself means that the database has been lost.
    fn create_store(&self, journal_sectors: u64) -> Result<()> {
        let draft = self.path.join("state.redb.new");
        if exists(&self.journal())? && !exists(&draft)? {
            return Err(damaged(&self.checkpoint(), "it is missing"));
        }
        let store_id = getrandom::u64().map_err(|cause| failed("pick an id for", &draft, cause))?;
        let meta = Meta { store_id, journal_sectors, sequence: 0 };
        Checkpoint::create(&draft, meta)?;
        self.sync()?;
        Journal::create(&self.journal(), meta)?;
        self.sync()?;
        fs::rename(&draft, self.checkpoint()).map_err(|cause| failed("rename", &draft, cause))?;
        self.sync()?;
        let parent = parent_directory(&self.path);
        File::open(parent)
            .and_then(|it| it.sync_all())
            .map_err(|cause| failed("sync", parent, cause))
    }

    fn sync(&self) -> Result<()> {
        self.handle.sync_all().map_err(|cause| failed("sync", &self.path, cause))
    }
}

fn exists(path: &Path) -> Result<bool> {
    path.try_exists().map_err(|cause| failed("look for", path, cause))
}
