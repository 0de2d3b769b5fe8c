//! `RandomState`, and AKG's `random_gaussian` on top of it.

use itertools::Itertools;
use seedbank::rng::Mt19937;
use seedbank::sample::{Dtype, Function, Gaussian, Pool, RandomState, Shape};
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::golden::*;

const FILE: &str = "numpy_legacy.json";

#[track_caller]
fn assert_draws(state: &mut RandomState, call: &Value, expected: &Value) {
    let (function, expected) = (parse(&call["func"]), bits(expected));
    let drawn = if function == Function::Tomaxint {
        let mut values = vec![0; expected.len()];
        state.tomaxint(&mut values);
        values.into_iter().map(i64::cast_unsigned).collect_vec()
    } else {
        let mut values = vec![0.0; expected.len()];
        state.fill(function, parse(&call["miu"]), parse(&call["sigma"]), &mut values).unwrap();
        values.into_iter().map(f64::to_bits).collect()
    };
    assert_eq!(drawn, expected, "{call}");
}

#[track_caller]
fn assert_state(state: &RandomState, expected: &Value) {
    let words = parse_all::<u32>(expected.get("words").unwrap_or(&expected["words_head"]));
    assert_eq!(state.engine().words()[..words.len()], words);
    assert_eq!(state.engine().position(), parse::<usize>(&expected["pos"]));
    let cached = (expected["has_gauss"] == true).then(|| hexadecimal(&expected["gauss_bits"]));
    assert_eq!(state.cached_normal().map(f64::to_bits), cached);
}

#[test]
fn each_function_draws_as_numpy_does_and_leaves_its_state() {
    for case in cases(FILE, "draws", 65) {
        let mut state = RandomState::from_seed(parse(&case["seed"]));
        list(&case["calls"]).iter().for_each(|values| assert_draws(&mut state, &case, values));
        assert_state(&state, &case["state_after"]);
    }
}

#[test]
fn the_cached_normal_survives_other_calls() {
    for case in cases(FILE, "scripts", 3) {
        let mut state = RandomState::from_seed(parse(&case["seed"]));
        assert_state(&state, &case["before"]);
        for step in list(&case["steps"]) {
            assert_draws(&mut state, step, &step["values"]);
            assert_state(&state, &step["state_after"]);
        }
        assert_state(&state, &case["after"]);
    }
}

#[test]
fn long_runs_have_numpys_hash() {
    for case in cases(FILE, "long_runs", 10) {
        let sample = RandomState::from_seed(parse(&case["seed"])).into_sample(
            parse(&case["func"]),
            parse(&case["miu"]),
            parse(&case["sigma"]),
            flat(parse(&case["size"])),
        );
        let bytes = read_bits(sample.unwrap(), 1001).into_iter().flat_map(u64::to_le_bytes);
        assert_eq!(hex::encode(Sha256::digest(bytes.collect_vec())), case["sha256"]);
    }
}

#[test]
fn shuffle_equals_numpys() {
    for case in cases(FILE, "shuffle", 20) {
        let mut state = RandomState::from_seed(parse(&case["seed"]));
        let mut items = (0..parse(&case["n"])).collect_vec();
        state.shuffle(&mut items);
        assert_eq!(items, parse_all::<u32>(&case["result"]));
        assert_state(&state, &case["state_after"]);
    }
}

#[test]
fn repeated_chunks_give_akgs_bits() {
    for case in cases(FILE, "random_gaussian", 15) {
        let gaussian = match &case["chunk_seeds"] {
            Value::Null => Gaussian::new(parse(&case["seed"])).repeat_chunks(),
            seeds => Gaussian::from_chunk_seeds(parse_all(seeds).try_into().unwrap()),
        };
        let gaussian = gaussian.miu(parse(&case["miu"])).sigma(parse(&case["sigma"]));
        let gaussian = gaussian.epsilon(parse(&case["epsilon"])).function(parse(&case["func"]));
        let shape = Shape::new(parse_all(&case["shape"])).unwrap();
        assert_eq!(bits_of(gaussian.sample(shape).unwrap()), bits(&case["values"]), "{case}");
    }
}

#[test]
fn by_default_chunk_i_is_seeded_with_the_seed_and_i() {
    let values = bits_of(Gaussian::new(7).sample(flat(20 * 5)).unwrap());
    assert!(values.iter().all_unique());
    for (index, chunk) in (0..).zip(values.chunks(5)) {
        // The first twist of rand_mt's engine is in its first 624 outputs.
        let mut theirs = rand_mt::Mt::new_with_key([7, index]);
        let words = (0..624).map(|_| untemper(theirs.next_u32())).collect_vec();
        let state = RandomState::from_parts(Mt19937::from_parts(&words, 0).unwrap(), None);
        assert_eq!(chunk, bits_of(state.into_sample(Function::Normal, 0.0, 8.0, flat(5)).unwrap()));
    }
}

fn untemper(output: u32) -> u32 {
    let undo =
        |output: u32, step: fn(u32) -> u32| (0..5).fold(output, |word, _| output ^ step(word));
    let word = undo(undo(output, |it| it >> 18), |it| (it << 15) & 0xefc6_0000);
    undo(undo(word, |it| (it << 7) & 0x9d2c_5680), |it| it >> 11)
}

#[test]
fn gaussian_depends_on_neither_threads_nor_reads() {
    let mixed = Gaussian::new(3).miu(1.0).epsilon(1e-3).mixed_functions();
    assert_eq!(mixed.functions().iter().unique().count(), 5);
    for gaussian in [Gaussian::new(3), mixed.clone(), mixed.dtype(Dtype::Float32)] {
        assert_independent_of_reading(|| gaussian.sample(flat(100_007)).unwrap());
    }
}

#[test]
fn a_pool_is_shuffled_and_tiled_as_akg_does() {
    for case in cases(FILE, "random_gaussian_pool", 3) {
        let pool =
            Pool::new(bits(&case["pool"]).into_iter().map(f64::from_bits).collect()).unwrap();
        let gaussian = Gaussian::new(parse(&case["seed"])).epsilon(parse(&case["epsilon"]));
        let sample = gaussian.sample_from_pool(pool, flat(parse(&case["count"]))).unwrap();
        assert_eq!(read_bits(sample, 3), bits(&case["values"]));
    }
}

#[test]
fn bad_parameters_are_refused_before_the_state_moves() {
    let mut state = RandomState::from_seed(1);
    for (function, miu, sigma, cause) in [
        (Function::Normal, 0.0, -1.0, "must not be negative"),
        (Function::Logistic, 0.0, -0.0, "must not be negative"),
        (Function::Laplace, 0.0, f64::INFINITY, "sigma must be finite"),
        (Function::Normal, f64::NAN, 1.0, "miu must be finite"),
        (Function::Uniform, f64::MIN, f64::MAX, "too wide"),
    ] {
        assert_refused(state.fill(function, miu, sigma, &mut [0.0]), cause);
    }
    assert_eq!(state, RandomState::from_seed(1));
    for sigma in [0.0, -1.0, f64::NAN, f64::INFINITY] {
        assert_refused(Gaussian::new(1).sigma(sigma).sample(flat(1)), "positive and finite");
    }
    assert_refused(Gaussian::new(1).epsilon(f64::NAN).sample(flat(1)), "epsilon");
    assert_refused(Gaussian::new(1).dtype(Dtype::Int64).sample(flat(1)), "not int64");
    assert_refused(Pool::new(vec![1.0, f64::NAN]), "value 1 of the pool is NaN");
}
