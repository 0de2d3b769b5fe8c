//! What is kept in etcd, and staying within its limits.

use std::fs;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use rustix::process::Signal;
use seedbank::internal::differences;
use seedbank::{Device, ErrorKind, GeneratorId, Reserve, Snapshot};
use tempfile::TempDir;
use tokio::io::AsyncWriteExt;

use super::{impatient, server_on};
use crate::backups;
use crate::etcd::Etcd;
use crate::grpc::pb::generator_service_client::GeneratorServiceClient;
use crate::grpc::pb::{self, generator_id::Kind};
use crate::harness::*;
use crate::proxy::Proxy;

/// Of 10,000 generators with a long key each, which is several times etcd's 1.5 MiB.
async fn large_snapshot() -> Snapshot {
    let embedded = Server::embedded();
    let run = embedded.run("job").await;
    let request = |index| {
        (
            GeneratorId::from(Device::new("cuda", index).unwrap()),
            Reserve::new(5).key("k".repeat(400)),
        )
    };
    run.reserve_batch((0..10_000).map(request)).await.unwrap();
    run.snapshot().await.unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_large_restore_is_all_or_nothing_and_a_snapshot_moves_between_the_stores() {
    let (snapshot, etcd) = (large_snapshot().await, Etcd::start());
    let proxy = Proxy::to(&etcd.address).await;
    let mut server = server_on(&proxy.address);
    server.json("generator create old --seed 1 --run job");

    let (run, copy) = (server.run("job").await, snapshot.clone());
    proxy.hold_after(2 << 20);
    let restoring = tokio::spawn(async move { run.restore(copy).await });
    let has_later_part =
        || etcd.keys("/seedbank/log/").iter().any(|key| key.ends_with("/00000001"));
    eventually(async || has_later_part()).await;
    server.stop(Signal::KILL);
    restoring.abort();
    let mut server = server_on(&etcd.url());
    assert_eq!(server.json("run show job")["generator_count"], "1");
    server.json("reserve old --count 1 --run job");
    assert!(!has_later_part());

    server.run("job").await.restore(snapshot.clone()).await.unwrap();
    server.crash_and_resume();
    let (from_etcd, embedded) =
        (server.run("job").await.snapshot().await.unwrap(), Server::embedded());
    let back = embedded.run("job").await.restore(from_etcd).await.unwrap().run;
    assert_eq!(differences(&back.snapshot().await.unwrap(), &snapshot), []);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_log_is_swept_in_stretches_and_loses_nothing() {
    let etcd = Etcd::start();
    let mut server = server_on(&etcd.url());
    let run = server.run("job").await;
    let generator = run.set_random_seed_generator("g", 7).await.unwrap();
    let key = |number: u64| Reserve::new(1).key(format!("{:0400}", number * 7919 % 10_007));
    run.reserve_batch((0..1000).map(|number| (generator.id().clone(), key(number)))).await.unwrap();
    for number in 1000..2000 {
        generator.reserve(key(number)).await.unwrap();
    }
    let commits = etcd.keys("/seedbank/log/");
    assert!(commits.len() < 800 && !commits[0].contains("/0000000000000001/"), "{}", commits.len());

    server.crash_and_resume();
    let known = (0..2000).map(|number| (generator.id().clone(), key(number).existing_only()));
    itertools::assert_equal(
        run.reserve_batch(known).await.unwrap().iter().map(|it| it.offset),
        0..2000,
    );
    run.delete_for_good().await.unwrap();
    run.close().await;
    // What is left is the event, which needs no owner yet. A fork gives its source none either.
    server.crash_and_resume();
    server
        .cli("snapshot restore --label s --from-run absent --run fork")
        .assert_fails(3, "no snapshot");
    assert_eq!(etcd.keys("/seedbank/owners/"), ["/seedbank/owners/fork"]);
    server.stop(Signal::TERM);
    let (log, others): (Vec<_>, Vec<_>) =
        etcd.keys("/").into_iter().partition(|it| it.contains("/log/"));
    assert_eq!(others, ["/seedbank/deleted/job", "/seedbank/format", "/seedbank/heads/job"]);
    assert!(log.iter().all(|it| it.starts_with("/seedbank/log/3:job/")));
}

#[tokio::test]
async fn a_name_that_a_crash_has_left_with_nothing_is_removed() {
    let etcd = Etcd::start();
    let mut server = server_on(&etcd.url());
    server.cli("run delete absent").assert_fails(3, "no run");
    server.crash_and_resume();
    eventually(async || server.metric("seedbank_owned_runs") == 1.0).await;
    server.stop(Signal::TERM);
    assert_eq!(etcd.keys("/"), ["/seedbank/format"]);
}

#[tokio::test]
async fn a_backup_moves_runs_into_a_cluster_and_out_of_it() {
    let (etcd, single, last) = (Etcd::start(), Server::embedded(), Server::embedded());
    let mut servers = [(); 3].map(|()| server_on(&etcd.url()));
    backups::furnish(&single).await;
    let file = single.path("b");
    for (from, to) in [(&single, &servers[0]), (&servers[1], &last)] {
        from.json(&format!("backup save {}", file.display()));
        to.json(&format!("backup restore {} --skip 0", file.display()));
    }
    for copy in [&servers[2], &last] {
        backups::assert_is_copy(copy, &single).await;
    }

    let statuses = |server: &Server, line: &str| {
        let listed = server.json(line)["servers"].as_array().unwrap().clone();
        listed.into_iter().map(|it| it["status"].clone()).collect::<Vec<_>>()
    };
    assert_eq!(statuses(&servers[0], "health --cluster"), ["SERVING"; 3]);
    servers[0].stop(Signal::TERM);
    let line = format!("health --endpoint {},{}", servers[0].address, servers[1].address);
    assert_eq!(statuses(&servers[1], &line), ["DOWN", "SERVING"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn deleting_a_snapshot_frees_its_room_in_a_run_that_is_then_left_alone() {
    let (snapshot, etcd) = (large_snapshot().await, Etcd::start());
    let server = server_on(&etcd.url());
    let run = server.run("job").await.restore(snapshot).await.unwrap().run;
    for label in ["a", "b"] {
        run.create_snapshot(label).await.unwrap();
    }
    let stored = || etcd.ctl("get --prefix /seedbank/log/ --write-out json").len();
    let before = stored();
    run.delete_snapshot("a").await.unwrap();
    eventually(async || stored() < before * 3 / 4).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn late_copies_of_earlier_transactions_leave_a_commit_in_parts_whole() {
    let etcd = Etcd::start();
    let proxy = Proxy::to(&etcd.address).await;
    let mut server = server_on(&etcd.url());
    server.json("generator create g --seed 7 --run job");
    server.stop(Signal::TERM);
    let mut server = server_on(&proxy.address);
    server.json("generator show g --run job");

    let earlier = proxy.sent();
    proxy.hold_after(700 << 10);
    let generator = Some(pb::GeneratorId { kind: Some(Kind::Name("g".into())), state_index: None });
    let request = |key| pb::ReservationRequest {
        generator: generator.clone(),
        count: 1,
        key: format!("{key:0400}"),
        ..Default::default()
    };
    let batch = pb::ReserveBatchRequest {
        run: "job".into(),
        requests: (0..3000).map(request).collect(),
        ..Default::default()
    };
    let mut client = GeneratorServiceClient::new(server.channel().await);
    let first_commit = tokio::spawn(async move { client.reserve_batch(batch).await });
    eventually(async || proxy.sent().len() > earlier.len() + (600 << 10)).await;
    let mut again = tokio::net::TcpStream::connect(&etcd.address).await.unwrap();
    again.write_all(&earlier).await.unwrap();
    tokio::time::sleep(Duration::from_millis(200)).await;
    proxy.hold(None);
    first_commit.await.unwrap().unwrap();

    server.crash_and_resume();
    assert_eq!(server.json("generator show g --run job")["key_count"], "3000");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_full_etcd_turns_health_until_its_alarm_is_cleared() {
    let etcd = Etcd::alone("http", "--quota-backend-bytes 5000000");
    let server = server_on(&etcd.url());
    let run = impatient(&server.address, "job", Duration::from_secs(3));
    let generator = run.set_random_seed_generator("g", 7).await.unwrap();
    let mut outcome = Ok(Vec::new());
    // The run keeps its last reply, and may take three times its size. So the replies are small,
    // and what fills etcd is their history, which compacting frees.
    while outcome.is_ok() {
        outcome = generator.random_many(1 << 14).await;
    }
    assert_refused(outcome, ErrorKind::Unavailable, "etcd is full");
    eventually(async || server.metric("seedbank_serving") == 0.0).await;

    let status: serde_json::Value =
        serde_json::from_str(&etcd.ctl("get x --write-out json")).unwrap();
    for line in
        [&format!("compact --physical {}", status["header"]["revision"]), "defrag", "alarm disarm"]
    {
        etcd.ctl(line);
    }
    assert_eq!(server.json("reserve g --count 1 --run job")["offset"], "0");
}

#[tokio::test(flavor = "multi_thread")]
async fn history_is_compacted_so_that_more_than_the_quota_can_be_written() {
    let etcd = Etcd::alone("http", "--quota-backend-bytes 200000000");
    let server = server_on(&etcd.url());
    let generator = server.run("job").await.set_random_seed_generator("g", 7).await.unwrap();
    // Each reply of 2 MiB is remembered for a retry. Compaction is considered once a second.
    for _ in 0..100 {
        generator.random_many(1 << 18).await.unwrap();
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    assert_eq!(etcd.ctl("alarm list"), "");
}

#[tokio::test(flavor = "multi_thread")]
async fn the_history_of_others_is_compacted_only_by_choice() {
    let etcd = Etcd::start();
    // Others may be under the prefix too.
    let flags = format!("{} --etcd-prefix /", etcd.url());
    let serve_once = |more: &str| {
        let line = format!("serve --listen 127.0.0.1:0 --etcd {flags}{more}");
        Output::of(&mut seedbank(TempDir::new().unwrap().path(), &line))
    };
    etcd.ctl("put /theirs first");
    serve_once("").assert_fails(2, "keys that are not this cluster's (1)");
    serve_once(" --etcd-compaction --etcd-no-compaction").assert_fails(2, "only one of");
    assert_eq!(etcd.keys("/"), ["/theirs"]);
    for choice in ["--etcd-compaction", "--etcd-no-compaction"] {
        server_on(&format!("{flags} {choice}")).stop(Signal::TERM);
    }

    // They come back once a server is running, which then writes enough to want to compact.
    etcd.ctl("del /theirs");
    let server = server_on(&flags);
    etcd.ctl("put /theirs second");
    let generator = server.run("job").await.set_random_seed_generator("g", 7).await.unwrap();
    eventually(async || {
        generator.random_many(1 << 18).await.unwrap();
        server.has_logged("keys that are not this cluster's (1)")
    })
    .await;
    assert_eq!(etcd.ctl("get --rev 2 --print-value-only /theirs"), "first\n");
}

#[test]
fn damage_is_reported_and_never_served() {
    let commit = "/seedbank/log/3:job/0000000000000002/00000000";
    for (damage, cause) in [
        (format!("del {commit}"), "commit 2 is missing"),
        (format!("put {commit} 8"), "commit 2 is unreadable"),
        (format!("put {commit} 88"), "commit 2 fails its checksum"),
        ("del /seedbank/heads/job".into(), "its head is missing"),
        ("del /seedbank/catalog/job /seedbank/i".into(), "its head is missing"),
    ] {
        let etcd = Etcd::start();
        let mut server = server_on(&etcd.url());
        server.json("generator create g --seed 7 --run job");
        server.stop(Signal::TERM);
        etcd.ctl(&damage);
        server.resume();
        server.cli("generator show g --run job").assert_fails(8, cause);
        server.json("generator create g --seed 7 --run job/0");
    }
}

#[test]
fn prefixes_keep_clusters_apart_and_a_newer_format_is_refused() {
    let etcd = Etcd::start();
    let flags = format!("{} --etcd-compaction", etcd.url());
    let [one, other] =
        ["/a", "/ab/"].map(|prefix| server_on(&format!("{flags} --etcd-prefix {prefix}")));
    one.json("generator create g --seed 7");
    other.cli("generator show g").assert_fails(3, "has no generator");
    assert!(etcd.keys("/").iter().all(|key| key.starts_with("/a/") || key.starts_with("/ab/")));

    etcd.ctl("put /seedbank/format 2");
    let line = format!("serve --listen 127.0.0.1:0 --etcd {flags}");
    Output::of(&mut seedbank(TempDir::new().unwrap().path(), &line))
        .assert_fails(8, "format version \"2\"");
}

#[tokio::test]
async fn contents_of_format_version_1_open_whole() {
    let etcd = Etcd::start();
    let mut client = etcd_client::Client::connect([etcd.url()], None).await.unwrap();
    let dump = read_json(&data_file("v1/etcd/keys.json"));
    for entry in dump["kvs"].as_array().unwrap() {
        let [key, value] = ["key", "value"]
            .map(|name| BASE64_STANDARD.decode(entry[name].as_str().unwrap()).unwrap());
        client.put(key, value, None).await.unwrap();
    }
    let server = server_on(&etcd.url());
    fs::copy(data_file("v1/etcd/expected.json"), server.path("expected.json")).unwrap();
    assert_eq!(server.json("run list")["runs"][0]["snapshot_count"], "1");
    server.json("snapshot save now.json --run golden");
    server.json("snapshot diff expected.json now.json");
    server.json("snapshot restore --label s --run golden");
}
