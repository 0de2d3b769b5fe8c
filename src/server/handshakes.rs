//! The server's side of TLS: letting a client in, and for how long its certificate is trusted.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use prometheus_client::metrics::counter::Counter;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls;
use tokio_rustls::rustls::pki_types::{CertificateDer, UnixTime};
use tokio_rustls::server::TlsStream;

use super::credentials;
use crate::base::limits::STALL;

/// Anyone can fail a handshake, and must not be able to flood the log that way.
const WARN_EVERY: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Handshakes {
    failures: Counter,
    last_warning: Arc<Mutex<Option<Instant>>>,
}

impl Handshakes {
    pub fn new(failures: Counter) -> Self {
        Self { failures, last_warning: Arc::default() }
    }

    pub async fn accept(
        &self,
        acceptor: TlsAcceptor,
        socket: TcpStream,
        peer: SocketAddr,
    ) -> Option<TlsStream<TcpStream>> {
        // A probe that only looks whether the port is open has not failed at anything.
        let Ok(Ok(1..)) = timeout(STALL, socket.peek(&mut [0])).await else { return None };
        let outcome = timeout(STALL, acceptor.accept(socket)).await;
        outcome.unwrap_or_else(|late| Err(late.into())).map_err(|it| self.report(peer, &it)).ok()
    }

    fn report(&self, peer: SocketAddr, cause: &io::Error) {
        let failures = self.failures.inc() + 1;
        let mut last_warning = self.last_warning.lock().expect("no holder panics");
        if last_warning.is_some_and(|it| it.elapsed() < WARN_EVERY) {
            return tracing::debug!(%peer, %cause, failures, "a TLS handshake has failed");
        }
        *last_warning = Some(Instant::now());
        tracing::warn!(%peer, %cause, failures, "a TLS handshake has failed");
    }
}

/// Completes when a reload has taken away the authority behind a client's chain. The chain is judged
/// as of its handshake, so that an unrelated reload does not cut off one that has since expired.
pub async fn distrust(
    mut credentials: credentials::Current,
    own: CertificateDer<'static>,
    intermediates: Vec<CertificateDer<'static>>,
) -> rustls::Error {
    let connected = UnixTime::now();
    while credentials.changed().await.is_ok() {
        let verifier = credentials.borrow().tls.as_ref().map(|tls| tls.verifier.clone());
        if let Some(Err(cause)) =
            verifier.map(|it| it.verify_client_cert(&own, &intermediates, connected))
        {
            return cause;
        }
    }
    std::future::pending().await
}
