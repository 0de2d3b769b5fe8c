//! Starting, refusing to start, and stopping.

use std::fs;
use std::path::Path;

use rustix::process::Signal;
use seedbank::{Client, ErrorKind};
use serde_json::Value;
use tempfile::TempDir;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

use crate::harness::*;

#[tokio::test(flavor = "multi_thread")]
async fn sigterm_tells_health_watchers_drains_and_exits_with_0() {
    let mut server = Server::embedded();
    let generator = server.run("").await.set_random_seed_generator("g", 7).await.unwrap();
    generator.reserve(5).await.unwrap();
    let request = HealthCheckRequest { service: "seedbank.v1.GeneratorService".into() };
    let mut health =
        HealthClient::new(server.channel().await).watch(request).await.unwrap().into_inner();
    assert_eq!(health.message().await.unwrap().unwrap().status(), ServingStatus::Serving);

    let watcher = tokio::spawn(async move { health.message().await.unwrap().unwrap().status() });
    assert_eq!(server.stop(Signal::TERM).code(), Some(0));
    assert_eq!(watcher.await.unwrap(), ServingStatus::NotServing);
    let events = server.log().into_iter().map(|mut event| event["message"].take());
    itertools::assert_equal(events, ["listening", "draining", "stopped"].map(Value::from));

    server.resume();
    assert_eq!(generator.reserve(1).await.unwrap().offset, 5);
}

#[test]
fn a_second_server_on_the_same_directory_or_port_is_refused() {
    let server = Server::embedded();
    server
        .cli("serve --data-dir data --listen 127.0.0.1:0")
        .assert_fails(8, "data is in use by another server");
    server
        .cli(&format!("serve --data-dir other --listen {}", server.address))
        .assert_fails(9, &server.address);
    server.json("generator create g --seed 1");
}

#[test]
fn a_directory_that_cannot_be_locked_is_refused_unless_that_is_allowed() {
    let scratch = TempDir::new().unwrap();
    fs::create_dir_all(scratch.path().join("data/lock")).unwrap();
    Output::of(&mut seedbank(scratch.path(), "serve --listen 127.0.0.1:0 --data-dir data"))
        .assert_fails(8, "--allow-unlocked");
    assert_eq!(fs::read_dir(scratch.path().join("data")).unwrap().count(), 1);
    Server::launch(scratch, "--data-dir data --allow-unlocked").json("generator create g --seed 1");
}

#[test]
fn a_lock_on_the_file_alone_keeps_a_server_out_as_one_from_another_host_would() {
    let mut server = Server::embedded();
    let lock = fs::File::open(server.path("data/lock")).unwrap();
    assert!(lock.try_lock().is_err());
    server.stop(Signal::KILL);
    lock.try_lock().unwrap();
    server.cli("serve --data-dir data --listen 127.0.0.1:0").assert_fails(8, "in use by another");
}

#[tokio::test]
async fn a_server_stops_once_its_files_are_removed_or_replaced() {
    let remove = |data: &Path| fs::remove_dir_all(data).unwrap();
    let replace = |data: &Path| {
        fs::copy(data.join("journal"), data.join("copy")).unwrap();
        fs::rename(data.join("copy"), data.join("journal")).unwrap();
    };
    for spoil in [remove, replace] {
        let mut server = Server::embedded();
        spoil(&server.path("data"));
        eventually(async || server.has_logged("removed, moved or replaced")).await;
        assert_eq!(server.wait().code(), Some(8));
    }
}

#[test]
fn a_damaged_store_stops_the_server_with_one_line() {
    for (name, signal) in [("journal", Signal::KILL), ("state.redb", Signal::TERM)] {
        let mut server = Server::embedded();
        server.json("generator create a-name-to-look-for --seed 1");
        server.stop(signal);
        let file = server.path("data").join(name);
        let mut bytes = fs::read(&file).unwrap();
        let places: Vec<_> =
            (0..bytes.len()).filter(|&at| bytes[at..].starts_with(b"a-name")).collect();
        places.into_iter().for_each(|at| bytes[at] ^= 4);
        fs::write(&file, bytes).unwrap();

        server.cli("verify data").assert_fails(8, &format!("data/{name} is damaged"));
        let output = server.cli("serve --data-dir data --listen 127.0.0.1:0");
        output.assert_fails(8, &format!("data/{name} is damaged"));
        assert_eq!(output.stderr.lines().count(), 1);
        let log = server.cli("serve --data-dir data --listen 127.0.0.1:0 --log-format json").stderr;
        assert_eq!(serde_json::from_str::<Value>(&log).unwrap()["reason"], "STORAGE");
    }
}

#[test]
fn verify_reads_a_crashed_directory_without_changing_it() {
    let mut server = Server::embedded();
    server.json("generator create g --seed 1 --run a");
    server.json("snapshot create s --run a");
    server.json("reserve g --count 1 --key k --run a");
    server.cli("verify data").assert_fails(8, "in use");
    server.stop(Signal::KILL);
    let files =
        || ["journal", "state.redb"].map(|name| fs::read(server.path("data").join(name)).unwrap());
    let before = files();
    let run = &server.json("verify --data-dir data")["runs"][0];
    assert_eq!([&run["run"], &run["key_count"], &run["snapshot_count"]], ["a", "1", "1"]);
    assert!(files() == before);
    server.cli("verify absent").assert_fails(3, "no directory absent");
    server.cli("verify .").assert_fails(3, "not a data directory");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_write_that_fails_is_not_acknowledged_and_turns_health() {
    let mut server = Server::embedded();
    let client = Client::builder().timeout(std::time::Duration::from_millis(300));
    let run = client.connect(&server.address).await.unwrap().run("").unwrap();
    let generator = run.set_random_seed_generator("g", 7).await.unwrap();
    let mut health = HealthClient::new(server.channel().await);
    let mut health = health.watch(HealthCheckRequest::default()).await.unwrap().into_inner();
    assert_eq!(health.message().await.unwrap().unwrap().status(), ServingStatus::Serving);

    server.forbid_writes_past(64 << 10);
    let mut acknowledged = 0;
    let failure = loop {
        match generator.reserve(1).await {
            Ok(_) => acknowledged += 1,
            Err(failure) => break failure,
        }
    };
    assert_eq!(failure.kind(), ErrorKind::Unavailable);
    assert_eq!(health.message().await.unwrap().unwrap().status(), ServingStatus::NotServing);
    assert_eq!(server.wait().code(), Some(8));
    assert!(
        server.log().last().unwrap()["message"]
            .as_str()
            .unwrap()
            .contains("cannot write data/journal")
    );
    server.resume();
    assert!(acknowledged > 0);
    assert_eq!(number(&server.json("generator show g")["offset"]), acknowledged);
}

#[test]
fn systemd_hears_when_the_server_is_ready() {
    let scratch = TempDir::new().unwrap();
    let socket = std::os::unix::net::UnixDatagram::bind(scratch.path().join("notify")).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    let mut command = seedbank(scratch.path(), "serve --listen 127.0.0.1:0 --log-level error");
    let mut process = command.env("NOTIFY_SOCKET", scratch.path().join("notify")).spawn().unwrap();
    let mut message = [0; 64];
    let length = socket.recv(&mut message);
    process.kill().and_then(|()| process.wait()).unwrap();
    assert_eq!(&message[..length.unwrap()], b"READY=1\n");
}
