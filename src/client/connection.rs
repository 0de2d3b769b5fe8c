//! Reaching a server, and trying again when that fails.

use std::error::Error as _;
use std::iter;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use itertools::Itertools;
use tokio::runtime::Handle;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Status};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

use crate::error::{Error, ErrorKind, Result, ensure, error};
use crate::wire::refusal_in;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// A silent peer is pinged after this long, and given up after as long again.
const KEEPALIVE: Duration = Duration::from_secs(10);
const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// Stands in for longer timeouts, which the clock could not add.
const FOREVER: Duration = Duration::from_hours(24 * 365 * 30);

#[derive(Debug)]
pub struct Connection {
    servers: Vec<Server>,
    current: AtomicUsize,
    timeout: Duration,
    pub runtime: Handle,
}

#[derive(Debug)]
struct Server {
    address: String,
    /// Reconnects by itself on the next call after a failure.
    channel: Channel,
}

impl Connection {
    pub fn new(endpoints: &str, timeout: Duration) -> Result<Self> {
        let servers = endpoints.split(',').map(str::trim).map(Server::new).try_collect()?;
        Ok(Self {
            servers,
            current: 0.into(),
            timeout: timeout.min(FOREVER),
            runtime: Handle::current(),
        })
    }

    /// Turns to the first server that answers.
    pub async fn probe(&self) -> Result<()> {
        let mut failures = Vec::new();
        for (index, server) in self.servers.iter().enumerate() {
            match server.probe(self.timeout.min(CONNECT_TIMEOUT)).await {
                Ok(()) => {
                    self.current.store(index, Relaxed);
                    return Ok(());
                }
                Err(cause) => failures.push(format!("{} ({cause})", server.address)),
            }
        }
        Err(error!(Unavailable, "cannot reach a seedbank server at {}", failures.join(" or ")))
    }

    /// When a call that starts now has to give up.
    pub fn deadline(&self) -> Instant {
        Instant::now() + self.timeout
    }

    /// Makes one brief attempt at something that does not have to succeed.
    pub async fn try_once<F: Future>(&self, attempt: impl FnOnce(Channel) -> F) {
        let channel = self.servers[self.current.load(Relaxed)].channel.clone();
        _ = timeout(self.timeout.min(CONNECT_TIMEOUT), attempt(channel)).await;
    }

    /// Repeats `attempt` until a server answers it, so `attempt` must be safe to repeat.
    pub async fn retry<A, F>(
        &self,
        deadline: Instant,
        mut attempt: impl FnMut(Channel) -> F,
    ) -> Result<A>
    where
        F: Future<Output = Result<A, Status>>,
    {
        let mut last_failure = "no reply".to_owned();
        let attempts = async {
            let mut pause = FIRST_PAUSE;
            loop {
                let index = self.current.load(Relaxed);
                let server = &self.servers[index];
                match attempt(server.channel.clone())
                    .await
                    .map_err(|status| server.interpret(&status))
                {
                    Err(cause) if cause.kind() == ErrorKind::Unavailable => {
                        last_failure = cause.to_string()
                    }
                    answer => return answer,
                }
                // Of the calls that fail together, only the first moves on.
                _ = self.current.compare_exchange(
                    index,
                    (index + 1) % self.servers.len(),
                    Relaxed,
                    Relaxed,
                );
                sleep(jittered(pause)).await;
                pause = LONGEST_PAUSE.min(pause * 2);
            }
        };
        timeout_at(deadline, attempts).await.unwrap_or_else(|_| {
            Err(error!(
                Unavailable,
                "no answer from {} within {:?} ({last_failure}); the outcome is unknown",
                self.servers.iter().map(|server| &server.address).join(" or "),
                self.timeout
            ))
        })
    }
}

impl Server {
    fn new(address: &str) -> Result<Self> {
        let has_scheme = address.contains("://");
        let url = if has_scheme { address.to_owned() } else { format!("http://{address}") };
        let endpoint =
            Endpoint::from_shared(url).ok().filter(|it| has_scheme || it.uri().port().is_some());
        let endpoint = endpoint.ok_or_else(|| {
            error!(InvalidArgument, "the endpoint {address:?} is neither host:port nor a URL")
        })?;
        ensure!(
            endpoint.uri().scheme_str() == Some("http"),
            InvalidArgument,
            "the endpoint {address:?} is not an http:// URL; this seedbank has no TLS"
        );
        let channel = endpoint
            .connect_timeout(CONNECT_TIMEOUT)
            .http2_keep_alive_interval(KEEPALIVE)
            .keep_alive_timeout(KEEPALIVE)
            .connect_lazy();
        Ok(Self { address: address.to_owned(), channel })
    }

    /// A whole call, since an open port does not yet mean a gRPC server.
    async fn probe(&self, patience: Duration) -> Result<(), String> {
        let mut health = HealthClient::new(self.channel.clone());
        match timeout(patience, health.check(HealthCheckRequest::default())).await {
            Ok(answer) => answer.map(drop).map_err(|status| root_cause(&status)),
            Err(_) => Err(format!("no reply within {patience:?}")),
        }
    }

    fn interpret(&self, status: &Status) -> Error {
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

fn root_cause(status: &Status) -> String {
    let causes = iter::successors(status.source(), |&cause| cause.source());
    causes.last().map_or_else(|| status.message().to_owned(), ToString::to_string)
}

/// Keeps a thousand workers from coming back in step.
fn jittered(pause: Duration) -> Duration {
    let fraction = f64::from(getrandom::u32().unwrap_or_default()) / f64::from(u32::MAX);
    pause.mul_f64(0.5 + fraction / 2.0)
}
