"""One unbroken worker, beside two that are killed mid-epoch and resumed as three."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import torch
from harness import ROOT, eventually
from ranks import digest, free_port
from test_embedded import servers_in

HERE = Path(__file__).parent


def launch(*arguments):
    """Returns the output if the job succeeded. Any warning of ours fails it."""
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, env=environment, start_new_session=True, **pipes) as job:
        try:
            output = job.communicate(timeout=300)[0]
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)
    print(output)
    assert "SeedbankWarning" not in output
    return job.returncode == 0 and f"output: {output}"


def torchrun(ranks, *arguments):
    options = ["--nproc-per-node", ranks, "--master-port", free_port()]
    return launch("-m", "torch.distributed.run", *options, *arguments)


def assert_same_weights(one, resumed):
    assert digest(torch.load(one / "weights.pt")) == digest(torch.load(resumed / "weights.pt"))
    assert (resumed / "_seedbank/state.redb").exists()
    eventually(lambda: not servers_in(one) + servers_in(resumed))


def test_hugging_face_under_torchrun(tmp_path):
    job = HERE / "masking_job.py"
    assert launch(job, tmp_path / "one", 6, "finish")
    assert not torchrun(2, job, tmp_path / "broken", 3, "crash")
    assert sorted(it.name for it in tmp_path.glob("broken/c*")) == ["checkpoint-3", "checkpoint-6"]
    assert torchrun(3, job, tmp_path / "broken", 2, "resume")
    assert_same_weights(tmp_path / "one", tmp_path / "broken")


def test_lightning_under_its_own_launchers(tmp_path):
    job = HERE / "mixing_job.py"
    assert launch(job, tmp_path / "one", 1, "finish", "auto")
    assert not launch(job, tmp_path / "broken", 2, "crash", "ddp_spawn")
    assert sorted(it.stem for it in tmp_path.glob("broken/*.ckpt")) == ["step=3", "step=6"]
    assert launch(job, tmp_path / "broken", 3, "resume", "ddp")
    assert_same_weights(tmp_path / "one", tmp_path / "broken")


def test_a_resnet_under_lightnings_command_line(tmp_path):
    def job(name, devices, *more):
        saver = {"dirpath": str(tmp_path / name), "filename": "{step}", "every_n_train_steps": 3}
        saver = {"class_path": "ModelCheckpoint", "init_args": saver}
        options = {"devices": devices, "global_batch_size": 12, "callbacks": json.dumps([saver])}
        options |= {"default_root_dir": tmp_path / name}
        flags = [f"--trainer.{name}={it}" for name, it in options.items()]
        return launch(HERE / "resnet_job.py", "fit", "--seed_everything=7", *flags, *more)

    assert job("one", 1)
    assert not job("broken", 2, "--model.dies_at=7")
    assert job("broken", 3, f"--ckpt_path={tmp_path}/broken/step=6.ckpt")
    assert_same_weights(tmp_path / "one", tmp_path / "broken")
    assert all(it.isfinite().all() for it in torch.load(tmp_path / "one/weights.pt"))


def test_the_sharded_example_under_torchrun(tmp_path):
    job = ROOT / "examples/train_sharded.py"
    [weights] = re.findall(r"weights \w{16}", torchrun(1, job, tmp_path / "one"))
    assert not torchrun(2, job, tmp_path / "broken", "--crash-after", 17)
    resumed = torchrun(3, job, tmp_path / "broken")
    assert "resumed at step 15" in resumed and weights in resumed
