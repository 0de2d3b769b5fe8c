//! The certificate of a server that lasts as long as its job.

use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;
use seedbank::internal::PINNED_NAME;

/// A new certificate that has signed itself, and its private key, both in PEM.
#[pyfunction]
pub fn throwaway_certificate() -> PyResult<(String, String)> {
    let made = rcgen::generate_simple_self_signed([PINNED_NAME.to_owned()])
        .map_err(|cause| PyOSError::new_err(format!("cannot make a certificate: {cause}")))?;
    Ok((made.cert.pem(), made.signing_key.serialize_pem()))
}
