//! The channel to one server, and what its failures mean.

use std::error::Error as _;
use std::io::{
    self,
    ErrorKind::{ConnectionReset, InvalidData, UnexpectedEof},
};
use std::iter::successors;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;
use tonic::transport::Channel;
use tonic::{Code, ConnectError, Request, Status};
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

use super::bearer::Bearer;
use super::socket::Line;
use crate::base::error::{Error, Result, error};
use crate::wire::{Target, refusal_in, root_cause};

pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub struct ServerChannel {
    pub address: String,
    pub target: Target,
    line: Line,
    /// Sent with every call.
    pub bearer: Arc<Bearer>,
}

impl ServerChannel {
    /// A silent server is pinged after `keepalive`, and given up after as long again.
    pub fn new(
        address: &str,
        target: Target,
        keepalive: Duration,
        bearer: Arc<Bearer>,
    ) -> Arc<Self> {
        let line = Line::new(&target, CONNECT_TIMEOUT.min(keepalive), |it| {
            it.http2_keep_alive_interval(keepalive).keep_alive_timeout(keepalive)
        });
        Arc::new(Self { address: address.to_owned(), target, line, bearer })
    }

    /// For one call.
    pub fn channel(&self) -> Channel {
        self.line.channel()
    }

    pub fn request<T>(&self, message: T) -> Request<T> {
        Request::from_parts(self.bearer.metadata(), Default::default(), message)
    }

    /// Whether it is serving. A whole call, since an open port does not yet mean a gRPC server.
    pub async fn probe(&self, patience: Duration) -> Result<bool, String> {
        let mut health = HealthClient::new(self.channel());
        let answer = timeout(patience, health.check(HealthCheckRequest::default())).await;
        let answer = answer.map_err(|_| format!("no reply within {patience:?}"))?;
        answer
            .map(|it| it.get_ref().status() == ServingStatus::Serving)
            .map_err(|it| with_hint(&it))
    }

    pub fn interpret(&self, status: &Status) -> Error {
        refusal_in(status).unwrap_or_else(|| {
            let cause = root_cause(status);
            match status.code() {
                _ if status.source().is_some() => error!(Unavailable, "{cause}"),
                Code::Unavailable
                | Code::Unknown
                | Code::Cancelled
                | Code::Internal
                | Code::DeadlineExceeded => {
                    error!(Unavailable, "{cause}")
                }
                // How tonic reports a message that is too large.
                Code::OutOfRange => error!(LimitExceeded, "{cause}"),
                code => error!(Internal, "{} answered {code:?}: {cause}", self.address),
            }
        })
    }
}

/// A port that is open, and yet gives no answer, is how it looks when only one side speaks TLS or
/// one dislikes the other's certificate.
fn with_hint(status: &Status) -> String {
    let causes = || successors(status.source(), |&cause| cause.source());
    let has_connected = status.source().is_some() && !causes().any(|it| it.is::<ConnectError>());
    let handshake_failed = causes()
        .filter_map(|it| it.downcast_ref::<io::Error>())
        .any(|it| matches!(it.kind(), InvalidData | ConnectionReset | UnexpectedEof));
    match has_connected || handshake_failed {
        true => format!("{}; do the TLS settings match the server's?", root_cause(status)),
        false => root_cause(status),
    }
}
