"""Times the pages of `seedbank ui` on large servers and long jobs. Needs the wheel."""

from __future__ import annotations

import contextlib
import random
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import servers
from backups import many_runs
from scale import RUNS, row, table, write_snapshot

import seedbank
from seedbank._native import StepRecord, TensorsKind

GENERATORS, STEPS, ROUNDS = 100_000, 20_000, 5


def record(folder: Path, parts_at: int) -> None:
    """Writes what a job of 304 tensors and eight slots would, in a fraction of its time."""
    bits, names = random.Random(0).getrandbits, [(f"layer{it}.weight", it, 0) for it in range(304)]
    with seedbank.join("job", 0, data_dir=folder) as run:
        for step in range(STEPS):
            part = StepRecord(step, 1, 0)
            for slot in range(8):
                place, samples = ("train", slot, 0, 1), [bits(20) for _ in range(4)]
                part.add_data(place, bits(64), (samples, []), samples)
                part.add_draws(place, [("torch", bits(64))])
                part.add_loss(place, bits(20) / 1e6, "float32", 0)
            for kind in (TensorsKind.GRADIENTS, TensorsKind.WEIGHTS):
                checksums = [bits(63) + ((step >= parts_at) << 63) for _ in names]
                part.add_tensors(kind, names, checksums, {}, 2)
            run._connection.record_step(bytes(part))  # noqa: SLF001
            if step % 1000 == 0:
                run.flush()


@contextlib.contextmanager
def ui(folder: Path, *arguments: object) -> Iterator[str]:
    port = servers.free_port()
    command = (servers.BINARY, "ui", "--listen", f"127.0.0.1:{port}", *arguments)
    with servers.running(port, folder / "ui.log", *command):
        yield f"http://127.0.0.1:{port}"


def milliseconds(url: str, expected: str) -> float:
    started = time.perf_counter()
    with build_opener(ProxyHandler({})).open(url) as reply:
        page = reply.read().decode()
    if expected not in page:
        raise SystemExit(f"{url} lacks {expected!r}:\n{page}")
    return 1000 * (time.perf_counter() - started)


def measure(name: str, folder: Path, arguments: list[object], path: str, expected: str) -> None:
    """Each round has a new process, which has read nothing yet."""
    rounds = []
    for _ in range(ROUNDS):
        with ui(folder, *arguments) as site:
            rounds.append([milliseconds(site + path, expected) for _ in range(2)])
    row(name, *(f"{median(it):,.0f}" for it in zip(*rounds)))


def main() -> None:
    table("Page", "First ms", "Again ms")
    with servers.scratch() as folder:
        with servers.seedbank(folder) as server:
            many_runs(server)
            write_snapshot(folder / "large.json", GENERATORS, engines=False)
            server.call("snapshot", "restore", folder / "large.json")
            served: list[object] = ["--endpoint", server.endpoint]
            measure(f"The list of {RUNS:,} runs", folder, served, "/", f"{RUNS} in all")
            measure(
                f"A run of {GENERATORS:,} generators", folder, served, "/run?name=default", "cuda:7"
            )

        a, b = folder / "a", folder / "b"
        # A job's own server lasts as long as its process.
        with ProcessPoolExecutor() as pool:
            list(pool.map(record, [a, b], [STEPS, 17]))
        step = "/job?" + urlencode({"name": a, "step": STEPS // 2})
        measure(f"A step of a job of {STEPS:,}, in a folder", folder, [a], step, "highest loss")
        both = "/compare?" + urlencode({"a": a, "b": b})
        measure("Two such jobs", folder, [a, b], both, "gradients")
        with servers.seedbank(folder, "--data-dir", a / "_seedbank") as server:
            served, step = ["--endpoint", server.endpoint], f"/job?name=job&step={STEPS // 2}"
            measure("That step on a server", folder, served, step, "highest loss")


if __name__ == "__main__":
    main()
