//! Backing a server up, losing it, and coming back.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use itertools::Itertools;
use rustix::process::Signal;
use seedbank::ErrorKind::*;
use seedbank::{Attachment, Checkpoint, Generator, LocalState, Member, Reserve, Resume, Run};
use serde_json::json;
use tempfile::TempDir;
use tokio::task::block_in_place;

use crate::access::{secret, with_tokens};
use crate::harness::*;

fn mode(file: &Path) -> u32 {
    fs::metadata(file).unwrap().permissions().mode() & 0o777
}

/// Gives the server the runs `small` and `large`, of which the second takes several pieces.
pub async fn furnish(server: &Server) {
    server.json("generator create g --seed 7 --run small");
    let run = server.run("large").await;
    let id = run.set_random_seed_generator("g", 8).await.unwrap().id().clone();
    let key = |number| (id.clone(), Reserve::new(1).key(format!("{number:0300}")));
    run.reserve_batch((0..1000).map(key)).await.unwrap();
    run.create_snapshot("kept").await.unwrap();
}

/// Checks a server on which a backup of [`furnish`]'s has been restored with no offset skipped.
pub async fn assert_is_copy(server: &Server, original: &Server) {
    for line in ["generator list --run small", "snapshot list --run large"] {
        assert_eq!(server.json(line), original.json(line));
    }
    let [copy, original] = [server.run("large").await, original.run("large").await];
    let [copied, stored] = [&copy, &original].map(|it| it.export_snapshot("kept"));
    assert_eq!(copied.await.unwrap().sha256(), stored.await.unwrap().sha256());
    let key = Reserve::new(1).key(format!("{:0300}", 999));
    let generator = copy.get_random_seed_generator("g").await.unwrap();
    assert_eq!(generator.reserve(key).await.unwrap().offset, 999);
    assert_eq!(generator.reserve(1).await.unwrap().offset, 1000);
}

async fn three_generators(run: &Run) -> [Generator; 3] {
    let named = async |name, seed| run.ensure_random_seed_generator(name, seed).await.unwrap();
    [named("busy", 1).await, named("late", 2).await, run.default_generator(device("cuda:0", "n"))]
}

#[tokio::test(flavor = "multi_thread")]
async fn after_a_lost_disk_one_job_resumes_and_another_run_skips_ahead() {
    let mut server = Server::start();
    let (job, seeds) = (server.run("job").await, server.run("seeds").await);
    let (member, mut attachment) = (Member::new(0, 1).unwrap(), Attachment::default());
    attachment.states.insert("own".into(), LocalState::new(b"state".into()));
    let noise = job.set_random_seed_generator("noise", 3).await.unwrap();
    noise.reserve(40).await.unwrap();
    job.checkpoint(member, Checkpoint::new("step-10", attachment.clone())).await.unwrap();
    let after_the_checkpoint = noise.reserve(4).await.unwrap();

    seeds.join(Some(7)).await.unwrap();
    let busy = seeds.set_random_seed_generator("busy", 1).await.unwrap();
    let lease = seeds.set_random_seed_generator("leased", 4).await.unwrap().lease().await.unwrap();
    let is_saved = AtomicBool::new(false);
    let (mut ranges, saved) = std::thread::scope(|scope| {
        let saving =
            scope.spawn(|| (server.json("backup save all.backup"), is_saved.store(true, Relaxed)));
        let reserving = async {
            let mut ranges = Vec::new();
            while !is_saved.load(Relaxed) || ranges.len() < 100 {
                ranges.extend([busy.reserve(4).await.unwrap(), lease.reserve(4).await.unwrap()]);
            }
            ranges
        };
        let ranges = block_in_place(|| tokio::runtime::Handle::current().block_on(reserving));
        (ranges, saving.join().unwrap().0)
    });
    assert_eq!(saved["run_count"], "2");
    assert_eq!(mode(&server.path("all.backup")), 0o600);
    // The backup knows neither these offsets nor two of their generators.
    for generator in three_generators(&seeds).await {
        ranges.push(generator.reserve(1000).await.unwrap());
    }
    drop(lease);

    server.crash_and_lose_data();
    let fenced = |run| json!({ "run": run, "outcome": "fenced" });
    assert_eq!(
        server.json("backup restore all.backup")["runs"],
        json!([fenced("job"), fenced("seeds")])
    );
    assert_refused(busy.reserve(4).await, StaleIncarnation, "join it again");
    server.cli("reserve noise --count 4 --run job").assert_fails(5, "has come from a backup");
    let (job, seeds) = (server.run("job").await, server.run("seeds").await);
    let leased = seeds.get_random_seed_generator("leased").await.unwrap();
    assert_refused(leased.lease().await.map(drop), RunFenced, "seedbank run skip");

    let resumed = job.resume(member, Resume::from_label("step-10")).await.unwrap();
    assert_eq!(resumed.attachment, attachment);
    let noise = resumed.run.get_random_seed_generator("noise").await.unwrap();
    assert_eq!(noise.reserve(4).await.unwrap(), after_the_checkpoint);

    server.json("run skip seeds --by 1000000");
    for generator in three_generators(&seeds).await.into_iter().chain([leased]) {
        ranges.push(generator.reserve(1000).await.unwrap());
    }
    ranges.sort_by_key(|it| (it.seed, it.offset));
    for (a, b) in ranges.iter().tuple_windows() {
        assert!(a.seed != b.seed || a.offset + a.count <= b.offset, "{a:?} overlaps {b:?}");
    }
    assert_eq!(ranges.iter().map(|it| it.seed).dedup().count(), 4);

    let offset = || number(&server.json("generator show leased --run seeds")["offset"]);
    let before = offset();
    server.json("run skip seeds --by 5");
    assert_eq!(offset(), before + 5);
    server.json("generator create g --seed 1 --run new");
    server.cli("run skip new --by 1").assert_fails(2, "has not come from a backup");
}

#[tokio::test]
async fn a_backup_goes_through_a_pipe_and_takes_only_a_readers_token() {
    let (original, copy) = (Server::start(), Server::start());
    furnish(&original).await;
    let command = |server: &Server, line: &str| {
        seedbank(&server.path(""), &format!("{line} --endpoint {}", server.address))
    };
    let mut save = command(&original, "backup save -");
    let mut saving = save.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    Output::of(command(&copy, "backup restore - --skip 0").stdin(saving.stdout.take().unwrap()))
        .success();
    assert!(saving.wait().unwrap().success());
    assert!(!original.path("-").exists());
    assert_is_copy(&copy, &original).await;

    let guarded = Server::with(with_tokens(), "--tokens tokens.toml");
    let by = |who, line: &str| guarded.cli(&format!("{line} --token {}", secret(who)));
    for run in ["exp", "other"] {
        by("alice", &format!("generator create g --seed 7 --run {run}")).success();
    }
    by("viewer", "backup save b").success();
    let runs = &guarded.json("backup inspect b")["runs"];
    assert_eq!((runs.as_array().unwrap().len(), &runs[0]["run"]), (1, &json!("exp")));
    by("alice", "run delete exp").success();
    by("job", "backup restore b").assert_fails(10, "operator");
}

#[tokio::test]
async fn a_restore_changes_nothing_unless_all_is_well_and_can_be_run_again() {
    let (original, copy) = (Server::start(), Server::start());
    furnish(&original).await;
    original.json(&format!("backup save {}", copy.path("b").display()));
    let whole = fs::read(copy.path("b")).unwrap();
    fs::write(copy.path("cut"), &whole[..whole.len() - 50]).unwrap();
    copy.cli("backup restore cut").assert_fails(2, "ends too soon");
    original.json(&format!("snapshot save {} --run small", copy.path("s").display()));
    copy.cli("backup restore s").assert_fails(2, "seedbank snapshot restore");
    copy.cli("backup restore b --only absent").assert_fails(3, "no run \"absent\"");
    copy.cli("backup restore b --run large").assert_fails(2, "pick runs with --only");
    copy.json("generator create other --seed 1 --run small");
    copy.cli("backup restore b").assert_fails(4, "already has \"small\"");
    copy.cli("run show large").assert_fails(3, "no run");

    copy.json("backup restore b --only large --skip 10");
    assert_eq!(copy.json("reserve g --count 1 --run large")["offset"], "1010");
    copy.json("run delete small");
    let outcomes = |line| {
        copy.json(line)["runs"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| it["outcome"].clone())
            .collect_vec()
    };
    assert_eq!(outcomes("backup restore b"), ["untouched", "fenced"]);
    assert_eq!(copy.json("run show small")["fenced"], true);
    assert_eq!(outcomes("backup restore b --skip 20"), ["untouched", "skipped"]);
    assert_eq!(copy.json("reserve g --count 1 --run large")["offset"], "1011");
    assert_eq!(copy.json("reserve g --count 1 --run small")["offset"], "20");
}

#[tokio::test]
async fn scheduled_backups_rotate_but_never_those_of_a_lost_store() {
    let flags = "--backup-dir saved --backup-every 1s --backup-keep 1";
    let mut server = Server::with(TempDir::new().unwrap(), flags);
    let folder = server.path("saved");
    let backups = || -> Vec<PathBuf> {
        let files = fs::read_dir(&folder).unwrap().map(|it| it.unwrap().path());
        files.filter(|it| it.extension().is_some_and(|it| it == "backup")).sorted().collect()
    };
    let two_more = async |server: &Server| {
        let count = || server.log().iter().filter(|it| it["message"] == "backed up").count();
        let wanted = count() + 2;
        eventually(async || count() >= wanted).await;
    };
    File::create(folder.join("notes")).unwrap();
    server.json("generator create g --seed 7");
    two_more(&server).await;
    eventually(async || backups().len() == 1).await;
    assert!(server.metric("seedbank_last_backup_timestamp_seconds") > 1e9);
    assert_eq!(server.metric("seedbank_backup_interval_seconds"), 1.0);

    server.stop(Signal::TERM);
    let last = backups().pop().unwrap();
    assert_eq!([mode(&folder), mode(&last)], [0o700, 0o600]);
    server.resume_without_data();
    server.cli(&format!("backup save {}", last.display())).assert_fails(3, "was left as it is");
    eventually(async || server.metric("seedbank_last_backup_timestamp_seconds") > 0.0).await;
    assert!(!server.has_logged("backed up"));
    server.json("generator create g --seed 7 --run new");
    two_more(&server).await;
    server.json(&format!("backup restore {} --skip 5", last.display()));
    assert_eq!(server.json("reserve g --count 1")["offset"], "5");
    assert!(folder.join("notes").exists());

    for (flags, code, cause) in [
        ("--backup-keep 3", 2, "need --backup-dir"),
        ("--backup-dir saved --backup-every 3600", 2, "such as 30m"),
        ("--backup-dir log/under", 9, "cannot write backups to"),
    ] {
        server.cli(&format!("serve --listen 127.0.0.1:0 {flags}")).assert_fails(code, cause);
    }
}

#[test]
fn a_snapshot_file_is_private_and_a_dash_is_a_standard_stream() {
    let server = Server::start();
    server.json("generator create g --seed 7");
    fs::write(server.path("old.json"), "").unwrap();
    for name in ["new.json", "old.json"] {
        server.json(&format!("snapshot save {name}"));
        assert_eq!(mode(&server.path(name)), 0o600);
    }
    fs::write(server.path("piped"), server.cli("snapshot save -").success()).unwrap();
    assert!(!server.path("-").exists());
    let line = format!("snapshot restore - --run fork --endpoint {}", server.address);
    let piped = File::open(server.path("piped")).unwrap();
    Output::of(seedbank(&server.path(""), &line).stdin(piped)).success();
    assert_eq!(server.json("reserve g --count 1 --run fork")["seed"], "7");
}
