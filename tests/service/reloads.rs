//! Replacing tokens and certificates while jobs run.

use std::fs;
use std::time::Duration;

use seedbank::ErrorKind::{PermissionDenied, Unauthenticated, Unavailable};
use seedbank::{Attachment, Checkpoint, Checkpointed, Client, ClientBuilder, Generator, Member};
use tempfile::TempDir;
use tokio::task::JoinHandle;

use crate::access::{secret, with_tokens};
use crate::certificates::{issue, issue_for};
use crate::harness::*;

const TLS: &str = "--tls-cert server.pem --tls-key server.key";
const EXPIRY: &str = "seedbank_certificate_expiry_timestamp_seconds";
const RELOAD_FAILED: &str = "seedbank_reload_failed";

async fn edit_tokens(server: &Server, edit: impl FnOnce(String) -> String) {
    let path = server.path("tokens.toml");
    fs::write(&path, edit(fs::read_to_string(&path).unwrap())).unwrap();
    assert_eq!(server.reload().await["level"], "INFO");
}

/// A generator of the run `exp`, on a connection of its own.
async fn generator(server: &Server, builder: &ClientBuilder, name: &str) -> Generator {
    let run = builder.clone().connect(&server.address).await.unwrap().run("exp").unwrap();
    run.ensure_random_seed_generator(name, 7).await.unwrap()
}

/// Has one of two members call for a checkpoint.
async fn arrive(
    server: &Server,
    builder: &ClientBuilder,
    index: u32,
) -> JoinHandle<seedbank::Result<Checkpointed>> {
    let run = builder.clone().connect(&server.address).await.unwrap().run("exp").unwrap();
    let checkpoint = Checkpoint::new("c", Attachment::default()).wait(PATIENCE);
    tokio::spawn(async move { run.checkpoint(Member::new(index, 2).unwrap(), checkpoint).await })
}

/// Starts a server at which member 0 waits in a checkpoint.
async fn with_a_waiting_member(
    scratch: TempDir,
    builder: &ClientBuilder,
) -> (Server, JoinHandle<seedbank::Result<Checkpointed>>) {
    let server = Server::with(scratch, "--tokens tokens.toml");
    server.json(&format!("generator create g --seed 7 --run exp --token {}", secret("job")));
    eventually(async || server.metric("seedbank_connections") == 0.0).await;
    let member = arrive(&server, builder, 0).await;
    eventually(async || {
        server.metric(r#"seedbank_requests_total{method="Check",code="OK"}"#) == 2.0
            && server.metric("seedbank_calls_in_progress") == 1.0
    })
    .await;
    (server, member)
}

#[tokio::test]
async fn a_job_whose_token_is_replaced_goes_on_without_a_gap() {
    let scratch = with_tokens();
    let file = scratch.path().join("token");
    fs::write(&file, secret("job")).unwrap();
    let job = Client::builder().token_file(&file);
    let (server, waiting) = with_a_waiting_member(scratch, &job).await;
    let (streamed, lent) =
        (generator(&server, &job, "g").await, generator(&server, &job, "h").await);
    let lease = lent.lease().await.unwrap();
    let mut offset = 0;
    let mut take_a_step = async || {
        // More than a lease is likely to hold, so that it has to ask.
        let count = 1 << 40;
        assert_eq!(streamed.reserve(count).await.unwrap().offset, offset);
        assert_eq!(lease.reserve(count).await.unwrap().offset, offset);
        offset += count;
    };

    take_a_step().await;
    edit_tokens(&server, |old| {
        let next = secret("next");
        format!("{old}[[token]]\nname = 'next'\nsecret = '{next}'\nrole = 'worker'\nruns = ['exp']")
    })
    .await;
    take_a_step().await;
    fs::write(&file, secret("next")).unwrap();
    edit_tokens(&server, |old| old.replace("job", "unused")).await;
    take_a_step().await;

    let refusals = r#"seedbank_requests_total{method="Checkpoint",code="UNAUTHENTICATED"}"#;
    eventually(async || server.metric(refusals) == 1.0).await;
    arrive(&server, &job, 1).await.await.unwrap().unwrap();
    waiting.await.unwrap().unwrap();
    take_a_step().await;
    assert_eq!(lease.skipped(), 0);
    assert!(!server.has_logged("WARN"));
}

#[tokio::test]
async fn a_removed_token_loses_its_stream_its_lease_and_its_seat() {
    let job = Client::builder().token(secret("job"));
    let (server, waiting) = with_a_waiting_member(with_tokens(), &job).await;
    let ours = generator(&server, &job, "g").await;
    let others = generator(&server, &Client::builder().token(secret("alice")), "g").await;
    let lease = generator(&server, &job, "h").await.lease().await.unwrap();
    ours.reserve(1).await.unwrap();
    others.reserve(1).await.unwrap();

    edit_tokens(&server, |old| old.replace("job", "next")).await;
    assert_refused(ours.reserve(1).await, Unauthenticated, "no such token");
    assert_refused(lease.reserve(1 << 40).await, Unauthenticated, "no such token");
    assert_refused(waiting.await.unwrap(), Unauthenticated, "no such token");
    assert_eq!(others.reserve(1).await.unwrap().offset, 2);
}

#[tokio::test]
async fn an_open_stream_has_the_role_and_the_runs_that_its_token_has_now() {
    let server = Server::with(with_tokens(), "--tokens tokens.toml");
    let original = fs::read_to_string(server.path("tokens.toml")).unwrap();
    let generator = generator(&server, &Client::builder().token(secret("job")), "g").await;
    assert_eq!(generator.reserve(1).await.unwrap().offset, 0);
    for (offset, (wide, narrow, cause)) in (1..).zip([
        ("'worker'", "'reader'", "needs the role worker"),
        ("['exp']", "['other']", "not for run \"exp\""),
    ]) {
        edit_tokens(&server, |old| old.replace(wide, narrow)).await;
        assert_refused(generator.reserve(1).await, PermissionDenied, cause);
        edit_tokens(&server, |_| original.clone()).await;
        assert_eq!(generator.reserve(1).await.unwrap().offset, offset);
    }
}

#[tokio::test]
async fn a_refused_client_tries_what_its_token_file_holds_now() {
    let server = Server::with(with_tokens(), "--tokens tokens.toml");
    let file = server.path("token");
    fs::write(&file, secret("job")).unwrap();
    let generator = generator(&server, &Client::builder().token_file(&file), "g").await;
    assert_refused(generator.delete().await, PermissionDenied, "needs the role operator");
    fs::write(&file, "").unwrap();
    assert_refused(generator.delete().await, PermissionDenied, "a token is one word");
    fs::write(&file, secret("alice")).unwrap();
    generator.delete().await.unwrap();
}

#[tokio::test]
async fn a_certificate_that_is_not_valid_now_is_refused_on_a_hangup_and_at_start() {
    let scratch = TempDir::new().unwrap();
    issue_for(2000..2100, scratch.path(), "ca", &["server"]);
    let server = Server::with(scratch, TLS);
    let (folder, ends) = (server.path(""), 4_102_444_800.0);
    let assert_refuses = async |cause: &str| {
        let event = server.reload().await;
        assert_eq!([&event["level"], &event["cause"]], ["ERROR", cause]);
        assert_eq!([server.metric(EXPIRY), server.metric(RELOAD_FAILED)], [ends, 1.0]);
        server.json("run list --ca-cert ca.pem");
        server.cli(&format!("serve --listen 127.0.0.1:0 {TLS}")).assert_fails(2, cause);
    };

    issue_for(2000..2001, &folder, "old", &["server"]);
    assert_refuses("certificate 1 of server.pem expired at 2001-01-01T00:00:00Z").await;
    issue_for(2998..2999, &folder, "early", &["server"]);
    assert_refuses("certificate 1 of server.pem is not valid before 2998-01-01T00:00:00Z").await;
    issue_for(2000..2200, &folder, "new", &["server"]);
    let [good, old] = ["server.pem", "old.pem"].map(|it| fs::read(server.path(it)).unwrap());
    fs::write(server.path("server.pem"), [&good[..], &old].concat()).unwrap();
    assert_refuses("certificate 2 of server.pem expired at 2001-01-01T00:00:00Z").await;

    fs::write(server.path("server.pem"), good).unwrap();
    assert_eq!(server.reload().await["certificate_expires"], "2200-01-01T00:00:00Z");
    assert_eq!([server.metric(EXPIRY), server.metric(RELOAD_FAILED)], [7_258_118_400.0, 0.0]);
}

#[tokio::test]
async fn a_new_authority_cuts_off_the_old_ones_clients_unless_their_files_were_replaced() {
    let scratch = TempDir::new().unwrap();
    issue(scratch.path(), "ca", &["server", "renewed", "left"]);
    let server = Server::with(scratch, &format!("{TLS} --tls-client-ca ca.pem"));
    let client = |name| {
        (Client::builder().ca_cert(server.path("ca.pem")))
            .client_cert(server.path(&format!("{name}.pem")))
            .client_key(server.path(&format!("{name}.key")))
    };
    let renewed = generator(&server, &client("renewed"), "g").await;
    let left = generator(&server, &client("left").timeout(Duration::from_secs(2)), "g").await;
    renewed.reserve(1).await.unwrap();

    // A client's files matter only when it connects, and its authority is still trusted.
    fs::remove_file(server.path("left.key")).unwrap();
    server.reload().await;
    left.reserve(1).await.unwrap();
    assert!(!server.has_logged("no longer trusted"));

    issue(&server.path(""), "ca", &["server", "renewed"]);
    server.reload().await;
    eventually(async || server.metric("seedbank_connections") == 0.0).await;
    assert!(server.has_logged("no longer trusted"));
    assert_eq!(renewed.reserve(1).await.unwrap().offset, 2);
    assert_refused(left.reserve(1).await, Unavailable, "no answer");
}
