//! Merges concurrent reservations onto one stream.
//!
//! One message is in flight at a time, and whatever arrives meanwhile forms the next. A lone
//! caller waits for nobody, many callers share a round trip and a sync, and requests take effect
//! in the order they were queued.

use std::sync::Arc;

use tokio::sync::{Mutex, mpsc, oneshot};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::transport::Channel;
use tonic::{Status, Streaming};

use super::caller::Caller;
use crate::error::{Error, Result, ensure, error};
use crate::limits::MESSAGE_BYTES;
use crate::model::Reservation;
use crate::wire::pb::{self, generator_service_client::GeneratorServiceClient};

const MESSAGE_LENGTH: usize = 1024;

type Waiter = (pb::ReservationRequest, oneshot::Sender<Result<Reservation>>);

#[derive(Clone, Debug)]
pub struct Merger {
    queue: mpsc::Sender<Waiter>,
}

struct OpenStream {
    requests: mpsc::UnboundedSender<pb::ReserveStreamRequest>,
    replies: Streaming<pb::ReserveStreamResponse>,
}

impl Merger {
    /// The task ends when the last clone is dropped.
    pub fn start(caller: Arc<Caller>) -> Self {
        let (queue, waiters) = mpsc::channel(MESSAGE_LENGTH);
        caller.connection.runtime.clone().spawn(merge(caller, waiters));
        Self { queue }
    }

    pub async fn reserve(&self, request: pb::ReservationRequest) -> Result<Reservation> {
        let (answer, outcome) = oneshot::channel();
        _ = self.queue.send((request, answer)).await;
        outcome.await.map_err(|_| error!(Internal, "the client's tokio runtime has shut down"))?
    }
}

async fn merge(caller: Arc<Caller>, mut queue: mpsc::Receiver<Waiter>) {
    let stream = Mutex::new(None);
    let mut waiters = Vec::new();
    while queue.recv_many(&mut waiters, MESSAGE_LENGTH).await > 0 {
        let (requests, answers): (Vec<_>, Vec<_>) =
            waiters.drain(..).filter(|(_, answer)| !answer.is_closed()).unzip();
        if requests.is_empty() {
            continue;
        }
        match reserve_all(&caller, &stream, requests).await {
            Ok(results) => {
                (answers.into_iter().zip(results)).for_each(|(to, it)| _ = to.send(it.try_into()))
            }
            Err(cause) => answers.into_iter().for_each(|to| _ = to.send(Err(cause.clone()))),
        }
    }
}

async fn reserve_all(
    caller: &Caller,
    stream: &Mutex<Option<OpenStream>>,
    requests: Vec<pb::ReservationRequest>,
) -> Result<Vec<pb::ReservationResult>> {
    let asked = requests.len();
    let message = pb::ReserveStreamRequest { requests, ..Default::default() };
    let reply =
        caller.call_with(message, |channel, message| send(stream, channel, message)).await?;
    let answered = reply.results.len();
    ensure!(answered == asked, Internal, "the server gave {answered} results for {asked} requests");
    Ok(reply.results)
}

/// The stream goes back into `idle` only after a whole exchange, so a late reply can never be
/// taken for the answer to a later message.
async fn send(
    idle: &Mutex<Option<OpenStream>>,
    channel: Channel,
    message: pb::ReserveStreamRequest,
) -> Result<pb::ReserveStreamResponse, Status> {
    let mut idle = idle.lock().await;
    let mut stream = match idle.take() {
        Some(stream) => stream,
        None => open(channel).await?,
    };
    // If the stream is broken, reading from it says why.
    _ = stream.requests.send(message);
    let mut reply =
        stream.replies.message().await?.ok_or_else(|| Status::unavailable("the stream ended"))?;
    *idle = Some(stream);
    reply.refusal.take().map_or(Ok(reply), |refusal| Err(Error::from(refusal).into()))
}

async fn open(channel: Channel) -> Result<OpenStream, Status> {
    let (requests, outgoing) = mpsc::unbounded_channel();
    let mut client = GeneratorServiceClient::new(channel).max_decoding_message_size(MESSAGE_BYTES);
    let replies = client.reserve_stream(UnboundedReceiverStream::new(outgoing)).await?.into_inner();
    Ok(OpenStream { requests, replies })
}
