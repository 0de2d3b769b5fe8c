"""The C library as docs/c.md installs it, under AddressSanitizer and UBSan."""

import os
import re
import subprocess
import time

import numpy as np
import pytest
from conftest import CUDA, NATIVE
from harness import PATIENCE, ROOT, Server, need

import seedbank

SANITIZED = "-g -Wall -Wextra -Werror -fsanitize=address,undefined -fno-sanitize-recover=all"
SHARED = "$(pkg-config --cflags --libs seedbank)"
EXAMPLE = ROOT / "examples/cpp"
LEASE_TERM = 3


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    need("pkg-config")
    prefix = tmp_path_factory.mktemp("prefix")
    subprocess.run([ROOT / "c/install", prefix, "dev"], check=True)
    return {"PKG_CONFIG_PATH": f"{prefix}/lib/pkgconfig", "LD_LIBRARY_PATH": f"{prefix}/lib"}


@pytest.fixture
def shell(installed, server, tmp_path):
    def shell(line):
        settings = os.environ | installed | {"SEEDBANK_ENDPOINT": server.endpoint}
        return subprocess.check_output(
            line, shell=True, cwd=tmp_path, env=settings, text=True, timeout=PATIENCE
        )

    return shell


def test_every_function_from_c_with_the_static_library(shell, hosted):
    static = "$(pkg-config --cflags --libs --static seedbank | sed s/-lseedbank/-l:libseedbank.a/)"
    shell(f"gcc -std=gnu99 -pedantic {SANITIZED} {NATIVE}/interface.c {static} -o interface")
    shell("LD_LIBRARY_PATH= ./interface")
    assert hosted.json("generator show g --run job")["offset"] == "300003"
    gpu = seedbank.join("job", endpoint=hosted.environment["SEEDBANK_ENDPOINT"], node="node3")
    gpu = gpu.default_generator("cuda:1")
    # Paddle's first draw for seed 42, from the engine that C has copied.
    assert (gpu.info().offset, gpu.random()) == (77, 15673539002298030186)


def test_the_example_drops_what_curand_draws_for_its_offsets(shell, hosted, oracle):
    includes = f"-isystem {CUDA}/include -isystem {CUDA}/include/cccl"
    shell(f"g++ -std=c++17 {SANITIZED} {includes} -x c++ {EXAMPLE}/dropout.cu {SHARED} -o dropout")
    lines = [it.split() for it in (shell("./dropout 2") + shell("./dropout 1")).splitlines()]
    state = hosted.json("generator show --device cuda:0")
    assert [it[:2] for it in lines] == [[state["seed"], it] for it in ("0", "8", "16")]
    assert state["offset"] == "24"
    for seed, offset, mask in lines:
        draws = [np.frombuffer(oracle("uniform", seed, it, offset, 8), "f4") for it in range(8)]
        ours = [
            seedbank.Reservation(int(seed), int(offset), 8).fill("uniform", 8, subsequence=it)
            for it in range(8)
        ]
        assert np.array_equal(draws, ours)
        in_order = np.reshape(draws, (8, 2, 4)).transpose(1, 0, 2).flatten()
        assert mask == "".join("." if it < 0.25 else "#" for it in in_order)


def test_the_example_compiles_for_a_gpu(shell):
    flags = "$(pkg-config --cflags seedbank) -std=c++17 -arch=sm_80"
    shell(f"{CUDA}/bin/nvcc {flags} --ptx {EXAMPLE}/dropout.cu -o dropout.ptx")
    assert re.search(r"\.entry \w*Dropout", shell("cat dropout.ptx"))
    shell(f"{CUDA}/bin/nvcc {flags} -c {EXAMPLE}/dropout.cu")


def test_the_manuals_program_runs(shell, tmp_path):
    blocks = dict(
        re.findall(
            r"^```(c|console)\n(.*?)^```",
            (ROOT / "docs/c.md").read_text(),
            re.MULTILINE | re.DOTALL,
        )
    )
    (tmp_path / "worker.c").write_text(blocks["c"])
    for command, expected in re.findall(r"\$ (.*)\n((?:[^$].*\n)*)", blocks["console"]):
        assert shell(command) == expected


def test_holders_in_two_languages_go_on_from_a_snapshot_on_another_server(
    shell, installed, server, hosted, tmp_path, request
):
    def spare(name):
        (tmp_path / name).mkdir()
        request.addfinalizer((started := Server(tmp_path / name)).kill)
        return started

    counts = [1 + step * step % 5000 for step in range(600)]
    with seedbank.join("job", 1234, endpoint=spare("unbroken").endpoint) as run:
        gpus = [run.default_generator(f"cuda:{it}") for it in range(2)]
        unbroken = [[((r := gpu.reserve(it)).seed, r.offset) for gpu in gpus] for it in counts]

    shell(f"g++ -std=c++17 {SANITIZED} -I{EXAMPLE} {NATIVE}/holder.cpp {SHARED} -o holder")
    other = spare("other")
    endpoints = f"{server.endpoint},{other.endpoint}"
    settings = installed | {"SEEDBANK_ENDPOINT": endpoints, "SEEDBANK_RUN": "job"}
    pipes = {
        "stdin": subprocess.PIPE,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.STDOUT,
        "text": True,
    }
    holder = subprocess.Popen([tmp_path / "holder"], env=settings, **pipes)
    request.addfinalizer(holder.kill)

    def lease():
        return seedbank.join("job", 1234, endpoint=endpoints).default_generator("cuda:1").lease()

    def steps(lease, start, end):
        for count, expected in zip(counts[start:end], unbroken[start:end]):
            ours = lease.reserve(count)
            print(count, file=holder.stdin, flush=True)
            assert [
                tuple(map(int, holder.stdout.readline().split())),
                (ours.seed, ours.offset),
            ] == expected

    with lease() as held:
        steps(held, 0, 200)
        hosted.json("snapshot save cut.json --run job")
        steps(held, 200, 300)
        server.kill()
        hosted.using(SEEDBANK_ENDPOINT=other.endpoint).json("snapshot restore cut.json --run job")
        # The other server's run has another incarnation, and a holder stops once it has heard that.
        time.sleep(LEASE_TERM)
        with pytest.raises(seedbank.StaleWorkerError):
            held.reserve(1)
    with lease() as held:
        steps(held, 200, 600)
    assert (holder.communicate(timeout=PATIENCE)[0], holder.returncode) == ("", 0)
    there = hosted.using(SEEDBANK_ENDPOINT=other.endpoint)
    assert there.json("generator show --device cuda:0 --run job")["offset"] == str(sum(counts))
