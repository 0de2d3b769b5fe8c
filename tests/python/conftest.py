import gc
import os
import subprocess
import warnings
from pathlib import Path

import nvidia
import pytest
from harness import ROOT, Cli, Server

import seedbank
from seedbank._local import paddle_streams

# Otherwise importing it asks the network for its newest version.
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
# Otherwise TRL reports each trainer to its hub.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

CUDA = Path(next(iter(nvidia.__path__))) / "cu13"
NATIVE = Path(__file__).parent / "native"


def pytest_collection_finish():
    # A forked rank would spend most of its time collecting garbage among the libraries' objects.
    gc.freeze()
    # Gloo's thread spins while a rank holds its lock, so on waking it must not displace that rank.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def pytest_sessionfinish():
    gc.unfreeze()


def compile_native(name, output, *options):
    includes = [f"-I{it}" for it in (CUDA / "include", CUDA / "include/cccl", ROOT / "src/gpu")]
    command = [
        "g++",
        "-O2",
        "-std=c++17",
        "-ffp-contract=off",
        "-fno-strict-aliasing",
        *includes,
        *options,
        NATIVE / name,
        "-o",
        output,
    ]
    subprocess.run(command, check=True)
    return output


@pytest.fixture(autouse=True)
def _without_earlier_named_generators():
    """Paddle keeps them as long as the process, so they would get into later tests' checkpoints."""
    paddle_streams._generators.clear()


@pytest.fixture
def cli(tmp_path):
    return Cli(tmp_path)


@pytest.fixture
def server(tmp_path):
    server = Server(tmp_path)
    yield server
    server.kill()


@pytest.fixture
def hosted(cli, server):
    return cli.using(SEEDBANK_ENDPOINT=server.endpoint)


@pytest.fixture
def run(server, monkeypatch):
    monkeypatch.setenv("SEEDBANK_ENDPOINT", server.endpoint)
    run = seedbank.join("job", 1234)
    yield run
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        run.close()


@pytest.fixture(scope="session")
def oracle(tmp_path_factory):
    program = compile_native("oracle.cpp", tmp_path_factory.mktemp("oracle") / "oracle")
    return lambda *arguments: subprocess.check_output([program, *map(str, arguments)])


@pytest.fixture(scope="session")
def emulated_driver(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    # It answers to every name that is tried, so that a real driver cannot come first.
    compile_native("emulated_driver.cpp", folder / "libcuda.so.1", "-shared", "-fPIC")
    (folder / "libcuda.so").symlink_to("libcuda.so.1")
    return folder


@pytest.fixture(scope="session")
def driver(tmp_path_factory):
    """For a process that is running. Once loaded, it answers to the first name that is tried."""
    library, name = tmp_path_factory.mktemp("loaded") / "driver.so", "-Wl,-soname,libcuda.so"
    return compile_native("emulated_driver.cpp", library, "-shared", "-fPIC", name)


@pytest.fixture
def emulated(cli, emulated_driver):
    return cli.using(LD_LIBRARY_PATH=f"{emulated_driver}:{CUDA / 'lib'}")
