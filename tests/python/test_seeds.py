"""Seeds that never collide."""

import json
import subprocess
import sys

import pytest
from harness import PATIENCE, ROOT
from ranks import on_ranks

import seedbank


def test_a_reservation_gives_the_published_seeds():
    cases = json.loads((ROOT / "tests/data/seeds.json").read_text())
    assert len(cases) == 7
    for case in cases:
        seeds = seedbank.Reservation(42, int(case["offset"]), 7).seeds(bits=case["bits"])
        assert seeds == [int(it) for it in case["seeds"]]


def test_three_ranks_share_out_every_seed_and_a_refusal_takes_none(run):
    generator = run.set_random_seed_generator("trials", 42)

    def work():
        return [generator.reserve(10_000, seed_bits=17).seeds(bits=17) for _ in range(4)]

    outcomes, _ = on_ranks(3, work)
    left = 2**17 - 1 - 120_000
    with pytest.raises(seedbank.LimitError, match="have run out"):
        generator.reserve(left + 1, seed_bits=17)
    with pytest.raises(seedbank.LimitError, match="have run out"):
        generator.reserve_keys({"a": left, "b": 1}, seed_bits=17)
    seeds = generator.reserve(left, seed_bits=17).seeds(bits=17)
    seeds += [seed for batches in outcomes for batch in batches for seed in batch]
    assert sorted(seeds) == list(range(1, 2**17))

    with pytest.raises(seedbank.LimitError, match="have run out"):
        generator.reserve(1).seeds(bits=17)
    for bits in (-1, 0, 63):
        with pytest.raises(seedbank.InvalidArgumentError, match="bits"):
            seedbank.Reservation(42, 0, 1).seeds(bits=bits)


def test_the_estimate_keeps_its_bits_when_dask_workers_are_killed():
    example = [sys.executable, ROOT / "examples/monte_carlo.py"]
    said = subprocess.check_output(example, text=True, timeout=PATIENCE)
    calm, disturbed = (line.split(": ") for line in said.splitlines())
    assert disturbed[0] == "with 2 workers killed"
    assert float(disturbed[1]) == float(calm[1]) == pytest.approx(3.1416, abs=0.02)
