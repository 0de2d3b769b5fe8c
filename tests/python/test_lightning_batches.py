"""What Lightning's hooks, counters and logs see of a step, on any number of ranks."""

import collections
import copy
import pickle
import random

import lightning
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import EMAWeightAveraging
from lightning.pytorch.loggers import Logger
from mixing_job import Images, Model, loader
from ranks import agreed, digest, on_ranks
from test_lightning import fit
from torch import nn

from seedbank.lightning import Trainer

HOOKS = ["on_train_batch_start", "on_before_zero_grad", "on_before_backward", "on_after_backward"]
HOOKS += ["on_before_optimizer_step", "on_train_batch_end"]


def state(folder, *arguments, accumulation=1, **keywords):
    keywords |= {"accumulate_grad_batches": accumulation}
    model = fit(folder, *arguments, **{"global_batch_size": 12} | keywords)
    return digest(model.state_dict().values()), getattr(model, "seen", None)


class Counting(Model):
    def __init__(self):
        super().__init__()
        self.net.insert(1, nn.BatchNorm1d(16))
        self.average = copy.deepcopy(self.net).requires_grad_(False)
        self.register_buffer("begun", torch.tensor(0))
        self.register_buffer("ended", torch.tensor(0))
        self.seen = collections.defaultdict(list)

    def on_train_batch_start(self, batch, index):
        self.begun += 1
        self.seen["indices"].append(index)

    def on_train_batch_end(self, outputs, batch, index):
        self.ended += 1
        for average, now in zip(self.average.parameters(), self.net.parameters()):
            average.lerp_(now.detach(), 0.1)

    def on_validation_start(self):
        self.seen["validations"].append(self.global_step)

    def on_fit_end(self):
        self.seen["counts"] = int(self.begun), int(self.ended), self.trainer.num_training_batches

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.net.parameters(), 0.1)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        return [optimizer], [{"scheduler": scheduler, "interval": "step", "frequency": 2}]


class Calls(lightning.Callback):
    def setup(self, trainer, module, stage):
        for name in HOOKS:
            setattr(self, name, lambda *_, it=name: module.seen[it].append(trainer.global_step))


COUNTED = {"model": Counting, "data": lambda: loader(drop_last=True), "validates": True}


def test_with_no_accumulation_of_the_users_a_batch_is_a_step(tmp_path):
    def work(**options):
        limits = {"limit_train_batches": 3, "val_check_interval": 2}
        return state(tmp_path, callbacks=[Calls()], **COUNTED | limits | options)

    def stock():
        options = {"data": lambda: loader(batch_size=12, drop_last=True)}
        options |= {"limit_train_batches": 3, "val_check_interval": 2}
        options |= {"kind": lightning.Trainer, "accumulate_grad_batches": 1}
        return fit(tmp_path, callbacks=[Calls()], **COUNTED | options).seen

    alone = agreed(1, work)
    assert alone[1] == agreed(1, stock) and alone[1]["counts"] == (9, 9, 3)
    assert agreed(3, work) == agreed(4, work) == alone
    assert agreed(3, lambda: work(global_batch_size=6, limit_train_batches=3))[1] == alone[1]


@pytest.mark.parametrize("accumulation", [2, 4])
def test_the_users_own_accumulation_stays_as_it_was_written(tmp_path, accumulation):
    def work():
        return state(tmp_path, accumulation=accumulation, **COUNTED)

    alone, batches = agreed(1, work), 3 * accumulation + 1
    assert alone[1]["counts"] == (3 * batches, 3 * batches, batches)
    assert agreed(3, work) == alone


def test_lightnings_own_average_is_the_same_on_any_ranks_and_after_a_resume(tmp_path):
    def work(name, checkpoint=None):
        options = {
            "callbacks": [EMAWeightAveraging(decay=0.5)],
            "saves": {"every_n_train_steps": 5},
        }
        return state(tmp_path / name, checkpoint, **COUNTED | options)[0]

    assert agreed(1, lambda: work("a")) == agreed(3, lambda: work("b", tmp_path / "a/step=5.ckpt"))


def test_any_callback_that_saves_comes_after_the_modules_hook(tmp_path):
    class Saving(lightning.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 5:
                trainer.save_checkpoint(tmp_path / "own.ckpt")

    expected = agreed(1, lambda: state(tmp_path, callbacks=[Saving()], **COUNTED)[0])
    assert agreed(3, lambda: state(tmp_path, tmp_path / "own.ckpt", **COUNTED)[0]) == expected


class Mixing(Model):
    def on_train_batch_start(self, batch, index):
        batch[0].lerp_(batch[0].flip(0), 0.3)


class Noting(Model):
    def on_train_batch_start(self, batch, index):
        self.weight = batch[0].abs().mean()

    def training_step(self, batch):
        return self.weight * super().training_step(batch)


class Drawing(Noting):
    def on_train_batch_start(self, batch, index):
        self.weight = random.random()


class Masking(Model):
    def on_after_backward(self):
        self.net[2].bias.grad = None


class Normalizing(Model):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(8))

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] - self.mean.lerp_(batch[0].mean(0), 0.5), batch[1]


@pytest.mark.parametrize("model", [Mixing, Noting, Drawing, Masking, Normalizing])
def test_a_hook_that_touches_its_slot_or_draws_runs_for_every_slot(tmp_path, model):
    in_the_open = agreed(1, lambda: state(tmp_path, model=model, accumulation=6, max_epochs=1))
    for ranks in (1, 3):
        assert agreed(ranks, lambda: state(tmp_path, model=model, max_epochs=1)) == in_the_open


def test_a_hook_that_both_mixes_and_averages_is_refused(tmp_path):
    class Both(Counting):
        def on_train_batch_start(self, batch, index):
            Mixing.on_train_batch_start(self, batch, index)
            self.on_train_batch_end(None, batch, index)

    refusals, _ = on_ranks(3, lambda: state(tmp_path, **COUNTED | {"model": Both}))
    assert all("each pass changes the parameter" in str(it) for it in refusals)


def taught(hook):
    class Taught(Model):
        def __init__(self):
            super().__init__()
            self.teacher = copy.deepcopy(self.net).requires_grad_(False)

        def training_step(self, batch):
            return (
                super().training_step(batch) + (self.teacher(batch[0]) * self.net(batch[0])).mean()
            )

    def update(self, *_):
        for teacher, student in zip(self.teacher.parameters(), self.net.parameters()):
            teacher.data.lerp_(student.data, 0.3)

    return type("Updating", (Taught,), {hook: update})


@pytest.mark.parametrize(
    "hook", ["on_train_batch_start", "on_before_zero_grad", "on_train_batch_end"]
)
def test_a_teacher_is_updated_once_in_a_step(tmp_path, hook):
    def work(**options):
        return state(tmp_path, model=taught(hook), max_epochs=1, **options)

    assert agreed(1, work) == agreed(3, work)
    assert "between two slots" in str(on_ranks(1, lambda: work(accumulation=2))[0][0])
    agreed(1, lambda: work(accumulation=2, global_batch_size=None))


def test_a_teacher_that_moves_after_the_first_slot_is_refused(tmp_path):
    refusals, _ = on_ranks(3, lambda: state(tmp_path, model=taught("on_after_backward")))
    assert all("between two slots" in str(it) for it in refusals), refusals


def test_a_pass_sees_the_users_accumulation_and_what_a_hook_has_set(tmp_path):
    class Centered(Model):
        def __init__(self):
            super().__init__()
            self.register_buffer("center", torch.zeros(8))
            self.seen = set()

        def on_train_batch_start(self, batch, index):
            self.temperature = index

        def training_step(self, batch, index):
            trainer, self.center = self.trainer, self.center.lerp(batch[0].mean(0), 0.1)
            counts = trainer.accumulate_grad_batches, trainer.estimated_stepping_batches
            self.seen.add((self.temperature == index, *counts))
            return super().training_step(batch)

    alone = agreed(1, lambda: state(tmp_path, model=Centered))
    assert agreed(3, lambda: state(tmp_path, model=Centered)) == alone and alone[1] == {
        (True, 1, 12)
    }


def test_a_resume_within_a_step_does_not_end_a_batch_twice(tmp_path):
    class Ending(Counting):
        on_train_batch_start = Model.on_train_batch_start

    def work(checkpoint=None):
        options = {"model": Ending, "accumulation": 2, "val_check_interval": 3}
        return state(tmp_path, checkpoint, **COUNTED | options)[0]

    assert agreed(1, work) == agreed(3, lambda: work(tmp_path / "step=1.ckpt"))


class Sent(lightning.Callback):
    """As to a loader's spawned worker, and to an average of the module."""

    def on_train_batch_start(self, trainer, module, *_):
        copied = copy.deepcopy(module)
        assert copied.on_train_batch_start.__self__ is copied
        assert pickle.loads(pickle.dumps(trainer)).global_step == trainer.global_step


def test_the_trainer_and_the_module_can_be_copied_within_a_pass(tmp_path):
    agreed(1, lambda: state(tmp_path, model=Mixing, callbacks=[Sent()], max_steps=2))


class Memory(Logger):
    name, version = "", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_hyperparams(self, *_):
        pass

    def log_metrics(self, metrics, step=None):
        self.rows += [(step, name, value) for name, value in sorted(metrics.items())]


class Logging(Model):
    def __init__(self):
        super().__init__(is_random=False)
        self.total = torchmetrics.SumMetric()

    def training_step(self, batch):
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss, on_step=True, on_epoch=True)
        self.log("samples", float(len(batch[0])), on_step=False, on_epoch=True, reduce_fx="sum")
        self.total.update(len(batch[0]))
        self.log("total", self.total, on_step=False, on_epoch=True)
        return loss


@pytest.mark.filterwarnings("error:It is recommended")
def test_the_logs_are_those_of_the_stock_class_on_one_rank(tmp_path):
    def work(**options):
        rows = [(torch.arange(8.0).mul(it).sin(), torch.eye(3)[it % 3]) for it in range(39)]
        options |= {"logger": (logger := Memory()), "log_every_n_steps": 1}
        options |= {"use_distributed_sampler": False}
        fit(tmp_path, model=Logging, data=lambda: loader(rows, collate_fn=None), **options)
        return logger.rows

    stock = agreed(1, lambda: work(kind=lightning.Trainer))
    ours = agreed(4, lambda: work(global_batch_size=12))
    assert [it[:2] for it in ours] == [it[:2] for it in stock] and (3, "total", 39) in ours
    assert [it[2] for it in ours] == pytest.approx([it[2] for it in stock], abs=1e-5)


@pytest.mark.parametrize("accumulation", [1, 4])
def test_with_the_sum_left_to_ddp_the_weights_agree_to_rounding(tmp_path, accumulation):
    def work(**options):
        options |= {"global_batch_size": 12, "accumulate_grad_batches": accumulation}
        model = fit(tmp_path, max_steps=3, **options)
        return nn.utils.parameters_to_vector(model.parameters()).tolist()

    assert agreed(3, lambda: work(fixed_sum=False)) == pytest.approx(agreed(1, work), abs=1e-5)


class Twice(torch.optim.SGD):
    def step(self, closure):
        closure()
        return super().step(closure)


def test_an_optimizer_may_repeat_its_closure_only_with_a_rank_for_each_slot(tmp_path):
    class Repeating(Model):
        def configure_optimizers(self):
            return Twice(self.parameters(), 0.1)

    def work():
        return state(tmp_path, model=Repeating, global_batch_size=6, max_steps=3)

    agreed(3, work)
    assert "calls its closure again" in str(on_ranks(1, work)[0][0])


def test_a_loader_that_lightning_would_shuffle_on_several_devices_is_asked_about(tmp_path):
    def work(**options):
        return state(tmp_path, data=lambda: loader(Images()), **options)

    refusals, _ = on_ranks(3, lambda: work())
    assert all(
        "shuffle=True" in str(it) and "use_distributed_sampler" in str(it) for it in refusals
    )
    alone = agreed(1, lambda: work())
    assert agreed(3, lambda: work(use_distributed_sampler=False)) == alone


def test_a_second_fit_of_a_module_goes_on_to_new_draws_and_resumes(tmp_path):
    class Drawn(Model):
        def training_step(self, batch):
            self.seen.append(random.random())
            return super().training_step(batch)

    def work(resumed=None):
        lightning.seed_everything(7, verbose=False)
        model = Drawn()
        model.seen = []
        for name in ["first", "second"][bool(resumed) :]:
            result = state(tmp_path / name, resumed, model=lambda: model, max_epochs=2)
        return result

    weights, draws = agreed(1, work)
    assert len(set(draws)) == len(draws) == 80
    assert on_ranks(3, lambda: work(tmp_path / "second/step=4.ckpt"))[0][0][0] == weights
    assert agreed(1, work) == (weights, draws)


def test_an_update_or_a_save_that_goes_round_our_hooks_is_an_error(tmp_path):
    class Renamed(lightning.Callback):
        """As a release would be that calls a method under another name."""

        def on_train_start(self, trainer, module):
            del trainer.fit_loop.epoch_loop.automatic_optimization._make_closure

    class Saving(lightning.Callback):
        def on_train_epoch_end(self, trainer, module):
            trainer.strategy.save_checkpoint({"optimizer_states": []}, tmp_path / "own.ckpt")

    def without_the_name():
        del lightning.pytorch.loops._AutomaticOptimization._make_closure
        return state(tmp_path, kind=Trainer)

    for work, cause in [
        (lambda: state(tmp_path, callbacks=[Renamed()]), "gradients were computed without"),
        (lambda: state(tmp_path, callbacks=[Saving()]), "a checkpoint was saved without"),
        (without_the_name, "relies on _AutomaticOptimization._make_closure"),
    ]:
        assert cause in str(on_ranks(1, work)[0][0])
    assert (tmp_path / "own.ckpt").exists()
