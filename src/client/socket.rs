//! A connection that sends a call's headers and its first message together.
//!
//! HTTP/2 writes the headers as soon as it has opened a stream, and only then takes the message.
//! So each call would cost two packets, and wake the server twice. Under TLS it still does.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tonic::transport::{Channel, Endpoint};
use tower::service_fn;

use super::dial::dial;
use super::open_sockets::ListedSocket;
use crate::wire::Target;

/// The way to one server. It connects for the first call, and for the next after a failure.
#[derive(Debug)]
pub struct Line {
    channel: Channel,
    is_calling: Arc<AtomicBool>,
}

struct Coalescing {
    socket: ListedSocket,
    is_calling: Arc<AtomicBool>,
}

trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}
impl<S: AsyncRead + AsyncWrite + Unpin + Send> Stream for S {}

impl Line {
    /// `tune` sets the options of HTTP/2.
    pub fn new(
        to: &Target,
        connect_timeout: Duration,
        tune: impl Fn(Endpoint) -> Endpoint,
    ) -> Self {
        let is_calling = Arc::<AtomicBool>::default();
        // Given an https:// URL, tonic would add its own TLS.
        let endpoint = tune(Endpoint::from_static("http://unused.invalid").origin(to.uri.clone()));
        let (shared, to) = (is_calling.clone(), to.clone());
        let channel = endpoint.connect_with_connector_lazy(service_fn(move |_| {
            let (is_calling, Target { uri, tls }) = (shared.clone(), to.clone());
            async move {
                let socket = Coalescing { socket: dial(uri, connect_timeout).await?, is_calling };
                let stream: Box<dyn Stream> = match tls {
                    Some((connector, name)) => Box::new(connector.secure(name, socket).await?),
                    None => Box::new(socket),
                };
                io::Result::Ok(TokioIo::new(stream))
            }
        }));
        Self { channel, is_calling }
    }

    /// For one call.
    pub fn channel(&self) -> Channel {
        self.is_calling.store(true, Relaxed);
        self.channel.clone()
    }
}

impl AsyncRead for Coalescing {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(self.socket.stream()).poll_read(context, buffer)
    }
}

impl Coalescing {
    fn poll_turn(&self, context: &mut Context<'_>) -> Poll<()> {
        if self.is_calling.swap(false, Relaxed) {
            // The task that has the message is ready by now, and this lets it go first.
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        Poll::Ready(())
    }
}

impl AsyncWrite for Coalescing {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_turn(context));
        Pin::new(self.socket.stream()).poll_write(context, bytes)
    }

    /// A handshake that fails gets one last write, whose last piece tells the server why.
    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        pieces: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_turn(context));
        Pin::new(self.socket.stream()).poll_write_vectored(context, pieces)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(self.socket.stream()).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(self.socket.stream()).poll_shutdown(context)
    }
}
