//! Running commands, and checking what comes of them.

use std::fmt::Debug;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use seedbank::{Device, ErrorKind};
use serde_json::Value;

pub use crate::server::Server;

pub const BINARY: &str = env!("CARGO_BIN_EXE_seedbank");
/// Only ever reached by a test that is failing.
pub const PATIENCE: Duration = Duration::from_secs(60);
/// Seeds that a double, a signed integer or a "zero means unset" would spoil.
pub const AWKWARD_SEEDS: [u64; 3] = [0, (1 << 53) + 1, u64::MAX];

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

/// How many times a test of faults goes round, unless the variable asks for another number.
pub fn rounds(variable: &str, usual: u32) -> u32 {
    std::env::var(variable).map_or(usual, |text| text.parse().unwrap())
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
