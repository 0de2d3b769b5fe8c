//! `Randint` and `Shape`.

use seedbank::rng::{MinstdRand, Mt19937_64};
use seedbank::sample::{Dtype, Engine, Randint, Shape};
use serde_json::Value;

use crate::golden::*;

/// Checks both calls of a case, and returns the engine as they leave it.
fn replay<E: Engine + Clone>(case: &Value, randint: Randint, mut engine: E) -> E {
    for call in list(&case["calls"]) {
        let expected = parse_all::<i64>(call);
        let sample = bits_of(randint.sample(engine.clone(), flat(expected.len())));
        assert!(sample.into_iter().map(u64::cast_signed).eq(expected.clone()), "{case}");
        assert!(expected.iter().all(|&value| value == randint.draw(&mut engine)), "{case}");
    }
    engine
}

#[test]
fn randint_equals_libstdcxx_and_uses_as_many_draws() {
    for case in cases("randint.json", "libstdcxx", 222) {
        let (seed, max) = (parse(&case["seed"]), parse::<i128>(&case["max"]));
        let randint = Randint::new(parse(&case["min"]), max + 1, parse(&case["dtype"])).unwrap();
        let next = match case["engine"].as_str().unwrap() {
            "minstd_rand" => replay(&case, randint, MinstdRand::from_seed(seed)).next_u32().into(),
            "mt19937_64/direct" => replay(&case, randint, Mt19937_64::from_seed(seed)).next_u64(),
            _ => replay(&case, randint, Mt19937_64::from_seed_seq(seed)).next_u64(),
        };
        assert_eq!(next, parse::<u64>(&case["next_raw"]), "{case}");
    }
}

#[test]
fn randint_equals_paddle_3() {
    let mut cases = cases("randint.json", "paddle", 88);
    cases.retain(|case| case["version"] == "3.3.1");
    assert_eq!(cases.len(), 44);
    for case in cases {
        let randint =
            Randint::new(parse(&case["low"]), parse(&case["high"]), parse(&case["dtype"]));
        let engine = Mt19937_64::from_seed_seq(parse(&case["seed"]));
        let next = replay(&case, randint.unwrap(), engine).next_u64();
        assert_eq!(next, parse::<u64>(&case["next_raw"]));
    }
}

#[test]
fn a_range_must_hold_a_value_and_fit_its_dtype() {
    assert_refused(Randint::new(5, 5, Dtype::Int64), "low (5) must be less than high (5)");
    assert_refused(Randint::new(0, i128::MIN, Dtype::Int64), "less than high");
    assert_refused(Randint::new(0, (1 << 31) + 1, Dtype::Int32), "does not fit in int32");
    assert_refused(Randint::new(-(1 << 31) - 1, 0, Dtype::Int32), "does not fit in int32");
    assert_refused(Randint::new(0, (1 << 63) + 1, Dtype::Int64), "does not fit in int64");
    assert_refused(Randint::new(0, 1, Dtype::Float32), "not float32");
}

#[test]
fn a_sample_is_read_only_as_its_own_dtype() {
    let sample =
        Randint::new(0, 9, Dtype::Int32).unwrap().sample(MinstdRand::from_seed(1), flat(2));
    assert_refused(sample.into_vec::<i64>(), "int32, not int64");
}

#[test]
fn shapes_are_read_as_people_write_them() {
    for (text, printed, count) in [
        ("2,3", "(2, 3)", 6),
        (" (2, 3) ", "(2, 3)", 6),
        ("[2,3]", "(2, 3)", 6),
        ("(5,)", "(5,)", 5),
        ("()", "()", 1),
        ("0,3", "(0, 3)", 0),
    ] {
        let shape: Shape = text.parse().unwrap();
        assert_eq!((shape.to_string().as_str(), shape.count()), (printed, count));
    }
    for (text, cause) in [
        ("", "missing"),
        (",", "not a whole number"),
        ("2,,3", "not a whole number"),
        ("2x3", "\"2x3\""),
        ("2,-1", "negative"),
        ("4294967296,4294967296", "overflows"),
        ("0,4294967296,4294967296", "overflows"),
        ("9223372036854775808", "below 2^63"),
        ("8589934593", "limit for one array is 8589934592"),
        (&"1,".repeat(33), "33 dimensions"),
    ] {
        assert_refused(text.parse::<Shape>(), cause);
    }
}
