"""Estimates pi on Dask workers that get killed, and gets the bits of a run where none was.

Each trial has a key, and its seed follows from that. So a trial that is retried repeats its draws,
where a new seed would favour the outcomes that finish. Needs `pip install "dask[distributed]"`.
"""

import logging
import os
import random
import signal
import tempfile
from pathlib import Path

from dask.distributed import Client

import seedbank

TRIALS = 24
DARTS = 20_000
FATAL_TRIALS = (5, 14)


def simulate(seed: int) -> float:
    """Stands for a simulator that takes one seed of 31 bits."""
    draw = random.Random(seed).random
    return 4 * sum(draw() ** 2 + draw() ** 2 < 1 for _ in range(DARTS)) / DARTS


def trial(number: int, generator: seedbank.Generator, deaths: Path) -> float:
    reservation = generator.reserve(1, key=f"trial/{number}", existing_only=True)
    (seed,) = reservation.seeds(bits=31)
    if number in FATAL_TRIALS and not (mark := deaths / str(number)).exists():
        mark.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return simulate(seed)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, seedbank.join("pi", data_dir=folder) as run:
        generator = run.set_random_seed_generator("trials", 7, exist_ok=True)
        # Laid out in order, so that no seed depends on which worker asks first.
        keys = generator.reserve_keys({f"trial/{it}": 1 for it in range(TRIALS)}, seed_bits=31)
        expected = sum(simulate(it.seeds(bits=31)[0]) for it in keys.values()) / TRIALS
        print(f"in one process:   {expected!r}")

        deaths = Path(tempfile.mkdtemp(dir=folder))
        quiet = {"dashboard_address": None, "silence_logs": logging.CRITICAL}
        with Client(n_workers=3, threads_per_worker=1, **quiet) as dask:
            results = dask.map(trial, range(TRIALS), generator=generator, deaths=deaths)
            estimate = sum(dask.gather(results)) / TRIALS
        print(f"with {len(list(deaths.iterdir()))} workers killed: {estimate!r}")
        if estimate != expected:
            raise SystemExit("the estimates differ")


if __name__ == "__main__":
    main()
