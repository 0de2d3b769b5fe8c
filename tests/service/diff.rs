//! `seedbank diff`.

use std::fs;
use std::time::Duration;

use rustix::process::Signal;
use seedbank::internal::{AuditRecord, Auditor, ScopePath};
use seedbank::{Reserve, Run};
use serde_json::Value;

use crate::harness::*;

/// Enough steps for several pages. `odd` is the step that has another fingerprint.
async fn audited(server: &Server, name: &str, steps: i32, odd: i32) -> Run {
    let run = server.run(name).await;
    run.join(Some(1)).await.unwrap();
    let auditor = Auditor::start(&run);
    for (step, slot) in (0..steps).flat_map(|step| [(step, 0), (step, 1)]) {
        let path = ScopePath::new(&["dropout".into(), step.into(), slot.into()]).unwrap();
        let fingerprint = if step >= odd && slot == 1 { "odd" } else { "usual" };
        auditor.record(AuditRecord::new(path, "scope", fingerprint).unwrap());
    }
    auditor.flush().await.unwrap();
    run
}

fn diff(server: &Server, runs: &str) -> (i32, Value) {
    let output = server.cli(&format!("diff {runs} --output json"));
    (output.code, serde_json::from_str(&output.stdout).unwrap())
}

#[track_caller]
fn assert_says((code, report): (i32, Value), expected_code: i32, fields: &[(&str, &str)]) {
    assert_eq!(code, expected_code, "{report}");
    fields.iter().for_each(|&(name, value)| assert_eq!(report[name], value, "{report}"));
}

#[tokio::test]
async fn each_outcome_has_its_exit_code_and_its_first_point() {
    let server = Server::start();
    for (name, steps, odd) in [
        ("a", 1200, 9999),
        ("b", 1200, 9999),
        ("short", 700, 9999),
        ("odd", 1100, 999),
        ("new", 0, 0),
    ] {
        audited(&server, name, steps, odd).await;
    }
    assert_says(diff(&server, "a b"), 0, &[("result", "equal"), ("compared", "2400")]);
    assert_says(diff(&server, "short a"), 3, &[("step", "700"), ("a", "absent"), ("gaps", "1000")]);
    assert_says(diff(&server, "new new"), 3, &[("result", "nothing to compare")]);
    let place = [
        ("stream", "dropout"),
        ("step", "999"),
        ("slot", "1"),
        ("b", "odd"),
        ("differences", "101"),
    ];
    assert_says(diff(&server, "a odd"), 1, &place);
    server.cli("diff a typo").assert_fails(2, "no run \"typo\"");
    server.cli("diff a ''").assert_fails(2, "empty");
}

#[tokio::test]
async fn keyed_reservations_take_their_place_among_the_steps() {
    let server = Server::start();
    for (name, odd, keys) in
        [("a", 99, ["step9/slot0", "step10/slot0"]), ("b", 10, ["step10/slot0", "step9/slot0"])]
    {
        let run = audited(&server, name, 12, odd).await;
        let noise = run.set_random_seed_generator("noise", 7).await.unwrap();
        for key in keys {
            noise.reserve(Reserve::new(4).key(key)).await.unwrap();
        }
    }
    let place = [("stream", "noise"), ("step", "9"), ("source", "key \"step9/slot0\"")];
    assert_says(diff(&server, "a b"), 1, &place);
}

#[tokio::test]
async fn a_buffer_that_overflows_leaves_the_audit_marked() {
    let server = Server::start();
    // The runtime has one thread, so nothing is sent before the buffer is full.
    audited(&server, "a", (1 << 15) + 1, 0).await;
    let (code, report) = diff(&server, "a a");
    assert_eq!(
        (code, &report["compared"], &report["records_dropped"]),
        (3, &"65536".into(), &true.into())
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_data_directory_is_read_beside_its_busy_server_and_left_as_it_is() {
    let mut server = Server::embedded();
    let run = audited(&server, "a", 1200, 999).await;
    let noise = run.set_random_seed_generator("noise", 7).await.unwrap();
    let load = tokio::spawn(async move { while noise.reserve(1).await.is_ok() {} });
    audited(&server, "b", 1200, 9999).await;
    server.cli("diff data b").assert_fails(2, "has the runs [\"a\", \"b\"]; pick one with --run");
    for _ in 0..5 {
        tokio::time::sleep(Duration::from_millis(20)).await;
        assert_says(diff(&server, "data b --run a"), 1, &[("cause", "draws"), ("step", "999")]);
    }
    load.abort();

    server.stop(Signal::KILL);
    let files = || ["data/journal", "data/state.redb"].map(|it| fs::read(server.path(it)).unwrap());
    let before = files();
    assert_says(diff(&server, "data data --run a"), 0, &[("compared", "2400")]);
    assert!(files() == before);

    fs::create_dir(server.path("empty")).unwrap();
    server.cli("diff data empty --run a").assert_fails(2, "the folder empty has no records");
    server.cli("diff data typo --run a").assert_fails(2, "there is no folder typo");
    fs::write(server.path("data/journal"), "cut short").unwrap();
    server.cli("diff data data --run a").assert_fails(2, "data/journal is damaged");
}
