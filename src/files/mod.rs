//! Users' files, which are either written whole or left as they were.

mod arrays;
mod output;
mod states;

use std::fs;
use std::io::Write;
use std::path::Path;

pub use arrays::ArrayFile;
pub use output::Output;
pub use states::find_states;

use crate::error::{Error, Result, error};
use crate::snapshot::Snapshot;
use crate::text;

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

/// For a file that a setting names, so that any failure is that setting's fault.
pub fn read_text(path: &Path, what: &str) -> Result<String> {
    let bytes = fs::read(path).map_err(|cause| {
        let is_a_name = !path.as_os_str().as_encoded_bytes().contains(&b'\n')
            && (path.extension().is_some_and(|it| it.len() <= 4)
                || path.parent().is_some_and(Path::is_dir));
        // Or it may be the secret itself, in a setting that was to name its file.
        let shown = if is_a_name { path.display().to_string() } else { format!("the {what}") };
        error!(InvalidArgument, "cannot read {shown}: {cause}")
    })?;
    let text = text::decode(&bytes).map(Into::into);
    text.ok_or_else(|| error!(InvalidArgument, "{} is not text", path.display()))
}

pub fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    let output = Output::create(path)?;
    output.file().write_all(bytes).map_err(output.failed())?;
    output.commit()
}

pub fn parent_directory(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
