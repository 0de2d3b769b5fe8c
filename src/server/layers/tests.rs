//! The bounds, around a service that reads its whole request and answers with as many bytes as the
//! test asks for. Time is simulated.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;
use http_body::Frame;
use http_body_util::{BodyExt, Full, StreamBody};
use proptest::collection::vec;
use proptest::prelude::*;
use prost::Message;
use tokio::sync::mpsc;
use tokio::task::{JoinHandle, yield_now};
use tokio_stream::wrappers::UnboundedReceiverStream;

use super::fields::FieldCounter;
use super::framing::Framing;
use super::routes::Handler;
use super::*;
use crate::base::limits::{CALLS_PER_CONNECTION, MESSAGE_BYTES, STALL, UNREAD_BYTES};
use crate::base::testing::seeded;
use crate::server::credentials::Credentials;
use crate::server::link::Capacity;
use crate::wire::pb;

const UNARY: &str = "/seedbank.v1.GeneratorService/SetState";
const CONVERSATION: &str = "/seedbank.v1.GeneratorService/ReserveStream";

struct Caller {
    frames: mpsc::UnboundedSender<Result<Frame<Bytes>, Status>>,
    response: JoinHandle<Response>,
}

fn link(capacity: &Capacity) -> Arc<Link> {
    capacity.admit(([127, 0, 0, 1], 1).into()).unwrap().into()
}

fn call(link: &Arc<Link>, path: &'static str, reply_bytes: usize) -> Caller {
    let service: Handler = Box::new(move |mut request| {
        Box::pin(async move {
            while let Some(frame) = request.body_mut().frame().await {
                if let Err(status) = frame {
                    return Ok(status.into_http());
                }
            }
            Ok(Response::new(Body::new(Full::new(Bytes::from(vec![0; reply_bytes])))))
        })
    });
    let routes = Routes(vec![(path.split('/').nth(1).unwrap(), service)]).into();
    let metrics = Metrics::new("none").into();
    let stack = Stack { routes, metrics, credentials: Credentials::none(), cluster: None };
    let (frames, body) = mpsc::unbounded_channel();
    let body = StreamBody::new(UnboundedReceiverStream::new(body));
    let response = stack.answer(link, http::Request::builder().uri(path).body(body).unwrap());
    Caller { frames, response: tokio::spawn(response.map(|it| it.map(Body::new))) }
}

/// The start of a message of `length` bytes.
fn message(length: usize, sent: usize) -> Vec<u8> {
    [&[0], &(length as u32).to_be_bytes()[..], &vec![0xff; sent]].concat()
}

impl Caller {
    async fn send(&self, bytes: Vec<u8>) {
        self.frames.send(Ok(Frame::data(bytes.into()))).unwrap();
        yield_now().await;
    }

    async fn finish(self) -> Response {
        drop(self.frames);
        self.response.await.unwrap()
    }

    async fn assert_refused(self, naming: &str) {
        let status = Status::from_header_map(self.response.await.unwrap().headers()).unwrap();
        assert_eq!(status.code(), Code::ResourceExhausted);
        assert!(status.message().contains(naming), "{status}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_message_is_refused_by_its_header_alone() {
    let link = link(&Capacity::new());
    let [largest, too_large] = [(); 2].map(|()| call(&link, UNARY, 0));
    largest.send(message(MESSAGE_BYTES, MESSAGE_BYTES)).await;
    assert_eq!(code_in(largest.finish().await.headers()), None);
    too_large.send(message(MESSAGE_BYTES + 1, 0)).await;
    too_large.assert_refused("the limit for SetState is 4194304").await;
}

#[tokio::test(start_paused = true)]
async fn a_stalled_request_gives_back_what_it_held() {
    for path in [UNARY, CONVERSATION] {
        let capacity = Capacity::new();
        let caller = call(&link(&capacity), path, 0);
        caller.send(message(200_000, 100_000)).await;
        assert!(capacity.held_bytes.used() >= 100_000 && capacity.calls.used() == 1);
        caller.assert_refused("stood still for 30s").await;
        assert_eq!((capacity.held_bytes.used(), capacity.calls.used()), (0, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_conversation_may_rest_between_messages_and_then_holds_nothing() {
    let capacity = Capacity::new();
    let caller = call(&link(&capacity), CONVERSATION, 0);
    caller.send(message(200_000, 100_000)).await;
    caller.send(vec![7; 100_000]).await;
    tokio::time::sleep(10 * STALL).await;
    assert_eq!(capacity.held_bytes.used(), 0);
    assert_eq!(code_in(caller.finish().await.headers()), None);
}

#[tokio::test(start_paused = true)]
async fn a_connection_with_too_many_calls_leaves_room_for_others() {
    let capacity = Capacity::new();
    let greedy = link(&capacity);
    let mut open: Vec<_> =
        (0..CALLS_PER_CONNECTION).map(|_| call(&greedy, CONVERSATION, 0)).collect();
    call(&greedy, UNARY, 0).assert_refused("4096 calls and streams on one connection").await;
    assert_eq!(code_in(call(&link(&capacity), UNARY, 0).finish().await.headers()), None);
    let health = call(&greedy, "/grpc.health.v1.Health/Check", 0);
    assert_eq!(code_in(health.finish().await.headers()), None);
    open.pop().unwrap().finish().await;
    assert_eq!(code_in(call(&greedy, UNARY, 0).finish().await.headers()), None);
}

#[tokio::test]
async fn replies_count_until_the_transport_lets_go_of_them() {
    let link = link(&Capacity::new());
    let reply =
        async |bytes| call(&link, UNARY, bytes).finish().await.frame().await.unwrap().unwrap();
    let unread = reply(UNREAD_BYTES).await;
    assert!(reply(100).await.is_data());
    assert_eq!(code_in(reply(100_000).await.trailers_ref().unwrap()), Some(Code::Unavailable));
    drop(unread);
    assert!(reply(100_000).await.is_data());
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn fields_are_counted_however_the_bytes_are_cut(lengths in vec(0..300_usize, 0..9), cut in 1..20_usize) {
        let entry = |&length: &usize| pb::ReservationRequest { key: "k".repeat(length), ..Default::default() };
        let batch = pb::ReserveBatchRequest { incarnation: u64::MAX, requests: lengths.iter().map(entry).collect(), ..Default::default() };
        let fixed_width = [pb::Arrival { token: 1, ..Default::default() }.encode_to_vec(), 1_f32.encode_to_vec()];
        let mut counter = FieldCounter::default();
        [fixed_width.concat(), batch.encode_to_vec()].concat().chunks(cut).for_each(|piece| counter.advance(piece));
        assert_eq!(counter.count, lengths.len() + 3);
    }

    #[test]
    fn framing_does_not_depend_on_how_the_bytes_are_cut(lengths in vec(0..40_usize, 1..6), cut in 1..20_usize) {
        let stream: Vec<u8> = lengths.iter().flat_map(|&length| message(length, length)).collect();
        let mut framing = Framing::default();
        let longest = stream.chunks(cut).map(|piece| framing.advance(piece).bytes).max();
        assert_eq!((longest, framing.partial_bytes()), (lengths.into_iter().max(), None));
        framing.advance(&message(9, 4));
        assert_eq!(framing.partial_bytes(), Some(4));
    }
}
