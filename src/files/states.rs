//! Saved states on disk.

use std::fs::File;
use std::io::{BufReader, Cursor, Read};
use std::path::Path;

use crate::error::{Error, Result, ensure};
use crate::formats::{Found, SavedState, states_in};
use crate::limits::STATE_TEXT_BYTES;

impl SavedState {
    /// Every state in a file, in order. It is an error if there is none.
    pub fn load(path: impl AsRef<Path>) -> Result<Vec<Self>> {
        let path = path.as_ref();
        find_states(path)?.states().map_err(|cause| cause.within(path.display()))
    }
}

pub fn find_states(path: &Path) -> Result<Found> {
    let failed = |cause| Error::io("read", path, &cause);
    let file = File::open(path).map_err(failed)?;
    let found = if file.metadata().map_err(failed)?.is_file() {
        states_in(BufReader::new(file))
    } else {
        let mut bytes = Vec::new();
        file.take(STATE_TEXT_BYTES + 1).read_to_end(&mut bytes).map_err(failed)?;
        ensure!(
            bytes.len() as u64 <= STATE_TEXT_BYTES,
            InvalidArgument,
            "{} is over the limit of {STATE_TEXT_BYTES} bytes for a pipe",
            path.display()
        );
        states_in(Cursor::new(bytes))
    };
    found.map_err(|cause| cause.within(path.display()))
}
