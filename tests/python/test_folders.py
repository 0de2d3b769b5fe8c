"""No kill, no second job and no mistake costs a job its checkpoint."""

import contextlib
import fcntl
import itertools
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import lightning
import pytest
import torch
import torch.distributed as dist
from harness import eventually, in_child, need
from lightning.pytorch.callbacks import ModelCheckpoint
from mixing_job import Images, loader
from mixing_job import make as make_lightning
from ranks import agreed, assert_one, die, digest, killed, on_ranks, refusal, with_log
from regression_job import make, on, rows, train
from test_resume_lightning import DieAt, Validated

import seedbank
from seedbank._base import claim
from seedbank.transformers import Trainer

CHANGES = {"os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.symlink", "os.truncate"}


class BestFirst(Trainer):
    def evaluate(self, *arguments, **keywords):
        return super().evaluate(*arguments, **keywords) | {"eval_loss": self.state.global_step}


BEST = {
    "kind": BestFirst,
    "label_names": ["labels"],
    "eval_strategy": "steps",
    "eval_steps": 3,
    "load_best_model_at_end": True,
}


def hugging_face(folder, hook=lambda *_: None):
    """It saves three times, rotates once, and ends by deleting all but the best."""
    options = BEST | {"eval_steps": 1, "save_steps": 1, "max_steps": 3, "save_total_limit": 1}
    trainer = make(folder, **options)
    trainer.add_callback(on("on_train_begin", lambda _: hook(trainer.state.global_step)))
    trainer.add_callback(on("on_train_end", lambda _: ends.append(trainer.optimizer.state_dict())))
    ends = []
    trainer.train(True)
    moments = (it for state in ends[0]["state"].values() for it in state.values())
    return digest([*trainer.model.parameters(), *moments])


def fit(folder, checkpoint="last", callbacks=(), saves=(), **more):
    saver = ModelCheckpoint(folder, "{step}", **{"save_last": True} | dict(saves))
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    trainer = make_lightning(folder, 1, ranks, global_batch_size=12, **more)
    trainer.callbacks[-1:] = [*callbacks, saver]
    trainer.fit(module := Validated(), loader(), loader(Images()), ckpt_path=checkpoint)
    return digest(module.parameters()), Path(saver.best_model_path).name


def lightning_with(save_last):
    def job(folder, hook=lambda *_: None):
        class Starting(lightning.Callback):
            def on_train_start(self, trainer, module):
                hook(trainer.global_step)

        saves = {"every_n_train_steps": 1, "save_last": save_last}
        return fit(folder, callbacks=[Starting()], saves=saves, max_steps=3, limit_val_batches=0)[0]

    return job


def whole_steps(folder):
    """Looks without any of our code."""
    states = (json.loads(it.read_text()) for it in folder.glob("checkpoint-*/trainer_state.json"))
    files = (torch.load(it) for it in folder.glob("*.ckpt") if it.exists())
    return [it["global_step"] for it in itertools.chain(states, files)]


@pytest.mark.parametrize(
    "job",
    [hugging_face, lightning_with(True), lightning_with("link")],
    ids=["Hugging Face", "Lightning", "Lightning's link"],
)
def test_a_kill_at_any_file_operation_leaves_the_newest_whole_checkpoint(tmp_path, job):
    def dying_at(number, folder, elsewhere):
        def count(event, arguments):
            writes = (
                event == "open"
                and isinstance(arguments[0], str)
                and arguments[2] & (os.O_WRONLY | os.O_RDWR)
            )
            is_ours = writes or event in CHANGES
            if is_ours and "/_seedbank/" not in str(arguments[0]) and next(operations) == number:
                if writes and str(folder) in arguments[0]:
                    Path(arguments[0]).write_bytes(random.Random(number).randbytes(number))
                die()

        operations, tempfile.tempdir = itertools.count(), elsewhere
        return job(folder, lambda _: sys.addaudithook(count))

    def restart(folder):
        starts = []
        return job(folder, starts.append), starts

    expected = agreed(1, lambda: job(tmp_path / "unbroken"))
    # Lightning writes there first, and a move to another file system is a copy.
    with tempfile.TemporaryDirectory(dir="/dev/shm") as elsewhere:
        assert os.stat(elsewhere).st_dev != tmp_path.stat().st_dev
        for number in itertools.count():
            folder = tmp_path / str(number)
            with contextlib.suppress(EOFError):
                assert agreed(1, lambda n=number, it=folder: dying_at(n, it, elsewhere)) == expected
                break
            newest = max(whole_steps(folder), default=0)
            assert agreed(1, lambda it=folder: restart(it)) == (expected, [newest]), number
            assert not [*folder.glob("_seedbank-*")], number
    assert number > 20


def contents(folder):
    return {
        it: it.read_bytes()
        for it in folder.rglob("*")
        if it.is_file() and "_seedbank/" not in str(it)
    }


@pytest.mark.parametrize("trainer", ["Hugging Face", "Lightning"])
def test_a_second_job_is_refused_before_it_changes_anything(tmp_path, trainer):
    def job(wait=lambda: None):
        if trainer == "Hugging Face":
            return train(
                folder, callbacks=[on("on_step_end", lambda _: wait(), 5)], save_total_limit=1
            )
        waiting = type("Waiting", (lightning.Callback,), {})()
        waiting.on_train_batch_start = lambda it, *_: wait() if it.global_step == 5 else None
        return fit(folder, None, [waiting], {"save_on_exception": True})

    def stand():
        (tmp_path / "there").touch()
        eventually((tmp_path / "go").exists)

    folder = tmp_path / "job"
    first = in_child(lambda: job(stand))
    eventually((tmp_path / "there").exists)
    before = contents(folder)
    errors, warned = on_ranks(3, job)
    assert not warned and all(isinstance(it, seedbank.UnavailableError) for it in errors)
    assert f"in use by another job, which is process {first.process.pid}" in str(errors[0])
    assert contents(folder) == before
    (tmp_path / "go").touch()
    first.result()
    assert seedbank.steps(folder).is_finished


def test_the_lock_of_another_host_is_waited_out(tmp_path, monkeypatch):
    def work():
        with (tmp_path / "_seedbank.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            print("another-boot process 7 on node9", file=lock, flush=True)
            threading.Timer(1, fcntl.flock, [lock, fcntl.LOCK_UN]).start()
            seedbank.join(seed=1, data_dir=tmp_path).close()

    monkeypatch.setattr(claim, "_PATIENCE", 0.1)
    assert_one(agreed(1, with_log(work))[1], "locked by process 7 on node9", "this job waits")


def flip(file):
    data = bytearray(file.read_bytes())
    data[0 if file.suffix == ".json" else len(data) // 2] ^= 1
    file.write_bytes(data)


def test_lightning_takes_the_checkpoint_before_a_damaged_one_and_never_none(tmp_path):
    def work(name, **more):
        return fit(tmp_path / name, saves={"save_top_k": -1}, **more)[0]

    killed(1, lambda: work("b", callbacks=[DieAt(9)]))
    (tmp_path / "b/last.ckpt").write_bytes(b"")
    flip(tmp_path / "b/step=8.ckpt")
    shutil.copytree(tmp_path / "b", tmp_path / "c")
    weights, log = agreed(3, with_log(lambda: work("b")))
    assert weights == agreed(1, lambda: work("a"))
    assert "step=8.ckpt is damaged" in log[0] and "resume at step 4 is verified" in log[1]
    flip(tmp_path / "c/step=4.ckpt")
    errors, _ = on_ranks(3, lambda: work("c"))
    assert all(isinstance(it, seedbank.CheckpointError) for it in errors)


def test_lightnings_search_does_not_take_a_model_that_the_user_has_put_there(tmp_path):
    agreed(1, lambda: fit(tmp_path / "a", max_epochs=1))
    (tmp_path / "b").mkdir()
    shutil.copy(tmp_path / "a/step=4.ckpt", tmp_path / "b/pretrained.ckpt")
    assert_one(agreed(1, with_log(lambda: fit(tmp_path / "b")))[1], "from the beginning")
    assert (tmp_path / "b/pretrained.ckpt").exists()


def test_a_callback_may_add_to_a_checkpoint_and_thin_out_the_best_one(tmp_path):
    def add(_):
        (tmp_path / "checkpoint-3").mkdir()
        (tmp_path / "checkpoint-3/samples.txt").touch()

    thin = on("on_save", lambda _: (tmp_path / "checkpoint-3/optimizer.pt").unlink(), 6)
    killed(
        1, lambda: train(tmp_path, dies_at=8, callbacks=[on("on_step_end", add, 3), thin], **BEST)
    )
    agreed(1, lambda: train(tmp_path, True, **BEST))
    assert (tmp_path / "checkpoint-3/samples.txt").exists()


def test_a_callback_that_spoils_each_new_checkpoint_is_named_at_once(tmp_path):
    """LLaMA-Factory's reward model does so."""

    def spoil(_):
        for it in tmp_path.glob("checkpoint-*"):
            (it / "model.safetensors").unlink(missing_ok=True)
            os.utime(it / "optimizer.pt")

    _, warned = on_ranks(1, lambda: train(tmp_path, callbacks=[on("on_save", spoil)]))
    assert_one(warned, "changes model.safetensors in a new checkpoint", "cannot be resumed")


def test_a_job_does_not_start_over_beside_its_damaged_checkpoint_unless_it_is_told_to(tmp_path):
    killed(1, lambda: train(tmp_path, save_total_limit=1, dies_at=10))
    flip(tmp_path / "checkpoint-9/trainer_state.json")
    before = contents(tmp_path)
    [error], _ = on_ranks(1, lambda: train(tmp_path, True, save_total_limit=1))
    assert "trainer_state.json in" in str(error) and "no other checkpoint" in str(error)
    assert {**contents(tmp_path), tmp_path / "_seedbank.lock": 0} == {
        **before,
        tmp_path / "_seedbank.lock": 0,
    }
    killed(1, lambda: train(tmp_path, dies_at=1))
    agreed(1, lambda: train(tmp_path, True, save_total_limit=1))
    [kept] = tmp_path.glob("_seedbank-aside/*/checkpoint-9/model.safetensors")
    assert kept.read_bytes() == before[tmp_path / "checkpoint-9/model.safetensors"]


def test_what_is_set_aside_is_bounded_and_still_resumes(tmp_path):
    def aside():
        return sorted(it.name for it in tmp_path.glob("_seedbank-aside/*/*"))

    expected = agreed(1, lambda: train(tmp_path / "a"))
    killed(1, lambda: train(tmp_path, dies_at=10))
    for rate in 0.1, 0.2, 0.3:
        agreed(
            1, lambda it=rate: train(tmp_path, max_steps=3, learning_rate=it, save_total_limit=1)
        )
    assert aside() == ["checkpoint-3", "checkpoint-9"]
    [furthest] = tmp_path.glob("_seedbank-aside/*/checkpoint-9")
    assert agreed(3, lambda: train(tmp_path, furthest)) == expected
    assert "at step 10" in agreed(1, with_log(lambda: train(tmp_path, True)))[1][0]


@pytest.mark.parametrize("seconds_per_step", [0, -10], ids=["alike", "reversed"])
def test_rotation_takes_an_earlier_jobs_first_whatever_the_files_times(tmp_path, seconds_per_step):
    def save_and_set_times(trainer, *arguments):
        Trainer._save_rng_state(trainer, *arguments)
        for it in tmp_path.glob("checkpoint-*"):
            moment = time.time() + seconds_per_step * int(it.name.partition("-")[2])
            os.utime(it, (moment, moment))

    killed(1, lambda: train(tmp_path, save_steps=7, max_steps=30, dies_at=22))
    kind = type("Touching", (Trainer,), {"_save_rng_state": save_and_set_times})
    agreed(1, lambda: train(tmp_path, kind=kind, learning_rate=0.1, save_total_limit=3))
    kept = {it.name for it in tmp_path.glob("checkpoint-*")}
    assert kept == {"checkpoint-6", "checkpoint-9", "checkpoint-10"}
    assert [*tmp_path.glob("_seedbank-aside/*/checkpoint-21")]


@pytest.mark.parametrize("name", ["_seedbank-superseded.json", "_seedbank-superseded"])
def test_the_last_releases_lists_of_earlier_jobs_still_count(tmp_path, name):
    if name.endswith("json"):
        killed(1, lambda: train(tmp_path, dies_at=7))
        (tmp_path / name).write_text("[6]")
        _, log = agreed(1, with_log(lambda: train(tmp_path, True)))
        assert "at step 3" in log[0]
    else:
        killed(1, lambda: fit(tmp_path, callbacks=[DieAt(5)]))
        (tmp_path / name).write_text(seedbank.steps(tmp_path).history)
        assert "an earlier job's" in agreed(1, with_log(lambda: fit(tmp_path)))[1][0]


def test_hugging_faces_best_checkpoint_is_found_after_a_move_and_checked_at_the_resume(tmp_path):
    def broken(name, damage):
        damage(shutil.copytree(tmp_path / "moved", tmp_path / name) / "checkpoint-3")
        stepping = on("on_step_begin", lambda _: 1 / 0)
        return refusal(3, lambda: train(tmp_path / name, True, callbacks=[stepping], **BEST))

    killed(2, lambda: train(tmp_path / "b", dies_at=8, **BEST))
    (tmp_path / "b").rename(tmp_path / "moved")
    assert "checkpoint-3 is gone" in broken("gone", shutil.rmtree)
    assert "job's best checkpoint" in broken("flipped", lambda it: flip(it / "model.safetensors"))
    resumed = agreed(3, lambda: train(tmp_path / "moved", True, **BEST))
    assert resumed == agreed(1, lambda: train(tmp_path / "a", **BEST))


def test_lightnings_best_checkpoint_is_found_after_a_move_and_checked_at_the_resume(tmp_path):
    def work(name, **more):
        return fit(
            tmp_path / name,
            saves={"monitor": "error", "mode": "min"},
            callbacks=[every_step(name), *more.pop("callbacks", ())],
            **more,
        )

    def every_step(name):
        return ModelCheckpoint(tmp_path / name, "at-{step}", every_n_train_steps=1)

    expected = agreed(1, lambda: work("a"))
    killed(2, lambda: work("b", callbacks=[DieAt(10)]))
    [best] = (tmp_path / "b").rename(tmp_path / "moved").glob("step=*")
    (shutil.copytree(tmp_path / "moved", tmp_path / "gone") / best.name).unlink()
    assert f"{best.name} is gone" in refusal(1, lambda: work("gone"))
    assert agreed(3, lambda: work("moved")) == expected
    assert [it.name for it in tmp_path.glob("moved/step=*")] == [expected[1]]


@pytest.mark.parametrize("trainer", ["Hugging Face", "Lightning"])
def test_a_branch_that_is_killed_before_its_first_save_goes_on_as_that_branch(tmp_path, trainer):
    def work(name, dies_at=None, is_changed=True, branch="", first=None):
        os.environ["SEEDBANK_BRANCH"] = branch
        folder = tmp_path / name
        if trainer == "Hugging Face":
            checkpoint = first and folder / "checkpoint-3"
            return train(
                folder, checkpoint or True, dies_at=dies_at, data=rows()[:: -1 if is_changed else 1]
            )
        more = {
            "saves": {"every_n_train_steps": 3, "save_top_k": -1},
            "callbacks": [DieAt(dies_at)],
        }
        checkpoint = first and folder / "step=3.ckpt"
        return fit(
            folder, checkpoint or "last", gradient_clip_val=0.5 / (1 + 9 * is_changed), **more
        )[0]

    killed(1, lambda: work("b", 8, is_changed=False))
    shutil.copytree(tmp_path / "b", tmp_path / "a")
    killed(2, lambda: work("b", 5, branch="new", first=True))
    weights, log = agreed(3, with_log(lambda: work("b")))
    assert weights == agreed(1, lambda: work("a", branch="new", first=True))
    assert "branch new, so its history is taken up again at step 3" in log[0]


def test_a_lightning_restart_on_a_full_disk_keeps_the_job_with_its_records(tmp_path):
    def work(**more):
        return fit(disk / "job", logger=True, **more)

    need("mount", root=True)
    (disk := tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "none", disk], check=True)
    try:
        killed(1, lambda: work(callbacks=[DieAt(6)]))
        time.sleep(0.2)
        subprocess.run(f"cat /dev/zero > {disk}/filler", shell=True, check=False)
        with pytest.raises(AssertionError):
            agreed(1, work)
        (disk / "filler").unlink()
        assert_one(agreed(1, with_log(work))[1], "resume at step 4 is verified")
        assert len(seedbank.steps(disk / "job").losses) == 12
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_checkpoint_from_a_command_line_is_read_as_it_is_meant(tmp_path):
    killed(1, lambda: train(tmp_path, dies_at=5))
    [error], _ = on_ranks(1, lambda: train(tmp_path, tmp_path / "checkpoint-33"))
    assert isinstance(error, seedbank.NotFoundError) and "checkpoint-33" in str(error)
    assert "BRANCH" not in str(error)
    assert_one(agreed(1, with_log(lambda: train(tmp_path, "True")))[1], "resume at step 3")
