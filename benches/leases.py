"""Leased reservations beside a mutex, beside durable Redis, and beside ordinary calls.

Needs `cargo build --release --bins --example leases`, `c/install target/c`, the installed package,
and Redis's three programs on the PATH.
"""

from __future__ import annotations

import argparse
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

import servers

import seedbank

PREFIX = servers.ROOT / "target/c"
PYTHON_TURNS = 1_000_000
CROWD = ("--clients", 64, "--seconds", 3)


def build_c(folder: Path) -> Path:
    program, library = folder / "leases", PREFIX / "lib"
    flags = (f"-I{PREFIX}/include", f"-L{library}", f"-Wl,-rpath,{library}", "-lseedbank")
    servers.output("cc", "-O2", servers.ROOT / "benches/leases.c", *flags, "-o", program)
    return program


def time_python(endpoint: str) -> float:
    with (
        seedbank.join("python", 7, endpoint=endpoint) as run,
        run.default_generator().lease() as lease,
    ):
        started = time.perf_counter_ns()
        for _ in range(PYTHON_TURNS):
            lease.reserve(4, alignment=4)
        return (time.perf_counter_ns() - started) / PYTHON_TURNS


def one_round(ours: servers.Seedbank, redis: servers.Redis, c: Path) -> dict[str, float]:
    def numbers(program: Path) -> list[float]:
        return [float(it) for it in servers.output(program, ours.endpoint).split()]

    rust_mutex, rust_ns, longest_wait = numbers(servers.BINARY.parent / "examples/leases")
    c_mutex, c_ns = numbers(c)
    python_ns = time_python(ours.endpoint)
    redis_ns = 1e9 / float(redis.bench("-c", 1, "-n", 5000, "incrby", "hot", 4)["rps"])
    leasing, calling = (
        ours.bench("--mode", it, *CROWD)["per_second"] for it in ("lease", "stream")
    )
    return {
        "Rust, ns": rust_ns,
        "C, ns": c_ns,
        "Python, ns": python_ns,
        "Redis, ns": redis_ns,
        "Rust's time over that of a mutex and an addition": rust_ns / rust_mutex,
        "C's time over that of a mutex and an addition": c_ns / c_mutex,
        "Rust's rate over Redis's": redis_ns / rust_ns,
        "C's rate over Redis's": redis_ns / c_ns,
        "Python's rate over Redis's": redis_ns / python_ns,
        "The longest wait of 64 holders under snapshots, ms": longest_wait,
        "The rate of 64 that lease one generator over that of ordinary calls": leasing / calling,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds, results = parser.parse_args().rounds, defaultdict(list)
    with (
        servers.scratch() as folder,
        servers.seedbank(folder) as ours,
        servers.redis(folder) as redis,
    ):
        c = build_c(folder)
        for _ in range(rounds):
            for name, value in one_round(ours, redis, c).items():
                results[name].append(value)
    print("| Measure | Median | Range |\n|---|---|---|")
    for name, values in results.items():
        middle, least, most = (
            f"{it:,.0f}" if it >= 100 else f"{it:.3g}"
            for it in (median(values), min(values), max(values))
        )
        print(f"| {name} | {middle} | {least} to {most} |")


if __name__ == "__main__":
    main()
