//! Choosing a server, and trying again when it fails.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use itertools::Itertools;
use tokio::runtime::Handle;
use tokio::sync::OnceCell;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tonic::Status;

use super::background::Background;
use super::bearer::Bearer;
use super::server_channel::{CONNECT_TIMEOUT, ServerChannel};
use crate::base::error::{Error, Result, error};
use crate::wire::Target;

const KEEPALIVE: Duration = Duration::from_secs(10);
/// When there is another server to turn to.
const BRIEF_KEEPALIVE: Duration = Duration::from_secs(2);
/// A holder must give up a silent server, and find the next, well within a term.
const HOLDERS_KEEPALIVE: Duration = Duration::from_millis(750);
/// How long each server has to answer the first probe before the next is asked as well.
const HEAD_START: Duration = Duration::from_millis(250);
const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// Stands in for longer timeouts, which the clock could not add.
const FOREVER: Duration = Duration::from_hours(24 * 365 * 30);

#[derive(Debug)]
pub struct Connection {
    servers: Vec<Arc<ServerChannel>>,
    current: AtomicUsize,
    pub timeout: Duration,
    pub runtime: Handle,
    /// Started by the first lease.
    pub background: OnceCell<Arc<Background>>,
}

impl Connection {
    /// Each server comes with its address as the user wrote it.
    pub fn new(servers: Vec<(&str, Target)>, timeout: Duration, bearer: &Arc<Bearer>) -> Self {
        let keepalive = if servers.len() > 1 { BRIEF_KEEPALIVE } else { KEEPALIVE };
        Self::pinging(servers, timeout, bearer, keepalive)
    }

    fn pinging(
        servers: Vec<(&str, Target)>,
        timeout: Duration,
        bearer: &Arc<Bearer>,
        keepalive: Duration,
    ) -> Self {
        let server =
            |(address, target)| ServerChannel::new(address, target, keepalive, bearer.clone());
        Self {
            servers: servers.into_iter().map(server).collect(),
            current: 0.into(),
            timeout: timeout.min(FOREVER),
            runtime: Handle::current(),
            background: OnceCell::new(),
        }
    }

    /// Another connection to the same servers, on the current runtime, whose calls never give up.
    pub fn tireless_twin(&self) -> Self {
        let servers = self.servers.iter().map(|it| (&*it.address, it.target.clone())).collect();
        let twin = Self::pinging(servers, FOREVER, &self.servers[0].bearer, HOLDERS_KEEPALIVE);
        Self { current: self.current.load(Relaxed).into(), ..twin }
    }

    /// Turns to the first server that answers, or that is serving if it must be, and names it.
    pub async fn probe(&self, must_serve: bool) -> Result<&str> {
        let probe = async |index: usize| {
            if index > 0 {
                sleep(HEAD_START * index as u32).await;
            }
            (index, self.servers[index].probe(self.timeout.min(CONNECT_TIMEOUT)).await)
        };
        let mut probes: FuturesUnordered<_> = (0..self.servers.len()).map(probe).collect();
        let mut failures = Vec::new();
        while let Some((index, outcome)) = probes.next().await {
            match outcome {
                Ok(is_serving) if is_serving || !must_serve => {
                    self.current.store(index, Relaxed);
                    return Ok(&self.servers[index].address);
                }
                Ok(_) => failures.push(format!("{} (NOT_SERVING)", self.servers[index].address)),
                Err(cause) => failures.push(format!("{} ({cause})", self.servers[index].address)),
            }
        }
        Err(error!(Unavailable, "cannot reach a seedbank server at {}", failures.join(" or ")))
    }

    /// When a call that starts now has to give up.
    pub fn deadline(&self) -> Instant {
        Instant::now() + self.timeout
    }

    /// Makes one brief attempt at something that does not have to succeed.
    pub async fn try_once<F: Future>(&self, attempt: impl FnOnce(Arc<ServerChannel>) -> F) {
        let server = self.servers[self.current.load(Relaxed)].clone();
        _ = timeout(self.timeout.min(CONNECT_TIMEOUT), attempt(server)).await;
    }

    /// Repeats `attempt` until a server answers it, so `attempt` must be safe to repeat.
    pub async fn retry<A, F>(
        &self,
        deadline: Instant,
        mut attempt: impl FnMut(Arc<ServerChannel>) -> F,
    ) -> Result<A>
    where
        F: Future<Output = Result<A, Status>>,
    {
        let mut last_failure = None;
        let attempts = async {
            let mut pause = FIRST_PAUSE;
            loop {
                let index = self.current.load(Relaxed);
                let server = &self.servers[index];
                let token = server.bearer.version();
                match attempt(server.clone()).await.map_err(|status| server.interpret(&status)) {
                    Err(cause) if cause.kind().is_passing() => last_failure = Some(cause),
                    Err(cause) if cause.kind().is_about_access() => {
                        match server.bearer.replace(token) {
                            Ok(true) => continue,
                            read => {
                                return Err(turned_away(cause, read.err(), last_failure.is_some()));
                            }
                        }
                    }
                    answer => return answer,
                }
                // Of the calls that fail together, only the first moves on.
                let next = (index + 1) % self.servers.len();
                _ = self.current.compare_exchange(index, next, Relaxed, Relaxed);
                sleep(jittered(pause)).await;
                pause = LONGEST_PAUSE.min(pause * 2);
            }
        };
        timeout_at(deadline, attempts).await.unwrap_or_else(|_| {
            Err(self.no_answer(last_failure.map_or("no reply".into(), |cause| cause.to_string())))
        })
    }

    pub fn no_answer(&self, cause: impl Display) -> Error {
        let (servers, timeout) =
            (self.servers.iter().map(|it| &it.address).join(" or "), self.timeout);
        error!(
            Unavailable,
            "no answer from {servers} within {timeout:?} ({cause}); the outcome is unknown"
        )
    }
}

/// A caller that is turned away at the door learns nothing of its earlier attempts.
fn turned_away(cause: Error, bad_token_file: Option<Error>, has_retried: bool) -> Error {
    let doubt = has_retried.then(|| "an earlier attempt may have taken effect".to_owned());
    let more = bad_token_file.map(|it| it.to_string()).into_iter().chain(doubt);
    Error::new(cause.kind(), std::iter::once(cause.to_string()).chain(more).join("; "))
}

/// Keeps a thousand workers from coming back in step.
fn jittered(pause: Duration) -> Duration {
    let fraction = f64::from(getrandom::u32().unwrap_or_default()) / f64::from(u32::MAX);
    pause.mul_f64(0.5 + fraction / 2.0)
}
