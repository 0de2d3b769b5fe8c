"""Backing up, restoring, deleting and listing, for many small runs and for one large one."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import servers
from scale import RUNS, row, table, timed
from servers import Seedbank

import seedbank

KEYS, SNAPSHOTS = 500_000, 8


def many_runs(server: Seedbank) -> None:
    for number in range(RUNS - 1):
        with seedbank.join(f"run{number}", 7, endpoint=server.endpoint) as run:
            run.set_random_seed_generator("g", 7)


def one_large_run(server: Seedbank) -> None:
    load = ("--clients", 64, "--depth", 16, "--seconds", 3600)
    server.bench(*load, "--keyed", "--reservations", KEYS)
    for number in range(SNAPSHOTS):
        server.call("snapshot", "create", f"s{number}")


def measure(name: str, fill: Callable[[Seedbank], None], folder: Path, other: Path) -> None:
    file = folder / "all.backup"
    with servers.seedbank(folder) as server:
        fill(server)
        server.bench("--seconds", 0.1)
    # Each server is new, so that its peak memory is that of one command.
    with servers.seedbank(folder) as server, ThreadPoolExecutor() as pool:
        resting = server.megabytes("VmHWM")
        save = timed(server, "backup", "save", file)
        saving_peak = server.megabytes("VmHWM")
        listing = timed(server, "run", "list")
        load = pool.submit(server.bench, "--clients", 1, "--seconds", 2 * save + 1)
        server.call("backup", "save", file)
        longest_wait = load.result()["max_us"] / 1000
    with servers.seedbank(other) as server:
        restore = timed(server, "backup", "restore", file)
        restoring_peak = server.megabytes("VmHWM")
    with servers.seedbank(other) as server:
        delete = timed(server, "run", "delete", "default")
        deleting_peak = server.megabytes("VmHWM")
    row(
        name,
        f"{file.stat().st_size / 1e6:,.0f}",
        f"{save:.1f} s, {resting:,.0f} to {saving_peak:,.0f} MB",
        f"{longest_wait:.0f} ms",
        f"{restore:.1f} s, {restoring_peak:,.0f} MB",
        f"{delete:.1f} s, {deleting_peak:,.0f} MB",
        f"{listing:.2f} s",
    )


def main() -> None:
    table("The server has", "File MB", "Save", "Longest wait", "Restore", "Delete", "`run list`")
    for name, fill in [
        (f"{RUNS:,} small runs", many_runs),
        (f"One run with {KEYS:,} keys and {SNAPSHOTS} snapshots", one_large_run),
    ]:
        with servers.scratch() as folder, servers.scratch() as other:
            measure(name, fill, folder, other)


if __name__ == "__main__":
    main()
