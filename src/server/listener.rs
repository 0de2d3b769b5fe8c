//! Accepting connections: TCP, TLS and HTTP/2.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use futures_util::FutureExt;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use sha2::{Digest, Sha256};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, TcpStream, lookup_host};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};
use tonic::Status;

use super::access::user_behind;
use super::credentials;
use super::handshakes::{Handshakes, distrust};
use super::layers::Stack;
use super::link::{Capacity, Link};
use super::presence::{PING_AFTER, PING_TIMEOUT};
use crate::base::error::{Result, error};
use crate::base::limits::{CALLS_PER_CONNECTION, STALL};

/// How long calls in progress get to finish once their connection is told to close.
pub const DRAIN: Duration = Duration::from_secs(3);
/// After a failure to accept, which repeats at once while descriptors are short.
const ACCEPT_PAUSE: Duration = Duration::from_millis(250);
/// After a minute's silence, TCP looks whether a peer has vanished without closing its connection.
/// A member that waits for others is [looked for](super::presence) sooner.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(60))
    .with_interval(Duration::from_secs(5))
    .with_retries(4);
/// All the workers of a job connect in the same instant. The kernel may allow fewer.
const BACKLOG: u32 = 16_384;
/// Several streams' windows, so that one that is held up does not stop the others.
const CONNECTION_WINDOW_BYTES: u32 = 4 << 20;

pub struct Listener {
    socket: TcpListener,
    pub address: SocketAddr,
}

/// What each connection gets.
#[derive(Clone)]
pub struct Grpc {
    pub stack: Stack,
    pub capacity: Capacity,
    pub handshakes: Handshakes,
    pub stopping: CancellationToken,
}

pub async fn resolve(address: &str) -> Result<SocketAddr> {
    let found = lookup_host(address).await.map(|mut found| found.next());
    let found = found.and_then(|first| first.ok_or(std::io::ErrorKind::NotFound.into()));
    found.map_err(|cause| error!(InvalidArgument, "cannot listen on {address}: {cause}"))
}

/// A port that is ours, and that refuses connections until the server is ready for them.
pub struct Port {
    socket: TcpSocket,
    pub address: SocketAddr,
}

impl Port {
    pub fn bind(address: SocketAddr) -> Result<Self> {
        let bind = || {
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(true)?;
            socket.bind(address)?;
            socket.local_addr().map(|address| Self { socket, address })
        };
        bind().map_err(|cause| error!(Io, "cannot listen on {address}: {cause}"))
    }

    pub fn open(self) -> Result<Listener> {
        let Self { socket, address } = self;
        let socket = socket
            .listen(BACKLOG)
            .map_err(|cause| error!(Io, "cannot listen on {address}: {cause}"))?;
        Ok(Listener { socket, address })
    }
}

impl Listener {
    pub async fn accept(&self) -> (TcpStream, SocketAddr) {
        loop {
            match self.socket.accept().await {
                Ok(accepted) => return accepted,
                Err(cause) => {
                    tracing::warn!(%cause, "cannot accept a connection");
                    sleep(ACCEPT_PAUSE).await;
                }
            }
        }
    }

    /// Completes once the server is stopping and every connection has closed.
    pub async fn serve(self, grpc: Grpc) {
        let connections = TaskTracker::new();
        while let Some((socket, peer)) = grpc.stopping.run_until_cancelled(self.accept()).await {
            match grpc.capacity.admit(peer) {
                Ok(link) => _ = connections.spawn(grpc.clone().secure(socket, link)),
                Err(cause) => tracing::warn!(%peer, %cause, "closing a connection"),
            }
        }
        drop(self);
        connections.close();
        connections.wait().await;
    }
}

impl Grpc {
    async fn secure(self, socket: TcpStream, mut link: Link) {
        _ = socket.set_nodelay(true);
        _ = SockRef::from(&socket).set_tcp_keepalive(&KEEPALIVE);
        if self.stack.credentials.borrow().owner.is_some() {
            link.user = user_behind(&socket).await;
        }
        let mut credentials = self.stack.credentials.clone();
        let tls = credentials.borrow_and_update().tls.as_ref().map(|it| it.acceptor.clone());
        let Some(acceptor) = tls else { return self.converse(socket, link).await };
        // Boxed, or every plain connection would carry room for TLS.
        Box::pin(self.converse_over_tls(acceptor, credentials, socket, link)).await;
    }

    /// `credentials` has seen no reload later than the one that `acceptor` comes from.
    async fn converse_over_tls(
        &self,
        acceptor: TlsAcceptor,
        credentials: credentials::Current,
        socket: TcpStream,
        mut link: Link,
    ) {
        let peer = link.peer;
        let handshake = self.handshakes.accept(acceptor, socket, peer);
        let Some(Some(stream)) = self.stopping.run_until_cancelled(handshake).await else { return };
        let Some([own, intermediates @ ..]) = stream.get_ref().1.peer_certificates() else {
            return self.converse(stream, link).await;
        };
        link.certificate = Some(hex::encode(&Sha256::digest(own)[..8]));
        // In a task of its own, or it would be polled for every frame.
        let distrust = tokio::spawn(distrust(credentials, own.clone(), intermediates.to_vec()));
        tokio::select! {
            () = self.converse(stream, link) => {}
            Ok(cause) = AbortOnDropHandle::new(distrust) => {
                tracing::info!(%peer, %cause, "closing a connection that is no longer trusted");
            }
        }
    }

    async fn converse(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        link: Link,
    ) {
        let (link, is_used) = (Arc::new(link), Arc::new(AtomicBool::new(false)));
        let service = service_fn(|request: http::Request<Incoming>| {
            is_used.store(true, Relaxed);
            let request = request.map(|body| body.map_err(|it| Status::from_error(it.into())));
            self.stack.answer(&link, request).map(Ok::<_, Infallible>)
        });
        let connection = http2::Builder::new(TokioExecutor::new())
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
            // Above the quota, so that a caller is told of that instead of being kept waiting.
            .max_concurrent_streams(2 * CALLS_PER_CONNECTION as u32)
            .timer(link.presence.clone())
            .keep_alive_interval(PING_AFTER)
            .keep_alive_timeout(PING_TIMEOUT)
            .auto_date_header(false)
            .serve_connection(TokioIo::new(stream), service);
        let (is_used, link) = (is_used.clone(), link.clone());
        // A call cannot be cancelled from here, and only closing frees what HTTP/2 has queued.
        let neglected = async move {
            sleep(STALL).await;
            if is_used.load(Relaxed) {
                link.unread_bytes.stuck_for(STALL).await;
            }
        };
        // In a task of its own, or it would be polled for every frame.
        let closing = tokio::spawn(self.stopping.clone().run_until_cancelled_owned(neglected));
        let mut connection = pin!(connection);
        tokio::select! {
            biased;
            _ = &mut connection => return,
            _ = AbortOnDropHandle::new(closing) => {}
        }
        connection.as_mut().graceful_shutdown();
        _ = timeout(DRAIN, connection).await;
    }
}
