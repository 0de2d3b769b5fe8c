//! A reservation stream. One task reads its messages and queues them, and the call's own task sends
//! the replies. Each is woken only for its own work, once for a message.

use std::sync::Arc;
use std::time::Instant;

use futures_util::stream::{self, BoxStream, StreamExt};
use prost::Message;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tokio::task::JoinError;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Code, Status, Streaming};

use super::{Service, reservations};
use crate::base::error::{ErrorKind, Result};
use crate::server::calls::Call;
use crate::server::committer::stopping;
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

/// Each names where the next will come, which keeps them in order whichever is ready first.
struct Answer {
    outcome: Result<ReserveStreamResponse>,
    next: oneshot::Receiver<Answer>,
    started: Instant,
    is_relayed: bool,
    _room: OwnedSemaphorePermit,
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
        let Ok(Answer { outcome, next, started, is_relayed, .. }) = self.next.await else {
            // An OK status would tell the caller that every message it sent has been answered.
            let Ok(Some(Ok(ending))) = self.ending.await else { return Err(stopping().into()) };
            return ending.map(|()| None);
        };
        let reply = match outcome {
            Ok(reply) => reply,
            Err(cause) if cause.kind() == ErrorKind::Unavailable => return Err(cause.into()),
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
    while let Some(request) = messages.message().await? {
        let started = Instant::now();
        let bytes = request.encoded_len().clamp(STREAM_BYTES / STREAM_DEPTH, STREAM_BYTES) as u32;
        let _room = room.clone().acquire_many_owned(bytes).await.expect("it is never closed");
        let place = call.locate(&request.run).await;
        let is_relayed = matches!(place, Ok(Place::At(_)));
        let (later, next) = oneshot::channel();
        let this = std::mem::replace(&mut turn, later);
        let deliver =
            move |outcome| _ = this.send(Answer { outcome, next, started, is_relayed, _room });
        match place {
            Ok(Place::Here(committer)) => {
                let pace = reservations::pace(&request.requests);
                call.submit(&committer, pace, request, reservations::message, deliver);
            }
            // Boxed, or every stream would carry room for it.
            Ok(Place::At(owner)) => {
                deliver(Box::pin(relay.exchange(owner, &call.origin, request)).await);
            }
            Err(refusal) => deliver(Err(refusal)),
        }
    }
    Ok(())
}
