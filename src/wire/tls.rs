//! TLS settings from PEM files, for servers and for clients.

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::crypto::{CryptoProvider, ring};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::server::danger::ClientCertVerifier;
use tokio_rustls::rustls::sign::CertifiedKey;
use tokio_rustls::rustls::{ClientConfig, RootCertStore, ServerConfig};
use tonic::transport::ClientTlsConfig;

use crate::base::error::{Result, ensure, error};
use crate::files;

const KEY_FILE: &str = "the private key file";
/// Whom a certificate names if its clients are handed it, and trust no other.
pub const PINNED_NAME: &str = "seedbank.invalid";
/// Its name in ALPN.
pub const HTTP2: &[u8] = b"h2";

/// The files of a certificate chain, and of the private key of its first certificate.
#[derive(Clone, Copy)]
pub struct Identity<'a> {
    pub cert: &'a Path,
    pub key: &'a Path,
}

/// What an identity's files held, once the key is known to fit.
pub struct Keys<'a> {
    /// The chain's file.
    pub source: &'a Path,
    pub chain: Vec<CertificateDer<'static>>,
    key: PrivateKeyDer<'static>,
    pem: tonic::transport::Identity,
}

pub struct ServerTls {
    pub acceptor: TlsAcceptor,
    /// The acceptor's judge of clients' certificates.
    pub verifier: Arc<dyn ClientCertVerifier>,
}

/// With `client_ca`, every client has to show a certificate that it signed.
pub fn for_server(keys: &Keys, client_ca: Option<&Path>) -> Result<ServerTls> {
    let provider = Arc::new(provider());
    let verifier = match client_ca {
        None => WebPkiClientVerifier::no_client_auth(),
        Some(path) => {
            WebPkiClientVerifier::builder_with_provider(authorities(path)?.into(), provider.clone())
                .build()
                .map_err(|cause| error!(InvalidArgument, "{}: {cause}", path.display()))?
        }
    };
    let mut config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .and_then(|builder| {
            (builder.with_client_cert_verifier(verifier.clone()))
                .with_single_cert(keys.chain.clone(), keys.key.clone_key())
        })
        .map_err(|cause| error!(InvalidArgument, "{}: {cause}", keys.source.display()))?;
    config.alpn_protocols = vec![HTTP2.to_vec()];
    Ok(ServerTls { acceptor: Arc::new(config).into(), verifier })
}

/// Trusts `ca` alone, or else the system's authorities.
pub fn for_client(ca: Option<&Path>, keys: Option<&Keys>) -> Result<ClientConfig> {
    trusting(ca.map_or_else(system_authorities, authorities)?, keys)
}

/// Trusts this PEM certificate alone.
pub fn pinned(certificate: &str) -> Result<ClientConfig> {
    trusting(parse_authorities(certificate, "the pinned certificate")?, None)
}

/// Like `for_client`, in the form that etcd's client takes.
pub fn for_etcd(ca: Option<&Path>, keys: Option<&Keys>) -> Result<ClientTlsConfig> {
    let roots = ca.map_or_else(system_authorities, authorities)?.roots;
    let config = ClientTlsConfig::new().trust_anchors(roots);
    Ok(keys.into_iter().fold(config, |config, it| config.identity(it.pem.clone())))
}

fn trusting(roots: RootCertStore, keys: Option<&Keys>) -> Result<ClientConfig> {
    let mut config = ClientConfig::builder_with_provider(provider().into())
        .with_safe_default_protocol_versions()
        .map(|builder| builder.with_root_certificates(roots))
        .and_then(|builder| match keys {
            Some(keys) => builder.with_client_auth_cert(keys.chain.clone(), keys.key.clone_key()),
            None => Ok(builder.with_no_client_auth()),
        })
        .map_err(|cause| error!(InvalidArgument, "cannot use TLS: {cause}"))?;
    config.alpn_protocols = vec![HTTP2.to_vec()];
    Ok(config)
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

    pub fn load(self) -> Result<Keys<'a>> {
        let (cert_file, key_file) = (self.cert.display(), self.key.display());
        let cert_pem = read_pem(self.cert, &cert_file)?;
        let (chain, key_pem) =
            (certificates(&cert_pem, &cert_file)?, read_pem(self.key, KEY_FILE)?);
        let key = PrivateKeyDer::from_pem_slice(key_pem.as_bytes()).map_err(|_| {
            error!(InvalidArgument, "{key_file} has no unencrypted PEM private key")
        })?;
        CertifiedKey::from_der(chain.clone(), key.clone_key(), &provider()).map_err(|cause| {
            error!(InvalidArgument, "cannot use {key_file} as the key of {cert_file}: {cause}")
        })?;
        let pem = tonic::transport::Identity::from_pem(cert_pem, key_pem);
        Ok(Keys { source: self.cert, chain, key, pem })
    }
}

// rustls deprecates ring for its lack of a post-quantum key exchange. aws-lc-rs, which has one,
// would add a large C library to every `cargo install` and `pip install`.
#[allow(deprecated)]
fn provider() -> CryptoProvider {
    ring::default_provider()
}

fn authorities(path: &Path) -> Result<RootCertStore> {
    parse_authorities(&read_pem(path, path.display())?, path.display())
}

fn system_authorities() -> Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    ensure!(
        !roots.is_empty(),
        InvalidArgument,
        "this system has no certificate authorities; give the file of the one to trust"
    );
    Ok(roots)
}

fn parse_authorities(pem: &str, name: impl Display) -> Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    for certificate in certificates(pem, &name)? {
        roots.add(certificate).map_err(|cause| error!(InvalidArgument, "{name}: {cause}"))?;
    }
    Ok(roots)
}

fn certificates(pem: &str, name: impl Display) -> Result<Vec<CertificateDer<'static>>> {
    let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem.as_bytes()).collect();
    (found.ok().filter(|it| !it.is_empty()))
        .ok_or_else(|| error!(InvalidArgument, "{name} has no valid PEM certificate"))
}

/// Without the indentation that a PEM picks up in YAML.
fn read_pem(path: &Path, name: impl Display) -> Result<String> {
    Ok(files::read_text(path, name)?.lines().flat_map(|line| [line.trim(), "\n"]).collect())
}
