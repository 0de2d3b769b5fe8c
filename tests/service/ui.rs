//! `seedbank ui` over plain HTTP. `tests/python/test_ui.py` uses a browser.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Child, Stdio};

use rustix::process::Signal;
use tempfile::TempDir;

use crate::access::{secret, with_tokens};
use crate::harness::*;

struct Ui {
    address: String,
    process: Child,
}

impl Ui {
    fn start(directory: &Path, flags: &str) -> Self {
        let mut command = seedbank(directory, &format!("ui --listen 127.0.0.1:0 {flags}"));
        let (mut process, mut line) =
            (command.stderr(Stdio::piped()).spawn().unwrap(), String::new());
        BufReader::new(process.stderr.as_mut().unwrap()).read_line(&mut line).unwrap();
        Self { address: line.split('/').nth(2).expect(&line).to_owned(), process }
    }

    fn of(server: &Server, flags: &str) -> Self {
        Self::start(&server.path(""), format!("--endpoint {} {flags}", server.address).trim())
    }

    fn ask(&self, request: &str, host: &str) -> (u16, String) {
        let (mut socket, mut reply) = (TcpStream::connect(&self.address).unwrap(), String::new());
        write!(socket, "{request} HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n\r\n").unwrap();
        socket.read_to_string(&mut reply).unwrap();
        (reply[9..12].parse().unwrap(), reply)
    }

    #[track_caller]
    fn assert_shows(&self, path: &str, status: u16, text: &str) -> String {
        let (found, page) = self.ask(&format!("GET {path}"), &self.address);
        assert!(found == status && page.contains(text), "no {status} and {text:?} in: {page}");
        page
    }
}

impl Drop for Ui {
    fn drop(&mut self) {
        _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

#[test]
fn it_answers_only_reads_under_its_own_name_on_loopback() {
    let server = Server::start();
    server.json("generator create g --seed 7 --run secret");
    let ui = Ui::of(&server, "");
    for (host, is_own) in [
        ("LocalHost:9999", true),
        ("rebound.example", false),
        ("localhost.example:80", false),
        ("127.0.0.1.example", false),
        ("", false),
    ] {
        let (status, page) = ui.ask("GET /", host);
        assert_eq!(
            (status, page.contains("secret")),
            (if is_own { 200 } else { 403 }, is_own),
            "{host}"
        );
    }
    assert_eq!(ui.ask("POST /run?name=secret", &ui.address).0, 405);
    server.cli("ui --listen 0.0.0.0:0").assert_fails(2, "only on loopback");

    // A snapshot, which a comparison takes, would give the run a root seed.
    ui.assert_shows("/compare?a=secret&b=secret", 404, "has recorded no step");
    ui.assert_shows("/job?name=secret", 200, "no loss yet");
    ui.assert_shows("/run?name=secret", 200, "No snapshot is stored");
    assert!(server.json("run show secret")["root_seed"].is_null());
    for (path, status) in
        [("/run?name=absent", 404), ("/run", 400), ("/job?name=secret&step=-1", 400), ("/x", 404)]
    {
        ui.assert_shows(path, status, "tries again");
    }
}

#[tokio::test]
async fn it_follows_a_server_from_empty_to_away_and_back_and_names_stay_text() {
    let mut server = Server::start();
    let ui = Ui::of(&server, "");
    ui.assert_shows("/", 200, "has no runs yet");
    let (name, escaped) = ("<i>\"&/..", "&lt;i&gt;&quot;&amp;/..");
    let run = server.run(name).await;
    let generator = run.set_random_seed_generator(name, 7).await.unwrap();
    generator.manual_seed(8).await.unwrap();
    run.create_snapshot(name).await.unwrap();
    let link = "/run?name=%3Ci%3E%22%26%2F..";
    for path in ["/", link, "/events", "/?find=%3Ci%3E%22"] {
        assert!(!ui.assert_shows(path, 200, escaped).contains("<i>"));
    }
    ui.assert_shows("/", 200, link);
    ui.assert_shows(link, 200, "Offsets per second");

    server.stop(Signal::TERM);
    ui.assert_shows("/", 503, "The server is away");
    server.resume();
    run.delete().await.unwrap();
    eventually(async || ui.ask("GET /deleted", &ui.address).1.contains(escaped)).await;
}

#[tokio::test]
async fn long_lists_come_in_pages_and_a_token_shows_only_its_runs() {
    let server = Server::with(with_tokens(), "--tokens tokens.toml");
    let client = seedbank::Client::builder().token(secret("alice")).connect(&server.address);
    let client = client.await.unwrap();
    for number in 0..51 {
        client.run(&format!("bob-{number}")).unwrap().join(None).await.unwrap();
        client
            .run("exp")
            .unwrap()
            .ensure_random_seed_generator(&format!("g{number:02}"), 7)
            .await
            .unwrap();
    }
    let as_ = |who| Ui::of(&server, &format!("--token {}", secret(who)));
    let (bob, viewer) = (as_("bob"), as_("viewer"));
    let count = |path| bob.assert_shows(path, 200, "Runs").matches("/run?name=").count();
    assert_eq!(
        ["/", "/?page=1", "/?page=9", "/?find=B-5", "/?find=exp"].map(count),
        [50, 1, 0, 2, 0]
    );
    bob.assert_shows("/run?name=exp", 403, "is not for run");

    let first = viewer.assert_shows("/run?name=exp", 200, "g49");
    let token = first.split("from=").nth(1).unwrap().split('"').next().unwrap();
    let second = viewer.assert_shows(&format!("/run?name=exp&from={token}"), 200, "g50");
    assert!(!first.contains("g50") && !second.contains("g49"));
}

#[test]
fn it_reads_no_folder_but_those_that_it_was_given() {
    let scratch = TempDir::new().unwrap();
    for folder in ["given", "other/_seedbank"] {
        fs::create_dir_all(scratch.path().join(folder)).unwrap();
    }
    Output::of(&mut seedbank(scratch.path(), "ui absent")).assert_fails(3, "no folder absent");
    let ui = Ui::start(scratch.path(), "given");
    ui.assert_shows("/", 200, "no job's records yet");
    for name in ["other", "given/../other"] {
        ui.assert_shows(&format!("/job?name={name}"), 404, "have no job");
    }
    fs::create_dir_all(scratch.path().join("given/sweep/a/_seedbank")).unwrap();
    ui.assert_shows("/", 200, ">given/sweep/a<");
}
