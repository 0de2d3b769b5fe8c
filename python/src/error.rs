//! Turning seedbank's errors into the classes of `seedbank.errors`.

use pyo3::prelude::*;
use seedbank::ErrorKind;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Becomes an exception only on its way out, so that it can be made without the GIL.
pub enum Error {
    Seedbank(ErrorKind, String),
    Python(PyErr),
}

impl Error {
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::Seedbank(ErrorKind::InvalidArgument, message.into())
    }
}

impl From<seedbank::Error> for Error {
    fn from(error: seedbank::Error) -> Self {
        Self::Seedbank(error.kind(), error.to_string())
    }
}

impl From<PyErr> for Error {
    fn from(error: PyErr) -> Self {
        Self::Python(error)
    }
}

impl From<Error> for PyErr {
    fn from(error: Error) -> Self {
        match error {
            Error::Python(error) => error,
            Error::Seedbank(kind, message) => Python::attach(|py| {
                py.import("seedbank.errors")
                    .and_then(|errors| {
                        errors.call_method1("_from_reason", (kind.reason(), message))
                    })
                    .map_or_else(|failure| failure, Self::from_value)
            }),
        }
    }
}

/// Reads one of the library's names, such as a dtype's.
pub fn named<T: std::str::FromStr>(what: &str, name: &str) -> Result<T> {
    name.parse().map_err(|_| Error::invalid(format!("{name:?} is no {what} that this can make")))
}
