//! When a certificate is valid.
//!
//! rustls has no accessor for that. But its verifier looks at the dates before anything else, and
//! its refusal gives the one that was passed. So clients' own parser is asked, and no second one.

use std::time::Duration;

use jiff::Timestamp;
use tokio_rustls::rustls::client::verify_server_cert_signed_by_trust_anchor as verify;
use tokio_rustls::rustls::pki_types::{CertificateDer, UnixTime};
use tokio_rustls::rustls::server::ParsedCertificate;
use tokio_rustls::rustls::{CertificateError, Error, RootCertStore};

use crate::base::error::{Result, bail};
use crate::wire::tls::Keys;

/// When the first certificate of the chain will expire. Each of them must be valid now.
pub fn expiry(keys: &Keys) -> Result<Option<Timestamp>> {
    let end_of_time = UnixTime::since_unix_epoch(Duration::MAX);
    let mut ends = Vec::new();
    for (number, certificate) in (1..).zip(&keys.chain) {
        let name = format!("certificate {number} of {}", keys.source.display());
        match objection(certificate, UnixTime::now()) {
            Some(CertificateError::ExpiredContext { not_after, .. }) => {
                bail!(InvalidArgument, "{name} expired at {}", timestamp(not_after));
            }
            Some(CertificateError::NotValidYetContext { not_before, .. }) => {
                bail!(InvalidArgument, "{name} is not valid before {}", timestamp(not_before));
            }
            Some(CertificateError::Expired) => {
                bail!(InvalidArgument, "{name} ends before it begins");
            }
            _ => {}
        }
        if let Some(CertificateError::ExpiredContext { not_after, .. }) =
            objection(certificate, end_of_time)
        {
            ends.push(timestamp(not_after));
        }
    }
    Ok(ends.into_iter().min())
}

/// None for one that rustls cannot parse, such as an old authority at the end of a chain.
fn objection(certificate: &CertificateDer, time: UnixTime) -> Option<CertificateError> {
    let parsed = ParsedCertificate::try_from(certificate).ok()?;
    match verify(&parsed, &RootCertStore::empty(), &[], time, &[]) {
        Err(Error::InvalidCertificate(objection)) => Some(objection),
        _ => None,
    }
}

/// The last day of 9999, which stands for "never" in a certificate, is past what jiff can hold.
fn timestamp(time: UnixTime) -> Timestamp {
    Timestamp::from_second(time.as_secs() as i64).unwrap_or(Timestamp::MAX)
}
