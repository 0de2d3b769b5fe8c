"""Our Trainer for Lightning. `test_launchers.py` runs it as a user does."""

import os
import random

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import GradientAccumulationScheduler, StochasticWeightAveraging
from lightning.pytorch.tuner import Tuner
from mixing_job import Images, Model, loader, make
from ranks import agreed, assert_refused_unless_accepted, digest, on_ranks

from seedbank.lightning import Trainer


def fit(folder, checkpoint=None, *, model=Model, data=loader, validates=False, **arguments):
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    trainer = make(folder, max(6 // ranks, 1), ranks, **arguments)
    model = model()
    trainer.fit(model, data(), loader(Images()) if validates else None, ckpt_path=checkpoint)
    return model


def weights(*arguments, **keywords):
    return digest(fit(*arguments, **keywords).parameters())


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """The folder and the weights of one rank's run."""
    folder = tmp_path_factory.mktemp("unbroken")
    return folder, agreed(1, lambda: weights(folder))


class Meddler(lightning.Callback):
    def draw(self, trainer, *_):
        torch.rand(1), random.random(), next(iter(trainer.train_dataloader))

    on_train_epoch_start = on_train_batch_start = on_before_optimizer_step = draw
    on_before_backward = on_after_backward = on_train_batch_end = draw


def test_ranks_workers_validation_and_callbacks_do_not_change_the_weights(unbroken, tmp_path):
    busy = {"validates": True, "val_check_interval": 2, "callbacks": [Meddler()]}
    assert agreed(3, lambda: weights(tmp_path, **busy)) == unbroken[1]
    assert agreed(4, lambda: weights(tmp_path, global_batch_size=12)) == unbroken[1]
    assert agreed(2, lambda: weights(tmp_path, data=lambda: loader(num_workers=2))) == unbroken[1]


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return map(Images().__getitem__, range(39))


EVERY_STEP = {"saves": {"every_n_train_steps": 1}}
BY_STEPS = {"max_epochs": -1, "max_steps": 11}
STREAMED = {"data": lambda: loader(Stream())}


@pytest.mark.parametrize(
    "options",
    [
        {},
        BY_STEPS,
        STREAMED,
        EVERY_STEP,
        EVERY_STEP | BY_STEPS | {"validates": True},
        EVERY_STEP | STREAMED | {"validates": True},
        EVERY_STEP | {"limit_train_batches": 0.7, "precision": "bf16-mixed"},
        # These are taken in the middle of a step.
        {"validates": True, "val_check_interval": 4},
        {"validates": True, "val_check_interval": 5, "check_val_every_n_epoch": None} | BY_STEPS,
    ],
    ids=lambda options: " ".join(options) or "epochs",
)
def test_every_checkpoint_resumes_exactly_and_so_does_the_next(tmp_path, options):
    def checkpoints(folder):
        return sorted(folder.glob("*.ckpt"), key=os.path.getmtime)

    def resume_from_each(sources, name):
        return {it.name: weights(tmp_path / name / it.stem, it, **options) for it in sources}

    expected = agreed(1, lambda: weights(tmp_path / "first", **options))
    first = checkpoints(tmp_path / "first")[:-1]
    assert agreed(3, lambda: resume_from_each(first, "second")) == {
        it.name: expected for it in first
    }
    second = [
        it for source in first for it in checkpoints(tmp_path / "second" / source.stem)[:-1][:1]
    ]
    assert len(first) > 1 and second
    assert agreed(1, lambda: resume_from_each(second, "third")) == {
        it.name: expected for it in second
    }


class StopAtPass(lightning.Callback):
    def __init__(self, number):
        self.number = number

    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = trainer.fit_loop.epoch_loop.total_batch_idx == self.number


@pytest.mark.parametrize(
    "stop",
    [{"max_steps": 6}, {"callbacks": [StopAtPass(47)], "validates": True}],
    ids=["after a step", "within a step of the last epoch"],
)
def test_a_stop_within_an_epoch_resumes_within_it(unbroken, tmp_path, stop):
    def stopped():
        fit(tmp_path, saves={"save_last": True}, **stop).trainer.save_checkpoint(tmp_path / "after")

    agreed(1, stopped)
    for ranks, name in [(3, "last.ckpt"), (1, "after")]:
        assert agreed(ranks, lambda it=name: weights(tmp_path / "b", tmp_path / it)) == unbroken[1]


def test_weight_averaging_gets_its_last_epoch_for_batch_norm(tmp_path):
    def averaged():
        lightning.seed_everything(7, verbose=False)
        model = Model()
        model.net.insert(1, torch.nn.BatchNorm1d(16))
        model.configure_optimizers = lambda: torch.optim.SGD(model.parameters(), 0.1)
        averaging = StochasticWeightAveraging(0.01, swa_epoch_start=2)
        data = loader(drop_last=True)
        fit(tmp_path, model=lambda: model, data=lambda: data, callbacks=[averaging])
        return digest(model.state_dict().values()), bool(model.net[1].running_mean.any())

    one = agreed(1, averaged)
    assert one[1] and agreed(3, averaged) == one


@pytest.mark.parametrize("limit", [None, 0.5])
def test_with_nothing_random_it_learns_as_the_stock_class_does(tmp_path, limit):
    def learned(kind):
        rows = [(torch.arange(8.0).mul(it).sin(), torch.eye(3)[it % 3]) for it in range(39)]
        options = {"model": lambda: Model(False), "data": lambda: loader(rows, collate_fn=None)}
        options |= {"use_distributed_sampler": False}
        model = fit(tmp_path, kind=kind, limit_train_batches=limit, gradient_clip_val=0, **options)
        return torch.nn.utils.parameters_to_vector(model.parameters()).tolist()

    stock = agreed(1, lambda: learned(lightning.Trainer))
    assert agreed(3, lambda: learned(Trainer)) == pytest.approx(stock, abs=1e-6)


def test_the_gradient_scaler_sees_the_finished_sum(tmp_path):
    def scaled():
        scaler = torch.amp.GradScaler("cpu", 2.0**24)
        plugin = lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)
        return weights(tmp_path, plugins=[plugin]), scaler.get_scale()

    alone = agreed(1, scaled)
    assert agreed(3, scaled) == alone and 2.0**13 < alone[1] < 2.0**24


class Manual(Model):
    automatic_optimization = False

    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch))
        self.optimizers().step()


class Paired(Model):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch["a"]


def test_what_cannot_be_exact_is_refused_or_said_once(tmp_path):
    agreed(1, lambda: weights(tmp_path / "stock", kind=lightning.Trainer))
    manual = {"model": Manual, "accumulate_grad_batches": 1, "gradient_clip_val": None}
    scheduled = {"accumulate_grad_batches": 1, "callbacks": [GradientAccumulationScheduler({1: 2})]}
    for options, said in [
        ({"checkpoint": tmp_path / "stock/step=4.ckpt"}, "no part of seedbank's"),
        (manual, "manual optimization"),
        (scheduled, "GradientAccumulationScheduler"),
        ({"model": Paired, "data": lambda: {"a": loader(), "b": loader()}}, "is a dict"),
    ]:
        assert_refused_unless_accepted(3, lambda it=options: weights(tmp_path, **it), said)


def test_another_global_batch_is_refused_with_both_numbers(unbroken, tmp_path):
    refusals, _ = on_ranks(
        3, lambda: weights(tmp_path, unbroken[0] / "step=4.ckpt", global_batch_size=8)
    )
    assert all("is 12 samples (6 slots of 2), and this job's is 8" in str(it) for it in refusals)


def test_a_fit_may_be_tuned_first_and_then_saved_and_carried_on(unbroken, tmp_path):
    class Planned(Model):
        learning_rate = 0.1

        def configure_optimizers(self):
            self.planned = self.trainer.estimated_stepping_batches
            return super().configure_optimizers()

    def story():
        trainer, model = make(tmp_path, 6, max_epochs=1), Planned()
        trainer.fit(model, loader())
        trainer.save_checkpoint(tmp_path / "after.ckpt")
        return model.planned, weights(tmp_path, tmp_path / "after.ckpt")

    def tuned():
        class Plain(Model):
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)

        trainer, model = make(tmp_path, 6), Plain()
        Tuner(trainer).lr_find(model, loader(), num_training=6, update_attr=False)
        trainer.fit(model, loader())
        return trainer.global_step, digest(model.parameters()) == weights(tmp_path, model=Plain)

    assert agreed(1, story) == (4, unbroken[1])
    assert agreed(1, tuned) == (12, True)
