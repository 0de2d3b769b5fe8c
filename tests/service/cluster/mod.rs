//! Several servers on a real etcd.

mod faults;
mod forwarding;
mod history;
mod ownership;
mod security;
mod storage;

use std::time::Duration;

use seedbank::{Client, Run};
use tempfile::TempDir;

use crate::etcd::Etcd;
use crate::harness::Server;

fn server_on(url: &str) -> Server {
    Server::launch(TempDir::new().unwrap(), &format!("--etcd {url}"))
}

/// The address of the run's owner, or nothing.
fn owner(etcd: &Etcd, run: &str) -> String {
    etcd.ctl(&format!("get --print-value-only /seedbank/owners/{run}")).trim().to_owned()
}

/// Makes a run with the generator `g`, and puts its owner first.
fn sort_by_ownership(servers: &mut [Server], etcd: &Etcd, run: &str, flags: &str) {
    servers[0].json(format!("generator create g --seed 7 --run {run} {flags}").trim());
    let address = owner(etcd, run);
    servers.sort_by_key(|server| server.address != address);
    assert_eq!(servers[0].address, address);
}

/// A handle that gives up on a call after `patience`.
fn impatient(endpoints: &str, run: &str, patience: Duration) -> Run {
    Client::builder().timeout(patience).connect_lazily(endpoints).unwrap().run(run).unwrap()
}
