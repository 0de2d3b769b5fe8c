"""`seedbank diff` on the folders of real Trainer jobs, each with one fault planted in step 5."""

import json
import os

import mixing_job
import pytest
import torch
import transformers
from masking_job import Texts, make
from ranks import agreed, digest

import seedbank

STEP = 5
LAYER = "bert.encoder.layer.0"
ORDER = seedbank.Streams(7).order(39, "train", 1)
# An epoch has four steps, so this is in slot 3 of step 5.
SAMPLE = ORDER[12 + 7]


def train(folder, plant=None, ranks=1, trace="", checkpoint=None, branch="", **arguments):
    def work():
        os.environ.update(SEEDBANK_TRACE=trace, SEEDBANK_BRANCH=branch)
        trainer = make(folder, 6 // ranks, **{"num_train_epochs": 2} | arguments)
        if plant:
            plant(trainer, lambda: trainer.state.global_step == STEP)
        trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
        return digest(trainer.model.parameters())

    return agreed(ranks, work)


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("healthy")
    return folder, train(folder)


@pytest.fixture(scope="module")
def traced(healthy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("traced")
    assert train(folder, trace=str(STEP), checkpoint=healthy[0] / "checkpoint-3") == healthy[1]
    return folder


def diff(cli, a, b, code=1, flags=""):
    done = cli.run(f"diff {a} {b} --output json {flags}")
    assert done.returncode == code, done.stdout + done.stderr
    return json.loads(done.stdout)


def assert_names(report, **expected):
    expected = {"step": STEP, "sample": None, "parameter": None, "module": None} | expected
    expected = {name: None if it is None else str(it) for name, it in expected.items()}
    assert {name: report[name] for name in expected} == expected, report


class Changed(Texts):
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        sample = super().__getitem__(index)
        if index == SAMPLE and getattr(self, "epoch", 0) == 1:
            sample["input_ids"].reverse()
        return sample


def changed_sample(trainer, is_due):
    trainer.train_dataset = Changed()


def changed_collator(trainer, is_due):
    def collate(samples, stock=trainer.data_collator):
        batch = stock(samples)
        batch["input_ids"][0, 0] += is_due()
        return batch

    trainer.data_collator = collate


def stray_draw(trainer, is_due):
    def draw(*_):
        torch.rand(int(is_due()))

    trainer.model.get_submodule(f"{LAYER}.attention").register_forward_pre_hook(draw)


def private_noise(trainer, is_due):
    generator = torch.Generator()

    def add(module, inputs, output):
        return output + torch.rand(output.shape, generator=generator) if is_due() else None

    trainer.model.get_submodule(f"{LAYER}.intermediate.dense").register_forward_hook(add)


def other_backward(trainer, is_due):
    def double(gradient):
        return 2 * gradient if is_due() else None

    def hook(module, inputs, output):
        output.register_hook(double)

    trainer.model.get_submodule(f"{LAYER}.output.dense").register_forward_hook(hook)


def callback(event, change):
    def plant(trainer, is_due):
        def act(self, *_, **__):
            if is_due():
                with torch.no_grad():
                    change(trainer.model.get_parameter(f"{LAYER}.attention.self.key.weight"))

        trainer.add_callback(type("Fault", (transformers.TrainerCallback,), {event: act}))

    return plant


def swap_two(weight):
    weight[0, :2] = weight[0, :2].flip(0)


KEY = {"parameter": f"{LAYER}.attention.self.key.weight", "slot": None}
FAULTS = {
    "sample": (changed_sample, {"cause": "data", "slot": 3, "sample": SAMPLE}),
    "collator": (changed_collator, {"cause": "data", "slot": 0}),
    "draw": (stray_draw, {"cause": "draws", "slot": 0}),
    "noise": (private_noise, {"cause": "forward", "slot": 0}),
    "backward": (other_backward, {"cause": "gradients", "parameter": f"{LAYER}.output.dense.bias"}),
    "sign": (
        callback("on_pre_optimizer_step", lambda it: it.grad.neg_()),
        {"cause": "gradients"} | KEY,
    ),
    "swap": (callback("on_optimizer_step", swap_two), {"cause": "weights"} | KEY),
}


@pytest.mark.parametrize(("plant", "expected"), FAULTS.values(), ids=FAULTS)
def test_each_fault_gets_its_cause_its_step_and_its_name(cli, healthy, tmp_path, plant, expected):
    assert train(tmp_path, plant, ranks=3) != healthy[1]
    report = diff(cli, healthy[0], tmp_path)
    assert_names(report, **expected)
    assert report["environment"] == [{"setting": "ranks", "a": "1", "b": "3"}]


def test_another_seed_or_order_is_named_in_the_first_step(cli, healthy, tmp_path):
    train(tmp_path / "seed", seed=8)
    assert_names(diff(cli, healthy[0], "seed"), cause="seed", step=0)
    train(tmp_path / "order", data_seed=8)
    first = seedbank.Streams(7).order(39, "train", 0)[0]
    assert_names(report := diff(cli, healthy[0], "order"), cause="data", step=0, sample=first)
    assert {"setting": "data_seed", "a": "None", "b": "8"} in report["environment"]


def test_other_initial_weights_are_told_from_a_fault_in_the_model(cli, healthy, tmp_path):
    train(tmp_path, lambda trainer, _: trainer.model.cls.predictions.bias.data[5:].add_(1))
    assert_names(report := diff(cli, healthy[0], tmp_path), cause="forward", step=0)
    assert "started from different weights" in report["advice"]


@pytest.mark.parametrize(
    ("fault", "module"),
    [("draw", "attention"), ("noise", "intermediate.dense"), ("backward", "output.dense")],
)
def test_a_trace_names_the_module(cli, healthy, traced, tmp_path, fault, module):
    plant, expected = FAULTS[fault]
    train(tmp_path, plant, 2, str(STEP), healthy[0] / "checkpoint-3")
    assert_names(diff(cli, traced, tmp_path), **expected, module=f"{LAYER}.{module}")


def test_healthy_runs_are_equal_on_any_ranks_and_across_a_resume(cli, healthy, tmp_path):
    train(tmp_path, private_noise, ranks=2)
    # What the faulty history recorded after this checkpoint must not count.
    options = {"activation_checkpointing": True, "dataloader_num_workers": 1, "branch": "1"}
    assert train(tmp_path, None, 3, "4, 7", tmp_path / "checkpoint-3", **options) == healthy[1]
    report = diff(cli, healthy[0], tmp_path, 0, "--all")
    assert report["summary"] == (
        "Equal: data, draws, losses, gradients and weights in 8 steps. The model's whole state and "
        "the optimizer's are equal at the start, at 3 checkpoints and at the end."
    )
    assert {it["compared_steps"] for it in report["streams"] if it["cause"] != "state"} == {"8"}


def test_thinned_records_find_the_fault_at_the_next_recorded_step(cli, tmp_path):
    train(tmp_path / "a", ours={"watch_every": 3})
    train(tmp_path / "b", private_noise, ours={"watch_every": 3})
    report = diff(cli, "a", "b", flags="--all")
    assert_names(report, cause="forward", step=6)
    assert "earlier, in a step that was not recorded" in report["summary"]
    assert {it["compared_steps"] for it in report["streams"] if it["cause"] != "state"} == {"3"}


def test_lightning_is_recorded_too_and_found_in_its_log_folder(cli, tmp_path):
    class Faulty(mixing_job.Model):
        def on_before_optimizer_step(self, optimizer):
            super().on_before_optimizer_step(optimizer)
            self.net[0].weight.grad += self.global_step == STEP

    def fit(name, ranks, model):
        def work():
            trainer = mixing_job.make(tmp_path / name, 6 // ranks, ranks, logger=True)
            trainer.fit(model(), mixing_job.loader())

        agreed(ranks, work)

    fit("one", 1, mixing_job.Model), fit("three", 3, mixing_job.Model), fit("faulty", 2, Faulty)
    summary = diff(cli, "one", "three", 0)["summary"]
    assert summary.startswith("Equal: data, draws, losses, gradients and weights in 12 steps.")
    assert_names(diff(cli, "one", "faulty"), cause="gradients", parameter="net.0.weight")
