"""Reservations beside Redis with `appendfsync always`, on one hot counter.

Needs `cargo build --release --bins --example noop_server`, Redis's three programs on the PATH, and
for --plot, matplotlib.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import NamedTuple

import servers

COUNT = 4
KEYED_SCRIPT = """
local known = redis.call('HGET', KEYS[2], ARGV[1])
if known then return tonumber(known) end
local offset = redis.call('INCRBY', KEYS[1], ARGV[2]) - ARGV[2]
redis.call('HSET', KEYS[2], ARGV[1], offset)
return offset
"""
"""What a reservation with a key does: it gives a known key its range again, and a new one the next."""

Start = Callable[[Path], AbstractContextManager[servers.Seedbank]]


class Round(NamedTuple):
    per_second: float
    p99_us: float
    server_cpu_us: float
    """For each reservation."""


@dataclass
class Load:
    name: str
    mode: str
    clients: int
    depth: int
    is_keyed: bool = False
    ours: list[Round] = field(default_factory=list)
    redis: list[Round] = field(default_factory=list)
    noop: list[Round] = field(default_factory=list)

    def ratios(self, theirs: list[Round]) -> list[float]:
        return [ours.per_second / it.per_second for ours, it in zip(self.ours, theirs)]


def time_redis(load: Load, requests: float) -> Round:
    # A whole number of pipelines for each client, or it sends more than it is asked to.
    batch = load.clients * load.depth
    requests = max(1, int(requests) // batch) * batch
    flags = ("-c", load.clients, "-P", load.depth, "-n", requests, "-r", 2**31 - 1)
    with servers.scratch() as folder, servers.redis(folder) as redis:
        command: tuple[object, ...] = ("incrby", "hot", COUNT)
        if load.is_keyed:
            script = redis.call("script", "load", KEYED_SCRIPT)
            command = ("evalsha", script, 2, "hot", "keys", "bench/step__rand_int__/slot0", COUNT)
        before = servers.cpu_seconds(redis.process)
        row = redis.bench(*flags, *command)
        cpu_us = (servers.cpu_seconds(redis.process) - before) * 1e6 / requests
        # One random key in thousands comes twice.
        ranges = int(redis.call("hlen", "keys")) if load.is_keyed else requests
        if (final := int(redis.call("get", "hot"))) != ranges * COUNT or ranges < 0.99 * requests:
            raise SystemExit(f"Redis counted to {final} in {requests} requests")
    return Round(float(row["rps"]), float(row["p99_latency_ms"]) * 1000, cpu_us)


def time_seedbank(start: Start, load: Load, seconds: float) -> Round:
    flags = ["--mode", load.mode, "--clients", load.clients, "--depth", load.depth]
    flags += ["--count", COUNT, "--seconds", seconds, *["--keyed"] * load.is_keyed]
    with servers.scratch() as folder, start(folder) as server:
        before = servers.cpu_seconds(server.process)
        report = server.bench(*flags)
        cpu_us = (servers.cpu_seconds(server.process) - before) * 1e6 / report["reservations"]
    return Round(report["per_second"], report["p99_us"], cpu_us)


def measure(loads: list[Load], rounds: int, seconds: float) -> None:
    """Each round has servers of its own, so that none begins with the keys of the last."""
    # This finds how many requests take Redis about `seconds`.
    rates = [time_redis(it, 1000 * it.clients * min(it.depth, 4))[0] for it in loads]
    for number in range(rounds):
        for load, rate in zip(loads, rates):
            turns: list[tuple[list[Round], Start | None]] = [
                (load.redis, None),
                (load.ours, servers.seedbank),
            ]
            if not load.is_keyed:
                turns.append((load.noop, servers.noop_server))
            for results, start in reversed(turns) if number % 2 else turns:
                if start:
                    results.append(time_seedbank(start, load, seconds))
                else:
                    results.append(time_redis(load, rate * seconds))


def print_table(loads: list[Load]) -> None:
    print("| Load | Server | A second | seedbank over it (range) | p99 µs | Server's CPU µs |")
    print("|---|---|---|---|---|---|")
    for load in loads:
        for name, rounds in [("seedbank", load.ours), ("Redis", load.redis), ("No-op", load.noop)]:
            if not rounds:
                continue
            rate, p99, cpu = map(median, zip(*rounds))
            ratios = load.ratios(rounds)
            ratio = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            title, ratio = (load.name, "") if rounds is load.ours else ("", ratio)
            print(f"| {title} | {name} | {rate:,.0f} | {ratio} | {p99:,.0f} | {cpu:.1f} |")


def plot(loads: list[Load], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.2), layout="constrained")
    axes = figure.subplots()
    rows = range(len(loads))
    axes.barh(
        rows, [median(it.ratios(it.redis)) for it in loads], 0.6, color="#8db8dd", label="median"
    )
    ratios = [ratio for it in loads for ratio in it.ratios(it.redis)]
    their_rows = [row for row, it in enumerate(loads) for _ in it.ours]
    axes.scatter(ratios, their_rows, 10, "#1b4f7c", label="one round", zorder=2)
    axes.set_yticks(rows, [it.name for it in loads])
    axes.invert_yaxis()
    axes.set_xlabel("Reservations a second, over durable Redis")
    figure.legend(loc="outside upper right", ncols=2, markerscale=0.6, frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "seedbank"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--plot", type=Path, metavar="FILE.svg")
    options = parser.parse_args()
    loads = [
        Load("1 client, stream", "stream", 1, 1),
        Load("64 clients, a stream each", "stream", 64, 1),
        Load("64 clients, 16 deep", "stream", 64, 16),
        Load("64 clients, unary", "unary", 64, 1),
        Load("64 clients, 16 deep, with keys", "stream", 64, 16, is_keyed=True),
    ]
    measure(loads, options.rounds, options.seconds)
    print_table(loads)
    if options.plot:
        plot(loads, options.plot)


if __name__ == "__main__":
    main()
