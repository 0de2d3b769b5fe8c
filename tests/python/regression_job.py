"""A small regression under our Hugging Face Trainer, for tests that run many jobs."""

import itertools
import json
import os
import sys
import time

import torch
import transformers
from fates import die, digest
from torch import nn

from seedbank.transformers import Trainer


def rows(count=48):
    points = torch.randn(count, 5, generator=torch.Generator().manual_seed(1))
    return [{"x": it[:4], "labels": it[4]} for it in points]


class Net(nn.Module):
    def __init__(self, middle=nn.Identity):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), middle(8), nn.Dropout(0.1), nn.Linear(8, 1))

    def forward(self, x, labels):
        return {"loss": (self.layers(x)[:, 0] - labels).square().mean()}


def on(event, act, step=None):
    """A callback that gives `act` the model."""

    def hook(self, args, state, control, model, **_):
        if step in (None, state.global_step):
            act(model)

    return type("On", (transformers.TrainerCallback,), {event: hook})()


def make(
    folder,
    *,
    model=Net,
    data=None,
    callbacks=(),
    dies_at=None,
    ours=None,
    kind=Trainer,
    **arguments,
):
    """Ten steps of 6 slots of 2, with a checkpoint after every third."""
    transformers.set_seed(0)
    defaults = {"per_device_train_batch_size": 2, "max_steps": 10, "learning_rate": 0.05}
    defaults |= {"save_steps": 3, "use_cpu": True, "report_to": [], "disable_tqdm": True}
    return kind(
        model(),
        transformers.TrainingArguments(str(folder), **defaults | arguments),
        train_dataset=data or rows(),
        eval_dataset=rows(8),
        callbacks=[*callbacks, on("on_step_end", lambda _: die(), dies_at or -1)],
        **{"global_batch_size": 12} if ours is None else ours,
    )


def train(folder, resume=None, **options):
    trainer = make(folder, **options)
    trainer.train(resume if resume in (None, True) else str(resume))
    return digest(trainer.model.state_dict().values())


class Forgetful(transformers.TrainerCallback):
    """No checkpoint can hold a generator expression that is under way."""

    def on_train_begin(self, *_, **__):
        self.rates = (0.5 / count for count in itertools.count(1))

    def on_step_begin(self, *_, model, **__):
        model.layers[2].p = next(self.rates)


FORGETFUL = {"callbacks": [Forgetful]}

if __name__ == "__main__":
    folder, options = sys.argv[1], json.loads(sys.argv[2])
    if options.pop("forgetful", False):
        options |= FORGETFUL
    if options.pop("stock", False):
        options |= {"kind": transformers.Trainer, "ours": {}}
    if pause := options.pop("pause", 0):
        options["callbacks"] = [on("on_step_end", lambda _: time.sleep(pause))]
    weights = train(folder, True, **options)
    if os.environ.get("RANK", "0") == "0":
        print("weights", weights)
