"""`seedbank check` and `seedbank replay`, on scripts that know nothing of them."""

import json
import os
import shlex
import sys
from pathlib import Path

import pytest
from harness import Cli
from ranks import agreed, free_port
from regression_job import train
from test_lightning import weights

HERE = Path(__file__).parent


@pytest.fixture
def shell(tmp_path):
    (tmp_path / "tmp").mkdir()
    return Cli(tmp_path, **os.environ | {"OMP_NUM_THREADS": "1", "TMPDIR": str(tmp_path / "tmp")})


def regression(folder, ranks=1, **options):
    torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    launcher = [*torchrun, f"--master-port={free_port()}"] if ranks > 1 else []
    job = [str(HERE / "regression_job.py"), str(folder), json.dumps(options)]
    return shlex.join([sys.executable, *launcher, *job])


def mixing(folder, devices):
    return f"{sys.executable} {HERE}/mixing_job.py {folder} {devices} finish ddp"


def outcome(shell, line, code):
    done = shell.run(f"--output json {line}")
    assert done.returncode == code, done.stdout + done.stderr
    return json.loads(done.stdout)


def files(folder):
    return {it: it.read_bytes() for it in folder.rglob("*") if it.is_file()}


def test_check_passes_a_stock_job_on_other_ranks_and_leaves_nothing(shell, tmp_path):
    then, job = shlex.quote(regression("out", 3, stock=True)), regression("out", stock=True)
    report = outcome(shell, f"check --global-batch-size 12 --then {then} -- {job}", 0)
    assert "weights in 3 steps" in report["summary"] and not report.get("unreached")
    assert not (tmp_path / "out").exists() and not list(tmp_path.glob("tmp/seedbank-*"))


def test_check_ends_the_script_and_gives_its_own_calls_a_scratch_server(
    shell, hosted, server, tmp_path
):
    (tmp_path / "job.py").write_text(f"""
import sys
sys.path.insert(0, {str(HERE)!r})
import regression_job, seedbank
for place in {{}}, {{"endpoint": {server.endpoint!r}}}, {{"data_dir": "own"}}:
    seedbank.join("job", 1, fresh=True, **place).close()
trainer = regression_job.make("out", eval_strategy="steps", eval_steps=9)
try:
    trainer.train()
finally:
    trainer.save_model("final")
""")
    hosted.json("generator create noise --seed 3 --run job")
    shell = shell.using(SEEDBANK_ENDPOINT=server.endpoint)
    report = outcome(shell, f"check --steps 3 -- {sys.executable} job.py", 0)
    assert "did not reach an evaluation or the end of an epoch" in report["unreached"]
    assert not any((tmp_path / it).exists() for it in ("final", "own", "out"))
    assert "noise" in hosted.run("generator list --run job").stdout


def test_check_finds_state_that_a_checkpoint_lacks(shell):
    report = outcome(shell, f"check -- {regression('out', forgetful=True)}", 1)
    assert (report["cause"], report["step"]) == ("forward", "3")


def test_check_passes_on_a_refusal(shell):
    job = regression("out", ours={}, accelerator_config={"split_batches": True})
    report = outcome(shell, f"check -- {job}", 1)
    assert report["result"] == "refused" and "split_batches" in report["advice"]


def test_check_runs_lightning(shell, tmp_path):
    outcome(shell, f"check --then '{mixing('out', 2)}' -- {mixing('out', 1)}", 0)
    assert not (tmp_path / "out").exists()


def test_a_command_without_a_trainer_is_told_so(shell):
    shell.assert_fails("check -- true", "never started a Hugging Face or Lightning trainer")
    shell.assert_fails("check -- no-such-program", "cannot run no-such-program")
    shell.assert_fails("replay nowhere --step 1 -- true", "there is no folder nowhere")


def test_replay_repeats_the_steps_since_the_nearest_checkpoint(shell, tmp_path):
    agreed(3, lambda: train(tmp_path / "out"))
    before = files(tmp_path / "out")
    stock = f"--global-batch-size 12 -- {regression('out', stock=True)}"
    report = outcome(shell, f"replay out --step 7 {stock}", 0)
    assert "weights in 2 steps" in report["summary"]
    report = outcome(shell, f"replay out --step 1 -- {regression('out', max_grad_norm=0.01)}", 1)
    assert (report["cause"], report["step"]) == ("weights", "0")
    shell.assert_fails(f"replay out --step 10 -- {regression('out')}", "step 10 has no record")
    assert files(tmp_path / "out") == before


def test_replay_finds_lightnings_checkpoints(shell, tmp_path):
    agreed(3, lambda: weights(tmp_path / "out", saves={"every_n_train_steps": 3}))
    before = files(tmp_path / "out")
    report = outcome(
        shell, f"replay out --step 8 --global-batch-size 12 -- {mixing('out', 1)} stock", 0
    )
    assert "weights in 3 steps" in report["summary"] and files(tmp_path / "out") == before
