//! Seeing what has been done, and what is going on.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use itertools::Itertools;
use seedbank::{Attachment, Checkpoint, Member, Reserve, Resume};
use serde_json::{Value, json};

use crate::access::{secret, with_tokens};
use crate::harness::*;

fn column(report: &Value, name: &str) -> Vec<String> {
    let events = report["events"].as_array().unwrap();
    events.iter().map(|it| it[name].as_str().unwrap().to_owned()).collect()
}

#[test]
fn events_say_who_changed_what_and_outlast_a_restore_a_delete_and_a_lost_disk() {
    let mut server = Server::with(with_tokens(), "--tokens tokens.toml");
    let by =
        |server: &Server, who, line: &str| server.json(&format!("{line} --token {}", secret(who)));
    by(&server, "job", "generator create g --seed 7 --run exp");
    by(&server, "job", "reserve g --count 8 --run exp");
    by(&server, "job", "snapshot create s --run exp");
    by(&server, "job", "seed g --value 9 --run exp");
    by(&server, "alice", "snapshot restore --label s --run exp");
    by(&server, "bob", "generator create g --seed 1 --run bob-1");
    by(&server, "bob", "run delete bob-1 --purge");
    server
        .cli(&format!("seed absent --value 9 --run exp --token {}", secret("job")))
        .assert_fails(3, "absent");
    server.crash_and_resume();

    let all = by(&server, "alice", "events");
    assert_eq!(column(&all, "action"), ["reseed", "restore", "delete run"]);
    assert_eq!(column(&all, "who"), ["job", "alice", "bob"]);
    assert_eq!(column(&all, "subject")[1..], ["\"s\"", "for good"]);
    let reseed = &all["events"][0];
    assert_eq!([&reseed["old"], &reseed["new"]], ["seed 7 at offset 8", "seed 9 at offset 0"]);
    assert_eq!(column(&by(&server, "viewer", "events"), "run"), ["exp", "exp"]);
    assert_eq!(column(&by(&server, "alice", "events --run bob-1"), "run"), ["bob-1"]);
    assert_eq!(column(&by(&server, "alice", "events --rows 2"), "who"), ["alice", "bob"]);

    by(&server, "alice", "backup save b");
    server.crash_and_lose_data();
    by(&server, "alice", "backup restore b --skip 4");
    let actions = column(&by(&server, "alice", "events"), "action");
    assert_eq!(actions, ["reseed", "restore", "restore backup", "skip ahead"]);
}

#[tokio::test]
async fn a_follower_gets_each_event_once_and_a_fresh_start_is_called_one() {
    let server = Server::start();
    server.json("seed --all --distinct --value 5 --run job");
    let line = format!("events --follow --output json --endpoint {}", server.address);
    let mut follower = seedbank(&server.path(""), &line).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(follower.stdout.take().unwrap()).lines();
    let mut next = || serde_json::from_str::<Value>(&lines.next().unwrap().unwrap()).unwrap();
    assert_eq!(next()["new"], "root seed 5");

    let member = Member::new(0, 1).unwrap();
    let run = server.run("job").await.resume(member, Resume::fresh(Some(6))).await.unwrap().run;
    let event = next();
    assert_eq!(event["action"], "start afresh");
    assert!(event["old"].as_str().unwrap().starts_with("root seed 5,"));
    assert_eq!(event["new"], format!("root seed 6, incarnation {}", run.incarnation().unwrap()));
    assert!(server.has_logged("fresh start of 1 members"));
    run.delete().await.unwrap();
    assert_eq!(next()["action"], "delete run");
    follower.kill().and_then(|()| follower.wait()).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn show_and_top_give_the_clients_the_leases_and_who_waits_for_whom() {
    let server = Server::start();
    let (run, holder) = (server.run("job").await, server.run("job").await);
    let generator = run.set_random_seed_generator("g", 7).await.unwrap();
    generator.reserve(8).await.unwrap();
    let _lease = holder.generator(generator.id().clone()).lease().await.unwrap();
    let checkpoint = Checkpoint::new("step-5", Attachment::default());
    let _waiting =
        tokio::spawn(async move { run.checkpoint(Member::new(1, 3)?, checkpoint).await });
    eventually(async || server.json("run show job")["waits"] != json!([])).await;

    let shown = server.json("run show job");
    assert_eq!([&shown["client_count"], &shown["lease_count"]], ["2", "1"]);
    let (lease, clients) = (&shown["leases"][0], shown["clients"].as_array().unwrap());
    assert_eq!([&lease["name"], &lease["start"]], ["g", "8"]);
    assert!(clients.iter().map(|it| &it["address"]).contains(&lease["address"]));
    assert_eq!(server.metric("seedbank_recalled_leases_total"), 0.0);
    let top = server.json("top --count 1");
    assert_eq!(top["runs"][0]["client_count"], "2");
    for wait in [&shown["waits"][0], &top["waits"][0]] {
        assert_eq!(
            [&wait["waiting"], &wait["in"], &wait["for"]],
            ["member 1", "checkpoint \"step-5\"", "members 0, 2"]
        );
    }
}

#[tokio::test]
async fn lists_give_bytes_and_the_last_activity() {
    let server = Server::start();
    for name in ["a", "c"] {
        server.json(&format!("generator create g --seed 7 --run {name}"));
    }
    let run = server.run("ab").await;
    let id = run.set_random_seed_generator("g", 7).await.unwrap().id().clone();
    let key = |number| (id.clone(), Reserve::new(1).key(format!("{number:0500}")));
    run.reserve_batch((0..200).map(key)).await.unwrap();
    run.create_snapshot("s").await.unwrap();

    let of_snapshot = number(&server.json("snapshot list --run ab")["snapshots"][0]["bytes"]);
    assert!((100_000..120_000).contains(&of_snapshot), "{of_snapshot}");
    let runs = server.json("run list")["runs"].as_array().unwrap().clone();
    let bytes = runs.iter().map(|it| number(&it["bytes"])).collect_vec();
    assert!(
        (200_000..240_000).contains(&bytes[1]) && bytes[0] == bytes[2] && bytes[0] < 200,
        "{bytes:?}"
    );
    assert!(runs.iter().all(|it| it["last_activity"] == it["created_at"]));
}
