//! A server process, with a scratch directory that holds its data and its log.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Child, ExitStatus};
use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Resource, Rlimit, Signal, kill_process, prlimit};
use seedbank::{Client, Run};
use serde_json::Value;
use tempfile::TempDir;
use tonic::transport::Channel;

use crate::etcd::Etcd;
use crate::harness::{Output, PATIENCE, eventually, seedbank};

pub struct Server {
    pub address: String,
    flags: String,
    process: Child,
    scratch: TempDir,
    own_etcd: Option<Etcd>,
}

impl Server {
    /// On the store that `SEEDBANK_TEST_STORE` names.
    pub fn start() -> Self {
        Self::with(TempDir::new().unwrap(), "")
    }

    pub fn embedded() -> Self {
        Self::launch(TempDir::new().unwrap(), "--data-dir data")
    }

    /// Like `start`, with more flags, which may name files in `scratch`.
    pub fn with(scratch: TempDir, flags: &str) -> Self {
        let store = std::env::var("SEEDBANK_TEST_STORE").unwrap_or("embedded".into());
        if store == "embedded" {
            return Self::launch(scratch, &format!("--data-dir data {flags}"));
        }
        assert_eq!(store, "etcd");
        let etcd = Etcd::start();
        let mut server = Self::launch(scratch, &format!("--etcd {} {flags}", etcd.url()));
        server.own_etcd = Some(etcd);
        server
    }

    pub fn launch(scratch: TempDir, flags: &str) -> Self {
        let (process, address) = launch(scratch.path(), "127.0.0.1:0", flags);
        Self { address, flags: flags.to_owned(), process, scratch, own_etcd: None }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.process), signal).unwrap();
    }

    /// Sends SIGHUP, and returns what the server logs of the outcome.
    pub async fn reload(&self) -> Value {
        let is_outcome = |event: &Value| {
            event["message"].as_str().is_some_and(|it| it.ends_with("tokens and certificates"))
        };
        let outcomes = || self.log().into_iter().filter(is_outcome);
        let before = outcomes().count();
        self.signal(Signal::HUP);
        eventually(async || outcomes().count() > before).await;
        outcomes().next_back().unwrap()
    }

    pub fn wait(&mut self) -> ExitStatus {
        self.process.wait().unwrap()
    }

    pub fn stop(&mut self, signal: Signal) -> ExitStatus {
        self.signal(signal);
        self.wait()
    }

    /// Starts a stopped server again, at the same address.
    pub fn resume(&mut self) {
        self.process = launch(self.scratch.path(), &self.address, &self.flags).0;
    }

    pub fn crash_and_resume(&mut self) {
        self.stop(Signal::KILL);
        self.resume();
    }

    /// Puts an empty server at the same address.
    pub fn crash_and_lose_data(&mut self) {
        self.stop(Signal::KILL);
        self.resume_without_data();
    }

    pub fn resume_without_data(&mut self) {
        match &self.own_etcd {
            Some(etcd) => _ = etcd.ctl("del --prefix /"),
            None => fs::remove_dir_all(self.path("data")).unwrap(),
        }
        self.resume();
    }

    /// Stands in for a full disk, which only root could arrange.
    pub fn forbid_writes_past(&self, offset: u64) {
        let limit = Rlimit { current: Some(offset), maximum: Some(offset) };
        prlimit(Some(Pid::from_child(&self.process)), Resource::Fsize, limit).unwrap();
    }

    pub fn log(&self) -> Vec<Value> {
        events(&fs::read_to_string(self.path("log")).unwrap()).collect()
    }

    pub fn has_logged(&self, text: &str) -> bool {
        fs::read_to_string(self.path("log")).unwrap().contains(text)
    }

    /// `health_address` or `metrics_address`.
    pub fn other_address(&self, name: &str) -> String {
        self.log().iter().find_map(|event| event[name].as_str()).unwrap().to_owned()
    }

    pub fn metrics(&self) -> String {
        let mut socket = TcpStream::connect(self.other_address("metrics_address")).unwrap();
        socket.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
        let mut page = String::new();
        socket.read_to_string(&mut page).unwrap();
        page
    }

    /// 0 if there is no such series yet.
    pub fn metric(&self, series: &str) -> f64 {
        let page = self.metrics();
        let value = page.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' '));
        value.map_or(0.0, |text| text.parse().unwrap())
    }

    pub async fn channel(&self) -> Channel {
        Channel::from_shared(format!("http://{}", self.address)).unwrap().connect().await.unwrap()
    }

    pub async fn client(&self) -> Client {
        Client::builder().connect(&self.address).await.unwrap()
    }

    /// A new handle, on a connection of its own.
    pub async fn run(&self, name: &str) -> Run {
        self.client().await.run(name).unwrap()
    }

    /// Runs a command line against this server, in the scratch directory.
    pub fn cli(&self, line: &str) -> Output {
        let mut command = seedbank(self.scratch.path(), line);
        Output::of(command.env("SEEDBANK_ENDPOINT", &self.address))
    }

    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.cli(&format!("{line} --output json")).success()).unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

fn events(log: &str) -> impl Iterator<Item = Value> {
    log.lines().flat_map(serde_json::from_str)
}

fn launch(scratch: &Path, listen: &str, flags: &str) -> (Child, String) {
    let (log, started) = (scratch.join("log"), Instant::now());
    let line =
        format!("serve --log-format json --listen {listen} --metrics-listen 127.0.0.1:0 {flags}");
    let spawn =
        || seedbank(scratch, line.trim()).stderr(File::create(&log).unwrap()).spawn().unwrap();
    let mut process = spawn();
    while started.elapsed() < PATIENCE {
        let exited = process.try_wait().unwrap().is_some();
        let text = fs::read_to_string(&log).unwrap();
        if let Some(event) = events(&text).find(|event| event["message"] == "listening") {
            return (process, event["address"].as_str().unwrap().to_owned());
        }
        if exited {
            // A server of another test may have the port for a moment.
            assert!(text.contains("Address already in use"), "the server did not start: {text}");
            process = spawn();
        }
        sleep(Duration::from_millis(5));
    }
    _ = process.kill();
    _ = process.wait();
    panic!("the server did not start listening");
}
