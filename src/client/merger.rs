//! Merges concurrent reservations onto one stream.
//!
//! One message is in flight at a time, and whatever arrives meanwhile forms the next. A lone
//! caller waits for nobody, many callers share a round trip and a sync, and requests take effect
//! in the order they were queued.

use std::sync::Arc;

use tokio::sync::{Mutex, mpsc, oneshot};
use tonic::Status;

use super::caller::Caller;
use super::server_channel::ServerChannel;
use crate::base::error::ErrorKind::{LimitExceeded, OutOfRange};
use crate::base::error::{Error, Result, ensure, error};
use crate::model::{GeneratorId, Reservation, Reserve};
use crate::wire::{ReserveStream, pb};

const MESSAGE_LENGTH: usize = 1024;

/// The stream between two messages, with the version of the token that it was opened with.
type Idle = Mutex<Option<(u64, ReserveStream)>>;

#[derive(Clone, Debug)]
pub struct Merger {
    /// Each entry has a caller waiting on it, which is what bounds it.
    queue: mpsc::UnboundedSender<Waiter>,
}

#[derive(Debug)]
struct Waiter {
    id: Arc<GeneratorId>,
    request: Reserve,
    answer: oneshot::Sender<Result<Reservation>>,
}

impl Merger {
    /// The task ends when the last clone is dropped.
    pub fn start(caller: Arc<Caller>) -> Self {
        let (queue, waiters) = mpsc::unbounded_channel();
        caller.connection.runtime.clone().spawn(merge(caller, waiters));
        Self { queue }
    }

    pub async fn reserve(&self, id: Arc<GeneratorId>, request: Reserve) -> Result<Reservation> {
        // An empty key would turn into no key, and a huge one would fail the requests beside it.
        request.check()?;
        let (answer, outcome) = oneshot::channel();
        _ = self.queue.send(Waiter { id, request, answer });
        outcome.await.map_err(|_| error!(Internal, "the client's tokio runtime has shut down"))?
    }
}

async fn merge(caller: Arc<Caller>, mut queue: mpsc::UnboundedReceiver<Waiter>) {
    let stream = Mutex::new(None);
    let mut waiters = Vec::new();
    while queue.recv_many(&mut waiters, MESSAGE_LENGTH).await > 0 {
        waiters.retain(|waiter| !waiter.answer.is_closed());
        let is_crowd = waiters.len() > 1;
        if is_crowd && let Some(request) = joint_request(&waiters) {
            let outcome = reserve_all(&caller, &stream, vec![request]).await;
            match outcome.and_then(|mut results| results.remove(0).try_into()) {
                Ok(range) => share_out(range, waiters.drain(..)),
                // Some may still fit by themselves.
                Err(cause) if matches!(cause.kind(), OutOfRange | LimitExceeded) => {}
                Err(cause) => refuse(&cause, waiters.drain(..)),
            }
        }
        if !waiters.is_empty() {
            let requests =
                waiters.iter().map(|it| pb::ReservationRequest::new(&it.id, it.request.clone()));
            match reserve_all(&caller, &stream, requests.collect()).await {
                Ok(results) => (waiters.drain(..).zip(results))
                    .for_each(|(to, it)| _ = to.answer.send(it.try_into())),
                Err(cause) => refuse(&cause, waiters.drain(..)),
            }
        }
        if is_crowd {
            // Or the first caller to come back would get the next message to itself.
            tokio::task::yield_now().await;
        }
    }
}

/// Requests without keys that differ only in their counts get adjacent ranges. So they can ask for a
/// single range and share it out.
fn joint_request(waiters: &[Waiter]) -> Option<pb::ReservationRequest> {
    let Waiter { id, request: first, .. } = waiters.first()?;
    let count = waiters.iter().try_fold(0_u64, |sum, it| {
        let Reserve { alignment, key, seed_bits, .. } = &it.request;
        let is_alike = it.id == *id
            && key.is_none()
            && (*alignment, *seed_bits) == (first.alignment, first.seed_bits);
        sum.checked_add(it.request.length().filter(|_| is_alike)?)
    })?;
    Some(pb::ReservationRequest::new(id, Reserve { count, ..first.clone() }))
}

fn share_out(mut rest: Reservation, waiters: impl Iterator<Item = Waiter>) {
    for waiter in waiters {
        let count = waiter.request.length().expect("it was part of the sum");
        _ = waiter.answer.send(Ok(Reservation { count, ..rest }));
        rest.offset += count;
    }
}

fn refuse(cause: &Error, waiters: impl Iterator<Item = Waiter>) {
    waiters.for_each(|waiter| _ = waiter.answer.send(Err(cause.clone())));
}

async fn reserve_all(
    caller: &Caller,
    stream: &Idle,
    requests: Vec<pb::ReservationRequest>,
) -> Result<Vec<pb::ReservationResult>> {
    let asked = requests.len();
    let message = pb::ReserveStreamRequest { requests, ..Default::default() };
    let reply = caller.call_with(message, |server, message| send(stream, server, message)).await?;
    let answered = reply.results.len();
    ensure!(answered == asked, Internal, "the server gave {answered} results for {asked} requests");
    Ok(reply.results)
}

/// The stream goes back into `idle` only after a whole exchange.
async fn send(
    idle: &Idle,
    server: Arc<ServerChannel>,
    message: pb::ReserveStreamRequest,
) -> Result<pb::ReserveStreamResponse, Status> {
    let mut idle = idle.lock().await;
    let token = server.bearer.version();
    let mut stream = match idle.take() {
        Some((opened_with, stream)) if opened_with == token => stream,
        _ => ReserveStream::new(server.channel(), server.bearer.metadata()),
    };
    let mut reply = stream.exchange(message).await?;
    *idle = Some((token, stream));
    reply.refusal.take().map_or(Ok(reply), |refusal| Err(Error::from(refusal).into()))
}
