//! A real etcd member, on loopback.
#![cfg_attr(not(feature = "etcd"), allow(dead_code))]

use std::fs::{self, File};
use std::net::TcpListener;
use std::process::{Child, Command};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::harness::{Output, PATIENCE};

pub struct Etcd {
    /// Where clients reach it, as host:port.
    pub address: String,
    scheme: &'static str,
    flags: String,
    process: Child,
    scratch: TempDir,
}

/// etcd cannot pick its own ports. These are below the range that the kernel hands out, so that no
/// other test takes one before etcd has bound it, or while it is down.
pub fn free_address() -> String {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    loop {
        let port = 10_000 + (std::process::id() * 500 + TAKEN.fetch_add(1, Relaxed)) % 20_000;
        if TcpListener::bind(("127.0.0.1", port as u16)).is_ok() {
            return format!("127.0.0.1:{port}");
        }
    }
}

impl Etcd {
    /// A cluster of one.
    pub fn start() -> Self {
        Self::alone("http", "")
    }

    pub fn alone(scheme: &'static str, flags: &str) -> Self {
        let peer = free_address();
        // With nobody to wait for, a short election only makes it start sooner.
        let flags = format!("--heartbeat-interval 10 --election-timeout 100 {flags}");
        let etcd =
            Self::member("only", [&peer, &peer], &format!("only=http://{peer}"), scheme, &flags);
        etcd.wait_until_ready();
        etcd
    }

    /// It listens for its peers at `peer[0]`, and they know it as `peer[1]`.
    pub fn member(
        name: &str,
        peer: [&str; 2],
        cluster: &str,
        scheme: &'static str,
        flags: &str,
    ) -> Self {
        let (address, scratch) = (free_address(), TempDir::new().unwrap());
        let flags = format!(
            "--name {name} --data-dir data --initial-cluster {cluster} --listen-peer-urls http://{} \
             --initial-advertise-peer-urls http://{} --listen-client-urls {scheme}://{address} \
             --advertise-client-urls {scheme}://{address} {flags}",
            peer[0], peer[1]
        );
        Self { process: spawn(&scratch, &flags), address, scheme, flags, scratch }
    }

    pub fn url(&self) -> String {
        format!("{}://{}", self.scheme, self.address)
    }

    pub fn wait_until_ready(&self) {
        let (started, log) =
            (Instant::now(), || fs::read_to_string(self.scratch.path().join("log")).unwrap());
        while !log().contains("ready to serve client requests") {
            assert!(started.elapsed() < PATIENCE, "etcd did not start: {}", log());
            sleep(Duration::from_millis(10));
        }
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.process), signal).unwrap();
    }

    pub fn kill(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }

    pub fn resume(&mut self) {
        self.process = spawn(&self.scratch, &self.flags);
    }

    #[track_caller]
    pub fn ctl(&self, line: &str) -> String {
        let mut command = Command::new("etcdctl");
        command.args(["--endpoints", &self.url()]).args(line.split_whitespace());
        Output::of(command.env("ETCDCTL_API", "3")).success()
    }

    pub fn keys(&self, prefix: &str) -> Vec<String> {
        self.ctl(&format!("get --prefix --keys-only {prefix}"))
            .split_whitespace()
            .map(Into::into)
            .collect()
    }
}

impl Drop for Etcd {
    fn drop(&mut self) {
        self.kill();
    }
}

fn spawn(scratch: &TempDir, flags: &str) -> Child {
    let log = File::create(scratch.path().join("log")).unwrap();
    let mut command = Command::new("etcd");
    command.args(flags.split_whitespace()).current_dir(scratch).stderr(log);
    command.spawn().expect("these tests need etcd on the PATH")
}
