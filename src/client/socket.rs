//! A connection that sends a call's headers and its first message together.
//!
//! HTTP/2 writes the headers as soon as it has opened a stream, and only then takes the message.
//! So each call would cost two packets, and wake the server twice. Under TLS it still does.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::TryFutureExt;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tonic::transport::{Channel, Endpoint};
use tower::service_fn;

use super::dial::dial;
use super::open_sockets::ListedSocket;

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

impl Line {
    pub fn new(to: &Endpoint, connect_timeout: Duration) -> Self {
        let is_calling = Arc::<AtomicBool>::default();
        let shared = is_calling.clone();
        let channel = to.connect_with_connector_lazy(service_fn(move |uri| {
            let is_calling = shared.clone();
            dial(uri, connect_timeout)
                .map_ok(|socket| TokioIo::new(Coalescing { socket, is_calling }))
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

impl AsyncWrite for Coalescing {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        if self.is_calling.swap(false, Relaxed) {
            // The task that has the message is ready by now, and this lets it go first.
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        Pin::new(self.socket.stream()).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(self.socket.stream()).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(self.socket.stream()).poll_shutdown(context)
    }
}
