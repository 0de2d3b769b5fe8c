//! The command line.

use std::fs;
use std::net::TcpListener;

use rustix::process::Signal;
use serde_json::json;

use crate::harness::*;

#[test]
fn seeds_are_read_as_torch_reads_them_and_survive_every_path() {
    let server = Server::start();
    for (spelling, seed) in [
        ("0", "0"),
        ("9007199254740993", "9007199254740993"),
        ("18446744073709551615", "18446744073709551615"),
        ("-1", "18446744073709551615"),
        ("0xFFffFFffFFffFFff", "18446744073709551615"),
        ("-0x10", "18446744073709551600"),
        ("-9223372036854775808", "9223372036854775808"),
    ] {
        for line in [
            format!("generator create g --seed {spelling}"),
            format!("seed --all --distinct --value {spelling}"),
            format!("seed --all --value {spelling}"),
            format!("seed --device cpu --value {spelling}"),
        ] {
            assert_eq!(server.json(&line)["seed"], seed, "{line}");
        }
        server.json("snapshot save s.json");
        server.json("run delete");
        server.json("snapshot restore s.json");
        assert_eq!(server.json("run show")["root_seed"], seed);
        for generator in ["g", "--device cpu", "--device cuda:3 --node n"] {
            assert_eq!(server.json(&format!("reserve {generator} --count 1"))["seed"], seed);
        }
        server.json("run delete default");
    }
}

#[test]
fn each_failure_has_its_exit_code_and_names_its_cause() {
    let server = Server::embedded();
    server.json("generator create g --seed 1");
    server.json("generator retire-keys g --prefix old/");
    server.json("node declare cuda=2 --node n");
    for (line, code, cause) in [
        ("generator create h", 2, "--seed"),
        ("generator create '' --seed 1", 2, "name is empty"),
        ("generator create h --seed 18446744073709551616", 2, "2^64 - 1"),
        ("generator create h --seed 0x10000000000000000", 2, "2^64 - 1"),
        ("generator create h --seed -9223372036854775809", 2, "-2^63"),
        ("generator create h --seed 1.5", 2, "whole number"),
        ("reserve g --count 0", 2, "count is 0"),
        ("reserve g --count -1", 2, "negative"),
        ("reserve g --count 1 --key ''", 2, "key is empty"),
        ("reserve --count 1", 2, "name a generator"),
        ("reserve g --device cpu --count 1", 2, "cannot be used with"),
        ("reserve g --node n --count 1", 2, "cannot be used with"),
        ("reserve --device cuda --count 1", 2, "as in cuda:0"),
        ("reserve --device cuda:-1 --count 1", 2, "negative"),
        ("seed g --distinct", 2, "needs --all"),
        ("seed g --all", 2, "cannot be used with"),
        ("run delete --run ''", 2, "run name is empty"),
        ("run list --endpoint nonsense", 2, "host:port"),
        ("snapshot inspect log", 2, "log: this is not a snapshot"),
        ("generator show h", 3, "seedbank generator create"),
        ("run show other", 3, "no run \"other\""),
        ("snapshot save s.json --label typo", 3, "no snapshot \"typo\""),
        ("generator create g --seed 1", 4, "already exists"),
        ("reserve g --count 1 --incarnation 1", 5, "stale incarnation"),
        ("reserve g --count 1 --key old/a", 5, "retired"),
        ("reserve --device cuda:2 --node n --count 1", 6, "declared 2"),
        ("snapshot restore absent.json", 9, "cannot read absent.json"),
        ("snapshot save absent/s.json", 9, "cannot write absent/s.json"),
    ] {
        server.cli(line).assert_fails(code, cause);
    }
    assert_eq!(server.json("generator list")["generators"].as_array().unwrap().len(), 1);
    assert_eq!(server.json("generator show g")["offset"], "0");
    assert!(!server.path("s.json").exists());
}

#[test]
fn an_unreachable_server_gives_one_line_and_another_endpoint_is_tried() {
    let (server, mut stopped) = (Server::start(), Server::start());
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    stopped.stop(Signal::KILL);
    for address in [stopped.address.clone(), silent.local_addr().unwrap().to_string()] {
        let output = server.cli(&format!("--endpoint {address} --timeout 0.2 run list"));
        output.assert_fails(7, &address);
        assert_eq!(output.stderr.lines().count(), 1);
    }
    server.json(&format!("run list --endpoint {},http://{}", stopped.address, server.address));
}

#[test]
fn results_print_as_tables_and_as_json() {
    let server = Server::start();
    let empty = server.cli("generator list");
    assert_eq!(empty.stderr, "note: there is no run \"default\"\n");
    assert_eq!(empty.success(), "no generators\n");
    server.json("generator create dropout --seed 7");
    server.json("seed --device cuda:1 --node n0 --value 42");
    assert_eq!(
        server.cli("reserve dropout --count 5 --align 4").success(),
        "seed    7\noffset  0\ncount   8\n"
    );
    assert_eq!(
        server.json("reserve dropout --count 0x10"),
        json!({ "seed": "7", "offset": "8", "count": "16" })
    );
    assert_eq!(
        server.cli("generator list").success(),
        "NAME     DEVICE  NODE  SEED  OFFSET  STATE INDEX  STATE COUNT  KEY COUNT\n\
         -        cuda:1  n0    42    0       0            1            0\n\
         dropout  -       -     7     24      0            1            0\n"
    );
    server.json("seed dropout --value 9");
    assert_eq!(server.json("generator create dropout --seed 7 --exist-ok")["seed"], "9");
    assert!(server.cli("completions bash").success().contains("--rename-node"));
}

#[test]
fn restore_goes_into_the_run_given_or_else_the_run_in_the_file() {
    let server = Server::start();
    server.json("--run a seed --device cuda:0 --node n --value 7");
    server.json("--run a snapshot create first");
    server.json("--run a reserve --device cuda:0 --node n --count 5");
    server.json("--run a snapshot save first.json --label first");
    let restored = server.json("snapshot restore first.json");
    assert_eq!(
        (&restored["run"], &restored["undo_label"]),
        (&json!("a"), &json!("before-restore-1"))
    );

    let mut from_environment = seedbank(&server.path(""), "snapshot restore first.json");
    Output::of(
        from_environment.envs([("SEEDBANK_ENDPOINT", &*server.address), ("SEEDBANK_RUN", "b")]),
    )
    .success();
    server.json("snapshot restore --run c --from-run a --label before-restore-1 --rename-node n=m");
    for (run, node, offset) in [("a", "n", "0"), ("b", "n", "0"), ("c", "m", "5")] {
        let shown =
            server.json(&format!("generator show --device cuda:0 --node {node} --run {run}"));
        assert_eq!((&shown["seed"], &shown["offset"]), (&json!("7"), &json!(offset)));
    }
    server.json("--run a snapshot delete first");
    assert_eq!(server.json("--run a snapshot list")["snapshots"].as_array().unwrap().len(), 1);
}

#[test]
fn inspect_and_diff_need_no_server() {
    let mut server = Server::start();
    server.json("generator create g --seed 7");
    server.json("snapshot save a.json");
    server.json("reserve g --count 5");
    server.json("generator create h --seed 8");
    server.json("snapshot save b.json");
    server.stop(Signal::KILL);

    let inspected = server.json("snapshot inspect b.json");
    assert_eq!(inspected["sha256"], read_json(&server.path("b.json"))["sha256"]);
    assert_eq!(inspected["generators"][0]["offset"], "5");
    assert_eq!(server.cli("snapshot diff a.json a.json").success(), "no differences\n");
    let output = server.cli("snapshot diff a.json b.json");
    assert_eq!(output.code, 1);
    assert_eq!(
        output.stdout,
        "NAME  FIELD             A  B\n\
         g     states[0].offset  0  5\n\
         h     generator         -  present\n"
    );
}

#[test]
fn saving_replaces_a_file_through_its_link_and_leaves_no_temporary() {
    let server = Server::start();
    server.json("generator create g --seed 7");
    fs::create_dir(server.path("out")).unwrap();
    fs::write(server.path("out/real.json"), "old").unwrap();
    std::os::unix::fs::symlink("out/real.json", server.path("link.json")).unwrap();
    server.json("snapshot save link.json");
    server.json("snapshot inspect out/real.json");
    assert_eq!(fs::read_dir(server.path("out")).unwrap().count(), 1);
}

#[test]
fn states_move_through_files() {
    let server = Server::start();
    server.json("generator create g --seed 42");
    server.json("generator random g");
    server.json("state export g --file one.json");
    let second_draw = json!({ "values": ["15265596833508273048"] });
    assert_eq!(
        server.json("generator register-state-index --device cpu --file one.json")["state_index"],
        1
    );
    assert_eq!(server.json("generator random --device cpu"), second_draw);
    server.json("generator set-state-index --device cpu --index 0");
    assert_eq!(server.json("generator show --device cpu --state-index 1")["seed"], "42");
    assert_eq!(server.json("generator show --device cpu")["state_index"], 0);

    server.json("node declare cuda=2 --node n");
    let exported = server.cli("state export --all --node n").success();
    fs::write(server.path("all.json"), format!("\u{feff}{}", exported.replace('\n', "\r\n")))
        .unwrap();
    server.json("seed --all");
    server.cli("state import --all --file one.json").assert_fails(2, "1 states for 2 devices");
    server.cli("state import g --file all.json").assert_fails(2, "holds 2 states");
    server.json("state import --all --file all.json");
    assert_eq!(server.cli("state export --all").success(), exported);
}

#[test]
fn a_table_escapes_what_would_break_or_turn_a_line_and_json_keeps_it() {
    let (server, name) = (Server::start(), "caf\u{e9}\u{202e}a\u{2028}b");
    server.json(&format!("generator create {name} --seed 1"));
    assert!(server.cli("generator list").success().contains("caf\u{e9}\\u{202e}a\\u{2028}b"));
    assert_eq!(server.json("generator list")["generators"][0]["name"], name);
}

#[test]
fn a_file_that_is_too_large_or_quotes_its_version_is_told_so() {
    let server = Server::start();
    fs::File::create(server.path("huge")).unwrap().set_len(1 << 40).unwrap();
    server.cli("snapshot restore huge").assert_fails(2, "huge is over the limit of 1073741824");
    for (command, format) in [("state", "states"), ("snapshot", "snapshot")] {
        let json = format!(r#"{{"format": "seedbank-{format}", "format_version": "1"}}"#);
        fs::write(server.path("quoted.json"), json).unwrap();
        server.cli(&format!("{command} inspect quoted.json")).assert_fails(2, "format_version");
    }
}

#[test]
fn exec_brings_its_own_sitecustomize_and_cleans_up_after_the_command() {
    let folder = tempfile::tempdir().unwrap();
    let script = r#"test -s "${PYTHONPATH%%:*}/sitecustomize.py" && exit 7"#;
    let mut command = seedbank(folder.path(), "exec --scratch . -- /bin/sh -c");
    let command = command.arg(script).env("PATH", "/usr/bin:/bin");
    Output::of(command).assert_fails(7, "never started a Hugging Face or Lightning trainer");
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}
