//! Starting, refusing to start, and stopping.

use std::fs;

use rustix::process::Signal;
use serde_json::Value;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

use crate::harness::*;

#[tokio::test(flavor = "multi_thread")]
async fn sigterm_tells_health_watchers_drains_and_exits_with_0() {
    let mut server = Server::start();
    let generator = server.run("").await.set_random_seed_generator("g", 7).await.unwrap();
    generator.reserve(5).await.unwrap();
    let request = HealthCheckRequest { service: "seedbank.v1.GeneratorService".into() };
    let mut health =
        HealthClient::new(server.channel().await).watch(request).await.unwrap().into_inner();
    assert_eq!(health.message().await.unwrap().unwrap().status(), ServingStatus::Serving);

    let watcher = tokio::spawn(async move { health.message().await.unwrap().unwrap().status() });
    assert_eq!(server.stop(Signal::TERM).code(), Some(0));
    assert_eq!(watcher.await.unwrap(), ServingStatus::NotServing);
    let log = fs::read_to_string(server.path("log")).unwrap();
    let events =
        log.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()["message"].take());
    itertools::assert_equal(events, ["listening", "draining", "stopped"].map(Value::from));

    server.resume();
    assert_eq!(generator.reserve(1).await.unwrap().offset, 5);
}

#[test]
fn a_second_server_on_the_same_directory_or_port_is_refused() {
    let server = Server::start();
    server
        .cli("serve --data-dir data --listen 127.0.0.1:0")
        .assert_fails(8, "data is in use by another server");
    server
        .cli(&format!("serve --data-dir other --listen {}", server.address))
        .assert_fails(9, &server.address);
    server.json("generator create g --seed 1");
}

#[test]
fn a_damaged_store_stops_the_server_with_one_line() {
    for (name, signal) in [("journal", Signal::KILL), ("state.redb", Signal::TERM)] {
        let mut server = Server::start();
        server.json("generator create a-name-to-look-for --seed 1");
        server.stop(signal);
        let file = server.path("data").join(name);
        let mut bytes = fs::read(&file).unwrap();
        let places: Vec<_> =
            (0..bytes.len()).filter(|&at| bytes[at..].starts_with(b"a-name")).collect();
        places.into_iter().for_each(|at| bytes[at] ^= 4);
        fs::write(&file, bytes).unwrap();

        let output = server.cli("serve --data-dir data --listen 127.0.0.1:0");
        output.assert_fails(8, &format!("data/{name} is damaged"));
        assert_eq!(output.stderr.lines().count(), 1);
        let log = server.cli("serve --data-dir data --listen 127.0.0.1:0 --log-format json").stderr;
        assert_eq!(serde_json::from_str::<Value>(&log).unwrap()["reason"], "STORAGE");
    }
}
