//! A TCP proxy that can lose replies, and hold traffic back.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use tokio::io::{self, AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, watch};

pub struct Proxy {
    pub address: String,
    control: Arc<Control>,
}

#[derive(Default)]
struct Control {
    muted: AtomicBool,
    cut: Notify,
    /// Connections whose first bytes hold this text stand still. What they sent arrives later.
    held: watch::Sender<Option<String>>,
    /// Everything is held once this many more bytes have gone to the server.
    allowance: Mutex<Option<usize>>,
    /// All that has gone to the server.
    sent: Mutex<Vec<u8>>,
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

    pub fn hold(&self, marker: Option<&str>) {
        *self.control.allowance.lock().unwrap() = None;
        self.control.held.send_replace(marker.map(str::to_owned));
    }

    #[cfg(feature = "etcd")]
    pub fn sent(&self) -> Vec<u8> {
        self.control.sent.lock().unwrap().clone()
    }

    #[cfg(feature = "etcd")]
    pub fn hold_after(&self, bytes: usize) {
        *self.control.allowance.lock().unwrap() = Some(bytes);
    }
}

async fn relay(mut client: TcpStream, server: String, control: Arc<Control>) -> io::Result<()> {
    let cut = control.cut.notified();
    let mut server = TcpStream::connect(server).await?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    let ((mut from_client, mut to_client), (mut from_server, mut to_server)) =
        (client.split(), server.split());
    let mut opening = vec![0; 4096];
    let length = from_client.peek(&mut opening).await?;
    let opening = String::from_utf8_lossy(&opening[..length]).into_owned();
    let until_free = async || {
        let is_free = |held: &Option<String>| held.as_ref().is_none_or(|it| !opening.contains(it));
        _ = control.held.subscribe().wait_for(is_free).await;
    };
    let requests = async {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(length @ 1..) = from_client.read(&mut buffer).await {
            if let Some(left) = &mut *control.allowance.lock().unwrap() {
                *left = left.saturating_sub(length);
                control.held.send_modify(|held| *held = (*left == 0).then(String::new));
            }
            until_free().await;
            control.sent.lock().unwrap().extend(&buffer[..length]);
            if to_server.write_all(&buffer[..length]).await.is_err() {
                break;
            }
        }
    };
    let replies = async {
        let mut buffer = vec![0; 1 << 16];
        loop {
            let length = from_server.read(&mut buffer).await.unwrap_or(0);
            if control.muted.load(SeqCst) {
                std::future::pending::<()>().await;
            }
            until_free().await;
            if length == 0 || to_client.write_all(&buffer[..length]).await.is_err() {
                break;
            }
        }
    };
    tokio::select! {
        () = cut => {}
        () = replies => {}
        () = requests => {}
    }
    Ok(())
}
