//! Failures, as a code and a text.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

pub type Result<T, E = Failure> = std::result::Result<T, E>;

/// How a call has ended. After SEEDBANK_UNAVAILABLE, SEEDBANK_SESSION_EXPIRED or SEEDBANK_INTERNAL,
/// a change may or may not have happened. After any other failure, nothing has changed.
#[derive(Clone, Copy, strum::EnumString)]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
#[repr(C)]
#[allow(clippy::enum_variant_names, reason = "C has one namespace")]
pub enum Status {
    SeedbankOk = 0,
    /// A value is missing, malformed or too long, or a handle was inherited through fork().
    SeedbankInvalidArgument = 1,
    /// There is no such run, generator or state.
    SeedbankNotFound = 2,
    /// The name is taken, the key has another count, or the run has another root seed.
    SeedbankAlreadyExists = 3,
    /// An offset would pass 2^64 - 1, or the node has declared fewer devices.
    SeedbankOutOfRange = 4,
    /// The run has been restored or deleted. Connect anew to go on from there.
    SeedbankStaleIncarnation = 5,
    /// The key is under a retired prefix.
    SeedbankKeyRetired = 6,
    /// The server no longer knows whether an earlier attempt took effect.
    SeedbankSessionExpired = 7,
    /// A stated limit would be passed.
    SeedbankLimitExceeded = 8,
    /// The server asks for a token, and got none that it knows.
    SeedbankUnauthenticated = 9,
    /// The token does not allow the call.
    SeedbankPermissionDenied = 10,
    /// No server answered in time.
    SeedbankUnavailable = 11,
    /// The server cannot write to its store.
    SeedbankStorage = 12,
    /// A file or a thread on this machine could not be used.
    SeedbankIo = 13,
    /// Anything else.
    SeedbankInternal = 14,
    /// The run has come from a backup, and has been neither restored nor skipped ahead since.
    SeedbankRunFenced = 15,
}

pub struct Failure(pub Status, pub String);

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// Returns the text of this thread's last failure, which lasts until its next.
#[unsafe(no_mangle)]
pub extern "C" fn seedbank_last_error() -> *const c_char {
    LAST_ERROR.try_with(|text| text.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// Runs the body of an exported function, and lets no panic out.
#[inline]
pub fn guarded(body: impl FnOnce() -> Result<()>) -> Status {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => Status::SeedbankOk,
        Ok(Err(failure)) => failure.note(),
        Err(_) => Failure(Status::SeedbankInternal, "seedbank has panicked".into()).note(),
    }
}

impl Failure {
    pub fn invalid(text: String) -> Self {
        Self(Status::SeedbankInvalidArgument, text)
    }

    #[cold]
    fn note(self) -> Status {
        let text = CString::new(self.1.replace('\0', "\\0")).unwrap_or_default();
        // A static object's destructor runs after the thread's own storage has gone.
        _ = LAST_ERROR.try_with(|last| last.replace(text));
        self.0
    }
}

impl From<seedbank::Error> for Failure {
    fn from(error: seedbank::Error) -> Self {
        let status = format!("SEEDBANK_{}", error.kind().reason()).parse();
        Self(status.unwrap_or(Status::SeedbankInternal), error.to_string())
    }
}
