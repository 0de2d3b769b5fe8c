"""A server on a small file system of its own. Mounting one takes root."""

import contextlib
import os
import subprocess

import pytest
from harness import Server, eventually, need

MIB = 1 << 20


@pytest.fixture
def disk(tmp_path):
    need("mount", root=True)
    data = tmp_path / "data"
    data.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=100m", "tmpfs", data], check=True)
    yield data
    subprocess.run(["umount", data], check=True)


@pytest.fixture
def server(disk, tmp_path):
    server = Server(tmp_path)
    yield server
    server.kill()


def free_bytes(disk):
    usage = os.statvfs(disk)
    return usage.f_bavail * usage.f_frsize


def fill(disk):
    with contextlib.suppress(OSError), open(disk / "someone else's", "ab", buffering=0) as file:
        while True:
            file.write(bytes(MIB))
    assert free_bytes(disk) == 0


def add_keys(hosted, run):
    keys = "--keyed --reservations 40000 --clients 4 --depth 64 --seconds 600"
    hosted.json(f"bench --generator g {keys} --run {run}")


@pytest.mark.parametrize("stop", [None, "kill", "terminate"])
def test_on_a_disk_that_others_filled_it_starts_reads_reserves_and_deletes(
    disk, server, hosted, stop
):
    hosted.json("generator create g --seed 7 --run small")
    add_keys(hosted, "large")
    for label in "abc":
        hosted.json(f"snapshot create {label} --run large")
    if stop:
        getattr(server.process, stop)()
        server.process.wait()
    fill(disk)
    if stop:
        server.start()
    eventually(lambda: "the disk is full" in (server.folder / "server.log").read_text())

    # The client retries until its timeout, within which a busy server must refuse it once.
    hosted.assert_fails("snapshot create d --run large --timeout 10", "disk is too full")
    hosted.assert_fails("reserve g --count 1 --key new --run small --timeout 3", "disk is too full")
    assert hosted.json("reserve g --count 4 --run small")["offset"] == "0"
    hosted.json("snapshot save saved.json --run large")
    hosted.assert_fails("run delete large", "run delete --purge")
    hosted.json("run delete large --purge")
    assert hosted.json("reserve g --count 1 --key new --run small")["offset"] == "4"
    assert free_bytes(disk) > 10 * MIB


def test_a_run_that_fills_the_disk_is_refused_and_the_server_lives(server, hosted):
    add_keys(hosted, "large")
    attempts = (hosted.run(f"snapshot create {it} --run large --timeout 10") for it in range(100))
    assert "disk is too full" in next(it for it in attempts if it.returncode).stderr
    hosted.json("snapshot delete 0 --run large")
    hosted.json("health")
