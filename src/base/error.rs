//! The one error type, the same on both sides of the wire.

use std::{io, path::Path};

use strum::{EnumString, IntoStaticStr};

/// The result of any call into seedbank.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure: a [kind](ErrorKind) for programs and a message for people.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// Why a call failed.
///
/// After [`Unavailable`](Self::Unavailable), [`SessionExpired`](Self::SessionExpired) or
/// [`Internal`](Self::Internal), a change may or may not have happened. After any other kind,
/// nothing has changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, EnumString, IntoStaticStr)]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
#[non_exhaustive]
pub enum ErrorKind {
    /// A value is missing, malformed or too long.
    InvalidArgument,
    /// A snapshot or a backup is truncated, altered or from a newer format.
    InvalidSnapshot,
    /// There is no such run, generator, state, key or snapshot.
    NotFound,
    /// The name or label is taken, the key was reserved with another count or alignment, or the
    /// run has another root seed.
    AlreadyExists,
    /// An offset would pass 2^64 - 1, or a device index is past what its node declared.
    OutOfRange,
    /// The run was restored or deleted after the caller joined it.
    StaleIncarnation,
    /// The run has come from a backup, and has been neither restored nor skipped ahead since.
    RunFenced,
    /// The key is under a retired prefix.
    KeyRetired,
    /// The server no longer knows whether an earlier attempt at the call took effect.
    SessionExpired,
    /// Not every member of the job reached a checkpoint or a resume in time.
    MembersMissing,
    /// The members disagree with each other, or with the checkpoint that they would resume from.
    CheckpointMismatch,
    /// A stated limit would be passed.
    LimitExceeded,
    /// The server has too much in hand just now. This client waits and tries again by itself.
    Overloaded,
    /// The server asks for a token, and got none that it knows.
    Unauthenticated,
    /// The token's role does not allow the call, or the run is not one of the token's.
    PermissionDenied,
    /// No server answered in time.
    Unavailable,
    /// The data directory is damaged, in use or from a newer format, or it cannot be written.
    Storage,
    /// A file or socket on this machine could not be used.
    Io,
    /// There is no such GPU on this machine, or its driver or NVRTC is missing or has failed.
    Gpu,
    /// Anything else, such as a reply that this version does not understand.
    Internal,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    /// Rebuilds an error from [`ErrorKind::reason`], which a newer server may have added to.
    pub(crate) fn from_reason(reason: &str, message: impl Into<String>) -> Self {
        Self::new(reason.parse().unwrap_or(ErrorKind::Internal), message)
    }

    pub(crate) fn io(action: &str, path: &Path, cause: &io::Error) -> Self {
        error!(Io, "cannot {action} {}: {cause}", path.display())
    }

    /// Says where the failure happened, ahead of the message.
    pub(crate) fn within(self, place: impl std::fmt::Display) -> Self {
        Self::new(self.kind, format!("{place}: {}", self.message))
    }

    /// Why the call failed.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

impl From<std::convert::Infallible> for Error {
    fn from(never: std::convert::Infallible) -> Self {
        match never {}
    }
}

impl ErrorKind {
    /// The stable name that gRPC error details carry, such as `STALE_INCARNATION`.
    pub fn reason(self) -> &'static str {
        self.into()
    }

    /// Whether the same call may succeed a moment later.
    pub(crate) fn is_passing(self) -> bool {
        matches!(self, Self::Unavailable | Self::Overloaded)
    }

    /// Whether the caller was turned away for who it is.
    pub(crate) fn is_about_access(self) -> bool {
        matches!(self, Self::Unauthenticated | Self::PermissionDenied)
    }
}

/// Builds an [`Error`] from a kind and a format string.
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, format!($($message)+))
    };
}

/// Returns an [`Error`].
macro_rules! bail {
    ($($error:tt)+) => {
        return Err($crate::base::error::error!($($error)+))
    };
}

/// Returns an [`Error`] unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $kind:ident, $($message:tt)+) => {
        if !$condition {
            $crate::base::error::bail!($kind, $($message)+);
        }
    };
}

pub(crate) use {bail, ensure, error};
