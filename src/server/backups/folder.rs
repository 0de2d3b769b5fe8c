//! One store's scheduled backups, in a folder that may hold other files too.
//!
//! Each name has the store's id. So the empty store that takes the place of a lost one never deletes
//! the backups that are needed to bring that back.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use jiff::Timestamp;

use crate::base::error::{Error, Result};
use crate::files::TEMPORARY_PREFIX;

const TIME_FORMAT: &str = "%Y%m%dT%H%M%SZ";
/// A temporary file that has not grown for this long was left by a server that was killed.
const ABANDONED_AFTER: Duration = Duration::from_hours(1);

pub struct Folder<'a> {
    path: &'a Path,
    suffix: String,
}

impl<'a> Folder<'a> {
    /// Fails unless backups can be written there. They hold every seed, so a new folder is private.
    pub fn prepare(path: &Path) -> Result<()> {
        let created = DirBuilder::new().recursive(true).mode(0o700).create(path);
        let tried = created.and_then(|()| tempfile::tempfile_in(path).map(drop));
        tried.map_err(|cause| Error::io("write backups to", path, &cause))
    }

    pub fn new(path: &'a Path, store_id: u64) -> Self {
        Self { path, suffix: format!("-{:08x}.backup", store_id >> 32) }
    }

    pub fn file_for(&self, time: SystemTime) -> PathBuf {
        let time = Timestamp::try_from(time).unwrap_or_default();
        self.path.join(format!("{}{}", time.strftime(TIME_FORMAT), self.suffix))
    }

    pub fn last_time(&self) -> Result<Option<SystemTime>> {
        Ok(self.backups()?.pop().map(|(time, _)| time))
    }

    /// Keeps `newest`, whatever the clock said of the others, and `keep` in all.
    pub fn rotate(&self, newest: &Path, keep: usize) -> Result<()> {
        let others = self.backups()?.into_iter().map(|(_, it)| it).filter(|it| it != newest);
        let abandoned = self.entries()?.into_iter().filter(|it| is_abandoned(it));
        for file in others.rev().skip(keep - 1).chain(abandoned) {
            match fs::remove_file(&file) {
                // Another server of the cluster may share the folder.
                Err(cause) if cause.kind() == io::ErrorKind::NotFound => {}
                outcome => outcome.map_err(|cause| Error::io("delete", &file, &cause))?,
            }
        }
        Ok(())
    }

    /// Oldest first.
    fn backups(&self) -> Result<Vec<(SystemTime, PathBuf)>> {
        let dated = |file: PathBuf| {
            let time = file.file_name()?.to_str()?.strip_suffix(&self.suffix)?;
            Some((time.parse::<Timestamp>().and_then(SystemTime::try_from).ok()?, file))
        };
        let mut all: Vec<_> = self.entries()?.into_iter().filter_map(dated).collect();
        all.sort();
        Ok(all)
    }

    fn entries(&self) -> Result<Vec<PathBuf>> {
        let entries = fs::read_dir(self.path).and_then(|it| it.map(|it| Ok(it?.path())).collect());
        entries.map_err(|cause| Error::io("read", self.path, &cause))
    }
}

fn is_abandoned(file: &Path) -> bool {
    let idle = || fs::metadata(file).and_then(|it| it.modified()).ok()?.elapsed().ok();
    file.file_name().is_some_and(|it| it.to_string_lossy().starts_with(TEMPORARY_PREFIX))
        && idle().is_some_and(|it| it > ABANDONED_AFTER)
}
