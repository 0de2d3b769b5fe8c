"""A resume under Lightning is exact, or it is refused with the cause."""

import itertools
import os
import signal

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment
from mixing_job import Images, Model, loader, make
from ranks import agreed, assert_one, die, digest, killed, refusal, with_log
from test_lightning import weights

import seedbank

EVERY_THIRD = {"saves": {"every_n_train_steps": 3}}


class DieAt(lightning.Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.step:
            die()


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return folder, agreed(1, lambda: weights(folder, logger=True, **EVERY_THIRD))


def test_one_job_is_one_history_whatever_folders_its_logger_makes(unbroken, tmp_path, cli):
    def job(checkpoint=None, dies_at=None, **more):
        more |= {"logger": True, "callbacks": [DieAt(dies_at)]} | EVERY_THIRD
        return weights(tmp_path, checkpoint and tmp_path / checkpoint, **more)

    killed(2, lambda: job(dies_at=5))
    killed(1, lambda: job("step=3.ckpt", dies_at=8))
    result, log = agreed(3, with_log(lambda: job("step=6.ckpt")))
    assert result == unbroken[1]
    assert_one(log, "resume at step 6 is verified", "as recorded before")
    versions = sorted(tmp_path.glob("lightning_logs/version_*"))
    assert [(it / "_seedbank/state.redb").exists() for it in versions] == [True, False, False]
    os.utime(versions[0])
    assert "in 12 steps" in cli.json(f"diff {unbroken[0]} {tmp_path}")["summary"]
    assert seedbank.steps(tmp_path).resumes == [3, 6]

    # A job that goes another way from there must leave the finished one's records alone.
    other = {"gradient_clip_val": 0.01}
    agreed(1, lambda: os.environ.update(SEEDBANK_BRANCH="1") or job("step=6.ckpt", **other))
    assert cli.json(f"diff {unbroken[0]} {versions[2]}")["result"] == "equal"
    assert '"step": "6"' in cli.run(f"diff {unbroken[0]} {tmp_path} --output json").stdout


def test_weights_in_64_bits_come_back_whole(tmp_path):
    options = {"precision": "64-true", "max_epochs": 1} | EVERY_THIRD
    expected = agreed(1, lambda: weights(tmp_path, **options))
    assert agreed(3, lambda: weights(tmp_path, tmp_path / "step=3.ckpt", **options)) == expected


def test_jobs_without_a_logger_keep_their_records_with_their_checkpoints(tmp_path, cli):
    def job(name, **more):
        os.chdir(tmp_path)
        return weights(tmp_path / name, default_root_dir=None, **more)

    agreed(1, lambda: job("a")), agreed(3, lambda: job("b", gradient_clip_val=0.01))
    assert cli.run("diff a b").returncode == 1
    assert cli.json("diff . b")["result"] == "equal"


class Forgetful(Model):
    def on_train_start(self):
        self.scales = (0.9**it for it in itertools.count())

    def on_train_batch_start(self, *_):
        self.scale = next(self.scales)

    def training_step(self, batch):
        return super().training_step(batch) * self.scale


def test_a_refusal_saves_nothing_over_the_checkpoints(tmp_path):
    def job(checkpoint=None, dies_at=None):
        last = ModelCheckpoint(
            tmp_path, save_last=True, every_n_train_steps=12, save_on_exception=True
        )
        callbacks = [DieAt(dies_at), last, OnExceptionCheckpoint(tmp_path)]
        options = {"global_batch_size": 12, "accumulate_grad_batches": 1} | EVERY_THIRD
        return weights(tmp_path, checkpoint, model=Forgetful, callbacks=callbacks, **options)

    killed(1, lambda: job(dies_at=5))
    assert "step 3, slot 0" in refusal(3, lambda: job(tmp_path / "step=3.ckpt"))
    assert [it.name for it in tmp_path.glob("*.ckpt")] == ["step=3.ckpt"]


@pytest.mark.parametrize("hook", ["training_step", "optimizer_step"])
def test_a_save_on_an_exception_resumes_unless_it_holds_part_of_an_update(unbroken, tmp_path, hook):
    def fail(self, *arguments):
        result = getattr(Model, hook)(self, *arguments[: 1 if hook == "training_step" else None])
        if self.global_step >= 5:
            raise ZeroDivisionError
        return result

    def failing():
        with pytest.raises(ZeroDivisionError):
            model = type("Failing", (Model,), {hook: fail})
            weights(tmp_path, model=model, callbacks=[OnExceptionCheckpoint(tmp_path)])

    def resume():
        return weights(tmp_path, tmp_path / "on_exception.ckpt")

    agreed(1, failing)
    if hook == "training_step":
        assert agreed(3, resume) == unbroken[1]
    else:
        assert "middle of an update" in refusal(3, resume)


class Slurm(SLURMEnvironment):
    """Its ranks are the test's."""

    def global_rank(self):
        return dist.get_rank()

    def world_size(self):
        return dist.get_world_size()

    local_rank = global_rank
    main_address, main_port = "127.0.0.1", 0


@pytest.mark.parametrize(("hook", "step"), [("optimizer_step", 2), ("validation_step", 4)])
def test_slurms_signal_to_one_rank_saves_on_all_when_that_is_safe(unbroken, tmp_path, hook, step):
    def signalled(self, *arguments):
        getattr(Model, hook)(self, *arguments[: 1 if hook == "validation_step" else None])
        if (self.global_step, self.global_rank) == (step, 1) and not (tmp_path / "sent").exists():
            (tmp_path / "sent").touch()
            signal.raise_signal(signal.SIGUSR1)

    def job():
        os.environ.update(
            SLURM_JOB_ID="7", SLURM_NODEID="0", PATH=f"{tmp_path}:{os.environ['PATH']}"
        )
        model = type("Signalled", (Model,), {hook: signalled})
        return weights(tmp_path, model=model, validates=True, plugins=[Slurm()])

    (tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/asked\n')
    (tmp_path / "scontrol").chmod(0o755)
    assert agreed(3, job) == unbroken[1]
    assert (tmp_path / "asked").read_text() == "requeue 7\n"
    [saved] = tmp_path.glob("hpc_ckpt_*")
    assert torch.load(saved)["global_step"] == step + (hook == "optimizer_step")
    assert agreed(2, lambda: weights(tmp_path, saved, validates=True)) == unbroken[1]


class Curriculum(Model):
    def setup(self, stage):
        self.register_buffer("planned", torch.tensor(self.trainer.estimated_stepping_batches))

    def train_dataloader(self):
        size = 24 + 3 * self.current_epoch
        return loader(torch.utils.data.Subset(Images(), range(size)), shuffle=True)


@pytest.mark.parametrize("every", [0, 1, 2])
def test_a_loader_is_made_again_for_the_epochs_of_an_unbroken_fit(tmp_path, every):
    def job(name, checkpoint=None, **saves):
        ranks = dist.get_world_size() if dist.is_initialized() else 1
        options = {"max_epochs": 5, "reload_dataloaders_every_n_epochs": every, "saves": saves}
        # No global batch: the loader is asked for before the checkpoint is loaded.
        make(tmp_path / name, 6, ranks, **options).fit(model := Curriculum(), ckpt_path=checkpoint)
        return digest(model.state_dict().values())

    expected = agreed(1, lambda: job("epochs"))
    agreed(1, lambda: job("steps", every_n_train_steps=3))
    checkpoints = [*tmp_path.glob("*/*.ckpt")]
    assert len(checkpoints) > 7
    assert agreed(3, lambda: {job("again", it) for it in checkpoints}) == {expected}


class Validated(Model):
    def validation_step(self, batch):
        self.log("error", self.net(batch[0]).square().mean())


class OnPlateau(Validated):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
        return [optimizer], [{"scheduler": schedule, "monitor": "error"}]


class Thawing(lightning.pytorch.callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net[2])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net[2], optimizer)


class Partly(Model):
    def configure_optimizers(self):
        return torch.optim.SGD([it for it in self.parameters() if it.requires_grad], 0.1)


RECIPES = {
    "plateau": lambda: {"model": OnPlateau},
    "early stopping": lambda: {"model": Validated, "callbacks": [EarlyStopping("error", 10, 2)]},
    "average": lambda: {"callbacks": [lightning.pytorch.callbacks.EMAWeightAveraging(decay=0.9)]},
    "thawing": lambda: {"model": Partly, "callbacks": [Thawing()]},
}


@pytest.mark.parametrize("saves", [{}, {"every_n_train_steps": 2}], ids=["epochs", "steps"])
@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_what_comes_after_a_save_is_made_up_for_even_after_the_last(tmp_path, recipe, saves):
    def job(name, checkpoint=None):
        options = {"validates": True, "max_epochs": 4, "accumulate_grad_batches": 1, "saves": saves}
        return weights(tmp_path / name, checkpoint, global_batch_size=12, **options | recipe())

    def resume_from_each():
        return {it.stem: job(it.stem, it) for it in tmp_path.glob("a/*.ckpt")}

    expected, resumed = agreed(1, lambda: job("a")), agreed(1, resume_from_each)
    assert len(resumed) > 2 and resumed == dict.fromkeys(resumed, expected)


def test_last_passes_over_an_earlier_jobs_checkpoint(unbroken, tmp_path):
    def job(checkpoint=None, **more):
        return weights(tmp_path, checkpoint, saves={"save_last": True}, **more)

    agreed(1, lambda: job(gradient_clip_val=0.01))
    killed(1, lambda: job(callbacks=[DieAt(2)]))
    killed(1, lambda: job("last", callbacks=[DieAt(6)]))
    result, log = agreed(3, with_log(lambda: job("last")))
    assert result == unbroken[1]
    assert_one(log, "resume at step 4 is verified")
