//! `seedbank state` with other libraries' files.

use std::fs;

use serde_json::json;

use crate::harness::*;

fn with_states() -> Server {
    let server = Server::start();
    std::os::unix::fs::symlink(data_file("states"), server.path("states")).unwrap();
    server.json("generator create g --seed 1");
    server
}

#[test]
fn inspect_knows_every_reference_file_without_a_server() {
    let mut server = with_states();
    server.stop(rustix::process::Signal::KILL);
    let report = server.json("state inspect states");
    let mut files: Vec<_> =
        report["states"].as_array().unwrap().iter().map(|it| &it["file"]).collect();
    files.dedup();
    assert_eq!(files.len(), fs::read_dir(data_file("states")).unwrap().count());

    let twice = server.json("state inspect states/paddle-2.6.2-3.pkl ./states/paddle-2.6.2-3.pkl");
    assert_eq!(twice["warnings"], json!([]));
    assert_eq!(twice["states"][0]["offset"], "12915787488");
    assert_eq!(twice["states"][0]["detail"], "device 5; no CPU position");
    let shared = server.cli("state inspect states/python-1.json states/python-1.pkl");
    assert!(
        shared.stderr.starts_with(
            "warning: files states/python-1.json and states/python-1.pkl hold the same"
        )
    );
}

#[test]
fn a_torch_state_goes_in_and_comes_out_moved_on() {
    let server = with_states();
    server.json("state import g --file states/torch-2.0.1-checkpoint.pt --entry cuda[1]");
    assert_eq!(server.json("reserve g --count 5 --align 4")["offset"], "676");
    server.json("state export g --format torch-cuda --file out.bin");
    let expected = [(1_u64 << 53) - 1, 684].map(u64::to_le_bytes).concat();
    assert_eq!(fs::read(server.path("out.bin")).unwrap(), expected);

    server.json("reserve g --count 1");
    server.cli("state export g --format torch-cuda --file out.bin").assert_fails(2, "685 is not");
    assert_eq!(fs::read(server.path("out.bin")).unwrap(), expected);
}

#[test]
fn what_a_format_loses_is_said() {
    let server = with_states();
    let import = |name| server.cli(&format!("state import g --file states/{name}")).stderr;
    assert!(import("paddle-2.6.2-1.pkl").contains("no CPU position"));
    assert_eq!(import("paddle-3.3.1-0.pkl"), "");
    server.json("generator random g");
    assert!(
        server
            .cli("state export g --format torch-save --file out.pt")
            .stderr
            .contains("leaves it out")
    );
}

#[test]
fn a_file_that_cannot_be_imported_changes_nothing() {
    let server = with_states();
    let before = server.cli("state export g").success();
    fs::write(server.path("blob"), [7; 100]).unwrap();
    for (file, code, cause) in [
        ("blob", 2, "has 16 bytes, or 816"),
        ("absent", 9, "cannot read absent"),
        ("states/torch-2.16.0-cpu-0.bin", 2, "not torch-cpu"),
        ("states/torch-2.16.0-checkpoint.pt", 2, "from \"cuda[0]\", \"cuda[1]\""),
        ("states/torch-2.16.0-checkpoint.pt --entry cud", 2, "no state at \"cud\""),
    ] {
        server.cli(&format!("state import g --file {file}")).assert_fails(code, cause);
    }
    assert_eq!(server.cli("state export g").success(), before);
    fs::create_dir(server.path("empty")).unwrap();
    server.cli("state inspect empty").assert_fails(2, "empty has no RNG state");
}
