//! State files that are damaged, or made to do harm.

use seedbank::formats::SavedState;

use crate::golden::*;

/// A `GeneratorState` whose tuple is these pickled fields.
fn paddle_pickle(fields: &[u8]) -> Vec<u8> {
    [b"\x80\x02cpaddle.base.libpaddle\nGeneratorState\n)\x81(", fields, b"tb."].concat()
}

fn edited(name: &str, edit: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut bytes = file(&format!("states/{name}"));
    edit(&mut bytes);
    bytes
}

#[test]
fn a_bad_state_is_refused_with_its_cause() {
    let engine = "1 ".repeat(312);
    let sizes = "16 bytes, or 816 up to torch 2.0, and a CPU state has 5056";
    for (bytes, cause) in [
        (vec![0xab; 100], sizes),
        (vec![], "its 0 bytes"),
        (edited("torch-2.16.0-cuda-1.bin", |it| it.truncate(8)), sizes),
        (edited("torch-2.16.0-cuda-1.bin", |it| it[8] = 6), "multiple of 4"),
        (edited("torch-2.0.1-cuda-1.bin", |it| it[5] = 0), "800 of 0xFF"),
        (edited("torch-2.16.0-cpu-1.bin", |it| it[12] = 0), "not its fields"),
        (edited("torch-2.16.0-cuda-1.pt", |it| it.truncate(16)), "truncated"),
        (edited("paddle-3.3.1-1.pkl", |it| it.truncate(16)), "truncated"),
        (b"sixteen letters\n".into(), "no RNG state"),
        (format!("-1 5 0 {engine}").into(), "not 312 numbers"),
        (format!("-1 5 0 0x55d0 {engine}313").into(), "0 to 312, not 313"),
        (format!("-1 5 0 7 {engine}312").into(), "not 314 numbers"),
        (format!("-1 5 0 {engine}x").into(), "field 312"),
        (format!("-1 5 -4 {engine}312").into(), "its offset"),
        (paddle_pickle(b"K\0K\x05"), "3 or 4 fields, and this one has 2"),
        (paddle_pickle(b"K\0K\x05K\0]N"), "3 or 4 fields, and this one has 5"),
        (paddle_pickle(b"K\0K\x05K\0](K1K K2e"), "not 2 numbers"),
        (paddle_pickle(b"K\0NK\0"), "its seed"),
        (
            br#"{"numpy": ["MT19937", [1, 2], 0, 0, 0.0]}"#.into(),
            "numpy: an MT19937 has 624 words, not 2",
        ),
        (br#"{"bit_generator": "PCG64", "state": {"state": 1.5, "inc": 1}}"#.into(), "its state"),
        (br#"{"lr": 0.1}"#.into(), "the JSON holds no RNG state"),
        (br#"{"lr": "#.into(), "the JSON is malformed"),
        (file("v1/snapshot.json"), "snapshot of a whole run"),
    ] {
        assert_refused(SavedState::from_bytes(&bytes), cause);
    }
}

#[test]
fn pickles_in_a_row_are_all_read() {
    let two = [file("states/python-1.pkl"), file("states/paddle-2.6.2-1.pkl")].concat();
    let states = SavedState::from_bytes(&two).unwrap();
    assert_eq!(states.iter().map(SavedState::entry).collect::<Vec<_>>(), ["[0]", "[1]"]);
}

#[test]
fn what_a_pickle_calls_is_not_run() {
    let scratch = tempfile::tempdir().unwrap();
    let marker = scratch.path().join("ran");
    let command = format!("touch {}", marker.display());
    let call =
        [b"\x80\x04cos\nsystem\n\x8c", &[command.len() as u8][..], command.as_bytes(), b"\x85R."];
    assert_refused(SavedState::from_bytes(&call.concat()), "the pickle holds no RNG state");
    assert!(!marker.exists());
}

#[test]
fn nesting_sharing_and_claimed_lengths_are_bounded() {
    let pickle = |parts: &[&[u8]]| [b"\x80\x04", &*parts.concat(), b"."].concat();
    let state = paddle_pickle(b"K\0K\x05K\0");
    // Each of these pairs holds the one before it twice.
    let doubling = b"q\0h\0\x86".repeat(100);
    let entries = [r#"{"seed": "1", "offset": "0"}"#].repeat(100_001).join(",");
    let ours =
        format!(r#"{{"format": "seedbank-states", "format_version": 1, "states": [{entries}]}}"#);
    for (bytes, cause) in [
        (pickle(&[b"N", &b"\x85".repeat(100_000)]), "nested past the limit"),
        (["[".repeat(5000), "]".repeat(5000)].concat().into(), "nested past the limit"),
        (pickle(&[b"]", &doubling]), "holds no RNG state"),
        (pickle(&[&state[2..state.len() - 1], &doubling[..5 * 17]]), "limit of 100000 states"),
        (ours.into(), "limit of 100000 states"),
        (pickle(&[b"]q\0h\0a"]), "holds no RNG state"),
        (pickle(&[b"\x8e", &[0xff; 8]]), "truncated"),
        (pickle(&[b"h\x07"]), "never stored"),
        (pickle(&[b"N(\x85"]), "stack runs out"),
    ] {
        assert_refused(SavedState::from_bytes(&bytes), cause);
    }
}

#[test]
fn a_truncated_file_is_refused_or_still_whole() {
    for name in [
        "torch-2.16.0-cuda-1.pt",
        "torch-2.0.1-cpu-1.legacy.pt",
        "numpy-legacy-1.pkl",
        "numpy-philox-1.json",
    ] {
        let whole = file(&format!("states/{name}"));
        let expected = SavedState::from_bytes(&whole).unwrap();
        for length in 0..whole.len() {
            let read = SavedState::from_bytes(&whole[..length]);
            assert!(read.iter().all(|states| *states == expected), "{name} cut to {length}");
        }
    }
}

#[test]
fn a_flipped_bit_in_a_torch_archive_never_gives_another_state() {
    let whole = file("states/torch-2.16.0-cuda-1.pt");
    let expected = SavedState::from_bytes(&whole).unwrap();
    for bit in 0..8 * whole.len() {
        let mut damaged = whole.clone();
        damaged[bit / 8] ^= 1 << (bit % 8);
        assert!(SavedState::from_bytes(&damaged).iter().all(|it| *it == expected), "bit {bit}");
    }
}
