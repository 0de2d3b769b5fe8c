//! TLS and logins, towards etcd and between the servers.

use std::fs;
use std::path::Path;
use std::process::Command;

use seedbank::{Client, ErrorKind};
use tempfile::TempDir;

use super::sort_by_ownership;
use crate::access::{secret, with_tokens};
use crate::certificates::{issue, issue_for};
use crate::etcd::Etcd;
use crate::harness::*;

fn serve_once(folder: &Path, flags: &str) -> Output {
    Output::of(&mut seedbank(folder, &format!("serve --listen 127.0.0.1:0 {flags}")))
}

#[test]
fn forwarding_keeps_mutual_tls_and_the_callers_token() {
    let (etcd, shared) = (Etcd::start(), with_tokens());
    issue(shared.path(), "ca", &["server", "worker"]);
    let at = shared.path().display();
    let flags = format!(
        "--etcd {} --tokens {at}/tokens.toml --tls-cert {at}/server.pem --tls-key {at}/server.key --tls-client-ca {at}/ca.pem",
        etcd.url()
    );
    let mut servers = [(); 2].map(|()| Server::launch(TempDir::new().unwrap(), &flags));
    let as_user = |name| {
        format!(
            "--ca-cert {at}/ca.pem --client-cert {at}/worker.pem --client-key {at}/worker.key --token {}",
            secret(name)
        )
    };
    sort_by_ownership(&mut servers, &etcd, "exp", &as_user("job"));
    let [owner, other] = &servers;
    other.json(&format!("reserve g --count 1 --run exp {}", as_user("job")));
    other.json(&format!("seed g --value 1 --run exp {}", as_user("job")));
    assert_eq!(owner.log().last().unwrap()["who"], "job");
    other.cli(&format!("run show exp {}", as_user("bob"))).assert_fails(10, "not for run");
    other
        .cli(&format!("generator show --device cpu --run exp {}", as_user("viewer")))
        .assert_fails(10, "a reader may not");
}

#[tokio::test]
async fn a_forwarded_stream_follows_the_reloads_of_both_servers() {
    let (etcd, shared) = (Etcd::start(), with_tokens());
    issue(shared.path(), "ca", &["server", "worker"]);
    let (at, file) = (shared.path().display(), |name| shared.path().join(name));
    let flags = format!(
        "--etcd {} --tokens {at}/tokens.toml --tls-cert {at}/server.pem --tls-key {at}/server.key --tls-client-ca {at}/ca.pem",
        etcd.url()
    );
    let mut servers = [(); 2].map(|()| Server::launch(TempDir::new().unwrap(), &flags));
    fs::write(file("token"), secret("job")).unwrap();
    let as_job = format!(
        "--ca-cert {at}/ca.pem --client-cert {at}/worker.pem --client-key {at}/worker.key --token-file {at}/token"
    );
    sort_by_ownership(&mut servers, &etcd, "exp", &as_job);
    let [owner, other] = &servers;
    let builder = Client::builder().token_file(file("token")).ca_cert(file("ca.pem"));
    let builder = builder.client_cert(file("worker.pem")).client_key(file("worker.key"));
    let run = builder.connect(&other.address).await.unwrap().run("exp").unwrap();
    let generator = run.get_random_seed_generator("g").await.unwrap();
    assert_eq!(generator.reserve(1).await.unwrap().offset, 0);

    let tokens = fs::read_to_string(file("tokens.toml")).unwrap();
    fs::write(file("tokens.toml"), tokens.replace("job", "next")).unwrap();
    owner.reload().await;
    assert_refused(generator.reserve(1).await, ErrorKind::Unauthenticated, "no such token");
    other.reload().await;
    fs::write(file("token"), secret("next")).unwrap();
    assert_eq!(generator.reserve(1).await.unwrap().offset, 1);
    assert!(!other.has_logged("cannot forward"));

    issue(shared.path(), "ca", &["server", "worker"]);
    owner.reload().await;
    other.reload().await;
    assert_eq!(generator.reserve(1).await.unwrap().offset, 2);
}

#[test]
fn tokens_are_not_forwarded_to_another_host_as_plain_text() {
    let (etcd, scratch) = (Etcd::start(), with_tokens());
    // The resolver takes this for 127.0.0.1, and the server for some host's name.
    let flags = format!("--etcd {} --tokens tokens.toml --advertise 127.1:0", etcd.url());
    serve_once(scratch.path(), &flags).assert_fails(2, "--allow-plaintext");
    Server::launch(scratch, &format!("{flags} --allow-plaintext"));
}

#[tokio::test]
async fn etcd_may_ask_for_a_client_certificate_which_can_be_replaced() {
    let scratch = TempDir::new().unwrap();
    issue_for(2000..2100, scratch.path(), "ca", &["etcd", "seedbank"]);
    let at = scratch.path().display().to_string();
    let flags = format!(
        "--cert-file {at}/etcd.pem --key-file {at}/etcd.key --trusted-ca-file {at}/ca.pem --client-cert-auth"
    );
    let mut etcd = Etcd::alone("https", &flags);
    let flags = format!(
        "--etcd {} --etcd-ca ca.pem --etcd-cert seedbank.pem --etcd-key seedbank.key",
        etcd.url()
    );
    let server = Server::launch(scratch, &flags);
    server.json("generator create g --seed 1");
    assert_eq!(server.metric("seedbank_certificate_expiry_timestamp_seconds"), 4_102_444_800.0);

    issue(&server.path(""), "ca", &["etcd", "seedbank"]);
    server.reload().await;
    etcd.kill();
    etcd.resume();
    assert_eq!(server.json("reserve g --count 1")["offset"], "0");
}

#[tokio::test]
async fn a_user_needs_only_the_prefix_and_logs_in_again_after_etcd_restarts() {
    let (mut etcd, scratch) = (Etcd::alone("http", "--bcrypt-cost 4"), TempDir::new().unwrap());
    for line in [
        "user add root:root",
        "user add bank:opensesame",
        "role add bank",
        "role grant-permission bank --prefix readwrite /seedbank/",
        "user grant-role bank bank",
        "auth enable",
    ] {
        etcd.ctl(line);
    }
    fs::write(scratch.path().join("password"), "opensesame\r\n").unwrap();
    fs::write(scratch.path().join("wrong"), "open").unwrap();
    let login = format!("--etcd {} --etcd-user bank --etcd-password-file", etcd.url());
    serve_once(scratch.path(), &format!("{login} wrong")).assert_fails(8, "authentication failed");
    serve_once(scratch.path(), &format!("{login} password --etcd-prefix /x"))
        .assert_fails(8, "permission denied");

    // Which of these a user may do depends on etcd's version.
    let is_denied = |line: &str| {
        let mut etcdctl = Command::new("etcdctl");
        etcdctl.args(["--endpoints", &etcd.url(), "--user", "bank:opensesame"]);
        Output::of(etcdctl.args(line.split(' '))).stderr.contains("permission denied")
    };
    let doubt = if is_denied("compact 1") { "may not compact" } else { "cannot see whether" };
    serve_once(scratch.path(), &format!("{login} password")).assert_fails(2, doubt);
    let server = Server::launch(scratch, &format!("{login} password --etcd-no-compaction"));
    server.json("generator create g --seed 1");
    assert_eq!(server.has_logged("may not ask for etcd's size"), is_denied("endpoint status"));
    assert_ne!(server.metric("seedbank_store_size_bytes"), 0.0);
    etcd.kill();
    etcd.resume();
    assert_eq!(server.json("reserve g --count 1")["offset"], "0");
    assert!(!fs::read_to_string(server.path("log")).unwrap().contains("opensesame"));

    etcd.ctl("--user root:root role grant-permission bank --prefix read /seedbank/");
    eventually(async || server.metric("seedbank_serving") == 0.0).await;
}
