//! What a job says it drew or computed at one path.

use std::time::SystemTime;

use itertools::Itertools;

use super::ScopePath;
use super::names::{check_name, check_text};
use crate::base::error::{Result, ensure};
use crate::base::limits::AUDIT_DETAIL_BYTES;

/// What the records that seedbank makes are of. Stored digests depend on these spellings.
pub(crate) mod source {
    pub const SCOPE: &str = "scope";
    pub const DATA: &str = "watch/data";
    pub const LOSS: &str = "watch/loss";
    pub const GRADIENT: &str = "watch/gradient";
    pub const WEIGHT: &str = "watch/weight";
    pub const BUFFER: &str = "watch/buffer";
    pub const START_STATE: &str = "state/start";
    pub const CHECKPOINT_STATE: &str = "state/checkpoint";
    pub const END_STATE: &str = "state/end";
    pub const TRACED_DRAWS: &str = "trace/draws";
    pub const TRACED_OUTPUT: &str = "trace/output";
    pub const TRACED_BACKWARD: &str = "trace/backward";
    /// A job's settings as a JSON object in the detail, in records that have no attempts.
    pub const ENVIRONMENT: &str = "watch/environment";
}

const NO_DRAWS: &str = "no draws";
pub(crate) const NO_UPDATE: &str = "no update";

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

    /// Where a scope left the generators that drew in it, each with its library's name.
    pub fn of_scope<'a>(path: ScopePath, ends: impl IntoIterator<Item = (&'a str, u64)>) -> Self {
        let drawn =
            ends.into_iter().map(|(library, end)| format!("{library}={end:016x}")).join(" ");
        let fingerprints = vec![if drawn.is_empty() { NO_DRAWS.to_owned() } else { drawn }];
        Self {
            path,
            source: source::SCOPE.to_owned(),
            fingerprints,
            made_at_ns: 0,
            detail: String::new(),
        }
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
        self.fingerprints == [NO_DRAWS] || self.fingerprints == [NO_UPDATE]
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
