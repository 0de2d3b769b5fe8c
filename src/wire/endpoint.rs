//! From an address to where and how to connect.

use std::net::IpAddr;

use tokio_rustls::rustls::pki_types::ServerName;
use tonic::transport::Uri;

use super::Connector;
use crate::base::error::{Result, ensure, error};

pub const DEFAULT_ADDRESS: &str = "127.0.0.1:50051";

/// A server to connect to.
#[derive(Clone, Debug)]
pub struct Target {
    pub uri: Uri,
    /// With the name that the server's certificate must have.
    pub tls: Option<(Connector, ServerName<'static>)>,
}

impl Target {
    /// An `https://` URL without a connector trusts the system's authorities.
    pub fn new(address: &str, connector: Option<&Connector>) -> Result<Self> {
        let uri = Self::uri(address, connector.is_some())?;
        if uri.scheme_str() != Some("https") {
            return Ok(Self { uri, tls: None });
        }
        let connector = connector.cloned().map_or_else(|| Connector::from_files(None, None), Ok)?;
        let name = ServerName::try_from(connector.name.unwrap_or(host(&uri)).to_owned())
            .map_err(|cause| error!(InvalidArgument, "cannot use TLS with {address}: {cause}"))?;
        Ok(Self { uri, tls: Some((connector, name)) })
    }

    /// `host:port` uses TLS if there are settings for it, and a URL says for itself.
    pub fn uri(address: &str, has_tls_settings: bool) -> Result<Uri> {
        let has_scheme = address.contains("://");
        let scheme = if has_tls_settings { "https" } else { "http" };
        let url = if has_scheme { address.to_owned() } else { format!("{scheme}://{address}") };
        let parsed = url.parse::<Uri>().ok().filter(|it| has_scheme || it.port().is_some());
        let uri = parsed.ok_or_else(|| {
            error!(InvalidArgument, "the endpoint {address:?} is neither host:port nor a URL")
        })?;
        ensure!(
            matches!(uri.scheme_str(), Some("http" | "https")),
            InvalidArgument,
            "the endpoint {address:?} is neither an http:// nor an https:// URL"
        );
        ensure!(
            uri.scheme_str() == Some("https") || !has_tls_settings,
            InvalidArgument,
            "the endpoint {address:?} is unencrypted, but TLS has been asked for; use https://"
        );
        Ok(uri)
    }

    /// Refuses a server on the way to which others could read a token. No name is looked up, since
    /// it may lead elsewhere by the next connection.
    pub fn check_fit_for_tokens(&self) -> Result<()> {
        let host = host(&self.uri);
        let is_this_host = match host.parse::<IpAddr>() {
            Ok(address) => address.to_canonical().is_loopback() || address.is_unspecified(),
            Err(_) => host.eq_ignore_ascii_case("localhost"),
        };
        ensure!(
            is_this_host || self.tls.is_some(),
            InvalidArgument,
            "the token would reach {host} as plain text; use TLS, or on a network that you trust, \
             give --allow-plaintext or set SEEDBANK_ALLOW_PLAINTEXT=1"
        );
        Ok(())
    }
}

fn host(uri: &Uri) -> &str {
    uri.host().unwrap_or_default().trim_matches(['[', ']'])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_tls_and_this_host_are_fit_for_tokens() {
        let is_fit =
            |address, tls| Target::new(address, tls).unwrap().check_fit_for_tokens().is_ok();
        let connector = Connector::new(|| unreachable!("nothing connects"));
        for address in ["127.0.0.9:1", "[::1]:1", "http://LocalHost:1", "0.0.0.0:1"] {
            assert!(is_fit(address, None), "{address}");
        }
        for address in ["192.0.2.1:1", "[2001:db8::1]:1", "localhost.example:1"] {
            assert!(!is_fit(address, None), "{address}");
            assert!(is_fit(address, Some(&connector)), "{address}");
        }
    }
}
