"""The Go worker of examples/go, built from the protos alone with Debian's Go packages."""

import os
import subprocess

import pytest
from harness import ROOT, need


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    need("go", "protoc", "protoc-gen-go", "protoc-gen-go-grpc")
    folder = tmp_path_factory.mktemp("go")
    (sources := folder / "src").mkdir()
    protos = (ROOT / "proto/seedbank/v1").glob("*.proto")
    generate = ["protoc", f"-I{ROOT}/proto", f"--go_out={sources}", f"--go-grpc_out={sources}"]
    subprocess.run([*generate, *protos], check=True)
    settings = {"GO111MODULE": "off", "GOPATH": f"{folder}:/usr/share/gocode", "CGO_ENABLED": "0"}
    build = ["go", "build", "-o", folder / "worker", ROOT / "examples/go/worker.go"]
    subprocess.run(build, env=os.environ | settings, check=True)
    return folder / "worker"


def test_it_takes_each_range_once_through_kills(worker, server, hosted):
    hosted.json("generator create dropout --seed 7 --run exp42")
    command = [worker, server.endpoint, "1500"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for number, line in enumerate(process.stdout):
            assert line == f"7 {1024 * number}\n"
            if number in (50, 300, 600):
                assert process.poll() is None
                server.kill()
                server.start()
    assert (process.returncode, number) == (0, 1499)
    assert hosted.json("generator show dropout --run exp42")["offset"] == str(1500 * 1024)


def test_it_reads_the_reason_of_a_refusal(worker, server):
    done = subprocess.run(
        [worker, server.endpoint, "1"], capture_output=True, text=True, check=False
    )
    assert done.returncode == 1 and done.stderr.startswith("NOT_FOUND: ")
