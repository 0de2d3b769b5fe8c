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

use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioIo;
use tokio::io::AsyncWrite;
use tokio::net::tcp::OwnedWriteHalf;
use tonic::transport::{Channel, Endpoint};
use tower::ServiceExt;

struct Writer {
    socket: OwnedWriteHalf,
    is_calling: Arc<AtomicBool>,
}

/// Whoever starts a call sets `is_calling`.
pub fn connect_lazily(to: &Endpoint, timeout: Duration, is_calling: Arc<AtomicBool>) -> Channel {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(timeout));
    to.connect_with_connector_lazy(tcp.map_response(move |connected: TokioIo<_>| {
        let (reader, socket) = tokio::net::TcpStream::into_split(connected.into_inner());
        TokioIo::new(tokio::io::join(reader, Writer { socket, is_calling }))
    }))
}

impl AsyncWrite for Writer {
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
        Pin::new(&mut self.socket).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}
