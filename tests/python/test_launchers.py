"""One unbroken worker, beside two that are killed mid-epoch and resumed as three."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from harness import ROOT, eventually
from ranks import agreed, digest, free_port
from regression_job import train
from test_embedded import servers_in

HERE = Path(__file__).parent


def launch(*arguments, meanwhile=lambda job: None):
    """Returns the output if the job succeeded. Any warning of ours fails it."""
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, env=environment, start_new_session=True, **pipes) as job:
        try:
            meanwhile(job)
            output = job.communicate(timeout=300)[0]
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)
    print(output)
    assert "SeedbankWarning" not in output
    return job.returncode == 0 and f"output: {output}"


def torchrun(ranks, *arguments, **more):
    options = ["--nproc-per-node", ranks, "--master-port", free_port()]
    return launch("-m", "torch.distributed.run", *options, *arguments, **more)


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


def test_trls_dpo_is_exact_after_a_sigterm_and_a_resize(tmp_path):
    def terminate(launcher):
        eventually((folder / "waiting").exists)
        launcher.terminate()

    job, folder = HERE / "preference_job.py", tmp_path / "stopped"
    [weights] = re.findall(r"weights \w{16} of step \d+", launch(job, tmp_path / "one"))
    folder.mkdir()
    (folder / "wait").touch()
    assert not torchrun(2, job, folder, meanwhile=terminate)
    assert sorted(it.name[-1] for it in folder.glob("checkpoint-*")) == ["2", "4", "5"]
    resumed = torchrun(3, job, folder)
    assert "resume at step 5 is verified" in resumed and "step 5 as recorded before" in resumed
    assert "trainer.ref_model put back" in resumed and weights in resumed


def test_lightning_under_its_own_launchers(tmp_path):
    job = HERE / "mixing_job.py"
    assert launch(job, tmp_path / "one", 1, "finish", "auto")
    under_exec = (
        "-m",
        "seedbank",
        "exec",
        "--global-batch-size=12",
        "--resume",
        "--",
        sys.executable,
    )
    assert not launch(*under_exec, job, tmp_path / "broken", 2, "crash", "ddp_spawn", "stock")
    assert sorted(it.stem for it in tmp_path.glob("broken/*.ckpt")) == ["step=3", "step=6"]
    resumed = launch(*under_exec, job, tmp_path / "broken", 3, "finish", "ddp", "stock")
    assert "resume at step 6 is verified" in resumed and "never started" not in resumed
    assert_same_weights(tmp_path / "one", tmp_path / "broken")


@pytest.mark.parametrize("recipe", ["trl-sft", "sentence-transformers"])
def test_a_real_tool_is_exact_under_exec(recipe):
    assert f"{recipe} is exact" in launch(ROOT / "tests/recipes/run", recipe)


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


def test_an_elastic_job_whose_nodes_come_and_go_ends_as_one_unbroken_worker(tmp_path):
    """It has no global batch. Node 0 holds the rendezvous, so that one stays."""
    options = {"ours": {}, "gradient_accumulation_steps": 3, "max_steps": 40, "save_steps": 5}
    folder, log, port = tmp_path / "elastic", tmp_path / "log", free_port()

    def node(is_host=False):
        timing = "last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=3"
        flags = ["--nnodes=1:3", "--max-restarts=20", "--rdzv-backend=c10d", "--rdzv-id=test"]
        flags += [f"--rdzv-endpoint=127.0.0.1:{port}", f"--rdzv-conf=is_host={is_host},{timing}"]
        job = [HERE / "regression_job.py", folder, json.dumps(options | {"pause": 0.5})]
        command = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
        with log.open("a") as output:
            streams = {"stdout": output, "stderr": output}
            nodes.append(subprocess.Popen([*command, *flags, *job], env=environment, **streams))

    def kill(agent):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            workers = Path(f"/proc/{agent.pid}/task/{agent.pid}/children").read_text().split()
            for pid in [agent.pid, *map(int, workers)]:
                os.kill(pid, signal.SIGKILL)
        agent.wait()

    def has_saved_on(ranks):
        return any(len([*it.glob("rng_state*")]) == ranks for it in whole())

    def whole():
        return [it.parent for it in folder.glob("checkpoint-*/trainer_state.json")]

    nodes, environment = [], os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    # Otherwise torchrun 2.16 never gives a node that joins late the address of rank 0.
    environment["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    try:
        node(is_host=True)
        eventually(lambda: has_saved_on(1))
        node(), node()
        eventually(lambda: has_saved_on(3))
        kill(nodes[2])
        assert nodes[0].wait(400) == 0, log.read_text()
    finally:
        for agent in nodes:
            kill(agent)
    said = log.read_text()
    assert has_saved_on(2) and "SeedbankWarning" not in said, said
    verdicts = re.findall("the resume at step .*", said)
    assert len(verdicts) >= 2 and all("the optimizer as saved" in it for it in verdicts), said
    assert f"weights {agreed(1, lambda: train(tmp_path / 'one', **options))}" in said


def test_the_streaming_example_under_torchrun(tmp_path):
    job = ROOT / "examples/pretrain.py"
    [weights] = re.findall(r"weights \w{16}", launch(job, tmp_path / "one"))
    assert not torchrun(2, job, tmp_path / "broken", "--crash-after", 14)
    resumed = torchrun(3, job, tmp_path / "broken")
    assert "resume at step 10 is verified" in resumed and weights in resumed
