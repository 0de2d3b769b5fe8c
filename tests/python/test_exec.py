"""`seedbank exec`. `test_launchers.py` has it under real launchers and tools."""

import inspect
import json
import os
import runpy
import signal
import subprocess
import sys
import venv
from pathlib import Path

import lightning
import mixing_job
import pytest
import pytorch_lightning
import transformers
from harness import BINARY, PATIENCE, eventually
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from mixing_job import Model, loader
from ranks import agreed, assert_one, digest, killed, on_ranks, refusal, with_log
from regression_job import make, rows, train
from test_resume_lightning import DieAt

import seedbank

SITE = Path(seedbank.__file__).with_name("_site")
STOCK = {"kind": transformers.Trainer, "ours": {}}
NEVER = "never started a Hugging Face or Lightning trainer"
NAMED = "import sys; print('seedbank_imports' in sys.modules)"


def run(*command, flags=(), **variables):
    return subprocess.run(
        [BINARY, "exec", *flags, "--", *command],
        env=os.environ | {name: str(it) for name, it in variables.items()},
        input="typed",
        capture_output=True,
        text=True,
        timeout=PATIENCE,
        check=False,
    )


def under_exec(work, **flags):
    """Does in a forked rank what the start of a Python would have done."""

    def adopted():
        os.environ.update(SEEDBANK_EXEC=json.dumps(flags), SEEDBANK_EXEC_SITE=str(SITE))
        sys.path.insert(0, str(SITE))
        runpy.run_path(str(SITE / "sitecustomize.py"))["_install"]()
        return work()

    return adopted


def test_the_input_the_output_and_the_exit_code_pass_through(tmp_path):
    done = run("sh", "-c", "cat; exit 7", TMPDIR=tmp_path)
    assert (done.returncode, done.stdout) == (7, "typed") and NEVER in done.stderr
    assert run("sh", "-c", "kill -TERM $$", TMPDIR=tmp_path).returncode == -signal.SIGTERM
    missing = run("no-such-program", TMPDIR=tmp_path)
    assert missing.returncode == 127 and missing.stderr.count("\n") == 1
    assert not [*tmp_path.iterdir()]


def test_a_signal_to_the_whole_job_arrives_once_and_a_kill_leaves_nothing(tmp_path):
    script = "trap 'echo signal' USR1; echo ready; while :; do read -r _ && echo alive; done"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    command = [BINARY, "exec", "--scratch", tmp_path, "--", "sh", "-c", script]
    with subprocess.Popen(command, start_new_session=True, **pipes) as job:
        try:
            assert job.stdout.readline() == "ready\n"
            os.killpg(job.pid, signal.SIGUSR1)
            assert job.stdout.readline() == "signal\n"
            print(file=job.stdin)
            assert job.stdout.readline() == "alive\n"
        finally:
            os.killpg(job.pid, signal.SIGKILL)
    eventually(lambda: not [*tmp_path.iterdir()])


def test_a_python_that_never_trains_imports_nothing_heavy_and_runs_its_own_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("OWNER = 'user'")
    script = "import sitecustomize, sys; print(sitecustomize.OWNER, *sys.modules, *sys.path)"
    owner, *found = run(sys.executable, "-c", script, PYTHONPATH=tmp_path).stdout.split()
    assert owner == "user" and "seedbank_imports" in found
    assert not {"seedbank", "numpy", "torch", "typing", str(SITE)} & set(found)
    (tmp_path / "sitecustomize.py").write_text("import absent_module")
    failed = run(sys.executable, "-c", NAMED, PYTHONPATH=tmp_path)
    assert "absent_module" in failed.stderr and failed.stdout == "True\n"


def test_a_command_that_replaces_pythonpath_is_still_reached():
    assert run("env", "PYTHONPATH=src", sys.executable, "-c", NAMED).stdout == "True\n"
    assert run(sys.executable, "-I", "-c", NAMED).stdout == "True\n"
    assert subprocess.check_output([sys.executable, "-c", NAMED], text=True) == "False\n"


def test_a_python_without_the_package_is_named_and_does_not_train(tmp_path):
    venv.create(tmp_path / "bare")
    python, said = tmp_path / "bare/bin/python", "bare/bin/python lacks the package seedbank"
    idle = run(python, "-c", "pass")
    assert idle.returncode == 0 and NEVER in idle.stderr and said in idle.stderr
    (tmp_path / "transformers").mkdir()
    (tmp_path / "transformers/trainer.py").write_text("class Trainer:\n def train(self): print(1)")
    script = "from transformers.trainer import Trainer; Trainer().train()"
    stopped = run(python, "-c", script, PYTHONPATH=tmp_path)
    assert (stopped.returncode, stopped.stdout) == (1, "")
    assert "ImportError: seedbank exec cannot make this job exact" in stopped.stderr


def test_the_flags_reach_the_job():
    flags = "--global-batch-size 12 --exact no --watch-every 0 --reseed a:b --endpoint host:1"
    shown = run("sh", "-c", 'echo "$SEEDBANK_ENDPOINT $SEEDBANK_EXEC"', flags=flags.split()).stdout
    endpoint, given = shown.split(" ", 1)
    expected = {"global_batch_size": 12, "exact": False, "watch_every": 0, "reseed": ["a:b"]}
    assert endpoint == "host:1" and json.loads(given).items() >= expected.items()
    assert run("true", flags=["--global-batch-size", "0"]).returncode == 2


class OwnSignature(transformers.Trainer):
    def train(self, _):
        return super().train()


@pytest.mark.parametrize(
    "options",
    [STOCK, STOCK | {"kind": OwnSignature}, {"ours": {}}, {}],
    ids=["stock", "subclass", "ours", "ours with the same option"],
)
def test_one_command_starts_and_resumes_with_the_weights_of_our_class(tmp_path, options):
    def job(**more):
        work = lambda: train(tmp_path / "b", **options, **more)
        return under_exec(work, global_batch_size=12, resume=True)

    killed(2, job(dies_at=5))
    weights, logged = agreed(3, with_log(job()))
    assert "resume at step 3 is verified" in logged[0]
    assert weights == agreed(1, lambda: train(tmp_path / "a"))


def test_a_checkpoint_that_the_script_names_comes_first(tmp_path):
    agreed(1, lambda: train(tmp_path))
    job = under_exec(lambda: train(tmp_path, tmp_path / "checkpoint-6", **STOCK), resume=True)
    assert "resume at step 6" in agreed(1, with_log(job))[1][0]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"global_batch_size": 24}, "global_batch_size=12, and the command has"),
        ({"split": "os:absent"}, "--split os:absent names nothing"),
        ({"resume": True}, "cannot tell the checkpoints of two trainings apart"),
    ],
)
def test_what_is_ambiguous_is_refused(tmp_path, flags, cause):
    job = under_exec(lambda: [train(tmp_path, max_steps=1) for _ in range(2)], **flags)
    [error], _ = on_ranks(1, job)
    assert isinstance(error, seedbank.InvalidArgumentError) and cause in str(error)


def test_a_refusal_names_the_flag_and_the_flag_works(tmp_path):
    def work():
        return train(tmp_path, accelerator_config={"split_batches": True}, **STOCK)

    assert refusal(1, under_exec(work)).endswith("give --exact false")
    _, [warning] = on_ranks(1, under_exec(work, exact=False))
    assert "split_batches" in warning


def test_a_refused_resume_names_the_flag_too(tmp_path):
    killed(1, lambda: train(tmp_path, dies_at=5))
    job = under_exec(lambda: train(tmp_path, True, data=rows()[::-1], **STOCK))
    assert refusal(1, job).endswith("give --exact false")


def test_the_stock_classes_look_as_before_and_only_evaluating_is_left_alone(tmp_path):
    def looks():
        methods = transformers.Trainer.train, lightning.Trainer.fit, pytorch_lightning.Trainer.fit
        loss = make(tmp_path, label_names=["labels"], **STOCK).evaluate()["eval_loss"]
        return [(inspect.getsource(it), str(inspect.signature(it))) for it in methods], loss

    assert agreed(1, under_exec(looks)) == agreed(1, looks)


def fit_with_defaults(folder, *callbacks, tunes=False, version=None, **more):
    """The logger makes a new version at each start, and the checkpoints have no folder."""
    lightning.seed_everything(7, verbose=False)
    ranks, model = int(os.environ.get("WORLD_SIZE", "1")), Model()
    options = {"accelerator": "cpu", "devices": ranks, "max_epochs": 3, "callbacks": [*callbacks]}
    options |= {"logger": CSVLogger(folder, version=version), "enable_progress_bar": False}
    options |= {"default_root_dir": folder}
    trainer = (mixing_job.Trainer if more else lightning.Trainer)(**options | more)
    print("The logs are in", trainer.logger.log_dir)
    if tunes:
        model.lr = 0.1
        Tuner(trainer).lr_find(model, loader(), num_training=3, update_attr=False)
    trainer.fit(model, loader())
    return digest(model.parameters())


def test_lightning_resumes_although_its_logger_has_a_new_folder(tmp_path):
    def job(*callbacks):
        work = lambda: fit_with_defaults(tmp_path / "b", *callbacks)
        return under_exec(work, global_batch_size=12, resume=True)

    killed(2, job(DieAt(7)))
    weights, logged = agreed(3, with_log(job()))
    assert "resume at step 4 is verified" in logged[0]
    assert weights == agreed(1, lambda: fit_with_defaults(tmp_path / "a", global_batch_size=12))


def test_a_version_that_the_script_gives_its_logger_has_checkpoints_of_its_own(tmp_path):
    def job(version, *callbacks):
        work = lambda: fit_with_defaults(tmp_path, *callbacks, version=version)
        return under_exec(work, global_batch_size=12, resume=True)

    killed(1, job(0, DieAt(7)))
    assert_one(agreed(1, with_log(job(1)))[1], "from the beginning")
    assert_one(agreed(1, with_log(job(0)))[1], "resume at step 4 is verified")


def test_the_tuners_fit_is_no_training_to_resume(tmp_path):
    def job(*callbacks):
        work = lambda: fit_with_defaults(tmp_path, *callbacks, tunes=True)
        return under_exec(work, global_batch_size=12, resume=True)

    killed(1, job(DieAt(7)))
    assert_one(agreed(1, with_log(job()))[1], "resume at step 4 is verified", "as recorded before")
