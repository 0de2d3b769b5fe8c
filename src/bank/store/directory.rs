//! The data directory: its lock, its file names, and creating it in one step.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::database::Database;
use super::direct_file::DirectFile;
use super::journal::Journal;
use super::medium::{CopyOnWrite, Medium, StoreFile};
use super::meta::Meta;
use super::{damaged, failed};
use crate::base::error::{Error, Result, ensure, error};
use crate::files::parent_directory;

pub const DATABASE: &str = "state.redb";
pub const JOURNAL: &str = "journal";
const LOCK: &str = "lock";

/// A data directory that no other process is using.
pub struct Directory {
    path: PathBuf,
    /// Holds the lock, which the kernel drops with the process.
    handle: File,
    /// Over NFS, only the lock of a file that is open for writing reaches other hosts.
    _lock_file: Option<File>,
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
        create(path).map_err(|cause| failed("create the data directory", path, cause))?;
        let directory = Self::lock(path)?;
        let directory = Self { _lock_file: lock_file_in(path)?, ..directory };
        if !exists(&directory.database())? {
            directory.create_store(journal_sectors)?;
        }
        Ok(directory)
    }

    pub fn lock(path: &Path) -> Result<Self> {
        ensure!(path.is_dir(), NotFound, "there is no directory {}", path.display());
        let handle = File::open(path).map_err(|cause| failed("open", path, cause))?;
        handle.try_lock().map_err(|cause| match cause {
            TryLockError::WouldBlock => in_use(path),
            TryLockError::Error(cause) => failed("lock", path, cause),
        })?;
        Ok(Self { path: path.to_owned(), handle, _lock_file: None })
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
        let meta = Meta { store_id, journal_sectors, sequence: 0 };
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

/// Its files hold every seed, so a new one is closed to other users. Its parents are not.
fn create(path: &Path) -> io::Result<()> {
    fs::create_dir_all(parent_directory(path))?;
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// A server that can only lock the directory is still safe on its own host.
fn lock_file_in(directory: &Path) -> Result<Option<File>> {
    let opened = File::options().append(true).create(true).open(directory.join(LOCK));
    match opened.map_err(TryLockError::Error).and_then(|it| it.try_lock().map(|()| it)) {
        Ok(file) => Ok(Some(file)),
        Err(TryLockError::WouldBlock) => Err(in_use(directory)),
        Err(TryLockError::Error(cause)) => {
            tracing::warn!(%cause, "cannot lock the data directory against servers on other hosts");
            Ok(None)
        }
    }
}

fn in_use(directory: &Path) -> Error {
    error!(Storage, "the data directory {} is in use by another server", directory.display())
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
