//! From a server's name to a connection with one of its addresses.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::net::lookup_host;
use tokio::time::{sleep, timeout};
use tonic::transport::Uri;

use super::open_sockets::ListedSocket;

/// How long an address may be silent before the next is tried as well, as in RFC 8305.
const HEAD_START: Duration = Duration::from_millis(250);

/// `patience` starts once the name has been looked up.
pub async fn dial(uri: Uri, patience: Duration) -> io::Result<ListedSocket> {
    let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
    let default_port = if uri.scheme_str() == Some("https") { 443 } else { 80 };
    let addresses = lookup_host((host, uri.port_u16().unwrap_or(default_port))).await?;
    timeout(patience, first_to_accept(addresses.collect())).await?
}

async fn first_to_accept(addresses: Vec<SocketAddr>) -> io::Result<ListedSocket> {
    let (mut untried, mut attempts) = (addresses.into_iter(), FuturesUnordered::new());
    let mut failure = io::Error::other("the name has no address");
    loop {
        attempts.extend(untried.next().map(ListedSocket::connect));
        tokio::select! {
            outcome = attempts.next() => match outcome {
                Some(Ok(socket)) => return Ok(socket),
                Some(Err(cause)) => failure = cause,
                None => return Err(failure),
            },
            () = sleep(HEAD_START), if untried.len() > 0 => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::net::{TcpListener, TcpSocket, TcpStream};

    use super::*;

    fn bound() -> (SocketAddr, TcpSocket) {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
        (socket.local_addr().unwrap(), socket)
    }

    /// A listener whose queue is full ignores further callers.
    async fn silent() -> (SocketAddr, (TcpListener, TcpStream)) {
        let (address, socket) = bound();
        (address, (socket.listen(0).unwrap(), TcpStream::connect(address).await.unwrap()))
    }

    #[tokio::test]
    async fn addresses_that_refuse_or_are_silent_are_passed_over() {
        let ((refusing, _closed), (silent, _full), (open, socket)) =
            (bound(), silent().await, bound());
        let _listener = socket.listen(1).unwrap();
        let mut connected = first_to_accept(vec![refusing, silent, open]).await.unwrap();
        assert_eq!(connected.stream().peer_addr().unwrap(), open);
    }

    #[tokio::test]
    async fn a_failure_says_whether_the_server_refused_or_was_silent() {
        let ((refusing, _closed), (silent, _full)) = (bound(), silent().await);
        for (address, kind) in
            [(refusing, io::ErrorKind::ConnectionRefused), (silent, io::ErrorKind::TimedOut)]
        {
            let outcome = dial(format!("http://{address}").parse().unwrap(), HEAD_START).await;
            assert_eq!(outcome.err().map(|it| it.kind()), Some(kind));
        }
    }
}
