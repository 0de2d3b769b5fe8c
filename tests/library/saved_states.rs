//! Reading and writing the states that real libraries saved.

use itertools::Itertools;
use seedbank::GeneratorState;
use seedbank::formats::{Format, Kind, SavedState};
use seedbank::sample::Function;
use serde_json::Value;

use crate::golden::*;

fn contents(name: &Value) -> Vec<u8> {
    file(name.as_str().unwrap())
}

#[track_caller]
fn only(bytes: &[u8]) -> SavedState {
    SavedState::from_bytes(bytes).unwrap().into_iter().exactly_one().unwrap()
}

/// The same state from each file that a case names.
#[track_caller]
fn from_every_file(case: &Value, kind: Kind) -> Vec<SavedState> {
    let files = case.as_object().unwrap().iter().filter(|(key, _)| key.ends_with("file"));
    let states = files.map(|(_, name)| only(&contents(name))).collect_vec();
    assert!(states.len() >= 2 && states.iter().all(|state| state.kind() == kind), "{states:?}");
    states
}

#[track_caller]
fn assert_next_words(state: &SavedState, expected: &Value) {
    let mut words = [0; 8];
    state.mt19937().unwrap().clone().fill(&mut words);
    assert_eq!(words[..], parse_all::<u32>(expected));
}

#[track_caller]
fn assert_next_normals(state: &SavedState, expected: &Value) {
    let (state, expected) = (state.to_random_state().unwrap(), bits(expected));
    let sample = state.into_sample(Function::Normal, 0.0, 1.0, flat(expected.len()));
    assert_eq!(bits_of(sample.unwrap()), expected);
}

fn hosted(state: &SavedState) -> GeneratorState {
    state.to_device_state().unwrap().state
}

#[test]
fn torch_cpu_states_continue_as_torch_does() {
    for case in cases("states.json", "torch_cpu", 8) {
        for state in from_every_file(&case, Kind::TorchCpu) {
            assert_eq!(state.seed(), Some(parse(&case["decoded"]["seed"])));
            assert_eq!(state.position(), Some(625 - parse::<usize>(&case["decoded"]["left"])));
            assert_next_words(&state, &case["next"]["raw"]);
            assert_refused(state.to_device_state(), "not torch-cpu");
        }
    }
}

#[test]
fn torch_cuda_states_are_exported_as_the_bytes_that_torch_wrote() {
    for case in cases("states.json", "torch_cuda", 8) {
        let format = if case["size"] == 16 { Format::TorchCuda } else { Format::TorchCudaPadded };
        let [seed, offset] = ["seed", "offset"].map(|name| parse(&case["decoded"][name]));
        for state in from_every_file(&case, Kind::TorchCuda) {
            assert_eq!(hosted(&state), GeneratorState::new(seed, offset));
            assert_eq!(format.export(&hosted(&state)).unwrap(), contents(&case["file"]));
        }
    }
}

#[test]
fn python_and_numpy_states_continue_as_their_libraries_do() {
    for (section, kind) in [("python", Kind::Python), ("numpy_legacy", Kind::NumpyLegacy)] {
        for case in cases("states.json", section, 4) {
            let states = from_every_file(&case, kind);
            assert_eq!(states[0], states[1]);
            assert_eq!(states[0].position(), Some(parse(&case["decoded"]["pos"])));
            assert_next_words(&states[0], &case["next"]["raw"]);
            if kind == Kind::NumpyLegacy {
                assert_next_normals(&states[0], &case["next"]["normal"]);
                let exported = states[0].to_random_state().unwrap().to_json();
                assert_eq!(only(exported.as_bytes()), states[0]);
            }
        }
    }
}

#[test]
fn numpy_generators_have_one_fingerprint_in_both_formats_and_no_two_share_one() {
    let fingerprint = |case: &Value| {
        let is_philox = case["bit_generator"] == "Philox";
        let states =
            from_every_file(case, if is_philox { Kind::NumpyPhilox } else { Kind::NumpyPcg64 });
        states.iter().map(SavedState::fingerprint).all_equal_value().unwrap()
    };
    assert!(cases("states.json", "numpy_generator", 6).iter().map(fingerprint).all_unique());
}

#[test]
fn paddle_states_continue_as_paddle_does() {
    for case in cases("states.json", "paddle", 8) {
        let decoded = &case["decoded"];
        for (index, saved) in from_every_file(&case, Kind::Paddle).iter().enumerate() {
            let (state, is_text) = (hosted(saved), index == 0);
            assert_eq!(state.device(), parse::<i64>(&decoded["device"]));
            assert_eq!(
                [state.seed(), state.offset()],
                ["seed", "offset"].map(|it| parse::<u64>(&decoded[it]))
            );
            assert_eq!(saved.lacks_cpu_position(), !is_text && case["pickle_fields"] == 3);
            let next = match saved.lacks_cpu_position() {
                true => &case["after_unpickle"]["result"],
                false => &case["next"]["raw"],
            };
            let mut engine = state.cpu_engine();
            assert_eq!([(); 8].map(|()| engine.next_u64())[..], parse_all::<u64>(next));
            if is_text && case["version"] == "2.6.2" {
                let exported = Format::PaddleText.export(&state).unwrap();
                assert_eq!(exported.trim_ascii(), contents(&case["text_file"]).trim_ascii());
            }
        }
    }
}

#[test]
fn a_checkpoint_gives_each_of_its_states() {
    for case in cases("states.json", "torch_checkpoints", 2) {
        let states = SavedState::from_bytes(&contents(&case["file"])).unwrap();
        let entries = states.iter().map(SavedState::entry).collect_vec();
        assert_eq!(entries, ["python", "numpy", "cpu", "cuda[0]", "cuda[1]"]);
        assert_next_words(&states[0], &case["python_next_raw"]);
        assert_next_normals(&states[1], &case["numpy_next_normal"]);
        assert_next_words(&states[2], &case["cpu_next_raw"]);
        for (state, expected) in states[3..].iter().zip(list(&case["cuda"])) {
            assert_eq!(
                hosted(state),
                GeneratorState::new(parse(&expected["seed"]), parse(&expected["offset"]))
            );
        }
    }
}

#[test]
fn every_export_reads_back_even_when_its_seed_looks_like_the_start_of_another_format() {
    use Format::*;
    let starts =
        [b"PK\x03\x04....", b"\x80\x02N.\0\0\0\0", b"{}      ", b"1 2 3 4 ", b"\xff\xfe[\0]\0 \0"];
    for seed in starts.map(|it| u64::from_le_bytes(*it)).into_iter().chain([0, u64::MAX]) {
        let states = [0, u64::MAX - 3].map(|offset| GeneratorState::new(seed, offset));
        for format in [Json, TorchCuda, TorchCudaPadded, TorchSave, PaddleText, PaddlePickle] {
            for state in &states {
                assert_eq!(&hosted(&only(&format.export(state).unwrap())), state, "{format}");
            }
        }
        for format in [Json, TorchSave, PaddleText, PaddlePickle] {
            let list = format.export_all(&states.clone().map(Into::into)).unwrap();
            assert_eq!(
                SavedState::from_bytes(&list).unwrap().iter().map(hosted).collect_vec(),
                states
            );
        }
    }
}

#[test]
fn torch_is_never_given_an_offset_that_it_would_refuse() {
    for format in [Format::TorchCuda, Format::TorchCudaPadded, Format::TorchSave] {
        assert_refused(format.export(&GeneratorState::new(1, 6)), "multiple of 4, and 6 is not");
    }
}

#[test]
fn text_reads_the_same_however_it_was_saved() {
    for name in ["paddle-3.3.1-1.txt", "paddle-2.6.2-3.txt", "python-1.json", "numpy-pcg64-1.json"]
    {
        let clean = String::from_utf8(file(&format!("states/{name}"))).unwrap();
        let utf16 = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        for saved in [
            format!("\u{feff}{clean}\r\n").into_bytes(),
            format!("\n  {}", clean.replace(' ', "\r\n")).into_bytes(),
            clean.replace(' ', " \t ").into_bytes(),
            utf16,
        ] {
            assert_eq!(only(&saved), only(clean.as_bytes()), "{name}");
        }
    }
}
