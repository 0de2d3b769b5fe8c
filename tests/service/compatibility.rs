//! What users stored in every format version opens, whole. `data/v1/make.sh` wrote the fixtures,
//! and the values here follow from its commands and the reference data.

use std::fs;

use seedbank::ErrorKind::*;
use seedbank::internal::differences;
use seedbank::{GeneratorId, Reserve, Restore, Run, Snapshot};
use tempfile::TempDir;

use crate::harness::*;

async fn assert_is_the_fixture(run: &Run) {
    let stored = Snapshot::load(data_file("v1/snapshot.json")).unwrap();
    assert_eq!(differences(&run.snapshot().await.unwrap(), &stored), []);

    let dropout = run.ensure_random_seed_generator("dropout", 42).await.unwrap();
    let key = |name| Reserve::new(5).alignment(4).key(name);
    assert_refused(dropout.reserve(key("step1/a")).await, KeyRetired, "step1/");
    assert_eq!(dropout.reserve(key("step2/é")).await.unwrap().offset, 16);
    assert_eq!(dropout.reserve(1).await.unwrap().offset, 24);
    // Paddle's second draw for seed 42.
    assert_eq!(dropout.random().await, Ok(15265596833508273048));
    assert_eq!(dropout.at_state_index(1).initial_seed().await, Ok((1 << 53) + 1));

    let seed = async |id: GeneratorId| run.generator(id).initial_seed().await;
    assert_eq!(seed(GeneratorId::named("zero").unwrap()).await, Ok(0));
    assert_eq!(seed(device("xpu:5", "node0").into()).await, Ok(u64::MAX));
    // From the derivation vectors. The second device was never used, and its node is renamed.
    assert_eq!(seed(device("cuda:1", "node0").into()).await, Ok(4719095444010820826));
    assert_eq!(seed(device("cuda:0", "spare").into()).await, Ok(5646139647706676090));
    assert_refused(seed(device("cuda:2", "node0").into()).await, OutOfRange, "declared 2");
}

#[tokio::test]
async fn a_version_1_snapshot_restores() {
    let server = Server::start();
    let run = server.run("").await;
    run.restore(Snapshot::load(data_file("v1/snapshot.json")).unwrap()).await.unwrap();
    assert_is_the_fixture(&run).await;
}

fn server_on(fixture: &str) -> Server {
    let scratch = TempDir::new().unwrap();
    fs::create_dir(scratch.path().join("data")).unwrap();
    for name in ["data/journal", "data/state.redb"] {
        fs::copy(data_file(fixture).join(name), scratch.path().join(name)).unwrap();
    }
    Server::launch(scratch, "--data-dir data")
}

#[tokio::test]
async fn a_version_2_data_directory_finishes_what_is_marked_and_discards_the_rest() {
    let server = server_on("v2");
    let runs = server.client().await.list_runs().await.unwrap();
    assert_eq!(runs.iter().map(|it| &it.name).collect::<Vec<_>>(), ["copy"]);
    assert_is_the_fixture(&server.run("copy").await).await;
    for run in ["fixture", "unmarked"] {
        assert_eq!(server.run(run).await.list_generators().await.unwrap(), []);
    }
}

#[tokio::test]
async fn a_version_1_data_directory_opens_with_its_journal_and_its_snapshots() {
    let server = server_on("v1");
    let run = server.run("fixture").await;
    assert_is_the_fixture(&run).await;
    assert_is_the_fixture(&run.restore(Restore::from_label("stored")).await.unwrap().run).await;
}

#[tokio::test]
async fn a_version_1_backup_restores_with_its_snapshots() {
    let server = Server::start();
    fs::copy(data_file("v1/all.backup"), server.path("all.backup")).unwrap();
    server.json("backup restore all.backup --skip 0");
    let run = server.run("fixture").await;
    assert_is_the_fixture(&run).await;
    assert_is_the_fixture(&run.restore(Restore::from_label("stored")).await.unwrap().run).await;
}

#[test]
fn a_version_1_state_file_imports() {
    let server = Server::start();
    fs::copy(data_file("v1/state.json"), server.path("state.json")).unwrap();
    server.json("state import --device cpu --file state.json");
    assert_eq!(server.json("generator show --device cpu")["offset"], "24");
    assert_eq!(server.json("generator random --device cpu")["values"][0], "15265596833508273048");
}
