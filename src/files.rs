//! Users' files, which are either written whole or left as they were.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::error::{Error, Result};
use crate::snapshot::Snapshot;

impl Snapshot {
    /// Reads a snapshot file.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Self::from_json(&read(path)?).map_err(|cause| cause.within(path.display()))
    }

    /// Writes a snapshot file. After a crash, `path` holds either all of it or what it held before.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        write(path.as_ref(), &self.to_json())
    }
}

pub fn read(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).map_err(|cause| Error::io("read", path, &cause))
}

pub fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    // Follow a link, so that the rename replaces its target and not the link.
    let target = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
    let written = match fs::metadata(path) {
        // Renaming over a device or a pipe, such as /dev/stdout, would destroy it.
        Ok(existing) if !existing.is_file() => fs::write(path, bytes),
        Ok(existing) => replace(&target, bytes, existing.permissions()),
        Err(_) => replace(&target, bytes, Permissions::from_mode(0o666)),
    };
    written.map_err(|cause| Error::io("write", path, &cause))
}

/// `permissions` are narrowed by the umask, as for any new file.
fn replace(path: &Path, bytes: &[u8], permissions: Permissions) -> io::Result<()> {
    let directory = parent_directory(path);
    let opened_directory = File::open(directory)?;
    let mut temporary = tempfile::Builder::new()
        .prefix(".seedbank-")
        .permissions(permissions)
        .tempfile_in(directory)?;
    temporary.write_all(bytes)?;
    temporary.as_file().sync_all()?;
    temporary.persist(path)?;
    opened_directory.sync_all()
}

pub fn parent_directory(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
