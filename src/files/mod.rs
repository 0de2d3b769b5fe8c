//! Finding and reading users' files, and writing them either whole or not at all.

mod arrays;
#[cfg(feature = "server")]
pub mod backup;
pub mod inspect;
mod output;
mod states;

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

pub use arrays::ArrayFile;
pub use output::{Output, TEMPORARY_PREFIX};
pub use states::find_states;

use crate::base::error::{Error, Result, error};
use crate::base::limits::{SETTINGS_FILE_BYTES, SNAPSHOT_FILE_BYTES};
use crate::base::text;
use crate::model::snapshot::Snapshot;

impl Snapshot {
    /// Reads a snapshot file.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Self::from_json(&read_snapshot(path)?).map_err(|cause| cause.within(path.display()))
    }

    /// Writes a snapshot file, which only its owner may read. After a crash, `path` holds either all
    /// of it or what it held before.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        Output::create_private(path.as_ref())?.commit_with(&self.to_json())
    }
}

pub fn read_snapshot(path: &Path) -> Result<Vec<u8>> {
    let (name, limit) = (path.display(), SNAPSHOT_FILE_BYTES);
    read_up_to(path, limit).map_err(|cause| Error::io("read", path, &cause))?.ok_or_else(|| {
        error!(InvalidSnapshot, "{name} is over the limit of {limit} bytes for a snapshot file")
    })
}

/// For a file that a setting names, so that any failure is that setting's fault. Messages call it
/// `name`. That must not be the path of a secret, which may have been given in place of its file.
pub fn read_text(path: &Path, name: impl Display) -> Result<String> {
    let limit = SETTINGS_FILE_BYTES;
    let bytes = read_up_to(path, limit)
        .map_err(|cause| error!(InvalidArgument, "cannot read {name}: {cause}"))?
        .ok_or_else(|| error!(InvalidArgument, "{name} is over the limit of {limit} bytes"))?;
    text::decode(&bytes)
        .map(Into::into)
        .ok_or_else(|| error!(InvalidArgument, "{name} is not text"))
}

/// None if there is more. A file's length tells that at once, and a pipe is read up to the limit.
fn read_up_to(path: &Path, limit: usize) -> io::Result<Option<Vec<u8>>> {
    let mut file = File::open(path)?;
    let length = file.metadata()?.len();
    if length > limit as u64 {
        return Ok(None);
    }
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(length as usize)?;
    (&file).take(limit as u64).read_to_end(&mut bytes)?;
    let has_more = bytes.len() == limit && file.read(&mut [0])? > 0;
    Ok((!has_more).then_some(bytes))
}

pub fn parent_directory(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
