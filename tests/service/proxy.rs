//! A TCP proxy that can lose replies.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use tokio::io::{self, AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Notify;

pub struct Proxy {
    pub address: String,
    control: Arc<Control>,
}

#[derive(Default)]
struct Control {
    muted: AtomicBool,
    cut: Notify,
}

impl Proxy {
    pub async fn to(server: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let proxy =
            Self { address: listener.local_addr().unwrap().to_string(), control: Arc::default() };
        let (server, control) = (server.to_owned(), proxy.control.clone());
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(relay(client, server.clone(), control.clone()));
            }
        });
        proxy
    }

    /// Lets `call` reach the server but drops its reply. Once `meanwhile` is done, breaks the
    /// connection, and returns what the call makes of that.
    pub async fn losing_reply<T>(
        &self,
        call: impl Future<Output = T>,
        meanwhile: impl Future,
    ) -> T {
        self.control.muted.store(true, SeqCst);
        let mut call = std::pin::pin!(call);
        tokio::select! {
            _ = &mut call => panic!("the call ended without a reply"),
            _ = meanwhile => {}
        }
        self.control.muted.store(false, SeqCst);
        self.control.cut.notify_waiters();
        call.await
    }
}

async fn relay(mut client: TcpStream, server: String, control: Arc<Control>) -> io::Result<()> {
    let cut = control.cut.notified();
    let mut server = TcpStream::connect(server).await?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    let ((mut from_client, mut to_client), (mut from_server, mut to_server)) =
        (client.split(), server.split());
    let replies = async {
        let mut buffer = [0; 4096];
        loop {
            let length = from_server.read(&mut buffer).await.unwrap_or(0);
            if control.muted.load(SeqCst) {
                std::future::pending::<()>().await;
            }
            if length == 0 || to_client.write_all(&buffer[..length]).await.is_err() {
                break;
            }
        }
    };
    tokio::select! {
        () = cut => {}
        () = replies => {}
        _ = io::copy(&mut from_client, &mut to_server) => {}
    }
    Ok(())
}
