//! The list of this process's sockets to servers, for a forked child that has to let go of them.
//!
//! A socket is opened and listed under one lock, and it leaves the list before it is closed. So
//! whoever holds that lock sees every live connection, and no number that another file has taken.

use std::collections::BTreeSet;
use std::net::{Shutdown, SocketAddr};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::{Mutex, MutexGuard};
use std::{io, mem};

use rustix::io::Errno;
use socket2::{Domain, SockRef, Socket, Type};
use tokio::net::TcpStream;

static DESCRIPTORS: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());

/// While this is held, no client in the process opens or closes a socket.
pub struct OpenSockets(MutexGuard<'static, BTreeSet<RawFd>>);

impl OpenSockets {
    /// Waits for any other holder, none of which waits on the network.
    pub fn lock() -> Self {
        Self(DESCRIPTORS.lock().expect("no holder panics"))
    }

    /// Empties the list, in a child whose inherited clients will never be used or dropped.
    pub fn disown(mut self) -> BTreeSet<RawFd> {
        mem::take(&mut self.0)
    }
}

/// A connection that is on the list for as long as it lives.
pub struct ListedSocket(TcpStream);

impl ListedSocket {
    pub async fn connect(address: SocketAddr) -> io::Result<Self> {
        let socket = Self::start_connecting(address)?;
        socket.0.writable().await?;
        socket.0.take_error()?.map_or(Ok(socket), Err)
    }

    /// tokio's own `connect` would close the socket on a failure, while it is still listed.
    fn start_connecting(address: SocketAddr) -> io::Result<Self> {
        let mut open = OpenSockets::lock();
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        socket.set_nonblocking(true)?;
        socket.set_tcp_nodelay(true)?;
        if let Err(cause) = socket.connect(&address.into())
            && Errno::from_io_error(&cause) != Some(Errno::INPROGRESS)
        {
            return Err(cause);
        }
        let stream = TcpStream::from_std(socket.into())?;
        open.0.insert(stream.as_raw_fd());
        Ok(Self(stream))
    }

    pub fn stream(&mut self) -> &mut TcpStream {
        &mut self.0
    }
}

impl Drop for ListedSocket {
    fn drop(&mut self) {
        // Ends the connection even if a child is forked between here and the close.
        _ = SockRef::from(&self.0).shutdown(Shutdown::Write);
        OpenSockets::lock().0.remove(&self.0.as_raw_fd());
    }
}
