//! The wire API as a caller in another language sees it.

use futures_util::{TryStreamExt, stream};
use tonic::transport::Channel;
use tonic::{Code, Status};
use tonic_types::StatusExt;

use self::pb::generator_service_client::GeneratorServiceClient;
use self::pb::reservation_result::Result as Outcome;
use self::pb::session_service_client::SessionServiceClient;
use self::pb::snapshot_service_client::SnapshotServiceClient;
use self::pb::*;
use crate::harness::{AWKWARD_SEEDS, Server};

#[allow(dead_code, clippy::all)]
pub mod pb {
    use tonic_prost::ProstCodec as Codec;

    tonic::include_proto!("seedbank.v1");
}

async fn with_generator(server: &Server) -> GeneratorServiceClient<Channel> {
    server.json("generator create g --seed 7");
    GeneratorServiceClient::new(server.channel().await)
}

fn id(kind: generator_id::Kind) -> Option<GeneratorId> {
    Some(GeneratorId { kind: Some(kind), state_index: None })
}

fn named(name: &str) -> Option<GeneratorId> {
    id(generator_id::Kind::Name(name.into()))
}

fn device(r#type: &str, index: i64) -> Option<GeneratorId> {
    id(generator_id::Kind::Device(Device { node: String::new(), r#type: r#type.into(), index }))
}

#[track_caller]
fn assert_status<T: std::fmt::Debug>(outcome: Result<T, Status>, code: Code, cause: &str) {
    let status = outcome.unwrap_err();
    assert_eq!(status.code(), code, "{status}");
    assert!(status.message().contains(cause), "no {cause:?} in: {status}");
    assert_eq!(status.get_details_error_info().unwrap().domain, "seedbank");
}

#[tokio::test]
async fn bad_input_is_named_and_changes_nothing() {
    use Code::*;
    let server = Server::start();
    let mut client = with_generator(&server).await;
    server.json("reserve g --count 1 --key k");
    server.json("snapshot save before.json");
    let long = "x".repeat(100_000);

    for (name, seed, code, cause) in [
        ("", Some(1), InvalidArgument, "name is empty"),
        (&long, Some(1), InvalidArgument, "the limit is 256"),
        ("a\nb", Some(1), InvalidArgument, "control character"),
        ("h", None, InvalidArgument, "seed is missing"),
        ("g", Some(7), AlreadyExists, "already exists"),
    ] {
        let request =
            SetRandomSeedGeneratorRequest { name: name.into(), seed, ..Default::default() };
        assert_status(client.set_random_seed_generator(request).await, code, cause);
    }

    let good = || ReserveOffsetsRequest { generator: named("g"), count: 1, ..Default::default() };
    type Spoil<'a> = &'a dyn Fn(&mut ReserveOffsetsRequest);
    let cases: [(Spoil, Code, &str); 13] = [
        (&|it| it.count = 0, InvalidArgument, "count is 0"),
        (&|it| it.count = u64::MAX, OutOfRange, "2^64 - 1"),
        (&|it| it.generator = None, InvalidArgument, "name or device is missing"),
        (&|it| it.generator = named("h"), NotFound, "SetRandomSeedGenerator"),
        (&|it| it.generator = device("cuda", -1), InvalidArgument, "-1 is negative"),
        (&|it| it.generator = device("cuda:0", 0), InvalidArgument, "not an identifier"),
        (&|it| it.generator = device("", 0), InvalidArgument, "not an identifier"),
        (&|it| it.run = long.clone(), InvalidArgument, "run name is too long"),
        (&|it| it.key = long.clone(), InvalidArgument, "key is too long"),
        (&|it| it.existing_only = true, InvalidArgument, "needs a key"),
        (&|it| (it.key, it.count) = ("k".into(), 2), AlreadyExists, "count 1"),
        (&|it| it.incarnation = 1, FailedPrecondition, "stale incarnation"),
        (
            &|it| it.call_id = Some(CallId { session: 1, lane: 0, sequence: 1 }),
            FailedPrecondition,
            "expired",
        ),
    ];
    for (spoil, code, cause) in cases {
        let mut request = good();
        spoil(&mut request);
        assert_status(client.reserve_offsets(request).await, code, cause);
    }

    for (length, position, cause) in
        [(311, 0, "312 words, not 311"), (0, 0, "not 0"), (312, 313, "not 313")]
    {
        let cpu_engine = Some(CpuEngine { words: vec![1; length], position });
        let state = Some(GeneratorState { cpu_engine, ..Default::default() });
        let request = SetStateRequest { generator: device("cuda", 0), state, ..Default::default() };
        assert_status(client.set_state(request).await, InvalidArgument, cause);
    }
    let request = SetStateRequest { generator: named("g"), ..Default::default() };
    assert_status(client.set_state(request).await, InvalidArgument, "state is missing");
    let request = ManualSeedRequest { generator: named("g"), ..Default::default() };
    assert_status(client.manual_seed(request).await, InvalidArgument, "seed is missing");
    for count in [0, u32::MAX] {
        let request =
            RandomRequest { generator: named("g"), count: Some(count), ..Default::default() };
        assert_status(client.random(request).await, InvalidArgument, "1 to 262144");
    }
    assert_status(
        client.reserve_batch(ReserveBatchRequest::default()).await,
        InvalidArgument,
        "1 to 65536",
    );
    let request = ListGeneratorsRequest { page_token: "?".into(), ..Default::default() };
    assert_status(client.list_generators(request).await, InvalidArgument, "page token");

    let data = std::fs::read(server.path("before.json")).unwrap()[..300].to_vec().into();
    let upload = stream::iter([ImportSnapshotRequest { data, ..Default::default() }]);
    let imported = SnapshotServiceClient::new(server.channel().await).import_snapshot(upload).await;
    assert_status(imported, InvalidArgument, "truncated");

    server.json("snapshot save after.json");
    server.json("snapshot diff before.json after.json");
}

#[tokio::test]
async fn zeros_are_present_and_a_state_always_has_its_engine() {
    let server = Server::start();
    let mut client = with_generator(&server).await;
    for seed in AWKWARD_SEEDS {
        let state = Some(GeneratorState { device: 9, seed, ..Default::default() });
        client
            .set_state(SetStateRequest { generator: named("g"), state, ..Default::default() })
            .await
            .unwrap();

        let request = GetRandomSeedGeneratorRequest { name: "g".into(), ..Default::default() };
        let found = client.get_random_seed_generator(request).await.unwrap().into_inner();
        assert_eq!((found.seed, found.offset), (Some(seed), Some(0)));
        assert_eq!(server.json("run show")["incarnation"], found.incarnation.to_string());

        let request = GetStateRequest { generator: named("g"), ..Default::default() };
        let state = client.get_state(request).await.unwrap().into_inner().state.unwrap();
        let engine = state.cpu_engine.unwrap();
        assert_eq!(
            (state.device, state.seed, engine.words.len(), engine.position),
            (-1, seed, 312, 312)
        );
    }
}

#[tokio::test]
async fn a_pipelined_stream_answers_in_order_and_outlives_refusals() {
    let server = Server::start();
    let mut client = with_generator(&server).await;
    let message = |number: u64| {
        let entry =
            |count| ReservationRequest { generator: named("g"), count, ..Default::default() };
        let incarnation = u64::from(number == 0);
        ReserveStreamRequest {
            incarnation,
            requests: [1, 0, 2].map(entry).into(),
            ..Default::default()
        }
    };
    let replies = client.reserve_stream(stream::iter((0..=200).map(message))).await.unwrap();
    let replies: Vec<_> = replies.into_inner().try_collect().await.unwrap();

    assert_eq!(replies.len(), 201);
    let refusal = replies[0].refusal.as_ref().unwrap();
    assert_eq!(
        (refusal.code.into(), &*refusal.reason),
        (Code::FailedPrecondition, "STALE_INCARNATION")
    );
    for (reply, start) in replies[1..].iter().zip((0..).step_by(3)) {
        let offsets = reply.results.iter().map(|it| match it.result.as_ref().unwrap() {
            Outcome::Reservation(range) => range.offset,
            Outcome::Refusal(_) => None,
        });
        itertools::assert_equal(offsets, [Some(start), None, Some(start + 1)]);
    }
}

#[tokio::test]
async fn a_restore_retried_after_its_session_is_not_mistaken_for_a_refused_one() {
    let server = Server::start();
    server.json("generator create g --seed 7");
    server.json("snapshot create s");
    let mut sessions = SessionServiceClient::new(server.channel().await);
    let mut snapshots = SnapshotServiceClient::new(server.channel().await);
    let opened = sessions.open_session(OpenSessionRequest::default()).await.unwrap().into_inner();
    let OpenSessionResponse { session, incarnation, .. } = opened;
    let call_id = Some(CallId { session, lane: 0, sequence: 1 });
    let request =
        RestoreSnapshotRequest { label: "s".into(), incarnation, call_id, ..Default::default() };

    snapshots.restore_snapshot(request.clone()).await.unwrap();
    sessions.close_session(CloseSessionRequest { session, ..Default::default() }).await.unwrap();
    assert_status(
        snapshots.restore_snapshot(request).await,
        Code::FailedPrecondition,
        "unknown whether",
    );
}

#[tokio::test]
async fn paging_visits_each_generator_once_while_others_come_and_go() {
    let server = Server::start();
    let mut client = with_generator(&server).await;
    for name in ["a", "b", "c", "d"] {
        server.json(&format!("generator create {name} --seed 1"));
    }
    let mut page = async |page_token| {
        let request = ListGeneratorsRequest { page_size: 2, page_token, ..Default::default() };
        let reply = client.list_generators(request).await.unwrap().into_inner();
        (
            reply.generators.into_iter().map(|it| it.generator).collect::<Vec<_>>(),
            reply.next_page_token,
        )
    };
    let (first, token) = page(String::new()).await;
    assert_eq!(first, ["a", "b"].map(named));
    server.json("generator delete a");
    server.json("generator delete c");
    assert_eq!(page(token).await, (["d", "g"].map(named).into(), String::new()));
}
