//! TLS settings from PEM files, for servers and for clients.

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use tokio_rustls::rustls::crypto::{CryptoProvider, ring};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::sign::CertifiedKey;
use tokio_rustls::rustls::{RootCertStore, ServerConfig};
use tonic::transport::{Certificate, ClientTlsConfig};

use crate::base::error::{Result, error};
use crate::files;

const KEY_FILE: &str = "the private key file";
/// Whom a certificate names if its clients are handed it, and trust no other.
pub const PINNED_NAME: &str = "seedbank.invalid";

/// A certificate chain, and the private key of its first certificate.
#[derive(Clone, Copy)]
pub struct Identity<'a> {
    pub cert: &'a Path,
    pub key: &'a Path,
}

/// With `client_ca`, every client has to show a certificate that it signed.
pub fn for_server(identity: Identity, client_ca: Option<&Path>) -> Result<ServerConfig> {
    let provider = Arc::new(provider());
    let verifier = match client_ca {
        None => WebPkiClientVerifier::no_client_auth(),
        Some(path) => {
            WebPkiClientVerifier::builder_with_provider(authorities(path)?.into(), provider.clone())
                .build()
                .map_err(|cause| error!(InvalidArgument, "{}: {cause}", path.display()))?
        }
    };
    let (chain, key) = identity.load()?;
    let mut config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .and_then(|builder| {
            builder.with_client_cert_verifier(verifier).with_single_cert(chain, key)
        })
        .map_err(|cause| error!(InvalidArgument, "{}: {cause}", identity.cert.display()))?;
    config.alpn_protocols = vec![b"h2".to_vec()];
    Ok(config)
}

/// Trusts `ca` alone, or else the system's authorities.
pub fn for_client(ca: Option<&Path>, identity: Option<Identity>) -> Result<ClientTlsConfig> {
    let mut config = match ca {
        None => ClientTlsConfig::new().with_native_roots(),
        Some(path) => {
            authorities(path)?;
            ClientTlsConfig::new()
                .ca_certificate(Certificate::from_pem(read_pem(path, path.display())?))
        }
    };
    if let Some(identity) = identity {
        // tonic's own complaints would not say which file is at fault.
        identity.load()?;
        let (cert, key) =
            (read_pem(identity.cert, identity.cert.display())?, read_pem(identity.key, KEY_FILE)?);
        config = config.identity(tonic::transport::Identity::from_pem(cert, key));
    }
    Ok(config)
}

/// Trusts the one server that has this PEM certificate, at whichever address it is reached.
pub fn pinned(certificate: &str) -> ClientTlsConfig {
    ClientTlsConfig::new()
        .ca_certificate(Certificate::from_pem(certificate))
        .domain_name(PINNED_NAME)
}

impl<'a> Identity<'a> {
    /// Both or neither. `names` are those of the two settings, for the message.
    pub fn new(cert: Option<&'a Path>, key: Option<&'a Path>, names: &str) -> Result<Option<Self>> {
        match (cert, key) {
            (Some(cert), Some(key)) => Ok(Some(Self { cert, key })),
            (None, None) => Ok(None),
            _ => Err(error!(InvalidArgument, "{names} go together")),
        }
    }

    fn load(self) -> Result<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>)> {
        let (cert_file, key_file) = (self.cert.display(), self.key.display());
        let chain = certificates(self.cert)?;
        let key = PrivateKeyDer::from_pem_slice(read_pem(self.key, KEY_FILE)?.as_bytes()).map_err(
            |_| error!(InvalidArgument, "{key_file} has no unencrypted PEM private key"),
        )?;
        CertifiedKey::from_der(chain.clone(), key.clone_key(), &provider()).map_err(|cause| {
            error!(InvalidArgument, "cannot use {key_file} as the key of {cert_file}: {cause}")
        })?;
        Ok((chain, key))
    }
}

// rustls deprecates ring for its lack of a post-quantum key exchange. aws-lc-rs, which has one,
// would add a large C library to every `cargo install` and `pip install`.
#[allow(deprecated)]
fn provider() -> CryptoProvider {
    ring::default_provider()
}

fn authorities(path: &Path) -> Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    for certificate in certificates(path)? {
        roots
            .add(certificate)
            .map_err(|cause| error!(InvalidArgument, "{}: {cause}", path.display()))?;
    }
    Ok(roots)
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let found: Result<Vec<_>, _> =
        CertificateDer::pem_slice_iter(read_pem(path, path.display())?.as_bytes()).collect();
    (found.ok().filter(|it| !it.is_empty()))
        .ok_or_else(|| error!(InvalidArgument, "{} has no valid PEM certificate", path.display()))
}

/// Without the indentation that a PEM picks up in YAML.
fn read_pem(path: &Path, name: impl Display) -> Result<String> {
    Ok(files::read_text(path, name)?.lines().flat_map(|line| [line.trim(), "\n"]).collect())
}
