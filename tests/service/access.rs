//! Tokens, roles and runs.

use std::fs;

use futures_util::stream;
use seedbank::{Attachment, Checkpoint, Client, ErrorKind, Member, Restore, Resume, Run};
use serde_json::json;
use tempfile::TempDir;
use tonic::{Code, Request};

use crate::grpc::pb::generator_service_client::GeneratorServiceClient;
use crate::grpc::pb::{self, generator_id::Kind};
use crate::harness::*;

/// A folder with `tokens.toml`. Each token's secret is its name and `-0123456789abcdef`.
pub fn with_tokens() -> TempDir {
    let entry = |(name, role, runs)| {
        format!(
            "[[token]]\nname = '{name}'\nsecret = '{}'\nrole = '{role}'\nruns = {runs}\n",
            secret(name)
        )
    };
    let entries = [
        ("alice", "operator", "['*']"),
        ("bob", "operator", "['bob-*']"),
        ("job", "worker", "['exp']"),
        ("viewer", "reader", "['exp']"),
    ];
    let scratch = TempDir::new().unwrap();
    fs::write(scratch.path().join("tokens.toml"), entries.map(entry).concat()).unwrap();
    scratch
}

pub fn secret(name: &str) -> String {
    format!("{name}-0123456789abcdef")
}

async fn serve() -> Server {
    let server = Server::with(with_tokens(), "--tokens tokens.toml --log-level trace");
    for name in ["exp", "other"] {
        let run = run_as(&server, "alice", name).await;
        run.set_random_seed_generator("g", 7).await.unwrap();
        run.create_snapshot("s").await.unwrap();
    }
    server
}

async fn run_as(server: &Server, who: &str, run: &str) -> Run {
    Client::builder().token(secret(who)).connect(&server.address).await.unwrap().run(run).unwrap()
}

#[tokio::test]
async fn a_token_is_needed_and_never_logged() {
    let server = serve().await;
    assert_eq!(server.json("health")["status"], "SERVING");
    server.cli("run list").assert_fails(10, "needs a token");
    server
        .cli(&format!("run list --token {}", secret("mallory")))
        .assert_fails(10, "no such token");
    fs::write(server.path("token"), format!("\u{feff}{}\r\n", secret("job"))).unwrap();
    assert_eq!(server.json("reserve g --count 1 --run exp --token-file token")["offset"], "0");
    let mut command =
        seedbank(&server.path(""), &format!("run list --endpoint {}", server.address));
    let listed = Output::of(command.env("SEEDBANK_TOKEN", secret("job"))).success();
    assert!(listed.contains("exp") && !listed.contains("other"), "{listed}");

    let builder = Client::builder().token(secret("job"));
    let shown =
        format!("{builder:?} {:?}", builder.clone().connect(&server.address).await.unwrap());
    let log = fs::read_to_string(server.path("log")).unwrap();
    assert!(log.contains("Unauthenticated"));
    assert!(!(log + &shown + &server.metrics()).contains("0123456789abcdef"));
}

#[tokio::test]
async fn a_worker_restores_only_together_with_its_job() {
    let server = serve().await;
    let run = run_as(&server, "job", "exp").await;
    let generator = run.get_random_seed_generator("g").await.unwrap();
    let needs_operator =
        |outcome| assert_refused(outcome, ErrorKind::PermissionDenied, "needs the role operator");
    needs_operator(run.restore(Restore::from_label("s")).await.map(drop));
    needs_operator(run.restore(run.snapshot().await.unwrap()).await.map(drop));
    needs_operator(run.delete().await);
    needs_operator(run.delete_snapshot("s").await);
    needs_operator(generator.delete().await);

    let member = Member::new(0, 1).unwrap();
    run.checkpoint(member, Checkpoint::new("c", Attachment::default())).await.unwrap();
    let run = run.resume(member, Resume::from_label("c")).await.unwrap().run;
    let overwriting = run.checkpoint(member, Checkpoint::new("s", Attachment::default())).await;
    assert_refused(overwriting, ErrorKind::AlreadyExists, "not a checkpoint");
    let event = server.log().into_iter().rfind(|event| event["message"] == "done").unwrap();
    assert_eq!([&event["method"], &event["who"], &event["run"]], ["Resume", "job", "exp"]);
}

#[tokio::test]
async fn no_call_reaches_another_run() {
    let server = serve().await;
    let run = run_as(&server, "job", "other").await;
    let not_ours =
        |outcome| assert_refused(outcome, ErrorKind::PermissionDenied, "not for run \"other\"");
    let member = Member::new(0, 1).unwrap();
    not_ours(run.info().await.map(drop));
    not_ours(run.snapshot().await.map(drop));
    not_ours(run.export_snapshot("s").await.map(drop));
    not_ours(run.checkpoint(member, Checkpoint::new("c", Attachment::default())).await.map(drop));
    not_ours(run.resume(member, Resume::from_label("s")).await.map(drop));
    let fork = run_as(&server, "bob", "bob-1").await;
    not_ours(fork.restore(Restore::from_run("other", "s")).await.map(drop));

    // Each message of a stream names its run anew.
    let generator = Some(pb::GeneratorId { kind: Some(Kind::Name("g".into())), state_index: None });
    let requests = vec![pb::ReservationRequest { generator, count: 1, ..Default::default() }];
    let message = |run: &str| pb::ReserveStreamRequest {
        run: run.into(),
        requests: requests.clone(),
        ..Default::default()
    };
    let mut request = Request::new(stream::iter(["exp", "other"].map(message)));
    request
        .metadata_mut()
        .insert("authorization", format!("bearer {}", secret("job")).parse().unwrap());
    let mut replies = GeneratorServiceClient::new(server.channel().await)
        .reserve_stream(request)
        .await
        .unwrap()
        .into_inner();
    assert_eq!(replies.message().await.unwrap().unwrap().refusal, None);
    assert_eq!(
        replies.message().await.unwrap().unwrap().refusal.unwrap().code,
        Code::PermissionDenied as i32
    );
}

#[tokio::test]
async fn a_reader_changes_nothing_even_by_reading() {
    let server = serve().await;
    let as_viewer =
        |line: &str| server.cli(&format!("{line} --run exp --token {}", secret("viewer")));
    for line in [
        "generator show g",
        "generator list",
        "snapshot save s.json",
        "top --count 1 --interval 0.01",
    ] {
        as_viewer(line).success();
    }
    as_viewer("reserve g --count 1").assert_fails(10, "needs the role worker");
    as_viewer("sample randint --generator g --high 9 --shape 1 --out x.npy")
        .assert_fails(10, "needs the role worker");
    as_viewer("generator show --device cuda:0").assert_fails(10, "a device's first use");
    let shown = server.json(&format!("run show exp --token {}", secret("viewer")));
    assert_eq!(shown["generator_count"], "1");
}

#[tokio::test]
async fn a_refusal_names_the_role_that_the_command_needs() {
    let server = serve().await;
    for (line, needs) in [
        ("run delete", "DeleteRun needs the role operator"),
        ("generator delete g", "DeleteGenerator needs the role operator"),
        ("snapshot delete s", "DeleteSnapshot needs the role operator"),
        ("snapshot restore --label s", "RestoreSnapshot needs the role operator"),
        ("seed g --value 1", "ManualSeed needs the role worker"),
        ("generator show --device cuda:0", "needs the role worker"),
    ] {
        server
            .cli(&format!("{line} --run exp --token {}", secret("viewer")))
            .assert_fails(10, needs);
    }
}

#[tokio::test]
async fn every_reseed_restore_and_delete_is_logged_with_who_did_it() {
    let server = serve().await;
    let lines = [
        "seed g --value 1",
        "snapshot restore --label s",
        "snapshot delete s",
        "generator delete g",
        "run delete",
    ];
    for line in lines {
        server.json(&format!("{line} --run exp --token {}", secret("alice")));
    }
    let done = server.log().into_iter().filter(|event| event["message"] == "done");
    let done: Vec<_> = done
        .map(|it| json!([it["level"], it["who"], it["run"], it["method"], it["subject"]]))
        .collect();
    let expected = [
        ("ManualSeed", "generator \"g\""),
        ("RestoreSnapshot", "exp s"),
        ("DeleteSnapshot", "s"),
        ("DeleteGenerator", "generator \"g\""),
        ("DeleteRun", "exp"),
    ];
    assert_eq!(
        done,
        expected.map(|(method, subject)| json!(["INFO", "alice", "exp", method, subject]))
    );
}

#[test]
fn listening_beyond_loopback_takes_authentication_and_tls_or_a_flag_for_each() {
    let scratch = with_tokens();
    let serve = |flags: &str| {
        Output::of(&mut seedbank(scratch.path(), &format!("serve --listen 0.0.0.0:0 {flags}")))
    };
    // The data directory cannot be made, so that a server that passes the check never listens.
    serve("--data-dir tokens.toml/x").assert_fails(2, "--allow-unauthenticated");
    serve("--data-dir tokens.toml/x --allow-unauthenticated").assert_fails(8, "cannot create");
    serve("--data-dir tokens.toml/x --tokens tokens.toml").assert_fails(2, "--allow-plaintext");
    serve("--data-dir tokens.toml/x --tokens tokens.toml --allow-plaintext")
        .assert_fails(8, "cannot create");
}

#[test]
fn a_client_sends_a_token_to_another_host_only_over_tls_or_when_told_to() {
    let server = Server::with(with_tokens(), "--tokens tokens.toml");
    // The resolver takes this for 127.0.0.1, and the client for some host's name.
    let elsewhere = server.address.replace("127.0.0.1", "127.1");
    let run = |line: &str, allowed| {
        let mut command = seedbank(&server.path(""), line);
        command.env("SEEDBANK_ENDPOINT", format!("{},{elsewhere}", server.address));
        command.env("SEEDBANK_TOKEN", secret("job")).env("SEEDBANK_ALLOW_PLAINTEXT", allowed);
        Output::of(&mut command)
    };
    run("run list", "0").assert_fails(2, "the token would reach 127.1 as plain text");
    run("run list", "1").success();
    run("run list --allow-plaintext", "").success();
    run("health", "").success();
    server.cli(&format!("run list --endpoint {elsewhere}")).assert_fails(10, "needs a token");
}

#[test]
fn a_secret_in_place_of_its_files_name_is_not_repeated() {
    let scratch = with_tokens();
    let contents = fs::read_to_string(scratch.path().join("tokens.toml")).unwrap();
    for (line, variable, value) in [
        ("serve --listen 127.0.0.1:0", "SEEDBANK_TOKENS", contents),
        (
            "run list --endpoint 127.0.0.1:0",
            "SEEDBANK_TOKEN_FILE",
            format!("a+b/{}", secret("job")),
        ),
    ] {
        let output = Output::of(seedbank(scratch.path(), line).env(variable, value));
        output.assert_fails(2, "cannot read the");
        assert!(!output.stderr.contains("0123456789abcdef"), "{}", output.stderr);
    }
    Output::of(&mut seedbank(scratch.path(), "serve --listen 127.0.0.1:0 --tokens absent.toml"))
        .assert_fails(2, "the file of tokens: No such file");
}
