"""The server that member 0 hosts, fresh starts, and a server that is away."""

import os
import signal
import socket
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
from harness import PATIENCE, draws, eventually, need
from ranks import agreed, assert_one, on_ranks

import seedbank


def servers_in(folder):
    """The ids of the processes that serve a job's folder."""

    def is_server(process):
        try:
            return f"--data-dir={folder}/_seedbank\0".encode() in (process / "cmdline").read_bytes()
        except OSError:
            return False

    return [int(it.name) for it in Path("/proc").glob("[0-9]*") if is_server(it)]


def test_the_ranks_share_a_server_that_keeps_its_state_and_ends_with_them(
    tmp_path, cli, monkeypatch
):
    # These are meant for a shared server.
    monkeypatch.setenv("SEEDBANK_CA_CERT", "absent.pem")
    monkeypatch.setenv("SEEDBANK_ETCD", "http://127.0.0.1:1")

    def work():
        # As under mp.spawn, only the process group says who this is.
        del os.environ["RANK"], os.environ["WORLD_SIZE"]
        run = seedbank.join("job", 1, data_dir=tmp_path)
        offset = run.set_random_seed_generator("noise", 7, exist_ok=True).reserve(1).offset
        return run.member, run.members, run.endpoint.partition(":")[0], offset

    for first in (0, 3):
        outcomes, warned = on_ranks(3, work)
        assert [it[:3] for it in outcomes] == [(rank, 3, "127.0.0.1") for rank in range(3)]
        assert (sorted(it[3] for it in outcomes), warned) == ([first, first + 1, first + 2], [])
        eventually(lambda: not servers_in(tmp_path))
    assert cli.run("verify _seedbank").returncode == 0


def start(program, folder, *prefix, **environment):
    command = [*prefix, sys.executable, "-W", "error::UserWarning", "-c", program]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(command, cwd=folder, env=os.environ | environment, text=True, **pipes)


def test_the_server_comes_back_when_it_is_killed_and_dies_when_the_job_is(tmp_path):
    program = """if True:
        import os, seedbank
        noise = seedbank.join("job", 1, data_dir=".").set_random_seed_generator("noise", 7)
        print(noise.reserve(5).offset, flush=True)
        input()
        offset = noise.reserve(5).offset
        # A child that lives on, as a loader's worker does for a while.
        if os.fork():
            print(offset, flush=True)
        input()
    """
    with start(program, tmp_path) as job:
        assert job.stdout.readline() == "0\n"
        with pytest.raises(seedbank.UnavailableError, match="in use by another job"):
            seedbank.join("second", data_dir=tmp_path)
        (server,) = servers_in(tmp_path)
        os.kill(server, signal.SIGKILL)
        print(file=job.stdin, flush=True)
        assert job.stdout.readline() == "5\n"
        job.kill()
        eventually(lambda: not servers_in(tmp_path))
        print(file=job.stdin, flush=True)


@pytest.fixture
def two_hosts():
    """Two network namespaces on one link."""
    need("ip", root=True)
    names = [f"seedbank-{uuid.uuid4().hex[:8]}" for _ in range(2)]

    def ip(line):
        subprocess.run(["ip", *line.split()], check=True)

    for name in names:
        ip(f"netns add {name}")
    try:
        ip(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        for number, name in enumerate(names, start=1):
            ip(f"-n {name} address add 192.0.2.{number}/24 dev wire")
            ip(f"-n {name} link set wire up")
            ip(f"-n {name} link set lo up")
        yield [("ip", "netns", "exec", name) for name in names]
    finally:
        for name in names:
            ip(f"netns delete {name}")


def test_across_hosts_the_server_takes_tls_and_a_token_and_waits_for_the_last_member(
    tmp_path, two_hosts
):
    program = """if True:
        import os, time, seedbank, torch.distributed as dist
        from dataclasses import replace
        dist.init_process_group("gloo", os.environ["MEET"], rank=int(os.environ["ME"]), world_size=3)
        run = seedbank.join("job", 1, data_dir="out")
        run.restore(run.checkpoint("c") or "c")
        refusal = ""
        # With no TLS, then trusting another job's certificate, and then with no token.
        own = run._connection._credentials
        other = seedbank._client.job_keys.JobKeys().credentials.pinned
        for change in [{"pinned": None, "token": None}, {"pinned": other}, {"token": None}]:
            try:
                server = seedbank._native.Run(run.endpoint, "job", 60, replace(own, **change), 0)
                server.connect(), server.join(1)
            except seedbank.SeedbankError as error:
                refusal += error.reason + " "
        dist.destroy_process_group()
        time.sleep(run.member)
        print(run.endpoint.partition(":")[0], refusal.strip(), run.list_snapshots())
    """
    environment = {"MEET": f"file://{tmp_path}/meet", "GLOO_SOCKET_IFNAME": "wire"}
    folders = [tmp_path / "first", tmp_path / "second"]
    for folder in folders:
        folder.mkdir()
    ranks = [
        start(program, folders[host], *two_hosts[host], ME=str(rank), **environment)
        for rank, host in enumerate([0, 1, 1])
    ]
    said = [rank.communicate(timeout=PATIENCE)[0] for rank in ranks]
    hosts = ["127.0.0.1", "192.0.2.1", "192.0.2.1"]
    refusals = "UNAVAILABLE UNAVAILABLE UNAUTHENTICATED"
    assert said == [f"{it} {refusals} ['c', 'before-restore-1']\n" for it in hosts]
    assert not servers_in(folders[0] / "out") and not list(folders[1].iterdir())


def test_what_keeps_a_job_from_a_server_is_named(tmp_path, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(seedbank.UnavailableError, match="data_dir=.*`seedbank serve`"):
            seedbank.join(endpoint=f"127.0.0.1:{closed.getsockname()[1]}")
    (tmp_path / "file").touch()
    refusals, _ = on_ranks(3, lambda: seedbank.join(data_dir=tmp_path / "file"))
    assert all("member 0 cannot host a server" in str(it) for it in refusals)
    with pytest.raises(seedbank.InvalidArgumentError, match="init_process_group"):
        seedbank.join(data_dir=tmp_path, member=1, members=2)


def test_a_folder_that_cannot_be_locked_is_refused_unless_that_is_allowed(tmp_path, monkeypatch):
    (tmp_path / "_seedbank/lock").mkdir(parents=True)
    with pytest.raises(seedbank.UnavailableError, match="SEEDBANK_ALLOW_UNLOCKED=1"):
        seedbank.join(data_dir=tmp_path)
    monkeypatch.setenv("SEEDBANK_ALLOW_UNLOCKED", "1")
    assert agreed(3, lambda: seedbank.join(seed=5, data_dir=tmp_path).root_seed) == 5


def test_a_named_server_is_used_in_place_of_a_hosted_one(run, tmp_path):
    assert seedbank.join("job", data_dir=tmp_path / "out").endpoint == run.endpoint
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("seed", [1234, 5])
def test_a_fresh_start_sets_the_old_history_aside(run, hosted, seed):
    run.set_random_seed_generator("noise", 7).reserve(10)
    run.create_snapshot("x" * 256)
    run.checkpoint("step-1")
    with run.scope("only in the old history"):
        draws()
    run.flush()

    def afresh():
        new = seedbank.join("job", seed, fresh=True)
        generators = new.list_generators()
        new.checkpoint("step-1", keep=1)
        return new.root_seed, new.incarnation, generators

    root_seed, _, generators = agreed(3, afresh)
    assert (root_seed, generators) == (seed, [])
    with pytest.raises(seedbank.StaleWorkerError):
        run.checkpoint("step-2")
    with seedbank.join("job") as new, seedbank.join("clean", seed, fresh=True) as clean:
        new.record("loss", 0, value=1), clean.record("loss", 0, value=1)
    assert hosted.json("diff job clean")["result"] == "equal"
    aside = ["before-restore-1#1", "before-restore-1/step-1", "before-restore-1"]
    assert sorted(new.list_snapshots()) == sorted([*aside, "step-1"])
    new.restore("before-restore-1/step-1")
    assert (new.root_seed, new.get_random_seed_generator("noise").info().offset) == (1234, 10)


def test_members_that_start_afresh_must_agree_on_the_seed(run):
    refusals, _ = on_ranks(
        3, lambda: seedbank.join("job", int(os.environ["RANK"]) // 2, fresh=True)
    )
    assert all("member 2 started afresh with the seed 1" in str(it) for it in refusals)
    assert run.list_snapshots() == []


def test_a_crash_between_our_checkpoint_and_the_models_does_not_block_the_restart(tmp_path):
    def life():
        run = seedbank.join("job", 1, data_dir=tmp_path)
        return [bool(run.checkpoint(label)) == (run.member == 0) for label in ("step-1", "step-2")]

    assert agreed(3, life) == [True, True]
    outcomes, warned = on_ranks(3, life)
    assert outcomes == [[True, True]] * 3
    assert_one(warned, "replaced one from an earlier start", "fresh=True")


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_checkpoint_says_that_it_waits_and_keeps_to_its_own_timeout(server, fault):
    # With this timeout for calls, any other way to wait would outlast the test's patience.
    def work():
        run = seedbank.join("job", 1, endpoint=server.endpoint, timeout=3600)
        server.halt(fault)
        run.record("loss", 0, value=1)
        run.checkpoint("c", timeout=6)

    (refusal,), warned = on_ranks(1, work)
    assert isinstance(refusal, seedbank.UnavailableError) and "gave up after 6s" in str(refusal)
    assert_one(warned, "checkpoint 'c' is waiting up to 6 s for the server")


def test_a_checkpoint_outlasts_an_outage(run, server, monkeypatch):
    server.kill()
    monkeypatch.setattr(seedbank._client.checkpoint, "warn", lambda message: server.start())
    assert run.checkpoint("c")["label"] == "c"
