//! Making the data directory, and keeping servers on other hosts out of it. The store itself keeps
//! out the processes of this host.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use crate::base::error::{Result, bail, error};
use crate::files::parent_directory;

/// Over NFS, only the lock of a file that is open for writing reaches other hosts.
const LOCK: &str = "lock";

/// Returns the file that holds the lock, which the kernel drops with the process.
pub fn claim(directory: &Path, may_go_unlocked: bool) -> Result<Option<File>> {
    let name = directory.display();
    create(directory)
        .map_err(|cause| error!(Storage, "cannot create the data directory {name}: {cause}"))?;
    let opened = File::options().append(true).create(true).open(directory.join(LOCK));
    match opened.map_err(TryLockError::Error).and_then(|it| it.try_lock().map(|()| it)) {
        Ok(file) => Ok(Some(file)),
        Err(TryLockError::WouldBlock) => {
            bail!(Storage, "the data directory {name} is in use by another server")
        }
        Err(TryLockError::Error(_)) if may_go_unlocked => Ok(None),
        Err(TryLockError::Error(cause)) => bail!(
            Storage,
            "cannot lock {name}/{LOCK}, so two servers could hand out the same ranges: {cause}; if \
             the file system has no locks and you make sure that only one server uses it, give \
             --allow-unlocked or set SEEDBANK_ALLOW_UNLOCKED=1"
        ),
    }
}

/// Its files hold every seed, so a new one is closed to other users. Its parents are not.
fn create(directory: &Path) -> io::Result<()> {
    fs::create_dir_all(parent_directory(directory))?;
    DirBuilder::new().recursive(true).mode(0o700).create(directory)
}
