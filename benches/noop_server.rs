//! The least that a tonic server can do for `seedbank bench`: one counter in memory, with no disk, no
//! retry bookkeeping and no checks. `benches/against_redis.py` uses it as a yardstick.

use std::convert::Infallible;
use std::future::ready;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use futures_util::TryStreamExt;
use prost::Message;
use tonic::body::Body;
use tonic::server::Grpc;
use tonic::{Request, Response, Streaming};
use tonic_health::pb::HealthCheckResponse;
use tonic_prost::ProstCodec;
use tower::service_fn;

#[allow(dead_code, clippy::all)]
mod pb {
    use tonic_prost::ProstCodec as Codec;

    tonic::include_proto!("seedbank.v1");
}

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;
static OFFSET: AtomicU64 = AtomicU64::new(0);

fn reserve(count: u64) -> pb::Reservation {
    pb::Reservation { seed: Some(0), offset: Some(OFFSET.fetch_add(count, Relaxed)), count }
}

fn answer_message(message: pb::ReserveStreamRequest) -> pb::ReserveStreamResponse {
    let result = |it: &pb::ReservationRequest| pb::ReservationResult {
        result: Some(pb::reservation_result::Result::Reservation(reserve(it.count))),
    };
    let results = message.requests.iter().map(result).collect();
    pb::ReserveStreamResponse { incarnation: 1, results, refusal: None }
}

fn describe(request: pb::DescribeGeneratorRequest) -> pb::DescribeGeneratorResponse {
    let info = pb::GeneratorInfo {
        generator: request.generator,
        seed: Some(0),
        offset: Some(OFFSET.load(Relaxed)),
        state_index: Some(0),
        state_count: 1,
        key_count: 0,
    };
    pb::DescribeGeneratorResponse { incarnation: 1, info: Some(info) }
}

async fn unary<Q: Message + Default + 'static, A: Message + 'static>(
    call: http::Request<Body>,
    answer: fn(Q) -> A,
) -> http::Response<Body> {
    let answer = |request: Request<Q>| ready(Ok(Response::new(answer(request.into_inner()))));
    Grpc::new(ProstCodec::default()).unary(service_fn(answer), call).await
}

async fn route(call: http::Request<Body>) -> Result<http::Response<Body>, Infallible> {
    let reserve_one = |it: pb::ReserveOffsetsRequest| pb::ReserveOffsetsResponse {
        incarnation: 1,
        reservation: Some(reserve(it.count)),
        ..Default::default()
    };
    let converse = |messages: Request<Streaming<_>>| {
        ready(Ok(Response::new(messages.into_inner().map_ok(answer_message))))
    };
    let session =
        |()| pb::OpenSessionResponse { incarnation: 1, session: 1, idle_timeout_seconds: 3600 };
    Ok(match call.uri().path().rsplit('/').next() {
        Some("ReserveOffsets") => unary(call, reserve_one).await,
        Some("ReserveStream") => {
            Grpc::new(ProstCodec::default()).streaming(service_fn(converse), call).await
        }
        Some("DescribeGenerator") => unary(call, describe).await,
        Some("OpenSession") => unary(call, session).await,
        Some("Check") => unary(call, |()| HealthCheckResponse { status: 1 }).await,
        _ => unary(call, |()| ()).await,
    })
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let address = std::env::args().nth(1).ok_or("usage: noop_server ADDRESS")?.parse()?;
    Ok(tonic::transport::Server::builder().serve(address, service_fn(route)).await?)
}
