//! From an address to where and how to connect.

use std::net::IpAddr;

use tonic::transport::{ClientTlsConfig, Endpoint};

use super::status::last_cause;
use super::tls;
use crate::base::error::{Result, ensure, error};

pub const DEFAULT_ADDRESS: &str = "127.0.0.1:50051";

/// `host:port` uses TLS if there are settings for it, and a URL says for itself.
pub fn endpoint(address: &str, tls: Option<&ClientTlsConfig>) -> Result<Endpoint> {
    let has_scheme = address.contains("://");
    let scheme = if tls.is_some() { "https" } else { "http" };
    let url = if has_scheme { address.to_owned() } else { format!("{scheme}://{address}") };
    let parsed =
        Endpoint::from_shared(url).ok().filter(|it| has_scheme || it.uri().port().is_some());
    let endpoint = parsed.ok_or_else(|| {
        error!(InvalidArgument, "the endpoint {address:?} is neither host:port nor a URL")
    })?;
    if endpoint.uri().scheme_str() == Some("https") {
        let config = tls.cloned().map_or_else(|| tls::for_client(None, None), Ok)?;
        return endpoint.tls_config(config).map_err(|cause| {
            error!(InvalidArgument, "cannot use TLS with {address}: {}", last_cause(&cause))
        });
    }
    ensure!(
        endpoint.uri().scheme_str() == Some("http"),
        InvalidArgument,
        "the endpoint {address:?} is neither an http:// nor an https:// URL"
    );
    ensure!(
        tls.is_none(),
        InvalidArgument,
        "the endpoint {address:?} is unencrypted, but TLS has been asked for; use https://"
    );
    Ok(endpoint)
}

/// Refuses an endpoint on the way to which others could read a token. No name is looked up, since
/// it may lead elsewhere by the next connection.
pub fn check_fit_for_tokens(endpoint: &Endpoint) -> Result<()> {
    let host = endpoint.uri().host().unwrap_or_default();
    let is_this_host = match host.trim_matches(['[', ']']).parse::<IpAddr>() {
        Ok(address) => address.to_canonical().is_loopback() || address.is_unspecified(),
        Err(_) => host.eq_ignore_ascii_case("localhost"),
    };
    ensure!(
        is_this_host || endpoint.uri().scheme_str() == Some("https"),
        InvalidArgument,
        "the token would reach {host} as plain text; use TLS, or on a network that you trust, give \
         --allow-plaintext or set SEEDBANK_ALLOW_PLAINTEXT=1"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_tls_and_this_host_are_fit_for_tokens() {
        let is_fit = |address, tls: Option<&_>| {
            check_fit_for_tokens(&endpoint(address, tls).unwrap()).is_ok()
        };
        for address in ["127.0.0.9:1", "[::1]:1", "http://LocalHost:1", "0.0.0.0:1"] {
            assert!(is_fit(address, None), "{address}");
        }
        for address in ["192.0.2.1:1", "[2001:db8::1]:1", "localhost.example:1"] {
            assert!(!is_fit(address, None), "{address}");
            assert!(is_fit(address, Some(&ClientTlsConfig::new())), "{address}");
        }
    }
}
