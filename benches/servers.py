"""Starting servers on loopback for the benchmarks, and reading what they use."""

from __future__ import annotations

import contextlib
import csv
import io
import json
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
BINARY = Path(os.environ.get("SEEDBANK_BINARY", ROOT / "target/release/seedbank"))


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    """Under target/, since /tmp is often in memory, where a sync costs nothing."""
    with tempfile.TemporaryDirectory(dir=ROOT / "target", prefix="bench-") as folder:
        yield Path(folder)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


@contextlib.contextmanager
def running(port: int, log: Path, *command: object) -> Iterator[subprocess.Popen[bytes]]:
    """Runs `command` for the length of the block, which starts once it listens on `port`."""
    with log.open("ab") as output:
        process = subprocess.Popen([str(word) for word in command], stdout=output, stderr=output)
    try:
        while not _is_open(port):
            if process.poll() is not None:
                raise SystemExit(f"{command[0]} did not start:\n{log.read_text()}")
            time.sleep(0.002)
        yield process
    finally:
        process.terminate()
        process.wait()


def _is_open(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def output(*command: object) -> str:
    return subprocess.check_output([str(word) for word in command], text=True)


def cpu_seconds(process: subprocess.Popen[bytes]) -> float:
    """User and system time so far."""
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


class Seedbank:
    def __init__(self, endpoint: str, process: subprocess.Popen[bytes]) -> None:
        self.endpoint = endpoint
        self.process = process

    def call(self, *arguments: object) -> Any:
        return json.loads(output(BINARY, *arguments, "--endpoint", self.endpoint, "-o", "json"))

    def bench(self, *arguments: object) -> dict[str, float]:
        """Fails unless the generator has moved by exactly what was reserved."""
        report = self.call("bench", "--generator", "hot", *arguments)
        final = int(self.call("generator", "show", "hot")["offset"])
        if final != int(report["first_offset"]) + int(report["offsets"]):
            raise SystemExit(f"the final offset is {final} after {report}")
        return {name: float(value) for name, value in report.items()}

    def megabytes(self, field: str) -> float:
        """`VmRSS` for now, or `VmHWM` for the peak."""
        lines = Path(f"/proc/{self.process.pid}/status").read_text().splitlines()
        return next(int(it.split()[1]) for it in lines if it.startswith(field)) * 1024 / 1e6


@contextlib.contextmanager
def seedbank(folder: Path, *flags: object) -> Iterator[Seedbank]:
    port = free_port()
    flags = flags or ("--data-dir", folder / "data")
    command = (BINARY, "serve", "--listen", f"127.0.0.1:{port}", *flags)
    with running(port, folder / "seedbank.log", *command) as process:
        yield Seedbank(f"127.0.0.1:{port}", process)


class Redis:
    def __init__(self, port: int, process: subprocess.Popen[bytes]) -> None:
        self.port = port
        self.process = process

    def call(self, *arguments: object) -> str:
        return output("redis-cli", "-p", self.port, *arguments).strip()

    def bench(self, *arguments: object) -> dict[str, str]:
        table = output("redis-benchmark", "-p", self.port, "--csv", *arguments)
        (row,) = csv.DictReader(io.StringIO(table))
        return row


@contextlib.contextmanager
def redis(folder: Path) -> Iterator[Redis]:
    """It syncs before it replies, as seedbank does."""
    port, durable = free_port(), ("--appendonly", "yes", "--appendfsync", "always", "--save", "")
    command = ("redis-server", "--bind", "127.0.0.1", "--port", port, *durable, "--dir", folder)
    with running(port, folder / "redis.log", *command) as process:
        yield Redis(port, process)


@contextlib.contextmanager
def noop_server(folder: Path) -> Iterator[Seedbank]:
    port, binary = free_port(), BINARY.parent / "examples/noop_server"
    with running(port, folder / "noop.log", binary, f"127.0.0.1:{port}") as process:
        yield Seedbank(f"127.0.0.1:{port}", process)
