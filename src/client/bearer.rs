//! The token that a client sends, which follows its file when a server has refused it.

use std::path::{self, Path, PathBuf};
use std::sync::RwLock;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use tonic::metadata::{AsciiMetadataValue, MetadataMap};

use crate::base::error::{Result, ensure};
use crate::files;

/// By default there is no token.
#[derive(Debug, Default)]
pub struct Bearer {
    header: RwLock<Option<AsciiMetadataValue>>,
    version: AtomicU64,
    file: Option<PathBuf>,
}

impl Bearer {
    pub fn given(token: &str) -> Result<Self> {
        Ok(Self { header: Some(header(token)?).into(), ..Self::default() })
    }

    pub fn in_file(path: &Path) -> Result<Self> {
        let header = Some(read(path)?).into();
        // A pipe can be read only once, and the program may change its directory.
        let file = path::absolute(path).ok().filter(|it| it.is_file());
        Ok(Self { header, file, ..Self::default() })
    }

    /// For one call or stream.
    pub fn metadata(&self) -> MetadataMap {
        let mut metadata = MetadataMap::new();
        if let Some(header) = &*self.header.read().expect("no holder panics") {
            metadata.insert("authorization", header.clone());
        }
        metadata
    }

    /// How many times the token has been replaced.
    pub fn version(&self) -> u64 {
        self.version.load(SeqCst)
    }

    /// Whether there is a newer token to try, now that this version has been refused.
    pub fn replace(&self, refused: u64) -> Result<bool> {
        let Some(file) = &self.file else { return Ok(false) };
        let mut header = self.header.write().expect("no holder panics");
        // Of the calls that are refused together, only the first has to read.
        if self.version() == refused {
            let new = Some(read(file)?);
            if *header == new {
                return Ok(false);
            }
            *header = new;
            self.version.fetch_add(1, SeqCst);
        }
        Ok(true)
    }
}

fn read(path: &Path) -> Result<AsciiMetadataValue> {
    header(&files::read_text(path, "the token file")?).map_err(|cause| cause.within(path.display()))
}

fn header(token: &str) -> Result<AsciiMetadataValue> {
    let token = token.trim();
    ensure!(
        !token.is_empty() && token.bytes().all(|it| it.is_ascii_graphic()),
        InvalidArgument,
        "a token is one word of ASCII characters"
    );
    let mut value = AsciiMetadataValue::try_from(format!("Bearer {token}")).expect("it is ASCII");
    value.set_sensitive(true);
    Ok(value)
}
