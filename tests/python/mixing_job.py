"""A small network under our Lightning Trainer, with cropping, mixing, dropout and clipping."""

import os
import random
import signal
import sys

import lightning
import numpy as np
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from seedbank.lightning import Trainer


class Images(torch.utils.data.Dataset):
    """Steps of 12 leave one of 3, in which a rank of three has no slot."""

    def __len__(self):
        return 39

    def __getitem__(self, index):
        start = random.randrange(8)
        return torch.arange(16.0).mul(index).sin()[start : start + 8], torch.eye(3)[index % 3]


def mix(samples):
    share = np.random.beta(2, 2)
    return [
        share * it + (1 - share) * it.flip(0) for it in torch.utils.data.default_collate(samples)
    ]


class Model(lightning.LightningModule):
    def __init__(self, is_random=True):
        super().__init__()
        self.noise = 0.1 * is_random
        self.net = nn.Sequential(nn.Linear(8, 16), nn.Dropout(self.noise), nn.Linear(16, 3))

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] + self.noise * torch.randn_like(batch[0]), batch[1]

    def training_step(self, batch):
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss, sync_dist=True)
        return loss

    def validation_step(self, batch):
        self.net(batch[0])

    def on_before_optimizer_step(self, optimizer):
        self.net[0].bias.grad += self.noise * torch.randn(16)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)
        by_step = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
        by_epoch = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return [optimizer], [{"scheduler": by_step, "interval": "step"}, by_epoch]


def loader(dataset=None, **options):
    options = {"batch_size": 2, "shuffle": dataset is None, "collate_fn": mix} | options
    return torch.utils.data.DataLoader(Images() if dataset is None else dataset, **options)


def make(folder, accumulation, devices=1, kind=Trainer, *, saves=(), callbacks=(), **arguments):
    lightning.seed_everything(7, verbose=False)
    saver = ModelCheckpoint(folder, "{step}", save_top_k=-1, **dict(saves))
    defaults = {
        "accelerator": "cpu",
        "devices": devices,
        "accumulate_grad_batches": accumulation,
        "max_epochs": 3,
        "gradient_clip_val": 0.5,
        "default_root_dir": folder,
        "callbacks": [*callbacks, saver],
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return kind(**defaults | arguments)


class Crash(lightning.Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 7:
            os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    folder, devices, fate, strategy, *kind = sys.argv[1:]
    trainer = make(
        folder,
        1,
        int(devices),
        saves={"every_n_train_steps": 3},
        callbacks=[Crash()] if fate == "crash" else [],
        strategy=strategy,
        **{"kind": lightning.Trainer} if kind else {"global_batch_size": 12},
    )
    trainer.fit(model := Model(), loader())
    if trainer.is_global_zero:
        torch.save(list(model.parameters()), f"{folder}/weights.pt")
