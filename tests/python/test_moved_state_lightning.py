"""Under Lightning, a checkpoint holds whatever training has moved."""

import copy

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import BaseFinetuning, StochasticWeightAveraging
from mixing_job import Images, Model, loader, make
from ranks import agreed, digest
from torch import nn


def state(folder, checkpoint=None, *, model=Model, **more):
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    trainer = make(folder, 1, ranks, global_batch_size=12, **{"max_epochs": 4} | more)
    trainer.fit(module := model(), loader(drop_last=True), loader(Images()), ckpt_path=checkpoint)
    norms = [it.momentum for it in module.modules() if isinstance(it, nn.BatchNorm1d)]
    return digest(module.state_dict().values()), *norms


class Plain(Model):
    def training_step(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch

    def on_before_optimizer_step(self, optimizer):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD([it for it in self.parameters() if it.requires_grad], 0.1, 0.9)


class Normed(Plain):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.BatchNorm1d(8), *self.net)
        self.net[0].eps = 0.1


class Ramping(Plain):
    """It sets a weight, a mode and a generator when an epoch starts, and counts their ends."""

    ends = 0

    def on_train_epoch_start(self):
        self.weight, self.generator = 1 + self.current_epoch, torch.Generator()
        self.net[1].train(self.current_epoch % 2 == 0)

    def on_train_epoch_end(self):
        self.ends += 1

    def training_step(self, batch):
        noise = torch.rand((), generator=self.generator)
        return super().training_step(batch) * self.weight * noise / (1 + self.ends)


class Teaching(lightning.Callback):
    def on_save_checkpoint(self, trainer, module, checkpoint):
        checkpoint["note"] = "This does not save the callback."

    def on_fit_start(self, trainer, module):
        self.start, self.teacher = module.net[2].bias.detach().clone(), copy.deepcopy(module.net)

    def on_train_batch_end(self, trainer, module, *_):
        self.teacher[2].bias.data.lerp_(module.net[2].bias.detach(), 0.5)
        module.net[2].bias.data.lerp_(self.teacher[2].bias.detach() + self.start, 0.1)


class Thawing(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net[0], train_bn=False)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net[0], optimizer)


class Switching(Plain):
    """It saves other weights than it trains, as under a schedule-free optimizer."""

    sign = 1

    def switch(self, sign):
        self.net[0].weight.data *= sign * self.sign
        self.sign = sign

    def on_save_checkpoint(self, checkpoint):
        self.switch(-1)

    def on_train_batch_start(self, *_):
        self.switch(1)

    def on_train_end(self):
        self.switch(1)


class OnTrainingLoss(Plain):
    """Its schedule goes by a mean over the epoch, so that any part of it matters."""

    def training_step(self, batch):
        self.log("mean", loss := super().training_step(batch), on_epoch=True, on_step=False)
        return loss

    def on_train_epoch_end(self):
        self.optimizers().param_groups[0]["lr"] = 0.1 * self.trainer.callback_metrics["mean"].item()


def averaging():
    return [StochasticWeightAveraging(0.01, 2, 2, device=None)]


RECIPES = {
    "set in each epoch": lambda: {"model": Ramping},
    "a callback's teacher": lambda: {"model": Plain, "callbacks": [Teaching()]},
    "a thawed BatchNorm": lambda: {"model": Normed, "callbacks": [Thawing()]},
    "switched for saving": lambda: {"model": Switching},
    "an epoch's metric": lambda: {"model": OnTrainingLoss},
    "SWA": lambda: {"model": Plain, "callbacks": averaging()},
    "SWA with BatchNorm": lambda: {"model": Normed, "callbacks": averaging()},
}


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_a_fit_ends_alike_from_every_checkpoint(tmp_path, recipe):
    def job(name, checkpoint=None, **saves):
        return state(tmp_path / name, checkpoint, saves=saves, **recipe())

    def from_each(pattern):
        return {str(it): job(f"again/{it.parent.name}", it) for it in tmp_path.glob(pattern)}

    expected = agreed(1, lambda: job("epochs"))
    assert agreed(1, lambda: job("steps", every_n_train_steps=2)) == expected
    resumed = agreed(1, lambda: from_each("*/*.ckpt")) | agreed(3, lambda: from_each("s*/*=6.ckpt"))
    assert len(resumed) > 8 and resumed == dict.fromkeys(resumed, expected)


@pytest.mark.parametrize(
    "first", [{"max_steps": 6}, {"val_check_interval": 3}], ids=["cut short", "while validating"]
)
def test_what_a_save_must_not_see_stays_out_of_it(tmp_path, first):
    agreed(1, lambda: state(tmp_path / "b", model=Ramping, **first))
    checkpoint = tmp_path / ("b/step=6.ckpt" if "max_steps" in first else "b/step=3.ckpt")
    resumed = agreed(3, lambda: state(tmp_path / "c", checkpoint, model=Ramping))
    assert resumed == agreed(1, lambda: state(tmp_path / "a", model=Ramping))


def test_a_save_after_validating_another_checkpoint_resumes(tmp_path):
    def work():
        trainer = make(tmp_path, 1, global_batch_size=12, max_epochs=2)
        trainer.fit(module := Plain(), loader(drop_last=True))
        trainer.validate(module, loader(Images()), tmp_path / "step=4.ckpt", verbose=False)
        trainer.save_checkpoint(tmp_path / "final")
        state(tmp_path / "more", tmp_path / "final", model=Plain)

    agreed(1, work)
