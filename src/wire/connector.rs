//! The client's side of a TLS handshake. tonic's own would keep its first certificates for good.

use std::path::{self, Path};
use std::sync::{Arc, Mutex};
use std::{fmt, io};

use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::ClientConfig;
use tokio_rustls::rustls::pki_types::ServerName;

use super::tls::{self, Identity};
use crate::base::error::Result;

#[derive(Clone)]
pub struct Connector {
    config: Arc<dyn Fn() -> Arc<ClientConfig> + Send + Sync>,
    /// Whom the server's certificate must name, if not its host.
    pub name: Option<&'static str>,
}

impl Connector {
    /// Asks `config` for the settings of each connection.
    pub fn new(config: impl Fn() -> Arc<ClientConfig> + Send + Sync + 'static) -> Self {
        Self { config: Arc::new(config), name: None }
    }

    /// Reads the files now, and again for each connection. While they are gone or half replaced, it
    /// goes on with what they last held.
    pub fn from_files(ca: Option<&Path>, identity: Option<Identity>) -> Result<Self> {
        let read = |ca: Option<&Path>, identity: Option<Identity>| {
            tls::for_client(ca, identity.map(Identity::load).transpose()?.as_ref()).map(Arc::new)
        };
        let last = Mutex::new(read(ca, identity)?);
        // The program may change its directory.
        let paths = [ca, identity.map(|it| it.cert), identity.map(|it| it.key)]
            .map(|path| path.map(|it| path::absolute(it).unwrap_or_else(|_| it.into())));
        // A pipe can be read only once.
        let files = || paths.iter().flatten();
        let can_change = files().next().is_some() && files().all(|it| it.is_file());
        Ok(Self::new(move || {
            let [ca, cert, key] = paths.each_ref().map(Option::as_deref);
            let identity = cert.zip(key).map(|(cert, key)| Identity { cert, key });
            let mut last = last.lock().expect("no holder panics");
            if can_change && let Ok(new) = read(ca, identity) {
                *last = new;
            }
            last.clone()
        }))
    }

    /// Trusts the one server that has this PEM certificate, at whichever address it is reached.
    pub fn pinned(certificate: &str) -> Result<Self> {
        let config = Arc::new(tls::pinned(certificate)?);
        Ok(Self { name: Some(tls::PINNED_NAME), ..Self::new(move || config.clone()) })
    }

    pub async fn secure<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        server: ServerName<'static>,
        socket: S,
    ) -> io::Result<TlsStream<S>> {
        let stream = TlsConnector::from((self.config)()).connect(server, socket).await?;
        match stream.get_ref().1.alpn_protocol() {
            Some(tls::HTTP2) => Ok(stream),
            _ => Err(io::Error::other("the server does not offer HTTP/2")),
        }
    }
}

impl fmt::Debug for Connector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connector").finish_non_exhaustive()
    }
}
