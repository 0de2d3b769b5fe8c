"""Running the real binary, which is the wheel's unless SEEDBANK_BINARY names another."""

import contextlib
import json
import multiprocessing
import os
import random
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import paddle
import pytest
import torch

ROOT = Path(__file__).parents[2]
BINARY = os.environ.get("SEEDBANK_BINARY", str(Path(sys.executable).with_name("seedbank")))
PATIENCE = 180


def need(*programs, root=False):
    """Skips a test that this machine cannot run, or with SEEDBANK_ALL_TESTS=1, fails it."""
    missing = [it for it in programs if not shutil.which(it)] + ["root"] * (
        root and os.geteuid() > 0
    )
    if missing:
        give_up = pytest.fail if os.environ.get("SEEDBANK_ALL_TESTS") else pytest.skip
        give_up(f"it needs {' and '.join(missing)}")


class Cli:
    def __init__(self, folder, **environment):
        self.folder = folder
        self.environment = environment

    def using(self, **environment):
        return Cli(self.folder, **self.environment | environment)

    def run(self, line):
        return subprocess.run(
            [BINARY, *shlex.split(line)],
            cwd=self.folder,
            env=self.environment,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
            check=False,
        )

    def json(self, line):
        done = self.run(f"{line} --output json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def array(self, line):
        self.json(f"{line} --out out.npy")
        return np.load(self.folder / "out.npy")

    def assert_fails(self, line, cause):
        done = self.run(line)
        assert done.returncode not in (0, 101), done.stderr
        assert cause in done.stderr, done.stderr


class Server:
    def __init__(self, folder, *flags, under=()):
        self.folder = folder
        self.flags = flags
        self.program = [*under, BINARY]
        self.endpoint = "127.0.0.1:0"
        self.start()

    def start(self, emptied=False):
        if emptied:
            shutil.rmtree(self.folder / "data")
        log = self.folder / "server.log"
        arguments = [
            "serve",
            "--listen",
            self.endpoint,
            "--data-dir",
            "data",
            "--log-format",
            "json",
            *self.flags,
        ]
        with log.open("w") as stderr:
            command = [*self.program, *arguments]
            self.process = subprocess.Popen(command, cwd=self.folder, stderr=stderr)
        deadline = time.monotonic() + PATIENCE
        while not (found := re.search(r'"listening","address":"(.+?)"', log.read_text())):
            assert self.process.poll() is None, log.read_text()
            assert time.monotonic() < deadline, "the server did not start"
            time.sleep(0.005)
        self.endpoint = found[1]

    def halt(self, how=signal.SIGSTOP):
        """A thread may go on answering for a moment after the signal has been sent."""

        def has_halted():
            with contextlib.suppress(OSError):
                threads = Path(f"/proc/{self.process.pid}/task").glob("*/status")
                return all(re.search(r"State:\s[TZ]", it.read_text()) for it in threads)

        os.kill(self.process.pid, how)
        eventually(has_halted)

    def kill(self):
        self.process.kill()
        self.process.wait()


def eventually(condition, patience=PATIENCE):
    deadline = time.monotonic() + patience
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def assert_same_bits(ours, theirs):
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    assert ours.tobytes() == theirs.tobytes()


class in_child:
    """Forks, and runs `work` in the child."""

    def __init__(self, work):
        self.answer, answer = multiprocessing.Pipe(duplex=False)
        self.process = multiprocessing.get_context("fork").Process(
            target=lambda: answer.send(work())
        )
        self.process.start()
        answer.close()

    def result(self):
        try:
            assert self.answer.poll(PATIENCE), "the child hangs"
            outcome = self.answer.recv()
            self.process.join(PATIENCE)
            return outcome
        finally:
            self.process.kill()


def draws():
    """One from each library. NumPy and random are left with a cached normal, or use it up."""
    return torch.rand(1).item(), paddle.rand([1]).item(), np.random.normal(), random.gauss(0, 1)
