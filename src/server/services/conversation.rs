//! A reservation stream. One task reads its messages and queues them, and the call's own task sends
//! the replies. Each is woken only for its own work, once for a message.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Instant;

use futures_util::future::{BoxFuture, Either, FutureExt};
use futures_util::stream::{self, BoxStream, StreamExt};
use prost::Message;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, oneshot};
use tokio::task::JoinError;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Code, Status, Streaming};

use super::{Service, reservations};
use crate::bank::machine::Bank;
use crate::base::error::{ErrorKind, Result};
use crate::server::attempt::Outcome;
use crate::server::calls::Call;
use crate::server::committer::{Committer, Pace, stopping};
use crate::server::hosts::Place;
use crate::server::methods::Method;
use crate::server::metrics::Metrics;
use crate::server::peer::Relay;
use crate::wire::pb::{ReserveStreamRequest, ReserveStreamResponse};

/// A stream is read no further while this many of its messages, or this many of its bytes, are
/// unanswered. That is all that a caller who never reads can make the server hold.
const STREAM_DEPTH: usize = 32;
const STREAM_BYTES: usize = 256 << 10;

pub type Replies = BoxStream<'static, Result<ReserveStreamResponse, Status>>;

/// A message's reply, or what gets that reply once the earlier ones have been sent.
type Reply =
    Either<Result<ReserveStreamResponse>, BoxFuture<'static, Result<ReserveStreamResponse>>>;

/// Each names where the next will come, which keeps them in order whichever is ready first.
struct Answer {
    reply: Reply,
    next: oneshot::Receiver<Answer>,
    started: Instant,
    is_relayed: bool,
    _room: OwnedSemaphorePermit,
}

/// Queues a stream's messages. When one has to wait for a lease, those behind it are put off too, so
/// that they take effect in order.
struct Queue {
    call: Call,
    put_off: AtomicUsize,
    has_moved: Notify,
}

struct Conversation {
    next: oneshot::Receiver<Answer>,
    /// How the reading ended, unless the server's stopping cut it short.
    ending: AbortOnDropHandle<Option<Result<Result<(), Status>, JoinError>>>,
    metrics: Arc<Metrics>,
    method: &'static Method,
}

pub fn start(service: &Service, call: Call, messages: Streaming<ReserveStreamRequest>) -> Replies {
    let (method, (first, next)) = (call.origin.method, oneshot::channel());
    let reader = AbortOnDropHandle::new(tokio::spawn(read(call, messages, first)));
    // In a task of its own, or the token would be polled for every message.
    let ending = tokio::spawn(service.stopping.clone().run_until_cancelled_owned(reader));
    let (ending, metrics) = (AbortOnDropHandle::new(ending), service.metrics.clone());
    stream::try_unfold(Conversation { next, ending, metrics, method }, Conversation::reply).boxed()
}

impl Conversation {
    async fn reply(self) -> Result<Option<(ReserveStreamResponse, Self)>, Status> {
        let Ok(Answer { reply, next, started, is_relayed, .. }) = self.next.await else {
            // An OK status would tell the caller that every message it sent has been answered.
            let Ok(Some(Ok(ending))) = self.ending.await else { return Err(stopping().into()) };
            return ending.map(|()| None);
        };
        let outcome = match reply {
            Either::Left(outcome) => outcome,
            Either::Right(put_off) => put_off.await,
        };
        let reply = match outcome {
            Ok(reply) => reply,
            // Only a new stream can reach another server, or bring another token.
            Err(cause)
                if matches!(cause.kind(), ErrorKind::Unavailable | ErrorKind::Unauthenticated) =>
            {
                return Err(cause.into());
            }
            Err(cause) => {
                ReserveStreamResponse { refusal: Some(cause.into()), ..Default::default() }
            }
        };
        let code = reply.refusal.as_ref().map_or(Code::Ok, |refusal| refusal.code.into());
        self.metrics.record(self.method, code, Some(started.elapsed()));
        if !is_relayed {
            let ranges = reply.results.iter().filter(|it| it.is_range());
            self.metrics.reservations.inc_by(ranges.count() as u64);
        }
        Ok(Some((reply, Self { next, ..self })))
    }
}

async fn read(
    call: Call,
    mut messages: Streaming<ReserveStreamRequest>,
    mut turn: oneshot::Sender<Answer>,
) -> Result<(), Status> {
    let (room, mut relay) = (Arc::new(Semaphore::new(STREAM_BYTES)), Relay::default());
    let queue = Arc::new(Queue { call: call.clone(), put_off: 0.into(), has_moved: Notify::new() });
    while let Some(request) = messages.message().await? {
        let started = Instant::now();
        // Or a caller that always has two in flight would never again have them share a commit.
        while queue.put_off.load(SeqCst) > 0 {
            queue.has_moved.notified().await;
        }
        let bytes = request.encoded_len().clamp(STREAM_BYTES / STREAM_DEPTH, STREAM_BYTES) as u32;
        let _room = room.clone().acquire_many_owned(bytes).await.expect("it is never closed");
        let place = call.locate(&request.run).await;
        let is_relayed = matches!(place, Ok(Place::At(_)));
        let (later, next) = oneshot::channel();
        let this = std::mem::replace(&mut turn, later);
        let deliver =
            move |reply| _ = this.send(Answer { reply, next, started, is_relayed, _room });
        match place {
            Ok(Place::Here(committer)) => queue.submit(committer, request, deliver),
            // Boxed, or every stream would carry room for it.
            Ok(Place::At(owner)) => {
                deliver(Either::Left(Box::pin(relay.exchange(owner, &call.origin, request)).await));
            }
            Err(refusal) => deliver(Either::Left(Err(refusal))),
        }
    }
    Ok(())
}

impl Queue {
    fn submit(
        self: &Arc<Self>,
        committer: Committer,
        request: ReserveStreamRequest,
        deliver: impl FnOnce(Reply) + Send + 'static,
    ) {
        let pace = Pace::of_length(request.requests.len());
        let attempt = self.call.attempt(pace, request, reservations::message);
        let (lane, queue, at) = (attempt.lane(), self.clone(), committer.clone());
        let job = move |bank: &mut Bank| {
            let outcome = match queue.put_off.load(SeqCst) {
                0 => attempt.make(bank),
                _ => Outcome::Blocked(Vec::new(), attempt),
            };
            if let Outcome::Done(outcome) = outcome {
                return Either::Left(outcome.map(|(reply, _)| reply));
            }
            queue.put_off.fetch_add(1, SeqCst);
            let later = async move {
                let outcome = queue.call.see_through(&at, outcome).await;
                queue.put_off.fetch_sub(1, SeqCst);
                queue.has_moved.notify_one();
                outcome.map(|(reply, _)| reply)
            };
            Either::Right(later.boxed())
        };
        committer.submit(lane, pace, job, |durable| {
            deliver(durable.map_or_else(|cause| Either::Left(Err(cause)), |(reply, _)| reply));
        });
    }
}
