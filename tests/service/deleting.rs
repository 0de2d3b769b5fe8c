//! Coming back from mistakes.

use seedbank::ErrorKind::StaleIncarnation;
use serde_json::json;

use crate::harness::*;

#[tokio::test]
async fn a_deleted_run_comes_back_with_its_exact_offsets_and_its_undo_points() {
    let mut server = Server::start();
    let generator = server.run("job").await.set_random_seed_generator("g", 7).await.unwrap();
    server.json("snapshot create first --run job");
    server.json("snapshot restore --label first --run job");
    let run = server.run("job").await;
    let lease = run.generator(generator.id().clone()).lease().await.unwrap();
    lease.reserve(12).await.unwrap();
    let snapshots = server.json("snapshot list --run job");

    assert!(server.json("run delete job")["kept_until"].is_string());
    assert_eq!(server.json("run list")["runs"], json!([]));
    server.crash_and_resume();
    let was = server.json("run list --deleted")["deleted_runs"][0]["incarnation"].clone();
    assert_eq!(Some(number(&was)), run.incarnation());

    // A job that was started again has taken the name.
    server.json("generator create g --seed 8 --run job");
    server.cli("run undelete job").assert_fails(4, &format!("incarnation {}", number(&was)));
    server.json("run delete job");
    server.json(&format!("run undelete job --was {}", number(&was)));
    assert_eq!(server.json("snapshot list --run job"), snapshots);
    let range = server.json("reserve g --count 1 --run job");
    assert_eq!([&range["seed"], &range["offset"]], ["7", "12"]);
    assert_refused(run.info().await, StaleIncarnation, "join it again");
}

#[test]
fn a_purge_leaves_nothing_to_undelete_and_spares_the_living() {
    let server = Server::start();
    for (run, flag) in [("a", ""), ("b", ""), ("c", " --purge")] {
        server.json(&format!("generator create g --seed 7 --run {run}"));
        server.json(&format!("run delete {run}{flag}"));
    }
    server.json("generator create g --seed 8 --run a");
    assert!(number(&server.json("run purge a")["purged_runs"][0]["bytes"]) > 0);
    assert_eq!(server.json("reserve g --count 1 --run a")["seed"], "8");
    server.cli("run purge --all --run c").assert_fails(2, "takes no --run");
    assert_eq!(server.json("run purge --all")["purged_runs"][0]["run"], "b");
    assert_eq!(server.json("run list --deleted")["deleted_runs"], json!([]));
    for line in ["run undelete b", "run undelete c", "run purge c"] {
        server.cli(line).assert_fails(3, "keeps no deleted run");
    }
    server.cli("run purge").assert_fails(2, "required");
}

#[test]
fn a_variable_alone_does_not_put_one_runs_file_over_another_run() {
    let server = Server::start();
    for (run, seed) in [("saved", 1), ("busy", 2)] {
        server.json(&format!("generator create g --seed {seed} --run {run}"));
    }
    server.json("snapshot save s.json --run saved");
    let restore = |variable: &str, flags: &str| {
        let line = format!("snapshot restore s.json --endpoint {}{flags}", server.address);
        Output::of(seedbank(&server.path(""), &line).env("SEEDBANK_RUN", variable))
    };
    restore("busy", "").assert_fails(2, "SEEDBANK_RUN names \"busy\"");
    assert_eq!(server.json("reserve g --count 1 --run busy")["seed"], "2");
    for (variable, flags) in
        [("saved", ""), ("new", ""), ("busy", " --run busy"), ("busy", " --yes")]
    {
        restore(variable, flags).success();
        assert_eq!(server.json(&format!("reserve g --count 1 --run {variable}"))["seed"], "1");
    }
}
