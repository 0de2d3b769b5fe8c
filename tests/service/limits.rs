//! Callers that send too much, never read, or stall.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use futures_util::{StreamExt, stream};
use seedbank::{Attachment, Checkpoint, ErrorKind, LocalState, Member, Reserve};
use tonic::Code;
use tonic::client::Grpc;
use tonic_prost::ProstCodec;
use tonic_types::StatusExt;

use crate::grpc::pb::generator_service_client::GeneratorServiceClient;
use crate::grpc::pb::snapshot_service_client::SnapshotServiceClient;
use crate::grpc::pb::{self, generator_id::Kind};
use crate::harness::*;

#[tokio::test]
async fn a_message_that_is_too_large_or_malformed_has_a_reason() {
    let server = Server::start();
    let request = pb::ReserveOffsetsRequest { key: "k".repeat(5 << 20), ..Default::default() };
    let status = GeneratorServiceClient::new(server.channel().await)
        .reserve_offsets(request)
        .await
        .unwrap_err();
    assert_eq!(status.code(), Code::ResourceExhausted);
    assert!(status.message().contains("the limit for ReserveOffsets is 4194304"), "{status}");
    assert_eq!(status.get_details_error_info().unwrap().reason, "LIMIT_EXCEEDED");

    let empty_entries = pb::ReserveBatchRequest {
        requests: vec![Default::default(); 300_000],
        ..Default::default()
    };
    let status = GeneratorServiceClient::new(server.channel().await)
        .reserve_batch(empty_entries)
        .await
        .unwrap_err();
    assert!(status.message().contains("over 262144 entries"), "{status}");

    let mut grpc = Grpc::new(server.channel().await);
    grpc.ready().await.unwrap();
    let path = "/seedbank.v1.RunService/GetRun".try_into().unwrap();
    let a_number_for_the_name = tonic::Request::new(7_u64);
    let status = grpc
        .unary(a_number_for_the_name, path, ProstCodec::<u64, ()>::default())
        .await
        .unwrap_err();
    assert_eq!(status.get_details_error_info().unwrap().reason, "INVALID_ARGUMENT");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stream_that_is_never_read_comes_to_a_stop_and_others_go_on() {
    let server = Server::start();
    let generator = server.run("").await.set_random_seed_generator("g", 7).await.unwrap();
    let id = Some(pb::GeneratorId { kind: Some(Kind::Name("g".into())), state_index: None });
    let requests =
        vec![pb::ReservationRequest { generator: id, count: 1, ..Default::default() }; 4096];
    let sent = Arc::new(AtomicU64::new(0));
    let endless = stream::repeat(pb::ReserveStreamRequest { requests, ..Default::default() });
    let counted = endless.inspect({
        let sent = sent.clone();
        move |_| _ = sent.fetch_add(1, SeqCst)
    });
    let _unread =
        GeneratorServiceClient::new(server.channel().await).reserve_stream(counted).await.unwrap();

    eventually(async || {
        let before = generator.reserve(1).await.unwrap().offset;
        tokio::time::sleep(Duration::from_millis(300)).await;
        before > 0 && generator.reserve(1).await.unwrap().offset == before + 1
    })
    .await;
    // HTTP/2's windows on both sides hold some 100 messages.
    assert!(sent.load(SeqCst) < 400, "{sent:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn an_upload_that_stalls_is_counted_and_holds_up_nobody() {
    let server = Server::start();
    server.json("generator create g --seed 7");
    let piece =
        pb::ImportSnapshotRequest { data: vec![b' '; 1 << 20].into(), ..Default::default() };
    let stalling = stream::repeat(piece).take(3).chain(stream::pending());
    let mut client = SnapshotServiceClient::new(server.channel().await);
    let upload = tokio::spawn(async move { client.import_snapshot(stalling).await });
    eventually(async || server.metric("seedbank_held_bytes") >= f64::from(3 << 20)).await;

    server.json("snapshot save s.json");
    server.json("snapshot restore s.json");
    upload.abort();
    eventually(async || server.metric("seedbank_held_bytes") == 0.0).await;
}

#[test]
fn a_name_stays_text() {
    let server = Server::start();
    let name = "../../x\"}/\\%s{";
    server.json(&format!("generator create {name} --seed 1 --run {name}"));
    server.json(&format!("snapshot create {name} --run {name}"));
    server.json(&format!("seed {name} --value 2 --run {name}"));
    assert_eq!(server.log().last().unwrap()["run"], name);
    assert_eq!(server.json("run list")["runs"][0]["run"], name);
    let files = walkdir::WalkDir::new(server.path("")).min_depth(1).into_iter();
    let is_known = |name: &std::ffi::OsStr| {
        ["log", "data", "journal", "lock", "reserve", "state.redb"].iter().any(|it| name == *it)
    };
    assert!(files.flatten().all(|file| is_known(file.file_name())));
}

#[tokio::test]
async fn a_run_past_its_quota_stores_no_more_and_keeps_its_last_checkpoint() {
    let server = Server::with(tempfile::TempDir::new().unwrap(), "--snapshot-quota 100KB");
    let checkpoint = async |run: &str, label: &str, bytes: usize, keep| {
        let (run, mut attachment) = (server.run(run).await, Attachment::default());
        run.join(None).await.unwrap();
        attachment.states.insert("state".into(), LocalState::new(vec![1; bytes]));
        let checkpoint = Checkpoint::new(label, attachment).keep(keep);
        run.checkpoint(Member::new(0, 1).unwrap(), checkpoint).await
    };
    // Base64 makes 60 KB of each, and what `keep` deletes does not count.
    checkpoint("job", "1", 45_000, 1).await.unwrap();
    checkpoint("job", "2", 45_000, 1).await.unwrap();
    for (bytes, keep) in [(45_000, 2), (90_000, 1)] {
        let refused = checkpoint("job", "3", bytes, keep).await;
        assert_refused(refused, ErrorKind::LimitExceeded, "quota is 100000");
    }
    assert_eq!(server.json("snapshot list --run job")["snapshots"][0]["label"], "2");
    checkpoint("other", "1", 45_000, 1).await.unwrap();
}

#[tokio::test]
async fn the_space_of_a_purged_run_is_given_back_while_serving() {
    let server = Server::embedded();
    let run = server.run("large").await;
    let generator = run.set_random_seed_generator("g", 1).await.unwrap();
    let key = |it| (generator.id().clone(), Reserve::new(1).key(format!("{it:0500}")));
    run.reserve_batch((0..25_000).map(key)).await.unwrap();
    server.json("generator create g --seed 7 --run small");
    let size = || std::fs::metadata(server.path("data/state.redb")).unwrap().len();
    assert!(size() > 12 << 20);
    run.delete().await.unwrap();
    server.json("run purge --all");
    eventually(async || size() < 2 << 20).await;
    assert_eq!(server.json("generator show g --run small")["seed"], "7");
}

#[test]
fn a_huge_file_given_by_mistake_is_refused_for_its_size() {
    let scratch = tempfile::TempDir::new().unwrap();
    std::fs::File::create(scratch.path().join("model")).unwrap().set_len(3 << 30).unwrap();
    let (snapshot, settings) = ("limit of 1073741824 bytes", "limit of 16777216 bytes");
    for (line, limit) in [
        ("snapshot inspect model", snapshot),
        ("snapshot diff model model", snapshot),
        ("snapshot restore model --endpoint 127.0.0.1:0", snapshot),
        ("run list --token-file model --endpoint 127.0.0.1:0", settings),
        ("serve --listen 127.0.0.1:0 --config model", settings),
        ("serve --listen 127.0.0.1:0 --tokens model", settings),
        ("serve --listen 127.0.0.1:0 --tokens /dev/zero", settings),
        ("serve --listen 127.0.0.1:0 --tls-cert model --tls-key model", settings),
    ] {
        Output::of(&mut seedbank(scratch.path(), line)).assert_fails(2, limit);
    }
}
