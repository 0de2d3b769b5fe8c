//! Servers killed under load.

use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::Signal;
use seedbank::internal::differences;
use seedbank::rng::Mt19937_64;
use seedbank::{Generator, Reserve};
use serde_json::Value;

use crate::harness::*;

#[derive(Default)]
struct Load {
    done: AtomicBool,
    calls: AtomicU64,
}

impl Load {
    /// Stops the server again and again, each time after some more calls have been answered.
    fn disturb(&self, server: &mut Server, rounds: u32, most_calls_between: u64) {
        let mut random = rand_mt::Mt64::new(2026);
        for round in 0..rounds {
            let target = self.calls.load(SeqCst) + 1 + random.next_u64() % most_calls_between;
            let started = Instant::now();
            while self.calls.load(SeqCst) < target && started.elapsed() < PATIENCE {
                thread::sleep(Duration::from_micros(200));
            }
            server.stop(if round % 5 == 4 { Signal::TERM } else { Signal::KILL });
            server.resume();
        }
        self.done.store(true, SeqCst);
    }
}

async fn work(generator: Generator, task: u64, load: Arc<Load>) -> (Vec<(u64, u64)>, Vec<u64>) {
    let (mut ranges, mut draws) = (Vec::new(), Vec::new());
    for step in (0..).take_while(|_| !load.done.load(SeqCst)) {
        let request = Reserve::new(1 + step % 7);
        let request = if step % 3 == 0 { request.key(format!("{task}/{step}")) } else { request };
        ranges.push(generator.reserve(request).await.map(|it| (it.offset, it.count)).unwrap());
        if step % 4 == 0 {
            draws.push(generator.random().await.unwrap());
        }
        load.calls.fetch_add(1, SeqCst);
    }
    (ranges, draws)
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn retrying_clients_see_no_gap_and_no_overlap_across_crashes() {
    let (mut server, load) = (Server::start(), Arc::new(Load::default()));
    let mut tasks = Vec::new();
    for client in 0..8 {
        let generator = server.run("").await.ensure_random_seed_generator("g", 7).await.unwrap();
        for task in 0..4 {
            tasks.push(tokio::spawn(work(generator.clone(), client * 4 + task, load.clone())));
        }
    }
    load.disturb(&mut server, rounds("SEEDBANK_CRASH_ROUNDS", 20), 1500);

    let (mut ranges, mut draws) = (Vec::new(), Vec::new());
    for task in tasks {
        let (its_ranges, its_draws) = task.await.unwrap();
        ranges.extend(its_ranges);
        draws.extend(its_draws);
    }
    server.crash_and_resume();
    let generator = server.run("").await.get_random_seed_generator("g").await.unwrap();
    assert_tiles(ranges, generator.info().await.unwrap().offset);

    let mut engine = Mt19937_64::from_seed_seq(7);
    let mut expected: Vec<_> = draws.iter().map(|_| engine.next_u64()).collect();
    expected.sort_unstable();
    draws.sort_unstable();
    assert!(draws == expected, "a draw was lost or repeated");
    assert_eq!(generator.get_state().await.unwrap().cpu_engine(), engine);
}

/// Each holder has a state to itself, which a reader keeps asking for.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn holders_of_leases_skip_nothing_across_crashes() {
    let (mut server, load) = (Server::start(), Arc::new(Load::default()));
    let mut holders = Vec::new();
    for index in 0..3 {
        let generator =
            server.run("").await.default_generator(device(&format!("cuda:{index}"), ""));
        let (lease, load) = (generator.lease().await.unwrap(), load.clone());
        holders.push(tokio::spawn(async move {
            let mut next = 0;
            while !load.done.load(SeqCst) {
                assert_eq!(lease.reserve(1001).await.unwrap().offset, next);
                next += 1001;
                load.calls.fetch_add(1, SeqCst);
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
            lease.release().await.unwrap();
            assert_eq!(generator.info().await.unwrap().offset, next);
        }));
    }
    let (run, reading) = (server.run("").await, load.clone());
    holders.push(tokio::spawn(async move {
        while !reading.done.load(SeqCst) {
            assert!(run.list_generators().await.unwrap().iter().all(|it| it.offset % 1001 == 0));
            tokio::time::sleep(Duration::from_millis(60)).await;
        }
    }));
    load.disturb(&mut server, rounds("SEEDBANK_CRASH_ROUNDS", 20) / 2, 400);
    futures_util::future::try_join_all(holders).await.unwrap();
}

#[test]
fn worker_processes_see_no_gap_and_no_overlap_across_crashes() {
    let (mut server, load) = (Server::start(), Load::default());
    let scratch = server.path("");
    let line = format!("reserve --device cuda:0 --count 3 -o json --endpoint {}", server.address);
    let work = || {
        let mut ranges = Vec::new();
        while !load.done.load(SeqCst) {
            let output = Output::of(&mut seedbank(&scratch, &line));
            // A command that starts while the server is down has sent nothing.
            if !output.stderr.contains("cannot reach") {
                let range: Value = serde_json::from_str(&output.success()).unwrap();
                ranges.push((number(&range["offset"]), number(&range["count"])));
                load.calls.fetch_add(1, SeqCst);
            }
        }
        ranges
    };
    let ranges = thread::scope(|scope| {
        let workers: Vec<_> = (0..8).map(|_| scope.spawn(work)).collect();
        load.disturb(&mut server, 8, 20);
        workers.into_iter().flat_map(|worker| worker.join().unwrap()).collect()
    });
    assert_tiles(ranges, number(&server.json("generator show --device cuda:0")["offset"]));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_restore_in_stages_is_all_or_nothing_wherever_the_server_is_killed() {
    let mut server = Server::embedded();
    let mut snapshots = Vec::new();
    for name in ["a", "b"] {
        let run = server.run(name).await;
        let generator = run.set_random_seed_generator(name, 1).await.unwrap();
        let key = |it| (generator.id().clone(), Reserve::new(1).key(format!("{it:0500}")));
        run.reserve_batch((0..6000).map(key)).await.unwrap();
        snapshots.push(run.snapshot().await.unwrap());
    }
    let (mut current, mut outcomes) = (0, Vec::new());
    for commits in [2.0, 5.0, 8.0, 11.0, 14.0, 17.0] {
        let (run, wanted) = (server.run("a").await, snapshots[1 - current].clone());
        let committed = || server.metric("seedbank_commit_batch_size_count");
        let last = committed() + commits;
        let restoring = tokio::spawn(async move { run.restore(wanted).await });
        eventually(async || committed() >= last || restoring.is_finished()).await;
        restoring.abort();
        server.stop(Signal::KILL);
        server.cli("verify data").success();
        server.resume();
        let now = server.run("a").await.snapshot().await.unwrap();
        let found =
            snapshots.iter().position(|it| differences(it, &now).is_empty()).expect("a mixture");
        outcomes.push(found == std::mem::replace(&mut current, found));
    }
    assert!(outcomes.contains(&false), "no restore took effect");
}

#[test]
fn the_crash_and_restore_example_replays_exactly() {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/crash-and-restore.sh");
    let printed = Output::of(Command::new("bash").args([script, BINARY])).success();
    assert!(printed.contains("no differences"), "{printed}");
    // Four steps of 50260 on each of eight GPUs.
    assert_eq!(printed.matches(" 201040 ").count(), 8, "{printed}");
}
