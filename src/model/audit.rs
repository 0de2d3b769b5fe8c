//! What a job says it drew or computed at one path.

use std::time::SystemTime;

use super::ScopePath;
use super::names::{check_name, check_text};
use crate::base::error::{Result, ensure};
use crate::base::limits::AUDIT_DETAIL_BYTES;

/// The source of the record that a job makes when it starts. Its detail is a JSON object of texts.
pub(crate) const ENVIRONMENT: &str = "watch/environment";

/// One entry of a run's audit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AuditRecord {
    pub(crate) path: ScopePath,
    pub(crate) source: String,
    /// Several, sorted, if the path was visited again with another result.
    pub(crate) fingerprints: Vec<String>,
    /// Since 1970, or 0 if that is not known.
    pub(crate) made_at_ns: u64,
    pub(crate) detail: String,
}

impl AuditRecord {
    /// `source` says what was fingerprinted, and tells apart the records of one path. It and the
    /// fingerprint are texts of up to 256 bytes.
    pub fn new(
        path: ScopePath,
        source: impl Into<String>,
        fingerprint: impl Into<String>,
    ) -> Result<Self> {
        Self::from_parts(path, source.into(), vec![fingerprint.into()])
    }

    /// Says when it was made, which orders the records of a step. Otherwise that is when it is given
    /// to an [`Auditor`](crate::client::Auditor).
    #[must_use]
    pub fn made_at(self, time: SystemTime) -> Self {
        let since_epoch = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        Self { made_at_ns: since_epoch.as_nanos() as u64, ..self }
    }

    /// Adds up to 4,096 bytes that help to explain a difference, and are not compared.
    pub fn with_detail(self, detail: impl Into<String>) -> Result<Self> {
        let detail = detail.into();
        check_text("audit record's detail", &detail, AUDIT_DETAIL_BYTES)?;
        Ok(Self { detail, ..self })
    }

    /// Whether it only says that nothing happened, which is no evidence that two runs agree.
    pub(crate) fn is_blank(&self) -> bool {
        self.fingerprints == ["no draws"] || self.fingerprints == ["no update"]
    }

    pub(crate) fn from_parts(
        path: ScopePath,
        source: String,
        fingerprints: Vec<String>,
    ) -> Result<Self> {
        check_name("audit source", &source)?;
        ensure!(
            !fingerprints.is_empty(),
            InvalidArgument,
            "the record of {path} has no fingerprint"
        );
        fingerprints.iter().try_for_each(|it| check_name("fingerprint", it))?;
        Ok(Self { path, source, fingerprints, made_at_ns: 0, detail: String::new() })
    }
}
