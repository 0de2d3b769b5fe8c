//! The engines and the derivation function, against outside sources. See `data/README.md`.

use seedbank::rng::{Derivation, Mt19937_64, PathElement};
use serde_json::Value;

fn number(text: &Value) -> u64 {
    text.as_str().unwrap().parse().unwrap()
}

#[track_caller]
fn assert_draws(engine: &mut Mt19937_64, expected: &Value) {
    let expected: Vec<_> = expected.as_array().unwrap().iter().map(number).collect();
    assert_eq!(expected.iter().map(|_| engine.next_u64()).collect::<Vec<_>>(), expected);
}

#[test]
fn the_engine_draws_and_prints_as_libstdcxx_does() {
    let golden: Value = serde_json::from_str(include_str!("data/mt19937_64.json")).unwrap();
    let cases = golden["engines"].as_array().unwrap();
    assert_eq!(cases.len(), 14);
    for case in cases {
        let after = |draws: u64| {
            let mut engine = match case["seeding"].as_str().unwrap() {
                "seed_seq" => Mt19937_64::from_seed_seq(number(&case["seed"])),
                _ => Mt19937_64::from_seed(number(&case["seed"])),
            };
            (0..draws).for_each(|_| _ = engine.next_u64());
            engine
        };
        assert_draws(&mut after(0), &case["first"]);
        assert_draws(&mut after(1000), &case["after_1000"]);
        for state in case["states"].as_array().unwrap() {
            let text = state["text"].as_str().unwrap();
            assert_eq!(after(state["draws"].as_u64().unwrap()).to_string(), text);
            assert_draws(&mut text.parse().unwrap(), &state["next"]);
        }
    }
}

#[test]
fn the_engine_agrees_with_rand_mt_on_other_seeds() {
    let mut seeds = rand_mt::Mt64::new(1);
    for _ in 0..50 {
        let seed = seeds.next_u64();
        let (mut ours, mut theirs) = (Mt19937_64::from_seed(seed), rand_mt::Mt64::new(seed));
        assert!((0..1000).all(|_| ours.next_u64() == theirs.next_u64()), "seed {seed}");
    }
}

#[test]
fn a_malformed_engine_is_refused_with_its_cause() {
    let words = "1 ".repeat(312);
    for (text, cause) in [
        (words.clone(), "not 312 numbers"),
        (format!("{words}313"), "0 to 312, not 313"),
        (format!("{words}-1"), "field 312"),
        (format!("18446744073709551616 {words}"), "field 0"),
        ("0 ".repeat(313), "all zero"),
    ] {
        let refusal = text.parse::<Mt19937_64>().unwrap_err().to_string();
        assert!(refusal.contains(cause), "{refusal}");
    }
}

#[test]
fn derivation_matches_the_published_vectors() {
    let cases: Vec<Value> = serde_json::from_str(include_str!("data/derivation.json")).unwrap();
    assert_eq!(cases.len(), 13);
    for case in cases {
        let path: Vec<PathElement> = (case["path"].as_array().unwrap().iter())
            .map(|element| match element {
                Value::String(text) => text.as_str().into(),
                number => PathElement::Integer(number.to_string().parse().unwrap()),
            })
            .collect();
        let derived =
            Derivation::v1(number(&case["root_seed"]), case["purpose"].as_str().unwrap(), &path);
        let mut bytes = [0; 40];
        derived.fill_bytes(&mut bytes);
        assert_eq!(hex::encode(bytes), case["bytes"]);
        assert_eq!(derived.seed(), number(&case["seed"]));
    }
}
