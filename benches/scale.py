"""The embedded store at a job's usual size and at ten times it. Name parts to run only those."""

from __future__ import annotations

import hashlib
import json
import random
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import servers
from servers import Seedbank

ROUNDS = 3
RUNS = 10_000
UNLIMITED = ("--seconds", 3600)


def table(*columns: str) -> None:
    row(*columns)
    print("|" + "---|" * len(columns))


def row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def stored_megabytes(folder: Path) -> float:
    return sum(file.stat().st_size for file in (folder / "data").iterdir()) / 1e6


def timed(server: Seedbank, *arguments: object) -> float:
    started = time.perf_counter()
    server.call(*arguments)
    return time.perf_counter() - started


def keys() -> None:
    table("Keys", "Depth", "A second", "Over unkeyed", "p99 ms", "Peak MB", "Stored MB")
    for count, depth in [(100_000, 1), (1_000_000, 1), (100_000, 16), (1_000_000, 16)]:
        load, rounds = ("--clients", 64, "--depth", depth), []
        for _ in range(ROUNDS):
            with servers.scratch() as folder, servers.seedbank(folder) as server:
                before = server.bench(*load, "--seconds", 2)["per_second"]
                keyed = server.bench(*load, "--keyed", "--reservations", count, *UNLIMITED)
                after = server.bench(*load, "--seconds", 2)["per_second"]
                rate, peak = keyed["per_second"], server.megabytes("VmHWM")
                ratio, p99 = rate / ((before + after) / 2), keyed["p99_us"] / 1000
                rounds.append((rate, ratio, p99, peak, stored_megabytes(folder)))
        formats = [",.0f", ".2f", ".1f", ".0f", ".0f"]
        row(f"{count:,}", str(depth), *map(format, map(median, zip(*rounds)), formats))


def write_snapshot(path: Path, count: int, engines: bool) -> None:
    """A run of `count` GPUs. With `engines`, each has also drawn from its 2.5 KB CPU engine."""
    bits = random.Random(0).getrandbits

    def generator(number: int) -> object:
        engine = " ".join(str(bits(64)) for _ in range(312)) + " 7" if engines else None
        state = {"seed": str(bits(63)), "offset": str(4 * bits(30)), "cpu_engine": engine}
        device = {"node": f"node{number // 8}", "type": "cuda", "index": str(number % 8)}
        states: list[object] = [{**state, "keys": {}, "retired_prefixes": []}]
        return {"id": {"device": device}, "created_seed": None, "state_index": 0, "states": states}

    generators = [generator(number) for number in range(count)]
    document = {
        "format": "seedbank-snapshot",
        "format_version": 1,
        "run": "default",
        "label": None,
        "created_at": "2026-01-01T00:00:00Z",
        "derivation_version": 1,
        "contents": {"root_seed": "1", "seed_overrides": [], "nodes": {}, "generators": generators},
    }
    canonical = json.dumps(document, sort_keys=True, separators=(",", ":"))
    digest = hashlib.sha256(canonical.encode()).hexdigest()
    path.write_text(f'{{"sha256":"{digest}",{canonical[1:]}')


def measure_generators(folder: Path, source: Path) -> list[float]:
    with servers.seedbank(folder) as server:
        server.call("snapshot", "restore", source)
        server.process.kill()
    started = time.perf_counter()
    with servers.seedbank(folder) as server, ThreadPoolExecutor() as pool:
        start_up, resting = time.perf_counter() - started, server.megabytes("VmRSS")
        create = timed(server, "snapshot", "create", "alone")
        save = timed(server, "snapshot", "save", folder / "saved.json")
        # The load lasts as long as that took, and the snapshot, sharing two cores, a little longer.
        load = pool.submit(server.bench, "--clients", 64, "--seconds", 2 * create + 0.2)
        time.sleep(0.15)
        server.call("snapshot", "create", "under load")
        p99, longest = (load.result()[name] / 1000 for name in ("p99_us", "max_us"))
        restore = timed(server, "snapshot", "restore", folder / "saved.json")
        return [start_up, create, save, restore, resting, server.megabytes("VmHWM"), p99, longest]


def generators() -> None:
    times = ("Start-up s", "Create s", "Save s", "Restore s")
    table("Generators", "File MB", *times, "Resting MB", "Peak MB", "p99 ms", "Longest ms")
    for count, engines in [(10_000, False), (100_000, False), (10_000, True), (100_000, True)]:
        with servers.scratch() as outer:
            write_snapshot(outer / "source.json", count, engines)
            rounds = []
            for _ in range(ROUNDS):
                with servers.scratch() as folder:
                    rounds.append(measure_generators(folder, outer / "source.json"))
                    size = (folder / "saved.json").stat().st_size / 1e6
        formats = [".2f"] * 4 + [",.0f", ",.0f", ".1f", ",.0f"]
        name = f"{count:,}" + (", with engines" if engines else "")
        row(name, f"{size:.0f}", *map(format, map(median, zip(*rounds)), formats))


def runs() -> None:
    table("Runs", "One update of top, s")
    with servers.scratch() as folder, servers.seedbank(folder) as server:
        for number in range(RUNS):
            server.call("generator", "create", "hot", "--seed", 1, "--run", f"run{number}")
        times = [timed(server, "top", "--count", 1) for _ in range(ROUNDS)]
        row(f"{RUNS:,}", f"{median(times):.2f}")


def workers() -> None:
    table("Workers", "A second", "p50 ms", "p99 ms", "Peak MB")
    for count in (100, 1000, 10_000):
        with servers.scratch() as folder, servers.seedbank(folder) as server:
            reports = [server.bench("--clients", count, "--seconds", 4) for _ in range(ROUNDS)]
            rate, p50, p99 = (
                median(it[name] for it in reports) for name in ("per_second", "p50_us", "p99_us")
            )
            peak = server.megabytes("VmHWM")
            row(f"{count:,}", f"{rate:,.0f}", f"{p50 / 1e3:.1f}", f"{p99 / 1e3:.1f}", f"{peak:.0f}")


def soak() -> None:
    table("Minute", "Resident MB", "Stored MB")
    with servers.scratch() as folder, servers.seedbank(folder) as server:
        # So that there is an engine, which no reservation may rewrite.
        server.call("generator", "create", "hot", "--seed", 1)
        server.call("generator", "random", "hot")
        with ThreadPoolExecutor() as pool:
            load = pool.submit(server.bench, "--clients", 64, "--seconds", 601)
            for minute in range(1, 11):
                time.sleep(60)
                row(
                    str(minute),
                    f"{server.megabytes('VmRSS'):.1f}",
                    f"{stored_megabytes(folder):.1f}",
                )
            print(f"\n{load.result()['reservations']:,.0f} reservations")


PARTS: dict[str, Callable[[], None]] = {
    it.__name__: it for it in (keys, generators, runs, workers, soak)
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(PARTS):
        raise SystemExit(f"no such part: {', '.join(unknown)}; there are {', '.join(PARTS)}")
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
        print()
