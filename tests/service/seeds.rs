//! Seeds that never collide.

use futures_util::future::join_all;
use itertools::Itertools;
use seedbank::ErrorKind::*;
use seedbank::{GeneratorState, Reserve};
use tonic::Code;

use crate::grpc::pb::generator_service_client::GeneratorServiceClient;
use crate::grpc::pb::{self, generator_id::Kind};
use crate::harness::*;

#[tokio::test]
async fn rust_grpc_and_the_command_give_the_published_seeds() {
    let server = Server::start();
    let generator = server.run("").await.set_random_seed_generator("g", 42).await.unwrap();
    let mut client = GeneratorServiceClient::new(server.channel().await);
    let cases = read_json(&data_file("seeds.json"));
    assert_eq!(cases.as_array().unwrap().len(), 7);
    for case in cases.as_array().unwrap() {
        let bits = case["bits"].as_u64().unwrap() as u32;
        let expected = case["seeds"].as_array().unwrap().iter().map(number).collect_vec();
        generator.set_state(&GeneratorState::new(42, number(&case["offset"]))).await.unwrap();

        let shown = server.json(&format!("reserve g --count 7 --key k --seed-bits {bits}"));
        assert_eq!(shown["seeds"], case["seeds"]);
        let range = generator.reserve(Reserve::new(7).key("k")).await.unwrap();
        assert_eq!(range.seeds(bits).unwrap(), expected);
        let reply = client.reserve_offsets(request(7, "k", bits)).await.unwrap().into_inner();
        assert_eq!((reply.seeds, reply.seeds_version), (expected, 1));
    }
}

fn request(count: u64, key: &str, bits: u32) -> pb::ReserveOffsetsRequest {
    let generator = Some(pb::GeneratorId { kind: Some(Kind::Name("g".into())), state_index: None });
    let (key, seed_bits) = (key.to_owned(), Some(bits));
    pb::ReserveOffsetsRequest { generator, count, key, seed_bits, ..Default::default() }
}

#[tokio::test]
async fn each_seed_comes_once_across_crashes_until_they_run_out() {
    let mut server = Server::start();
    let generator = server.run("").await.set_random_seed_generator("g", 42).await.unwrap();
    let (mut seeds, mut refusals) = (Vec::new(), 0);
    for _ in 0..3 {
        // These are merged into one request, for which the last round has no room.
        let crowd = (0..30).map(|_| generator.reserve(Reserve::new(3).seed_bits(8)));
        for outcome in join_all(crowd).await {
            match outcome {
                Ok(range) => seeds.extend(range.seeds(8).unwrap()),
                Err(cause) => refusals += u32::from(cause.kind() == OutOfRange),
            }
        }
        server.crash_and_resume();
    }
    assert_eq!(seeds.into_iter().sorted().collect_vec(), (1..=255).collect_vec());
    assert_eq!((refusals, generator.info().await.unwrap().offset), (5, 255));
}

#[tokio::test]
async fn a_refusal_changes_nothing() {
    let server = Server::start();
    let run = server.run("").await;
    let generator = run.set_random_seed_generator("g", 42).await.unwrap();
    let early = generator.reserve(Reserve::new(5).key("early")).await.unwrap();
    assert_refused(early.seeds(2), OutOfRange, "the seeds of 2 bits have run out");
    for (flags, code, cause) in [
        ("--count 3 --key late --seed-bits 3", 6, "there are 7, and this asks for 3 from offset 5"),
        ("--count 1 --align 4 --seed-bits 3", 6, "run out"),
        ("--count 5 --key early --seed-bits 2", 6, "run out"),
        ("--count 16777217 --seed-bits 31", 6, "limit of 16777216"),
        ("--count 1 --seed-bits 0", 2, "from 1 to 62 bits"),
        ("--count 1 --seed-bits 64", 2, "from 1 to 62 bits"),
    ] {
        server.cli(&format!("reserve g {flags}")).assert_fails(code, cause);
    }
    let batch = [2, 1].map(|count| (generator.id().clone(), Reserve::new(count).seed_bits(3)));
    assert_refused(run.reserve_batch(batch).await, OutOfRange, "request 1");
    let mut client = GeneratorServiceClient::new(server.channel().await);
    for (request, code) in [
        (request(3, "", 3), Code::OutOfRange),
        (request(1, "", 0), Code::InvalidArgument),
        (request((1 << 18) + 1, "", 31), Code::ResourceExhausted),
    ] {
        assert_eq!(client.reserve_offsets(request).await.unwrap_err().code(), code);
    }
    let info = generator.info().await.unwrap();
    assert_eq!((info.offset, info.key_count), (5, 1));
}
