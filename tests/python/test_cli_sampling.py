"""`seedbank sample` and `fill` beside the libraries that they follow, on seeds of no fixture."""

import io
import json
import pickle
import random

import numpy as np
import paddle
import pytest
from harness import assert_same_bits

FUNCTIONS = ["normal", "logistic", "laplace", "uniform", "tomaxint"]


def draw(state, function, miu, sigma, size):
    return (
        state.tomaxint(size)
        if function == "tomaxint"
        else getattr(state, function)(miu, sigma, size)
    )


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_a_hosted_generator_keeps_step_with_paddle(hosted, dtype):
    chance = random.Random(dtype)
    seed = chance.getrandbits(63)
    paddle.seed(seed)
    hosted.json(f"seed --device cpu --value {seed}")
    for shape in [(2, 3), (70_001,), (1,), (4, 5, 6)]:
        low, high = sorted(chance.sample(range(-(2**31), 2**31), 2))
        ours = hosted.array(
            f"sample randint --device cpu --low {low} --high {high} --dtype {dtype} --shape '{shape}'"
        )
        assert_same_bits(ours, paddle.randint(low, high, shape, dtype).numpy())


@pytest.mark.parametrize("engine", ["mt19937_64", "minstd"])
def test_an_operator_seed_draws_as_libstdcxx_does(cli, oracle, engine):
    chance = random.Random(engine)
    around_minstds_range = [2**31 - 4, 2**31 - 3, 2**31 - 2, (2**31 - 2) ** 2]
    for span in [
        0,
        2**63,
        2**64 - 1,
        *around_minstds_range,
        *map(chance.getrandbits, range(1, 64, 3)),
    ]:
        seed, low = chance.randrange(1, 2**64), chance.randint(-(2**63), 2**63 - 1 - span)
        ours = cli.array(
            f"sample randint --engine {engine} --seed {seed} --low {low} --high {low + span + 1} --shape 500"
        )
        assert ours.tobytes() == oracle(engine, seed, low, low + span, 500), span


@pytest.mark.parametrize("function", FUNCTIONS)
def test_random_state_equals_numpy_and_hands_its_state_back_and_forth(cli, tmp_path, function):
    seed = random.Random(function).getrandbits(32)
    theirs = np.random.RandomState(seed)
    line = f"sample {function} --miu -1.25 --sigma 3.1"
    ours = cli.array(f"{line} --seed {seed} --shape 333,301 --save-state after.json")
    assert_same_bits(ours, draw(theirs, function, -1.25, 3.1, (333, 301)))

    resumed = np.random.RandomState()
    resumed.set_state(json.loads((tmp_path / "after.json").read_text()))
    assert_same_bits(resumed.normal(size=1000), theirs.normal(size=1000))

    (tmp_path / "numpy.pkl").write_bytes(pickle.dumps(theirs.get_state()))
    assert_same_bits(
        cli.array(f"{line} --state numpy.pkl --shape 9"), draw(theirs, function, -1.25, 3.1, 9)
    )


@pytest.mark.parametrize(
    "shape", [(), (0, 3), (5,), (2, 3), (123_456,), *((1,) * n for n in range(13, 17))]
)
def test_a_file_is_the_one_that_numpy_would_save(cli, tmp_path, shape):
    cli.json(f"sample uniform --miu 0 --sigma 1 --seed 5 --shape '{shape}' --out out.npy")
    expected = io.BytesIO()
    np.save(expected, np.random.RandomState(5).uniform(0, 1, shape))
    assert (tmp_path / "out.npy").read_bytes() == expected.getvalue()


@pytest.mark.parametrize("repeat", [False, True])
@pytest.mark.parametrize("mixed", [False, True])
def test_gaussian_is_what_the_manual_says_in_numpy(cli, repeat, mixed):
    seed, total = 3_141_592_653, 70_003
    picks = np.random.RandomState([seed, 20]).randint(5, size=20) if mixed else [0] * 20
    states = [np.random.RandomState(seed if repeat else [seed, i]) for i in range(20)]
    chunks = [
        draw(state, FUNCTIONS[pick], 1, 0.1, -(-total // 20)) for state, pick in zip(states, picks)
    ]
    expected = np.array(chunks).flatten()[:total]

    cli = cli.using(RANDOM_FUNC_MODE="1" if mixed else "")
    line = f"sample gaussian --miu 1 --sigma 0.1 --seed {seed} --shape {total} --epsilon auto"
    line += " --repeat-chunks" * repeat
    assert_same_bits(cli.array(line), expected + 1e-3)
    assert_same_bits(cli.array(f"{line} --dtype float32"), (expected + 1e-7).astype(np.float32))


def test_a_pool_that_we_make_is_found_and_used_as_akg_would(cli, tmp_path):
    cli = cli.using(RANDOM_DATA_DISK_PATH=str(tmp_path))
    cli.json("sample pool --miu 1 --sigma 1e-5 --count 1001")
    pool = np.fromfile(tmp_path / f"random_data_{1}_{1e-5}.bin")
    state = np.random.RandomState(8)
    for _ in range(3):
        state.shuffle(pool)
    ours = cli.array(
        "sample gaussian --miu 1.0 --sigma 0.00001 --seed 8 --epsilon 0.5 --shape 50,50"
    )
    assert_same_bits(ours, np.tile(pool, 3)[:2500].reshape(50, 50) + 0.5)


def test_fills_equal_curand(cli, oracle):
    chance, count = random.Random(1), 400_002
    # The last two carry into the second word of the counter, and into the subsequence.
    for offset in [
        *(chance.getrandbits(60) * 4 + skew for skew in range(4)),
        2**34 - 999,
        2**64 - 999,
    ]:
        seed, subsequence = chance.getrandbits(64), chance.getrandbits(64)
        line = f"--seed {seed} --subsequence {subsequence} --offset {offset} --count {count}"
        start = (seed, subsequence, offset)
        for kind in ["u32", "uniform"]:
            assert cli.array(f"fill {kind} {line}").tobytes() == oracle(kind, *start, count)
        wide = cli.array(f"fill uniform --dtype float64 {line}")
        assert wide.tobytes() == oracle("uniform64", *start, count // 2)
        normal = np.frombuffer(oracle("normal", *start, count), np.float32)
        assert np.abs(cli.array(f"fill normal {line}") - normal).max() < 2e-6
