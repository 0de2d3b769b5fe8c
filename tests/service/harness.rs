//! Starting servers and running commands.

use std::fmt::Debug;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};
use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use seedbank::{Client, Device, ErrorKind, Run};
use serde_json::Value;
use tempfile::TempDir;
use tonic::transport::Channel;

pub const BINARY: &str = env!("CARGO_BIN_EXE_seedbank");
/// Only ever reached by a test that is failing.
pub const PATIENCE: Duration = Duration::from_secs(60);
/// Seeds that a double, a signed integer or a "zero means unset" would spoil.
pub const AWKWARD_SEEDS: [u64; 3] = [0, (1 << 53) + 1, u64::MAX];

/// A server process, with a scratch directory that holds its data and its log.
pub struct Server {
    pub address: String,
    process: Child,
    scratch: TempDir,
}

impl Server {
    pub fn start() -> Self {
        Self::start_in(TempDir::new().unwrap())
    }

    pub fn start_in(scratch: TempDir) -> Self {
        let (process, address) = launch(scratch.path(), "127.0.0.1:0");
        Self { address, process, scratch }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    pub fn stop(&mut self, signal: Signal) -> ExitStatus {
        kill_process(Pid::from_child(&self.process), signal).unwrap();
        self.process.wait().unwrap()
    }

    /// Starts a stopped server again, at the same address.
    pub fn resume(&mut self) {
        self.process = launch(self.scratch.path(), &self.address).0;
    }

    pub fn crash_and_resume(&mut self) {
        self.stop(Signal::KILL);
        self.resume();
    }

    /// Puts an empty server at the same address.
    pub fn crash_and_lose_data(&mut self) {
        self.stop(Signal::KILL);
        fs::remove_dir_all(self.path("data")).unwrap();
        self.resume();
    }

    pub async fn channel(&self) -> Channel {
        Channel::from_shared(format!("http://{}", self.address)).unwrap().connect().await.unwrap()
    }

    pub async fn client(&self) -> Client {
        Client::connect(&self.address).await.unwrap()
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

fn launch(scratch: &Path, listen: &str) -> (Child, String) {
    let (log, started) = (scratch.join("log"), Instant::now());
    let line = format!("serve --data-dir data --log-format json --listen {listen}");
    let spawn = || seedbank(scratch, &line).stderr(File::create(&log).unwrap()).spawn().unwrap();
    let mut process = spawn();
    while started.elapsed() < PATIENCE {
        let exited = process.try_wait().unwrap().is_some();
        let text = fs::read_to_string(&log).unwrap();
        let mut events = text.lines().flat_map(serde_json::from_str::<Value>);
        if let Some(event) = events.find(|event| event["message"] == "listening") {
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

/// `line` is split at spaces, and `''` is an empty argument.
pub fn seedbank(directory: &Path, line: &str) -> Command {
    let mut command = Command::new(BINARY);
    command.env_clear().current_dir(directory);
    command.args(line.split(' ').map(|word| word.trim_matches('\'')));
    command
}

pub struct Output {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
        Self { code: output.status.code().unwrap(), stdout, stderr }
    }

    #[track_caller]
    pub fn success(self) -> String {
        assert_eq!(self.code, 0, "{}{}", self.stdout, self.stderr);
        self.stdout
    }

    #[track_caller]
    pub fn assert_fails(&self, code: i32, cause: &str) {
        assert_eq!((self.code, self.stdout.as_str()), (code, ""), "{}", self.stderr);
        assert!(self.stderr.contains(cause), "no {cause:?} in: {}", self.stderr);
    }
}

#[track_caller]
pub fn assert_refused<T: Debug>(outcome: seedbank::Result<T>, kind: ErrorKind, cause: &str) {
    let refusal = outcome.unwrap_err();
    assert_eq!(refusal.kind(), kind, "{refusal}");
    assert!(refusal.to_string().contains(cause), "no {cause:?} in: {refusal}");
}

pub async fn eventually(mut condition: impl AsyncFnMut() -> bool) {
    let started = Instant::now();
    while !condition().await {
        assert!(started.elapsed() < PATIENCE, "the condition never held");
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
}

pub fn device(name: &str, node: &str) -> Device {
    name.parse::<Device>().unwrap().on_node(node).unwrap()
}

pub fn data_file(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data").join(name)
}

pub fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

pub fn number(text: &Value) -> u64 {
    text.as_str().unwrap().parse().unwrap()
}

/// Checks that `(offset, count)` pairs cover 0 to `end` with no gap and no overlap.
#[track_caller]
pub fn assert_tiles(mut ranges: Vec<(u64, u64)>, end: u64) {
    ranges.sort_unstable();
    let mut next = 0;
    for (offset, count) in ranges {
        assert_eq!(offset, next, "a gap or an overlap");
        next += count;
    }
    assert_eq!(next, end, "offsets were taken that nobody got");
}
