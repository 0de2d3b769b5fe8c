"""Three servers on three members of etcd: the rate beside plain puts, and the time to fail over.

Needs etcd and etcdctl on the PATH, and after `cargo build --release --features etcd`, the same
with `--example etcd_puts`.
"""

from __future__ import annotations

import contextlib
import signal
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import servers
from servers import Seedbank

ROUNDS = 7
SECONDS = 2
PUTS = servers.BINARY.parent / "examples/etcd_puts"


@contextlib.contextmanager
def etcd(folder: Path) -> Iterator[list[str]]:
    """Gives the members' URLs, the leader's first."""
    ports = [(servers.free_port(), servers.free_port()) for _ in range(3)]
    urls = [(f"http://127.0.0.1:{client}", f"http://127.0.0.1:{peer}") for client, peer in ports]
    cluster = ",".join(f"m{index}={peer}" for index, (_, peer) in enumerate(urls))
    with contextlib.ExitStack() as members:
        for index, (client, peer) in enumerate(urls):
            flags = (
                f"--name m{index} --initial-cluster {cluster} --listen-peer-urls {peer} "
                f"--initial-advertise-peer-urls {peer} --listen-client-urls {client} "
                f"--advertise-client-urls {client}"
            )
            command = ("etcd", "--data-dir", folder / f"m{index}", *flags.split())
            members.enter_context(servers.running(ports[index][1], folder / "etcd.log", *command))
        clients = [client for client, _ in urls]
        etcdctl(clients[0], "--command-timeout=30s", "--dial-timeout=30s", "put", "ready", "")
        yield sorted(clients, key=lambda url: not leads(url))


def etcdctl(url: str, *arguments: str) -> str:
    return servers.output("etcdctl", "--endpoints", url, *arguments).strip()


def leads(url: str) -> bool:
    return etcdctl(url, "endpoint", "status").split(", ")[4] == "true"


@contextlib.contextmanager
def cluster(folder: Path, urls: list[str]) -> Iterator[list[Seedbank]]:
    """Gives the servers, the owner of the default run first."""
    with contextlib.ExitStack() as stack:
        # The plain puts look like another user's keys.
        flags = ("--etcd", ",".join(urls), "--etcd-compaction")
        started = [stack.enter_context(servers.seedbank(folder, *flags)) for _ in range(3)]
        started[0].bench("--reservations", 1)
        owner = etcdctl(urls[0], "get", "--print-value-only", "/seedbank/owners/default")
        yield sorted(started, key=lambda server: server.endpoint != owner)


def print_rates(folder: Path, urls: list[str]) -> None:
    rounds = []
    with cluster(folder, urls) as (owner, other, _):
        load = ("--clients", 64, "--seconds", SECONDS)
        for _round in range(ROUNDS):
            puts = float(servers.output(PUTS, urls[0], 64, SECONDS))
            rounds.append((puts, owner.bench(*load), other.bench(*load)))
        alone = owner.bench("--seconds", SECONDS)
    print("| 64 clients | A second | p99 ms | Ratio to puts (range) |\n|---|---|---|---|")
    print(f"| Plain puts | {median(it[0] for it in rounds):,.0f} | | |")
    for name, reports in [
        ("Reservations at the owner", [it[1] for it in rounds]),
        ("Reservations through another server", [it[2] for it in rounds]),
    ]:
        ratios = [report["per_second"] / it[0] for report, it in zip(reports, rounds)]
        print(
            f"| {name} | {median(it['per_second'] for it in reports):,.0f} "
            f"| {median(it['p99_us'] for it in reports) / 1000:.1f} "
            f"| {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) |"
        )
    print(f"\nOne client waits {alone['p50_us'] / 1000:.1f} ms at the median.\n")


def longest_wait(folder: Path, urls: list[str], how: signal.Signals) -> float:
    """The longest that any reservation takes while the owner is stopped under load, in seconds."""
    with cluster(folder, urls) as started, ThreadPoolExecutor() as pool:
        owner = started[0].process
        everyone = Seedbank(",".join(server.endpoint for server in started), owner)
        report = pool.submit(everyone.bench, "--clients", 16, "--seconds", 2)
        time.sleep(1)
        owner.send_signal(how)
        try:
            return report.result()["max_us"] / 1e6
        finally:
            with contextlib.suppress(subprocess.TimeoutExpired):
                owner.wait(0.5)
            owner.kill()


def main() -> None:
    with servers.scratch() as folder, etcd(folder) as urls:
        print_rates(folder, urls)
        print("| The owner gets | Longest wait, median | Worst |\n|---|---|---|")
        for how in (signal.SIGTERM, signal.SIGKILL, signal.SIGSTOP):
            waits = [longest_wait(folder, urls, how) for _ in range(ROUNDS)]
            print(f"| {how.name} | {median(waits):.2f} s | {max(waits):.2f} s |", flush=True)


if __name__ == "__main__":
    main()
