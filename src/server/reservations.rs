//! The three ways to reserve: one, a batch, and a stream.

use futures_util::stream::{self, BoxStream, StreamExt};
use tonic::{Status, Streaming};

use super::Service;
use super::calls::Calls;
use super::committer::stopping;
use crate::error::{ErrorKind, Result, ensure};
use crate::limits::BATCH_LENGTH;
use crate::run::Run;
use crate::wire::pb;

/// Messages of one stream that may be waiting for their commit at once.
const STREAM_DEPTH: usize = 32;

type Reply = Result<pb::ReserveStreamResponse, Status>;
pub type Replies = BoxStream<'static, Reply>;

pub fn one(
    run: &mut Run,
    request: pb::ReserveOffsetsRequest,
) -> Result<pb::ReserveOffsetsResponse> {
    let pb::ReserveOffsetsRequest { generator, count, alignment, key, existing_only, .. } = request;
    let entry = pb::ReservationRequest { generator, count, alignment, key, existing_only };
    Ok(pb::ReserveOffsetsResponse { reservation: Some(reserve(run, entry)?), ..Default::default() })
}

pub fn batch(run: &mut Run, request: pb::ReserveBatchRequest) -> Result<pb::ReserveBatchResponse> {
    check_length(&request.requests)?;
    let reservations = (request.requests.into_iter().enumerate())
        .map(|(i, entry)| reserve(run, entry).map_err(|cause| cause.within(format!("request {i}"))))
        .collect::<Result<_>>()?;
    Ok(pb::ReserveBatchResponse { reservations, ..Default::default() })
}

pub fn stream(service: Service, messages: Streaming<pb::ReserveStreamRequest>) -> Replies {
    let Service { calls, stopping: stop, .. } = service;
    let replies = messages
        .take_until(stop.clone().cancelled_owned())
        .then(move |message| enqueue(calls.clone(), message))
        .buffered(STREAM_DEPTH);
    // An OK status would tell the caller that every message it sent has been answered.
    let cut_short =
        stream::once(async move { stop.is_cancelled().then(|| Err(stopping().into())) });
    replies.chain(cut_short.flat_map(stream::iter)).boxed()
}

/// Queues a message behind those before it, and returns its future reply.
async fn enqueue(
    calls: Calls,
    message: Result<pb::ReserveStreamRequest, Status>,
) -> impl Future<Output = Reply> {
    let queued = match message {
        Ok(message) => Ok(calls.submit(message, each).await),
        Err(broken) => Err(broken),
    };
    async {
        queued?.await.or_else(|cause| match cause.kind() {
            ErrorKind::Unavailable => Err(cause.into()),
            _ => {
                Ok(pb::ReserveStreamResponse { refusal: Some(cause.into()), ..Default::default() })
            }
        })
    }
}

/// The requests of one stream message, each of which stands or falls by itself.
fn each(run: &mut Run, message: pb::ReserveStreamRequest) -> Result<pb::ReserveStreamResponse> {
    check_length(&message.requests)?;
    let result = |entry| run.atomically(|run| reserve(run, entry)).into();
    let results = message.requests.into_iter().map(result).collect();
    Ok(pb::ReserveStreamResponse { results, ..Default::default() })
}

fn reserve(run: &mut Run, entry: pb::ReservationRequest) -> Result<pb::Reservation> {
    let (id, request) = entry.parse()?;
    run.reserve(&id, &request).map(Into::into)
}

fn check_length(requests: &[pb::ReservationRequest]) -> Result<()> {
    ensure!(
        (1..=BATCH_LENGTH).contains(&requests.len()),
        InvalidArgument,
        "got {} requests; send 1 to {BATCH_LENGTH} at a time",
        requests.len()
    );
    Ok(())
}
