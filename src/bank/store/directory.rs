//! The data directory: its lock, its file names, and creating it in one step.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::io::Errno;

use super::database::Database;
use super::direct_file::DirectFile;
use super::journal::Journal;
use super::medium::{CopyOnWrite, Medium, StoreFile};
use super::meta::Meta;
use super::{damaged, failed};
use crate::base::error::{Result, bail, ensure};
use crate::files::parent_directory;

pub const DATABASE: &str = "state.redb";
pub const JOURNAL: &str = "journal";

/// A data directory that no other process of this host is using.
pub struct Directory {
    path: PathBuf,
    /// Holds the lock, which the kernel drops with the process.
    handle: File,
}

pub struct Files {
    pub database: StoreFile,
    pub journal: StoreFile,
}

/// The bytes that a store's files take.
pub fn size(directory: &Path) -> u64 {
    let files = [DATABASE, JOURNAL].map(|name| fs::metadata(directory.join(name)));
    files.into_iter().flatten().map(|metadata| metadata.len()).sum()
}

/// When a store's files last changed. It has none if there is no store.
pub fn modified(directory: &Path) -> Vec<SystemTime> {
    let files = [DATABASE, JOURNAL].map(|name| fs::metadata(directory.join(name))?.modified());
    files.into_iter().flatten().collect()
}

/// Which files a store's names lead to. No new file can pass for one that is still open.
pub fn identity(directory: &Path) -> io::Result<[(u64, u64); 2]> {
    let of = |name| fs::metadata(directory.join(name)).map(|it| (it.dev(), it.ino()));
    Ok([of(DATABASE)?, of(JOURNAL)?])
}

/// The files, opened for reading alone.
pub fn read_only_files(directory: &Path) -> Result<Files> {
    let [database, journal] = [DATABASE, JOURNAL].map(|name| directory.join(name));
    let has_store = exists(&database)? || exists(&journal)?;
    ensure!(has_store, NotFound, "{} is not a data directory", directory.display());
    let copy = |path: &Path| CopyOnWrite::new(File::open(path)?);
    Ok(Files { database: open(database, copy)?, journal: open(journal, copy)? })
}

impl Directory {
    /// Locks the directory, and gives it an empty store if it has never had one.
    pub fn open(path: &Path, journal_sectors: u64) -> Result<Self> {
        fs::create_dir_all(path)
            .map_err(|cause| failed("create the data directory", path, cause))?;
        let directory = Self::lock(path)?;
        if !exists(&directory.database())? {
            directory.create_store(journal_sectors)?;
        }
        Ok(directory)
    }

    pub fn lock(path: &Path) -> Result<Self> {
        ensure!(path.is_dir(), NotFound, "there is no directory {}", path.display());
        let handle = File::open(path).map_err(|cause| failed("open", path, cause))?;
        match handle.try_lock() {
            Err(TryLockError::WouldBlock) => {
                bail!(Storage, "the data directory {} is in use by another server", path.display())
            }
            Err(TryLockError::Error(cause)) if !has_no_locks(&cause) => {
                Err(failed("lock", path, cause))
            }
            // A server has been refused by now, unless it was told to do without locks.
            _ => Ok(Self { path: path.to_owned(), handle }),
        }
    }

    pub fn files(&self) -> Result<Files> {
        Ok(Files {
            database: open(self.database(), |path| {
                File::options().read(true).write(true).open(path)
            })?,
            journal: open(self.journal(), DirectFile::open)?,
        })
    }

    fn database(&self) -> PathBuf {
        self.path.join(DATABASE)
    }

    fn journal(&self) -> PathBuf {
        self.path.join(JOURNAL)
    }

    /// The draft appears first and is renamed last. So a journal beside a draft is an interrupted
    /// creation, and a journal by itself means that the database has been lost.
    fn create_store(&self, journal_sectors: u64) -> Result<()> {
        let draft = self.path.join("state.redb.new");
        if exists(&self.journal())? && !exists(&draft)? {
            return Err(damaged(&self.database(), "it is missing"));
        }
        let store_id = getrandom::u64().map_err(|cause| failed("pick an id for", &draft, cause))?;
        let meta = Meta { store_id, journal_sectors, sequence: 0, written_through: 0 };
        Database::create(&draft, meta)?;
        self.sync()?;
        Journal::create(&self.journal(), meta)?;
        self.sync()?;
        fs::rename(&draft, self.database()).map_err(|cause| failed("rename", &draft, cause))?;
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

/// What `flock` says on NFS without a lock daemon, and on Lustre and others without lock support.
fn has_no_locks(cause: &io::Error) -> bool {
    matches!(Errno::from_io_error(cause), Some(Errno::NOLCK | Errno::NOSYS | Errno::OPNOTSUPP))
}

fn open<M: Medium>(path: PathBuf, open: impl Fn(&Path) -> io::Result<M>) -> Result<StoreFile> {
    match open(&path) {
        Ok(medium) => Ok(StoreFile { path, medium: Box::new(medium) }),
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => {
            Err(damaged(&path, "it is missing"))
        }
        Err(cause) => Err(failed("open", &path, cause)),
    }
}

fn exists(path: &Path) -> Result<bool> {
    path.try_exists().map_err(|cause| failed("look for", path, cause))
}
