//! Which user holds the other end of a loopback connection. The kernel knows, so the caller has
//! nothing to send, and any gRPC client will do.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::net::{IpAddr, SocketAddr};

use itertools::Itertools;
use netlink_packet_core::{NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_sock_diag::SockDiagMessage;
use netlink_packet_sock_diag::constants::{AF_INET, AF_INET6, IPPROTO_TCP};
use netlink_packet_sock_diag::inet::{ExtensionFlags, InetRequest, SocketId, StateFlags};
use netlink_sys::protocols::NETLINK_SOCK_DIAG;
use tokio::net::TcpStream;

use super::overflow;
use crate::base::blocking;

/// `INET_DIAG_NOCOOKIE`, which matches any socket.
const ANY_COOKIE: [u8; 8] = [0xff; 8];
const TABLES: [&str; 2] = ["/proc/net/tcp", "/proc/net/tcp6"];

/// A socket's own address, and the one that it is connected to.
type Ends = [SocketAddr; 2];

/// A socket as the kernel describes it.
struct Entry {
    ends: Ends,
    user: u32,
    inode: u64,
}

/// None if the caller has hung up, or the kernel does not say.
pub async fn user_behind(socket: &TcpStream) -> Option<u32> {
    let theirs = [socket.peer_addr().ok()?, socket.local_addr().ok()?].map(plain);
    let entry = match look_up(theirs) {
        Ok(entry) => entry,
        // Sandboxes and small kernels have only the tables, which take longer with every socket.
        Err(_) => blocking::run(move || search_tables(theirs)).await.ok()??,
    };
    // While our end is connected, no newer socket can have had the same addresses.
    socket.peer_addr().ok()?;
    let user = entry.holder_of(theirs)?;
    let is_certain = !overflow::may_be_mistaken_for_us(user)
        || blocking::run(move || overflow::is_held_by_us(entry.inode)).await.ok()?;
    is_certain.then_some(user)
}

impl Entry {
    /// A lookup settles for a listener on the same port. And a socket that has been closed has no
    /// inode, and may be reported as root's.
    fn holder_of(&self, ends: Ends) -> Option<u32> {
        (self.ends.map(plain) == ends && self.inode != 0).then_some(self.user)
    }

    /// From a line of a table, whose columns proc_net(5) describes.
    fn parse(line: &str) -> Option<Self> {
        let (_, own, other, _, _, _, _, user, _, inode) = line.split_whitespace().next_tuple()?;
        let ends = [parse_address(own)?, parse_address(other)?];
        Some(Self { ends, user: user.parse().ok()?, inode: inode.parse().ok()? })
    }
}

/// Asks sock_diag(7), which has answered by the time that the question is sent.
fn look_up(ends @ [own, other]: Ends) -> io::Result<Entry> {
    let mut question = NetlinkMessage::from(SockDiagMessage::InetRequest(InetRequest {
        family: if own.is_ipv4() { AF_INET } else { AF_INET6 },
        protocol: IPPROTO_TCP,
        extensions: ExtensionFlags::empty(),
        states: StateFlags::all(),
        socket_id: SocketId {
            source_address: own.ip(),
            source_port: own.port(),
            destination_address: other.ip(),
            destination_port: other.port(),
            interface_id: 0,
            cookie: ANY_COOKIE,
        },
    }));
    question.header.flags = NLM_F_REQUEST;
    question.finalize();
    let mut bytes = vec![0; question.buffer_len()];
    question.serialize(&mut bytes);

    let kernel = netlink_sys::Socket::new(NETLINK_SOCK_DIAG)?;
    kernel.set_non_blocking(true)?;
    kernel.connect(&netlink_sys::SocketAddr::new(0, 0))?;
    kernel.send(&bytes, 0)?;
    let answer = NetlinkMessage::deserialize(&kernel.recv_from_full()?.0);
    let NetlinkPayload::InnerMessage(SockDiagMessage::InetResponse(found)) =
        answer.map_err(io::Error::other)?.payload
    else {
        return Err(io::Error::other(format!("the kernel has no socket {ends:?}")));
    };
    let id = found.header.socket_id;
    let ends = [(id.source_address, id.source_port), (id.destination_address, id.destination_port)];
    Ok(Entry {
        ends: ends.map(Into::into),
        user: found.header.uid,
        inode: found.header.inode.into(),
    })
}

fn search_tables(ends: Ends) -> Option<Entry> {
    let tables = TABLES.into_iter().flat_map(File::open);
    let lines = tables.flat_map(|table| BufReader::new(table).lines().map_while(Result::ok));
    lines.filter_map(|line| Entry::parse(&line)).find(|it| it.holder_of(ends).is_some())
}

/// The tables print each 32 bits of an address as a number in this machine's byte order.
fn parse_address(text: &str) -> Option<SocketAddr> {
    let (host, port) = text.split_once(':')?;
    let host = hex::decode(host).ok()?;
    let words = host.as_chunks().0.iter();
    let bytes = words.flat_map(|&word| u32::from_be_bytes(word).to_ne_bytes()).collect_vec();
    let host = (<[u8; 4]>::try_from(&bytes[..]).map(IpAddr::from))
        .or_else(|_| <[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from));
    Some((host.ok()?, u16::from_str_radix(port, 16).ok()?).into())
}

/// An IPv6 socket may be connected over IPv4, as those of gRPC's C library and of Java are.
fn plain(address: SocketAddr) -> SocketAddr {
    (address.ip().to_canonical(), address.port()).into()
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn both_sources_name_the_user_of_a_socket_until_it_is_closed() {
        let me = rustix::process::geteuid().as_raw();
        for dialed in ["127.0.0.1", "::ffff:127.0.0.1"] {
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            let server = listener.local_addr().unwrap();
            let client = TcpStream::connect((dialed, server.port())).unwrap();
            let (_accepted, caller) = listener.accept().unwrap();
            let holders = |ends| {
                [look_up(ends).ok(), search_tables(ends)].map(|entry| entry?.holder_of(ends))
            };
            assert_eq!(holders([caller, server]), [Some(me); 2]);
            let never_connected = ([127, 0, 0, 1], 1).into();
            assert_eq!(holders([server, never_connected]), [None; 2]);
            drop(client);
            assert_eq!(holders([caller, server]), [None; 2]);
        }
    }
}
