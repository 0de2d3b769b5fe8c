//! Making changes durable.

mod checked_file;
mod checkpoint;
mod directory;
mod embedded;
mod journal;
#[cfg(test)]
mod tests;

use std::{fmt::Display, path::Path};

pub use embedded::EmbeddedStore;

use crate::error::{Error, Result, error};
use crate::run::{Changes, Records};

/// Records that survive a crash. Reads show what has been committed, and nothing else.
pub trait Store: Records + Send {
    /// Returns once all of `changes` are durable. After an error they are either all there or
    /// all missing, and the store must not be used again.
    fn commit(&mut self, changes: Changes) -> Result<()>;

    /// Tidies up before a clean exit. Skipping this loses nothing.
    fn close(&mut self) -> Result<()>;
}

fn damaged(file: &Path, how: impl Display) -> Error {
    error!(
        Storage,
        "{} is damaged: {how}; start on an empty data directory and restore from snapshot files",
        file.display()
    )
}

fn failed(action: &str, file: &Path, cause: impl Display) -> Error {
    error!(Storage, "cannot {action} {}: {cause}", file.display())
}
