"""Under Hugging Face's Trainer, a checkpoint holds whatever training has moved."""

import collections
import copy
import dataclasses
import datetime
import functools
import json
import random
import shutil
import signal
import time
import types

import numpy as np
import peft
import pytest
import torch
import transformers
from preference_job import llama
from ranks import agreed, assert_one, digest, killed, refusal, with_log
from regression_job import Net, make, on, rows, train
from torch import nn

from seedbank.transformers import Trainer


class StopAt(transformers.TrainerCallback):
    """It leaves no later step to compare with."""

    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            control.should_save = control.should_training_stop = True


class Jittery(Net):
    def __init__(self):
        super().__init__()
        self.torchs = torch.Generator().manual_seed(1)
        self.others = types.SimpleNamespace(
            numpy=np.random.default_rng(2), python=[random.Random(3)]
        )

    def forward(self, x, labels):
        shift = self.others.numpy.normal() + self.others.python[0].random()
        return super().forward(x + shift * torch.rand(x.shape, generator=self.torchs), labels)


class Scheduling(transformers.TrainerCallback):
    """It counts, keeps an average and a window, draws, and steers the model by them all."""

    def __init__(self):
        self.epochs, self.generator = 0, random.Random(0)
        self.recent, self.by_name = collections.deque(maxlen=2), {}

    def on_train_begin(self, *_, model, **__):
        self.anchor = model.layers[0].bias.detach().clone()

    def on_epoch_begin(self, *_, model, **__):
        self.epochs += 1
        model.layers[2].p = 0.1 * self.epochs

    def on_step_end(self, *_, model, **__):
        self.recent.append(self.generator.random())
        self.by_name["sum"] = self.by_name.get("sum", np.zeros(1)) + sum(self.recent)
        model.layers[0].bias.data.lerp_(self.anchor, 0.1 / (1 + self.by_name["sum"].item()))


class Spawning(transformers.TrainerCallback):
    def __init__(self):
        self.generator, self.sequence = np.random.default_rng(1), np.random.SeedSequence(2)

    def on_step_end(self, *_, model, **__):
        for child in self.generator.spawn(1) + self.sequence.spawn(1):
            model.layers[0].bias.data += np.random.default_rng(child).random() / 10


class Distilling(Trainer):
    """The teacher has running statistics, and the loss has a parameter that the model lacks."""

    def __init__(self, model, args, callbacks, **more):
        self.teacher, self.head = Net(nn.BatchNorm1d).requires_grad_(False), nn.Linear(1, 1)
        optimizer = torch.optim.AdamW([*model.parameters(), *self.head.parameters()], 0.05)
        callbacks = [on("on_step_end", self.follow), *callbacks]
        super().__init__(model, args, callbacks=callbacks, optimizers=(optimizer, None), **more)

    def follow(self, model):
        weight, norm = self.teacher.layers[0].weight, self.teacher.layers[1]
        weight.lerp_(model.layers[0].weight.detach() + norm.running_mean[:, None], 0.3)

    def compute_loss(self, model, inputs, *_, **__):
        return model(inputs["x"], self.head(self.teacher.layers(inputs["x"]))[:, 0])["loss"]


class Harder(torch.utils.data.Dataset):
    def __init__(self):
        self.rows, self.scale = rows(), 1.0

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] | {"x": self.rows[index]["x"] * self.scale}


def curriculum():
    data = Harder()
    return {
        "data": data,
        "callbacks": [on("on_step_end", lambda _: setattr(data, "scale", data.scale * 1.1))],
    }


class Lazy(Net):
    is_ready = False

    def forward(self, x, labels):
        if not self.is_ready:
            self.is_ready, self.squash = True, lambda it: it.tanh()
        return super().forward(self.squash(x), labels)


@dataclasses.dataclass(slots=True)
class Tally:
    count: int = 0


class Guarding(transformers.EarlyStoppingCallback):
    """Its base has a state, and one of its flags is in a method that can stop the job."""

    def __init__(self):
        super().__init__()
        self.tally, self.is_warm, self.baseline = Tally(), False, None

    def on_train_begin(self, *_, **__):
        pass

    def on_epoch_begin(self, *_, **__):
        self.began = datetime.datetime.now(datetime.timezone.utc)

    def on_step_end(self, args, state, control, model, **_):
        self.tally.count += 1
        self.is_warm |= state.global_step == 3
        self.baseline = 0.5 * (self.baseline or 0.0) + 0.01 * self.tally.count
        model.layers[2].p = self.baseline + 0.1 * self.is_warm
        control.should_training_stop |= self.baseline > 9


class Cached(torch.utils.data.Dataset):
    number = None

    def __len__(self):
        return 48

    def __getitem__(self, index):
        if index // 24 != self.number:
            self.number, self.shard = index // 24, rows()[index // 24 * 24 :]
        return self.shard[index % 24]


TEXTS = [{"input_ids": it, "labels": it} for it in torch.arange(192).view(48, 4) % 31]


def mixture():
    """Its auxiliary loss needs hooks, which the library puts in once and then has a flag for."""
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    sizes |= {"num_hidden_layers": 1, "moe_intermediate_size": 8, "num_experts": 8}
    config = transformers.Qwen3MoeConfig(
        vocab_size=32, num_experts_per_tok=2, output_router_logits=True, **sizes
    )
    return {"model": lambda: transformers.Qwen3MoeForCausalLM(config), "data": TEXTS}


class Sharing(Net):
    """One of its layers has two names, which must not pass for something new beside its flag."""

    def __init__(self):
        super().__init__()
        self.dropout, self.is_loud = self.layers[2], False

    def forward(self, x, labels):
        return super().forward(x * (1 + self.is_loud), labels)


def prompted(config):
    def recipe():
        tuning = config(task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=8)
        options = {"data": TEXTS, "remove_unused_columns": False}
        return options | {"model": lambda: peft.get_peft_model(llama(), tuning)}

    return recipe


RECIPES = {
    "a subclass's own values": lambda: {"callbacks": [Guarding()]},
    "a dataset with a cache": lambda: {"data": Cached()},
    "held generators": lambda: {"model": Jittery},
    "a callback's values": lambda: {"callbacks": [Scheduling()]},
    "a callback that spawns": lambda: {"callbacks": [Spawning()]},
    "a teacher and a head": lambda: {"kind": Distilling},
    "a dataset that a hook steers": curriculum,
    "a flag with what it guards": lambda: {"model": Lazy},
    "a library's flag for its hooks": mixture,
    "a flag beside a shared layer": lambda: {
        "model": Sharing,
        "callbacks": [on("on_step_end", lambda it: setattr(it, "is_loud", True), 1)],
    },
    "p-tuning": prompted(peft.PromptEncoderConfig),
    "a projected prefix": prompted(
        functools.partial(peft.PrefixTuningConfig, prefix_projection=True)
    ),
    "ignore_data_skip": lambda: {"ignore_data_skip": True},
}


def job(folder, recipe, stop=None, **more):
    options = recipe() | more
    options["callbacks"] = [*options.get("callbacks", ()), StopAt(stop)]
    return train(folder, True, **options)


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_a_job_is_exact_through_two_stops_and_resizes(tmp_path, recipe):
    agreed(2, lambda: job(tmp_path / "b", recipe, 2))
    agreed(1, lambda: job(tmp_path / "b", recipe, 7))
    resumed = agreed(3, lambda: job(tmp_path / "b", recipe))
    assert resumed == agreed(1, lambda: job(tmp_path / "a", recipe))


class CountingEpochs(transformers.TrainerCallback):
    count = 0

    def on_epoch_end(self, *_, model, **__):
        self.count += 1
        model.layers[2].p = 0.1 * (1 + self.count)


def test_the_hooks_at_the_end_of_an_epoch_that_was_cut_short_count_once(tmp_path):
    def work(name, resume=None, **more):
        more |= {"save_strategy": "epoch", "lr_scheduler_type": "constant"}
        return train(tmp_path / name, resume, callbacks=[CountingEpochs()], **more)

    agreed(1, lambda: work("b", max_steps=6))
    assert agreed(1, lambda: work("b", True)) == agreed(1, lambda: work("a"))


def test_the_log_names_what_is_put_back_and_the_files_hold_plain_data(tmp_path):
    options = {"kind": Distilling, "callbacks": [CountingEpochs()]}
    killed(1, lambda: train(tmp_path, dies_at=8, **options))
    _, log = agreed(1, with_log(lambda: train(tmp_path, True, **options)))
    assert_one(log, "is verified", "model.layers.2.p", "CountingEpochs.count", "trainer.teacher")
    tensors = torch.load(tmp_path / "checkpoint-6/seedbank.pt", weights_only=True)
    # The teacher's weight and three statistics, and the head's two. The rest has not moved.
    assert len(tensors) == 6


class Fading(transformers.TrainerCallback):
    def __init__(self, rate):
        self.rate, self.level = rate, 1.0

    def on_step_end(self, *_, **__):
        self.level *= self.rate


def test_a_value_that_the_user_changes_in_the_code_takes_effect(tmp_path):
    def work(rate, stop=None):
        train(tmp_path, True, callbacks=[fading := Fading(rate), StopAt(stop)])
        return fading.level

    assert agreed(1, lambda: work(0.5, 4)) == 0.5**4
    assert agreed(1, lambda: work(2)) == 0.5**4 * 2**6


class Deadline(transformers.TrainerCallback):
    """It has a request to stop and a clock, neither of which belongs to the next start."""

    def __init__(self, asks_at):
        self.asks_at, self.is_asked, self.last_seen = asks_at, False, None

    def on_step_end(self, args, state, control, **_):
        assert self.last_seen or self.asks_at or state.global_step == 5
        assert not self.last_seen or state.global_step != 5
        self.last_seen = time.time()
        self.is_asked |= state.global_step == self.asks_at
        if self.is_asked:
            control.should_save = control.should_training_stop = True


def test_a_request_to_stop_does_not_stop_the_resume(tmp_path):
    def work(asks_at):
        (trainer := make(tmp_path, callbacks=[Deadline(asks_at)])).train(True)
        return trainer.state.global_step

    assert [agreed(1, lambda: work(4)), agreed(1, lambda: work(None))] == [4, 10]


def test_what_a_signals_handler_has_set_does_not_stop_the_resume(tmp_path):
    class Killer:
        number = None

        def note(self, number, frame):
            self.number = number

    class Stopping(transformers.TrainerCallback):
        def __init__(self):
            self.killer = Killer()
            signal.signal(signal.SIGUSR2, self.killer.note)

        def on_epoch_end(self, args, state, control, **_):
            control.should_save = control.should_training_stop = bool(self.killer.number)

    def work():
        send = on("on_step_end", lambda _: signal.raise_signal(signal.SIGUSR2), 1)
        (trainer := make(tmp_path, callbacks=[Stopping(), send])).train(True)
        return trainer.state.global_step

    assert agreed(1, work) == 4
    step, log = agreed(1, with_log(work))
    assert step == 10 and "Not checked: Stopping.killer.number" in log[0]


def test_a_teacher_that_has_not_moved_must_be_the_same_one(tmp_path):
    def work(shift):
        trainer = make(tmp_path, callbacks=[StopAt(2)])
        trainer.teacher = copy.deepcopy(trainer.model).eval()
        trainer.teacher.layers[3].bias.data += shift
        trainer.train(True)

    agreed(1, lambda: work(0))
    assert not (tmp_path / "checkpoint-2/seedbank.pt").exists()
    assert "other values of trainer.teacher.layers.3.bias" in refusal(3, lambda: work(1))


class CountingPasses(Net):
    passes = 0

    def forward(self, x, labels):
        self.passes += 1
        return super().forward(x, labels)


def test_a_count_of_one_ranks_passes_is_not_vouched_for_on_other_ranks(tmp_path):
    def work(name):
        return train(tmp_path / name, True, model=CountingPasses)

    killed(2, lambda: train(tmp_path / "a", model=CountingPasses, dies_at=5))
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    assert_one(agreed(2, with_log(lambda: work("a")))[1], "is verified", "model.passes put back")
    assert_one(agreed(3, with_log(lambda: work("b")))[1], "Not checked: model.passes", "each rank")


def test_a_generator_that_each_ranks_first_pass_makes_is_refused(tmp_path):
    class Late(Net):
        generator = None

        def forward(self, x, labels):
            self.generator = self.generator or torch.Generator().manual_seed(1)
            return super().forward(x + torch.rand(x.shape, generator=self.generator), labels)

    assert "model.generator is made in" in refusal(3, lambda: train(tmp_path, model=Late))


def test_a_model_that_moves_nothing_adds_nothing(tmp_path):
    def work():
        size = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
        config = transformers.LlamaConfig(vocab_size=9, num_hidden_layers=1, **size)
        data = [{"input_ids": it, "labels": it} for it in torch.arange(192).view(48, 4) % 9]
        trainer = make(tmp_path, model=lambda: transformers.LlamaForCausalLM(config), data=data)
        trainer.train()
        return digest(trainer.model.parameters())

    agreed(1, work)
    moved = json.loads((tmp_path / "checkpoint-9/seedbank.json").read_text())["moved"]
    assert (moved["by_rank"], moved["unsaved"]) == ([[]], [])
