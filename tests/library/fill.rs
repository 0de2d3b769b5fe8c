//! Philox fills on the CPU.

use seedbank::sample::{Distribution, Dtype, Fill, GpuModel};

use crate::golden::*;

const ALL: [Distribution; 4] =
    [Distribution::U32, Distribution::Uniform, Distribution::UniformF64, Distribution::Normal];

fn stream(
    distribution: Distribution,
    [seed, subsequence, offset]: [u64; 3],
    count: usize,
) -> Vec<u64> {
    bits_of(Fill::stream(distribution, seed, subsequence, offset, flat(count)).sample())
}

#[test]
fn streams_equal_curands_at_any_offset() {
    for case in cases("philox.json", "streams", 98) {
        let start = ["seed", "subsequence", "offset"].map(|name| parse(&case[name]));
        // A long fill takes the vector path, and a short one does not.
        for count in [12, 1000] {
            let head = |distribution, length| stream(distribution, start, count)[..length].to_vec();
            assert_eq!(head(Distribution::U32, 12), parse_all::<u64>(&case["curand"]));
            assert_eq!(head(Distribution::Uniform, 8), bits(&case["uniform4"]));
            assert_eq!(head(Distribution::UniformF64, 4), bits(&case["uniform2_double"]));
            for (ours, theirs) in
                head(Distribution::Normal, 8).into_iter().zip(bits(&case["normal4"]))
            {
                let [ours, theirs] = [ours, theirs].map(|bits| f32::from_bits(bits as u32));
                assert!((ours - theirs).abs() < 1e-5, "{ours} for {theirs} at {start:?}");
            }
        }
    }
}

#[test]
fn curands_host_api_is_an_interleaving_of_streams() {
    for case in cases("philox.json", "host_api", 12) {
        for (index, value) in
            parse_all::<u64>(&case["indices"]).into_iter().zip(list(&case["values"]))
        {
            let word = parse::<u64>(&case["offset"]) + index;
            let start = [parse(&case["seed"]), word / 4 % 65536, word / 4 / 65536 * 4 + word % 4];
            assert_eq!(stream(Distribution::U32, start, 1), [parse::<u64>(value)]);
        }
    }
}

#[test]
fn a_fill_continues_where_the_increment_of_the_one_before_says() {
    for distribution in ALL {
        let first = Fill::stream(distribution, 9, 2, 5, flat(1002));
        let rest = stream(distribution, [9, 2, 5 + first.increment()], 50);
        assert_eq!([bits_of(first.sample()), rest].concat(), stream(distribution, [9, 2, 5], 1052));
    }
    assert_eq!(Fill::stream(Distribution::Normal, 0, 0, 0, flat(3)).increment(), 4);
}

#[test]
fn launches_are_laid_out_as_torch_lays_them_out() {
    for case in cases("philox.json", "launches", 24) {
        let model = GpuModel::new(parse(&case["sm_count"]), parse(&case["max_threads_per_sm"]));
        let [seed, offset] = ["seed", "offset"].map(|name| parse(&case[name]));
        for (distribution, field) in
            [(Distribution::U32, "u32"), (Distribution::Uniform, "rand_f32_bits")]
        {
            let shape = flat(parse(&case["numel"]));
            let fill =
                Fill::launch(distribution, seed, offset, model.clone().unwrap(), shape).unwrap();
            assert_eq!(fill.increment(), parse::<u64>(&case["increment"]));
            let values = bits_of(fill.sample());
            for sample in list(&case["samples"]) {
                let expected =
                    sample[field].as_u64().unwrap_or_else(|| hexadecimal(&sample[field]));
                assert_eq!(values[parse::<usize>(&sample["index"])], expected, "{sample}");
            }
        }
    }
}

#[test]
fn each_thread_of_a_launch_draws_its_own_subsequence() {
    let (model, threads) = (GpuModel::new(3, 300).unwrap(), 3 * 256);
    for distribution in ALL {
        let fill = Fill::launch(distribution, 5, 8, model, flat(9 * threads + 1)).unwrap();
        let values = bits_of(fill.sample());
        for thread in [0, 1, 500, threads - 1] {
            let column: Vec<_> = values.iter().copied().skip(thread).step_by(threads).collect();
            assert_eq!(column, stream(distribution, [5, thread as u64, 8], column.len()));
        }
        assert_eq!(fill.increment(), if fill.dtype() == Dtype::Float64 { 20 } else { 12 });
    }
}

#[test]
fn fills_depend_on_neither_threads_nor_reads() {
    for distribution in ALL {
        let stream = Fill::stream(distribution, 1, u64::MAX, u64::MAX - 1002, flat(200_001));
        assert_independent_of_reading(|| stream.sample());
        let launch = Fill::launch(distribution, 1, 4, GpuModel::new(2, 512).unwrap(), flat(70_001));
        assert_independent_of_reading(|| launch.as_ref().unwrap().sample());
    }
}

/// Promise 7. Nothing outside has these very bits, so they are pinned to themselves.
#[test]
fn normal_values_keep_their_bits_in_every_release() {
    let values = stream(Distribution::Normal, [1, 2, 3], 100_000);
    let hash = values.iter().fold(0_u64, |hash, &bits| hash.wrapping_mul(31).wrapping_add(bits));
    assert_eq!(hash, 8_923_276_625_515_440_930);
}

#[test]
fn a_launch_that_torch_would_not_make_is_refused() {
    let model = GpuModel::new(108, 2048).unwrap();
    let launch = |offset, count| Fill::launch(Distribution::Uniform, 0, offset, model, flat(count));
    assert_refused(launch(6, 1), "multiple of 4, not 6");
    assert_refused(launch(0, 1 << 29), "less than 2 GiB");
    assert_eq!(launch(0, 0).unwrap().increment(), 0);
    for (sm_count, threads) in [(0, 2048), (108, 255), (u32::MAX, u32::MAX)] {
        assert_refused(GpuModel::new(sm_count, threads), "no GPU has");
    }
}
