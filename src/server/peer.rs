//! Another server of the cluster, as one that calls are forwarded to.
#![cfg_attr(not(feature = "etcd"), allow(dead_code))]

use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use http::header::{AUTHORIZATION, HeaderMap, HeaderValue};
use prometheus_client::metrics::counter::Counter;
use tokio_util::sync::CancellationToken;
use tonic::body::Body;
use tonic::metadata::MetadataMap;
use tonic::transport::{Channel, ClientTlsConfig, Endpoint};
use tonic::{Code, Status};
use tower::ServiceExt;

use super::layers::Origin;
use crate::error::{Error, Result, ensure, error};
use crate::limits::{CALLS_PER_CONNECTION, CONNECTIONS};
use crate::wire::{self, ReserveStream, pb, refusal_in};

const HOPS_HEADER: &str = "seedbank-hops";
const LEASE_HEADER: &str = "seedbank-owner-lease";
const CLIENT_HEADER: &str = "seedbank-forwarded-for";
/// A server that has just let go of a run passes calls on once more.
const MOST_HOPS: u8 = 3;
/// Enough to carry a stream for each of our own connections.
const CHANNELS: usize = CONNECTIONS / CALLS_PER_CONNECTION;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
const KEEPALIVE: Duration = Duration::from_secs(5);
/// Callers share a connection here, so one that does not read must not use up its window.
const STREAM_WINDOW_BYTES: u32 = 256 << 10;

/// How a call got here, by its own account.
#[derive(Clone, Copy)]
pub struct Route {
    hops: u8,
    /// That of the server it was meant for. Another may answer at the same address.
    pub lease: Option<i64>,
    pub client: Option<SocketAddr>,
}

pub struct Peer {
    lease: i64,
    address: String,
    endpoint: Endpoint,
    channels: [OnceLock<Channel>; CHANNELS],
    turn: AtomicUsize,
    /// Cancelled when its lease has ended. A paused server would keep its callers waiting.
    pub gone: CancellationToken,
    /// Whatever was known of its runs before the last failure is asked of etcd again.
    failures: AtomicU64,
    forwarded: Counter,
}

/// One caller's reservation stream to an owner.
#[derive(Default)]
pub struct Relay(Option<(Arc<Peer>, ReserveStream)>);

impl Route {
    pub fn from_headers(headers: &HeaderMap) -> Self {
        let text = |name| headers.get(name)?.to_str().ok();
        Self {
            hops: text(HOPS_HEADER).and_then(|it| it.parse().ok()).unwrap_or_default(),
            lease: text(LEASE_HEADER).and_then(|it| it.parse().ok()),
            client: text(CLIENT_HEADER).and_then(|it| it.parse().ok()),
        }
    }
}

impl Peer {
    pub fn new(
        lease: i64,
        address: &str,
        tls: Option<&ClientTlsConfig>,
        forwarded: Counter,
    ) -> Result<Self> {
        let endpoint = wire::endpoint(address, tls)?
            .connect_timeout(CONNECT_TIMEOUT)
            .http2_keep_alive_interval(KEEPALIVE)
            .keep_alive_timeout(KEEPALIVE)
            .initial_stream_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(STREAM_WINDOW_BYTES * CALLS_PER_CONNECTION as u32);
        let (channels, turn, gone, failures) = Default::default();
        Ok(Self {
            lease,
            address: address.to_owned(),
            endpoint,
            channels,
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
        head.headers.extend(self.onward_headers(origin)?);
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

    fn onward_headers(&self, origin: &Origin) -> Result<HeaderMap> {
        let Route { hops, client, .. } = origin.route;
        ensure!(hops < MOST_HOPS, Unavailable, "the run is changing owners");
        let client = client.unwrap_or(origin.link.peer).to_string();
        let mut headers = HeaderMap::new();
        headers.insert(HOPS_HEADER, u16::from(hops + 1).into());
        headers.insert(LEASE_HEADER, self.lease.into());
        headers.insert(CLIENT_HEADER, HeaderValue::try_from(client).expect("an address is ASCII"));
        headers.extend(origin.authorization.clone().map(|token| (AUTHORIZATION, token)));
        Ok(headers)
    }

    fn channel(&self) -> Channel {
        let channel = &self.channels[self.turn.fetch_add(1, Relaxed) % CHANNELS];
        channel.get_or_init(|| self.endpoint.connect_lazy()).clone()
    }

    async fn attempt<T>(&self, call: impl Future<Output = Result<T, Status>>) -> Result<T> {
        self.forwarded.inc();
        let outcome = self.gone.run_until_cancelled(call).await;
        outcome.unwrap_or_else(|| Err(Status::unavailable("its lease has ended"))).map_err(
            |status| {
                let cause = refusal_in(&status).unwrap_or_else(|| self.unreachable(&status));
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
                MetadataMap::from_headers(owner.onward_headers(origin)?),
            ),
        };
        let reply = owner.attempt(stream.exchange(message)).await?;
        self.0 = Some((owner, stream));
        Ok(reply)
    }
}
