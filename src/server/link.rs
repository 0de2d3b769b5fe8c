//! What one connection, and all of them together, may hold.

use std::net::SocketAddr;
use std::sync::Arc;

use super::presence::Presence;
use super::quota::{Quota, Share};
use crate::base::error::Result;
use crate::base::limits::{
    CALLS, CALLS_PER_CONNECTION, CONNECTIONS, HELD_BYTES, HELD_BYTES_PER_CONNECTION,
    PUBLIC_CALLS_PER_CONNECTION, UNREAD_BYTES,
};

#[derive(Clone)]
pub struct Capacity {
    pub connections: Arc<Quota>,
    pub calls: Arc<Quota>,
    pub held_bytes: Arc<Quota>,
}

/// A connection.
pub struct Link {
    pub peer: SocketAddr,
    /// The start of the SHA-256 of the client's certificate, under mutual TLS.
    pub certificate: Option<String>,
    /// Who holds the other end, if the server has an owner and the kernel has said.
    pub user: Option<u32>,
    pub calls: Arc<Quota>,
    /// Those that need no token, and so must not take room from those that have one.
    pub public_calls: Arc<Quota>,
    pub held_bytes: Arc<Quota>,
    pub unread_bytes: Arc<Quota>,
    pub presence: Presence,
    _connection: Share,
}

impl Capacity {
    pub fn new() -> Self {
        Self {
            connections: Quota::new("connections", CONNECTIONS),
            calls: Quota::new("calls and streams in progress", CALLS),
            held_bytes: Quota::new("bytes in uploads, downloads and samples", HELD_BYTES),
        }
    }

    pub fn admit(&self, peer: SocketAddr) -> Result<Link> {
        Ok(Link {
            peer,
            certificate: None,
            user: None,
            calls: self.calls.child("calls and streams on one connection", CALLS_PER_CONNECTION),
            public_calls: Quota::new(
                "health and reflection calls on one connection",
                PUBLIC_CALLS_PER_CONNECTION,
            ),
            held_bytes: self.held_bytes.child(
                "bytes in one connection's uploads, downloads and samples",
                HELD_BYTES_PER_CONNECTION,
            ),
            unread_bytes: self
                .held_bytes
                .child("bytes of unread replies on one connection", UNREAD_BYTES),
            presence: Presence::default(),
            _connection: self.connections.take(1)?,
        })
    }
}
