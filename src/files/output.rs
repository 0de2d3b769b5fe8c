//! A file that takes its name only once it is complete.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use super::parent_directory;
use crate::base::error::{Error, Result};

pub const TEMPORARY_PREFIX: &str = ".seedbank-";

/// Dropping it without a [`commit`](Self::commit) leaves whatever had the name as it was.
pub struct Output {
    path: PathBuf,
    kind: Kind,
}

enum Kind {
    Replacement {
        temporary: NamedTempFile,
        target: PathBuf,
        directory: File,
    },
    /// A device or a pipe, which a rename would destroy.
    Stream(File),
}

impl Output {
    pub fn create(path: &Path) -> Result<Self> {
        Self::with_mask(path, 0o7777)
    }

    /// For a file that holds seeds, which only its owner may read.
    pub fn create_private(path: &Path) -> Result<Self> {
        Self::with_mask(path, 0o600)
    }

    fn with_mask(path: &Path, mask: u32) -> Result<Self> {
        let replacement = |mode: u32| replacement(path, Permissions::from_mode(mode & mask));
        let kind = match fs::metadata(path) {
            Ok(existing) if !existing.is_file() => File::create(path).map(Kind::Stream),
            Ok(existing) => replacement(existing.permissions().mode()),
            // Found only now, this would otherwise wait for the rename.
            Err(_) if path.as_os_str().is_empty() || path.to_string_lossy().ends_with('/') => {
                Err(io::ErrorKind::InvalidFilename.into())
            }
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err(cause),
            Err(_) => replacement(0o666),
        };
        let kind = kind.map_err(|cause| Error::io("write", path, &cause))?;
        Ok(Self { path: path.to_owned(), kind })
    }

    pub fn stdout() -> Result<Self> {
        let path = PathBuf::from("stdout");
        let duplicate = io::stdout().as_fd().try_clone_to_owned();
        let file = duplicate.map_err(|cause| Error::io("write", &path, &cause))?.into();
        Ok(Self { path, kind: Kind::Stream(file) })
    }

    pub fn file(&self) -> &File {
        match &self.kind {
            Kind::Replacement { temporary, .. } => temporary.as_file(),
            Kind::Stream(file) => file,
        }
    }

    pub fn is_seekable(&self) -> bool {
        matches!(self.kind, Kind::Replacement { .. })
    }

    pub fn failed(&self) -> impl Fn(io::Error) -> Error {
        |cause| Error::io("write", &self.path, &cause)
    }

    pub fn commit_with(self, bytes: &[u8]) -> Result<()> {
        self.file().write_all(bytes).map_err(self.failed())?;
        self.commit()
    }

    pub fn commit(self) -> Result<()> {
        let Kind::Replacement { temporary, target, directory } = self.kind else { return Ok(()) };
        (temporary.as_file().sync_all())
            .and_then(|()| Ok(temporary.persist(target)?))
            .and_then(|_| directory.sync_all())
            .map_err(|cause| Error::io("write", &self.path, &cause))
    }
}

/// `permissions` are narrowed by the umask, as for any new file.
fn replacement(path: &Path, permissions: Permissions) -> io::Result<Kind> {
    // Follow a link, so that the rename replaces its target and not the link.
    let target = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
    let directory = File::open(parent_directory(&target))?;
    let temporary = tempfile::Builder::new()
        .prefix(TEMPORARY_PREFIX)
        .permissions(permissions)
        .tempfile_in(parent_directory(&target))?;
    Ok(Kind::Replacement { temporary, target, directory })
}
