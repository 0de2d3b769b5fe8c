//! TLS and mutual TLS.

use std::fs;
use std::net::TcpStream;

use seedbank::Client;
use tempfile::TempDir;
use tonic::transport::Channel;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

use crate::access::{secret, with_tokens};
use crate::certificates::issue;
use crate::harness::*;

fn serve(flags: &str) -> Server {
    let scratch = TempDir::new().unwrap();
    issue(scratch.path(), "ca", &["server", "worker"]);
    issue(scratch.path(), "other-ca", &["stranger"]);
    Server::with(scratch, &format!("--tls-cert server.pem --tls-key server.key {flags}"))
}

#[tokio::test]
async fn a_client_must_trust_the_server_and_probes_need_no_tls() {
    let server = serve("--health-listen 127.0.0.1:0 --tls-peer-ca ca.pem");
    server.json("generator create g --seed 1 --ca-cert ca.pem");
    server.cli("run list").assert_fails(7, "cannot reach");
    server.cli("run list --ca-cert other-ca.pem").assert_fails(7, "invalid peer certificate");
    server
        .cli(&format!("run list --ca-cert ca.pem --endpoint http://{}", server.address))
        .assert_fails(2, "unencrypted");
    let mut command =
        seedbank(&server.path(""), &format!("run list --endpoint https://{}", server.address));
    Output::of(command.env("SSL_CERT_FILE", "ca.pem")).success();
    Output::of(command.env("SSL_CERT_FILE", "absent"))
        .assert_fails(2, "no certificate authorities");

    let builder = Client::builder().ca_cert(server.path("ca.pem"));
    let run =
        builder.connect(&format!("https://{}", server.address)).await.unwrap().run("").unwrap();
    assert_eq!(run.get_random_seed_generator("g").await.unwrap().reserve(5).await.unwrap().seed, 1);

    let plain = server.other_address("health_address");
    let mut health =
        HealthClient::new(Channel::from_shared(format!("http://{plain}")).unwrap().connect_lazy());
    for service in ["", "liveness"] {
        let reply = health.check(HealthCheckRequest { service: service.into() }).await.unwrap();
        assert_eq!(reply.get_ref().status(), ServingStatus::Serving);
    }
    server.cli(&format!("run list --endpoint {plain}")).assert_fails(9, "Unimplemented");
}

#[test]
fn mutual_tls_lets_in_only_the_authoritys_clients_and_names_them() {
    let server = serve("--tls-client-ca ca.pem");
    let as_client =
        |name| format!("--ca-cert ca.pem --client-cert {name}.pem --client-key {name}.key");
    server.cli("run list --ca-cert ca.pem").assert_fails(7, "cannot reach");
    server.cli(&format!("run list {}", as_client("stranger"))).assert_fails(7, "cannot reach");
    server.json(&format!("seed --device cuda:0 --value 1 {}", as_client("worker")));
    assert!(server.log().last().unwrap()["who"].as_str().unwrap().starts_with("certificate "));

    // As Windows saves them, and as they come out of YAML.
    for name in ["ca.pem", "worker.pem", "worker.key"] {
        let text = fs::read_to_string(server.path(name)).unwrap();
        fs::write(server.path(name), format!("\u{feff}  {}", text.replace('\n', "\r\n  ")))
            .unwrap();
    }
    server.json(&format!("run list {}", as_client("worker")));
}

#[tokio::test]
async fn a_hangup_reloads_tokens_and_certificates_together_or_not_at_all() {
    let scratch = with_tokens();
    issue(scratch.path(), "old", &["server"]);
    let flags = "--tls-cert server.pem --tls-key server.key --tokens tokens.toml";
    let server = Server::with(scratch, flags);
    let list =
        |ca, who| server.cli(&format!("run list --ca-cert {ca}.pem --token {}", secret(who)));
    let tokens = fs::read_to_string(server.path("tokens.toml")).unwrap();

    issue(&server.path(""), "new", &["server"]);
    fs::write(server.path("tokens.toml"), "[[token").unwrap();
    assert_eq!(server.reload().await["level"], "ERROR");
    list("old", "alice").success();

    fs::write(server.path("tokens.toml"), tokens.replace("alice", "carol")).unwrap();
    assert_eq!(server.reload().await["level"], "INFO");
    list("new", "carol").success();
    list("new", "alice").assert_fails(10, "no such token");
    list("old", "carol").assert_fails(7, "invalid peer certificate");
}

#[tokio::test]
async fn failed_handshakes_are_counted_and_logged_but_a_look_at_the_port_is_not() {
    let server = serve("");
    let failures = || server.metric("seedbank_tls_handshake_failures_total");
    drop(TcpStream::connect(&server.address).unwrap());
    server.json("run list --ca-cert ca.pem");
    eventually(async || server.metric("seedbank_connections") == 0.0).await;
    assert_eq!(failures(), 0.0);

    server.cli("run list --ca-cert other-ca.pem").assert_fails(7, "invalid peer certificate");
    eventually(async || server.has_logged("a TLS handshake has failed")).await;
    let event = server.log().pop().unwrap();
    assert_eq!([&event["level"], &event["cause"]], ["WARN", "received fatal alert: UnknownCA"]);
    server.cli("run list").assert_fails(7, "cannot reach");
    eventually(async || failures() == 2.0).await;
}

#[test]
fn a_wrong_file_is_named() {
    let server = serve("");
    for (flags, cause) in [
        ("--tls-cert server.pem", "--tls-cert and --tls-key go together"),
        ("--tls-client-ca ca.pem", "need --tls-cert"),
        ("--tls-cert server.key --tls-key server.key", "server.key has no valid PEM certificate"),
        ("--tls-cert server.pem --tls-key ca.pem", "ca.pem has no unencrypted PEM private key"),
        (
            "--tls-cert server.pem --tls-key worker.key",
            "cannot use worker.key as the key of server.pem",
        ),
    ] {
        server.cli(&format!("serve --listen 127.0.0.1:0 {flags}")).assert_fails(2, cause);
    }
    server.cli("run list --ca-cert log").assert_fails(2, "log has no valid PEM certificate");
    server.cli("run list --client-cert worker.pem").assert_fails(2, "go together");
    assert!(!server.path("seedbank-data").exists());
}
