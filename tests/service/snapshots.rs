//! Cutting, storing and restoring runs.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use futures_util::future::join_all;
use seedbank::ErrorKind::*;
use seedbank::internal::differences;
use seedbank::{DeviceSet, GeneratorId, Reserve, Restore, Restored, Run};

use crate::harness::*;

/// Gives a run one of everything that a snapshot has to carry.
async fn populate(run: &Run) {
    for seed in AWKWARD_SEEDS {
        run.set_random_seed_generator(&format!("seed{seed}"), seed).await.unwrap();
    }
    let generator = run.set_random_seed_generator("g", 7).await.unwrap();
    generator.random_many(400).await.unwrap();
    generator.register_state_index(None).await.unwrap();
    generator.reserve(Reserve::new(5).alignment(4).key("step2/a")).await.unwrap();
    generator.retire_keys("step1/").await.unwrap();
    run.declare_devices("a", &[("cuda", 2)]).await.unwrap();
    run.manual_seed_all(&DeviceSet::of_type("xpu").unwrap().on_node("a").unwrap(), 9)
        .await
        .unwrap();
}

/// What the run hands out next, refusals included, with `node` as its first node's label.
async fn future_of(run: &Run, node: &str) -> Vec<String> {
    let mut seen = Vec::new();
    let mut ids: Vec<_> =
        AWKWARD_SEEDS.map(|it| GeneratorId::named(format!("seed{it}")).unwrap()).into();
    ids.extend([
        GeneratorId::named("g").unwrap(),
        GeneratorId::named("g").unwrap().at_state_index(0),
    ]);
    ids.extend(["cuda:1", "cuda:2", "xpu:0", "cpu"].map(|name| device(name, node).into()));
    for generator in ids.into_iter().map(|id| run.generator(id)) {
        for key in ["step1/a", "step2/a", "step3/a"] {
            let range = generator.reserve(Reserve::new(5).alignment(4).key(key)).await;
            seen.push(format!("{:?}", range.map_err(|refusal| refusal.kind())));
        }
        seen.push(format!("{:?}", generator.random().await.map_err(|refusal| refusal.kind())));
    }
    seen
}

#[tokio::test]
async fn a_restored_run_has_the_same_future_in_place_in_a_fork_and_on_another_server() {
    let (server, empty) = (Server::start(), Server::start());
    let run = server.run("a").await;
    populate(&run).await;
    run.create_snapshot("s").await.unwrap();
    let expected = future_of(&run, "a").await;

    let elsewhere = empty.run("b").await;
    let restored = elsewhere.restore(run.export_snapshot("s").await.unwrap()).await.unwrap();
    assert_eq!(restored.undo_label, None);
    assert_eq!(future_of(&restored.run, "a").await, expected);

    let fork = server.run("fork").await;
    fork.restore(Restore::from_run("a", "s").rename_node("a", "z")).await.unwrap();
    assert_eq!(future_of(&fork, "z").await, expected);

    run.set_random_seed_generator("newer", 1).await.unwrap();
    let run = run.restore(Restore::from_label("s")).await.unwrap().run;
    assert_refused(run.get_random_seed_generator("newer").await, NotFound, "newer");
    assert_eq!(future_of(&run, "a").await, expected);
}

#[tokio::test]
async fn a_restore_fences_off_earlier_workers() {
    let server = Server::start();
    let (operator, worker) = (server.run("").await, server.run("").await);
    let generator = worker.set_random_seed_generator("g", 7).await.unwrap();
    generator.reserve(1).await.unwrap();
    let restored = operator.restore(operator.snapshot().await.unwrap()).await.unwrap();

    let reason = format!("is now incarnation {}", restored.run.incarnation().unwrap());
    assert_refused(generator.reserve(1).await, StaleIncarnation, &reason);
    assert_refused(generator.manual_seed(1).await, StaleIncarnation, &reason);
    assert_refused(generator.info().await, StaleIncarnation, &reason);
    assert_refused(worker.snapshot().await, StaleIncarnation, &reason);
    let through = |run: &Run| run.generator(generator.id().clone());
    assert_refused(through(&operator).reserve(1).await, StaleIncarnation, &reason);
    assert_eq!(through(&restored.run).reserve(1).await.unwrap().offset, 1);

    restored.run.delete().await.unwrap();
    let revival = restored.run.default_generator(device("cpu", "")).reserve(1).await;
    assert_refused(revival, StaleIncarnation, "no longer exists");
}

#[tokio::test]
async fn first_calls_that_race_a_restore_report_what_happened() {
    let server = Server::start();
    let source = server.run("").await;
    source.set_random_seed_generator("g", 7).await.unwrap();
    let snapshot = source.snapshot().await.unwrap();
    for round in 0..20 {
        let run = server.run(&round.to_string()).await;
        let create = async {
            tokio::time::sleep(Duration::from_micros(200 * round)).await;
            run.set_random_seed_generator("h", 1).await
        };
        let (created, restored) = tokio::join!(create, run.restore(snapshot.clone()));
        let Restored { run, undo_label, .. } = restored.unwrap();
        created.unwrap();
        assert_eq!(run.get_random_seed_generator("h").await.is_ok(), undo_label.is_none());
    }
}

#[tokio::test]
async fn the_last_five_restores_can_be_undone() {
    let server = Server::start();
    let mut run = server.run("").await;
    let cpu = |run: &Run| run.default_generator(device("cpu", ""));
    cpu(&run).manual_seed(7).await.unwrap();
    run.create_snapshot("start").await.unwrap();
    for count in 1..=7 {
        cpu(&run).reserve(count).await.unwrap();
        run = run.restore(Restore::from_label("start")).await.unwrap().run;
    }
    let labels: Vec<_> =
        run.list_snapshots().await.unwrap().into_iter().map(|it| it.label).collect();
    assert_eq!(labels.len() as u64, run.info().await.unwrap().snapshot_count);
    assert_eq!(labels.iter().filter(|label| label.starts_with("before-restore-")).count(), 5);
    assert_refused(run.export_snapshot("before-restore-2").await, NotFound, "no snapshot");

    let undone = run.restore(Restore::from_label("before-restore-3")).await.unwrap();
    assert_eq!(cpu(&undone.run).info().await.unwrap().offset, 3);
}

#[tokio::test]
async fn a_refused_snapshot_call_changes_nothing() {
    let server = Server::start();
    let run = server.run("").await;
    populate(&run).await;
    run.default_generator(device("cuda:0", "b")).reserve(1).await.unwrap();
    run.create_snapshot("s").await.unwrap();
    let before = run.info().await.unwrap();

    assert_refused(run.create_snapshot("s").await, AlreadyExists, "\"s\"");
    assert_refused(run.create_snapshot("").await, InvalidArgument, "empty");
    assert_refused(run.create_snapshot("before-restore-1").await, InvalidArgument, "kept for");
    assert_refused(run.delete_snapshot("t").await, NotFound, "\"t\"");
    assert_refused(run.restore(Restore::from_label("t")).await, NotFound, "\"t\"");
    let rename = |old, new| Restore::from_label("s").rename_node(old, new);
    for (what, cause) in [
        (rename("typo", "x"), "its nodes are [\"a\", \"b\"]"),
        (rename("a", "b"), "two nodes the label \"b\""),
        (rename("a", "x").rename_node("b", "x"), "two nodes the label \"x\""),
        (rename("a", "x").rename_node("a", "y"), "renamed twice"),
    ] {
        assert_refused(run.restore(what).await, InvalidArgument, cause);
    }
    assert_eq!(run.info().await.unwrap(), before);
}

#[tokio::test]
async fn a_cut_under_load_never_splits_a_batch() {
    let server = Server::start();
    let run = server.run("").await;
    let ids = ["cuda:0", "cuda:1"].map(|name| GeneratorId::from(device(name, "")));
    let advance = || run.reserve_batch(ids.clone().map(|id| (id, 1.into())));
    advance().await.unwrap();

    let done = AtomicBool::new(false);
    let load = join_all((0..8).map(|_| async {
        while !done.load(SeqCst) {
            advance().await.unwrap();
        }
    }));
    let cuts = async {
        let mut offsets = Vec::new();
        for _ in 0..30 {
            let generators = run.snapshot().await.unwrap().generators();
            assert_eq!(generators[0].offset, generators[1].offset);
            offsets.push(generators[0].offset);
        }
        done.store(true, SeqCst);
        assert!(offsets.is_sorted() && offsets[0] < offsets[29]);
    };
    tokio::join!(load, cuts);
}

#[tokio::test]
async fn ten_thousand_generators_travel_in_a_file_larger_than_a_message() {
    let (server, mut other) = (Server::start(), Server::start());
    let run = server.run("").await;
    let ids: Vec<GeneratorId> = (0..10_000)
        .map(|i| device(&format!("cuda:{}", i % 8), &format!("node{}", i / 8)).into())
        .collect();
    run.reserve_batch(ids.iter().cloned().zip((1..).map(Reserve::new))).await.unwrap();
    join_all(ids[..200].iter().map(async |id| run.generator(id.clone()).random().await.unwrap()))
        .await;
    run.create_snapshot("s").await.unwrap();
    let snapshot = run.export_snapshot("s").await.unwrap();
    assert!(snapshot.to_json().len() > 4 << 20);

    let copy = other.run("").await;
    copy.restore(snapshot.clone()).await.unwrap();
    other.crash_and_resume();
    let listed = copy.list_generators().await.unwrap();
    assert_eq!(listed.iter().map(|it| it.offset).sum::<u64>(), 10_000 * 10_001 / 2);
    assert_eq!(listed, run.list_generators().await.unwrap());
    assert_eq!(differences(&copy.snapshot().await.unwrap(), &snapshot), []);
}
