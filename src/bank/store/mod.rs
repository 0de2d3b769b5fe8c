//! Making changes durable.

mod checked_file;
mod database;
mod direct_file;
mod directory;
mod embedded;
#[cfg(feature = "etcd")]
pub mod etcd;
#[cfg(test)]
pub mod faulty;
mod flusher;
mod journal;
mod medium;
mod meta;
mod payload;
mod reserve;
pub mod staging;
#[cfg(test)]
mod tests;

use std::{fmt::Display, path::Path};

pub use directory::{
    identity as directory_identity, modified as directory_modified, size as directory_size,
};
pub use embedded::EmbeddedStore;

use crate::bank::machine::{Changes, Records};
use crate::base::error::{Error, ErrorKind, Result, error};

/// The records as of one commit, which later ones leave alone.
pub type View = Box<dyn Records + Send>;

/// Records that survive a crash.
pub trait Store: Send + 'static {
    /// Whether it holds many runs. It must then settle [staged](staging) changes when it is opened.
    const IS_SHARED: bool = false;

    /// What has been committed, and nothing else.
    fn records(&self) -> &dyn Records;

    fn view(&self) -> View;

    /// Completes once all of `changes` are durable, and what was read to make them is known to
    /// have been current. So reads commit too, with no changes. After an error the changes are
    /// either all there or all missing, and the store must not be used again.
    fn commit(&mut self, changes: Changes) -> impl Future<Output = Result<()>> + Send;

    /// Whether it would make use of a commit that no call has asked for.
    fn has_upkeep(&self) -> bool {
        false
    }

    /// The bytes of new records that one command may add.
    fn room(&self) -> u64 {
        u64::MAX
    }

    /// Measures its room, and gives back space that it no longer needs. It fails as `commit` does.
    fn tidy(&mut self) -> Result<()> {
        Ok(())
    }

    /// Tidies up before a clean exit. Skipping this loses nothing.
    fn close(&mut self) -> impl Future<Output = Result<()>> + Send;
}

const DAMAGED: &str = "is damaged";

/// As opposed to a store that is in use, out of reach or of a newer format.
fn is_damage(cause: &Error) -> bool {
    cause.kind() == ErrorKind::Storage && cause.to_string().contains(DAMAGED)
}

/// What is wrong with a store that no server is using, if it is damaged.
pub fn damage_in(directory: &Path) -> Option<Error> {
    EmbeddedStore::open_read_only(directory).err().filter(is_damage)
}

/// For an operator. A job's own server has another way on.
pub fn with_remedy(cause: Error) -> Error {
    let remedy = "start on an empty data directory and restore a backup or snapshot files";
    if is_damage(&cause) { error!(Storage, "{cause}; {remedy}") } else { cause }
}

fn damaged(file: &Path, how: impl Display) -> Error {
    error!(Storage, "{} {DAMAGED}: {how}", file.display())
}

fn failed(action: &str, file: &Path, cause: impl Display) -> Error {
    error!(Storage, "cannot {action} {}: {cause}", file.display())
}
