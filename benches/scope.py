"""Times entering and leaving a scope, beside a step of the example. Needs the wheel and torch."""

import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

import seedbank

TRAIN = Path(__file__).parents[1] / "examples/train.py"
SLOTS = 12
SAMPLES = 96


def microseconds(body: Callable[[int], object], count: int = 1000) -> float:
    rounds = []
    for first in range(0, 15 * count, count):
        started = time.perf_counter()
        for index in range(first, first + count):
            body(index)
        rounds.append((time.perf_counter() - started) / count)
    return 1e6 * statistics.median(rounds)


def draw(_: int) -> None:
    torch.rand(1), np.random.random(), random.random()


def measure(endpoint: str, folder: str) -> None:
    with seedbank.join("bench", seed=1, endpoint=endpoint) as run:

        def draw_in_scope(step: int) -> None:
            with run.scope("dropout", step, 3):
                draw(step)

        scope = microseconds(draw_in_scope) - microseconds(draw)
        sample = microseconds(run.dataset(range(10**9)).__getitem__)

    launcher = {"SEEDBANK_ENDPOINT": endpoint, "RANK": "0", "WORLD_SIZE": "1"}
    options = [
        "--name",
        "steps",
        "--checkpoint",
        "model.pt",
        "--init-method",
        f"file://{folder}/job",
    ]
    log = subprocess.check_output(
        [sys.executable, TRAIN, *options], cwd=folder, env=os.environ | launcher, text=True
    )
    step = 1e3 * statistics.median(map(float, re.findall(r" ms (\S+)", log)))
    print(f"A scope: {scope:.0f} µs (target: 100). A dataset's sample: {sample:.0f} µs.")
    print(
        f"A step of the example: {step / 1e3:.1f} ms, of which its {SLOTS} scopes are "
        f"{SLOTS * scope / step:.1%} and its {SAMPLES} samples' {SAMPLES * sample / step:.1%}."
    )


def main() -> None:
    serve = [sys.executable, "-m", "seedbank", "serve", "--listen", "127.0.0.1:0"]
    with tempfile.TemporaryDirectory() as folder:
        server = subprocess.Popen(serve, cwd=folder, stderr=subprocess.PIPE, text=True)
        try:
            assert server.stderr
            measure(re.findall(r"127\.0\.0\.1:\d+", server.stderr.readline())[0], folder)
        finally:
            server.terminate()
            server.wait()


if __name__ == "__main__":
    main()
