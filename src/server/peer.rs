//! Another server of the cluster, as one that calls are forwarded to.
#![cfg_attr(not(feature = "etcd"), allow(dead_code))]

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use prometheus_client::metrics::counter::Counter;
use tokio_util::sync::CancellationToken;
use tonic::body::Body;
use tonic::metadata::MetadataMap;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Status};
use tower::ServiceExt;

use super::origin::Origin;
use crate::base::error::{Error, Result, error};
use crate::base::limits::{CALLS_PER_CONNECTION, CONNECTIONS};
use crate::client::Line;
use crate::wire::{self, Connector, ReserveStream, Target, pb, refusal_in};

/// Enough to carry a stream for each of our own connections.
const LINES: usize = CONNECTIONS / CALLS_PER_CONNECTION;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
const KEEPALIVE: Duration = Duration::from_secs(5);
/// Callers share a connection here, so one that does not read must not use up its window.
const STREAM_WINDOW_BYTES: u32 = 256 << 10;

pub struct Peer {
    lease: i64,
    address: String,
    target: Target,
    lines: [OnceLock<Line>; LINES],
    turn: AtomicUsize,
    /// Cancelled when its lease has ended. A paused server would keep its callers waiting.
    pub gone: CancellationToken,
    /// Whatever was known of its runs before the last failure is asked of etcd again.
    failures: AtomicU64,
    forwarded: Counter,
}

/// How this server calls the others.
#[derive(Clone)]
pub struct Reach {
    pub tls: Option<Connector>,
    /// A forwarded call carries its caller's token.
    pub keeps_tokens_on_loopback: bool,
}

/// One caller's reservation stream to an owner.
#[derive(Default)]
pub struct Relay(Option<(Arc<Peer>, ReserveStream)>);

impl Peer {
    pub fn new(lease: i64, address: &str, reach: &Reach, forwarded: Counter) -> Result<Self> {
        let target = reach.target(address)?;
        let (lines, turn, gone, failures) = Default::default();
        Ok(Self {
            lease,
            address: address.to_owned(),
            target,
            lines,
            turn,
            gone,
            failures,
            forwarded,
        })
    }

    pub fn failures(&self) -> u64 {
        self.failures.load(Relaxed)
    }

    pub async fn pass_on(
        &self,
        request: http::Request<Body>,
        origin: &Origin,
    ) -> Result<http::Response<Body>> {
        let (mut head, body) = request.into_parts();
        head.extensions.clear();
        head.headers.extend(origin.onward_headers(self.lease)?);
        self.attempt(async {
            let sent = self.channel().oneshot(http::Request::from_parts(head, body));
            let response = sent.await.map_err(|cause| Status::from_error(cause.into()))?;
            match Status::from_header_map(response.headers()) {
                Some(status) if status.code() == Code::Unavailable => Err(status),
                _ => Ok(response),
            }
        })
        .await
    }

    fn channel(&self) -> Channel {
        let line = &self.lines[self.turn.fetch_add(1, Relaxed) % LINES];
        line.get_or_init(|| Line::new(&self.target, CONNECT_TIMEOUT, tune)).channel()
    }

    async fn attempt<T>(&self, call: impl Future<Output = Result<T, Status>>) -> Result<T> {
        self.forwarded.inc();
        let outcome = self.gone.run_until_cancelled(call).await;
        outcome.unwrap_or_else(|| Err(Status::unavailable("its lease has ended"))).map_err(
            |status| {
                let cause = refusal_in(&status).unwrap_or_else(|| self.unreachable(&status));
                // The owner has been reached, and its refusal is the caller's business.
                if cause.kind().is_about_access() {
                    return cause;
                }
                let failures = self.failures.fetch_add(1, Relaxed) + 1;
                if failures.is_power_of_two() {
                    tracing::warn!(owner = self.address, failures, %cause, "cannot forward");
                }
                cause
            },
        )
    }

    fn unreachable(&self, status: &Status) -> Error {
        let (address, cause) = (&self.address, wire::root_cause(status));
        error!(Unavailable, "no answer from the run's owner at {address}: {cause}")
    }
}

fn tune(endpoint: Endpoint) -> Endpoint {
    endpoint
        .http2_keep_alive_interval(KEEPALIVE)
        .keep_alive_timeout(KEEPALIVE)
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(STREAM_WINDOW_BYTES * CALLS_PER_CONNECTION as u32)
}

impl Reach {
    pub fn target(&self, address: &str) -> Result<Target> {
        let target = Target::new(address, self.tls.as_ref())?;
        if self.keeps_tokens_on_loopback {
            target.check_fit_for_tokens()?;
        }
        Ok(target)
    }
}

impl Relay {
    /// Waits for the reply, so that a stream's messages stay in order wherever their runs are.
    pub async fn exchange(
        &mut self,
        owner: Arc<Peer>,
        origin: &Origin,
        message: pb::ReserveStreamRequest,
    ) -> Result<pb::ReserveStreamResponse> {
        let mut stream = match self.0.take() {
            Some((peer, stream)) if Arc::ptr_eq(&peer, &owner) => stream,
            _ => ReserveStream::new(
                owner.channel(),
                MetadataMap::from_headers(origin.onward_headers(owner.lease)?),
            ),
        };
        let reply = owner.attempt(stream.exchange(message)).await?;
        self.0 = Some((owner, stream));
        Ok(reply)
    }
}
