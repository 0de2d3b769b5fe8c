//! Reading the reference data.

use std::fmt::Debug;
use std::fs;
use std::path::Path;
use std::str::FromStr;

use seedbank::sample::{Dtype, Sample, Shape};
use serde_json::Value;

pub fn file(name: &str) -> Vec<u8> {
    fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data").join(name)).unwrap()
}

/// The count makes sure that a loop over the cases cannot pass by being empty.
#[track_caller]
pub fn cases(name: &str, section: &str, count: usize) -> Vec<Value> {
    let all: Value = serde_json::from_slice(&file(name)).unwrap();
    assert_eq!(list(&all[section]).len(), count);
    list(&all[section]).to_vec()
}

pub fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

/// From a string or a number.
pub fn parse<T: FromStr<Err: Debug>>(value: &Value) -> T {
    value.as_str().map_or_else(|| value.to_string().parse(), str::parse).unwrap()
}

pub fn parse_all<T: FromStr<Err: Debug>>(values: &Value) -> Vec<T> {
    list(values).iter().map(parse).collect()
}

/// Floats are compared by their bits, and integers as the same 64.
pub fn bits(values: &Value) -> Vec<u64> {
    match values["dtype"].as_str().unwrap() {
        "i64" => parse_all(&values["ints"]).into_iter().map(i64::cast_unsigned).collect(),
        _ => list(&values["bits"]).iter().map(hexadecimal).collect(),
    }
}

pub fn hexadecimal(text: &Value) -> u64 {
    u64::from_str_radix(text.as_str().unwrap(), 16).unwrap()
}

pub fn bits_of(sample: Sample) -> Vec<u64> {
    read_bits(sample, usize::MAX)
}

/// Reads `at_a_time` values at a time.
pub fn read_bits(mut sample: Sample, at_a_time: usize) -> Vec<u64> {
    macro_rules! read {
        ($to_bits:expr) => {{
            let mut values = vec![Default::default(); sample.remaining() as usize];
            for piece in values.chunks_mut(at_a_time) {
                assert_eq!(sample.read(piece).unwrap(), piece.len());
            }
            assert_eq!(sample.remaining(), 0);
            values.into_iter().map($to_bits).collect()
        }};
    }
    match sample.dtype() {
        Dtype::Int32 => read!(|it: i32| it as u64),
        Dtype::Int64 => read!(i64::cast_unsigned),
        Dtype::Uint32 => read!(|it: u32| u64::from(it)),
        Dtype::Float32 => read!(|it: f32| u64::from(it.to_bits())),
        _ => read!(f64::to_bits),
    }
}

pub fn flat(count: usize) -> Shape {
    Shape::new([count as i64]).unwrap()
}

/// Checks that `sample` gives the same however it is read, and on however many threads.
#[track_caller]
pub fn assert_independent_of_reading(sample: impl Fn() -> Sample + Sync) {
    let expected = read_bits(sample(), 1);
    for (threads, at_a_time) in [(1, usize::MAX), (7, usize::MAX), (3, 100_003), (1, 37)] {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
        let values = pool.install(|| read_bits(sample(), at_a_time));
        assert!(values == expected, "{threads} threads, {at_a_time} at a time");
    }
}

#[track_caller]
pub fn assert_refused<T: Debug>(outcome: seedbank::Result<T>, cause: &str) {
    let refusal = outcome.unwrap_err().to_string();
    assert!(refusal.contains(cause), "no {cause:?} in: {refusal}");
}
