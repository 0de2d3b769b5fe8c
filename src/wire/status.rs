//! The one mapping between errors and gRPC statuses.

use std::collections::HashMap;
use std::error::Error as StdError;

use tonic::metadata::MetadataValue;
use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

use super::pb;
use crate::base::error::{Error, ErrorKind};

/// The domain of our `google.rpc.ErrorInfo`.
const DOMAIN: &str = "seedbank";
/// Repeats the reason as plain text, for clients that lack Google's protos.
const REASON_TRAILER: &str = "seedbank-reason";

fn code(kind: ErrorKind) -> Code {
    match kind {
        ErrorKind::InvalidArgument | ErrorKind::InvalidSnapshot => Code::InvalidArgument,
        ErrorKind::NotFound => Code::NotFound,
        ErrorKind::AlreadyExists => Code::AlreadyExists,
        ErrorKind::OutOfRange => Code::OutOfRange,
        ErrorKind::StaleIncarnation
        | ErrorKind::RunFenced
        | ErrorKind::KeyRetired
        | ErrorKind::SessionExpired
        | ErrorKind::CheckpointMismatch => Code::FailedPrecondition,
        ErrorKind::MembersMissing => Code::DeadlineExceeded,
        ErrorKind::LimitExceeded | ErrorKind::Overloaded => Code::ResourceExhausted,
        ErrorKind::Unauthenticated => Code::Unauthenticated,
        ErrorKind::PermissionDenied => Code::PermissionDenied,
        ErrorKind::Unavailable | ErrorKind::Storage => Code::Unavailable,
        ErrorKind::Io | ErrorKind::Gpu | ErrorKind::Internal => Code::Internal,
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let reason = error.kind().reason();
        let details = ErrorDetails::with_error_info(reason, DOMAIN, HashMap::new());
        let mut status = Self::with_error_details(code(error.kind()), error.to_string(), details);
        status.metadata_mut().insert(REASON_TRAILER, MetadataValue::from_static(reason));
        status
    }
}

/// The error that a seedbank server put in `status`, unless the transport or a proxy made it.
pub fn refusal_in(status: &Status) -> Option<Error> {
    let info = status.get_details_error_info().filter(|info| info.domain == DOMAIN)?;
    Some(Error::from_reason(&info.reason, status.message()))
}

/// What lies beneath a status that the transport made.
pub fn root_cause(status: &Status) -> String {
    status.source().map_or_else(|| status.message().to_owned(), last_cause)
}

fn last_cause(error: &(dyn StdError + 'static)) -> String {
    let causes = std::iter::successors(Some(error), |&cause| cause.source());
    causes.last().unwrap_or(error).to_string()
}

impl From<Error> for pb::Refusal {
    fn from(error: Error) -> Self {
        let (kind, message) = (error.kind(), error.to_string());
        Self { code: code(kind).into(), reason: kind.reason().to_owned(), message }
    }
}

impl From<pb::Refusal> for Error {
    fn from(refusal: pb::Refusal) -> Self {
        Self::from_reason(&refusal.reason, refusal.message)
    }
}
