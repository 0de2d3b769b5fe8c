"""Samplers that are more than a fixed list, and the generators that a dataset holds."""

import json
import random

import albumentations
import drawing_data
import numpy as np
import pytest
import torch
import transformers
from masking_job import TOKENIZER
from mixing_job import Model
from ranks import agreed, digest
from regression_job import make, rows
from test_lightning import fit
from test_loader import everything

import seedbank
from seedbank._base import world


def test_data_that_was_exact_keeps_the_bits_of_release_0_1():
    assert drawing_data.digests() == {
        "drawing": "9a3dc8f500cc2464",
        "behind a function": "9c5d217d5f8708b9",
        "stream": "4d101d305ebf3815",
        "samples": "84cbaf6b5b7013bf",
    }


class Mix:
    """A hook moves it to another hundred."""

    start = 0

    def __iter__(self):
        return (self.start + random.randrange(100) for _ in range(240))


class SavedMix(Mix):
    def state_dict(self):
        return {"start": self.start}

    def load_state_dict(self, state):
        self.start = state["start"]


class Seeking(Mix):
    """Its place stays at the end of an epoch, and its generator runs on."""

    def __init__(self):
        self.generator, self.place, self.first, self.listed = np.random.default_rng(), 0, 0, 0

    def __iter__(self):
        first, self.first = self.first, 0
        for self.place in range(first + 1, 241):
            self.listed += 1
            yield self.start + self.generator.integers(100)

    def state_dict(self):
        return {"at": (self.start, self.place), "rng": self.generator.bit_generator.state}

    def load_state_dict(self, state):
        (self.start, self.place), self.generator.bit_generator.state = state["at"], state["rng"]
        self.first = self.place


def steered(sampler, state=None, **options):
    """Each step's samples over two epochs, and the state after it."""
    loader = seedbank.Streams(1).loader(range(300), 2, slots=6, sampler=sampler, **options)
    state and loader.load_state_dict(state)
    if type(sampler) is Mix and loader.step > 4:
        sampler.start = 100
    steps, states = {}, {}
    while loader.epoch < 2:
        for step in loader:
            own = [it for batch in step.batches.values() for it in batch.tolist()]
            steps[step.number] = [it for theirs in world.gather(own) for it in theirs]
            if step.number == 4:
                sampler.start = 100
            states[step.number + 1] = json.dumps(loader.state_dict())
    return steps, states


@pytest.mark.parametrize(("workers", "first"), [(0, 5), (1, 7)])
@pytest.mark.parametrize("kind", [Mix, SavedMix, Seeking])
def test_steering_takes_effect_at_one_step_on_any_ranks_and_across_a_resume(kind, workers, first):
    steps, states = steered(kind(), num_workers=workers)
    assert [step for step, it in steps.items() if min(it) >= 100] == [*range(first, 40)]
    assert agreed(3, lambda: steered(kind(), num_workers=workers)[0]) == steps
    for step in (2, 5, 6, 19, 20, 21):
        resumed, _ = steered(kind(), json.loads(states[step]), num_workers=workers)
        assert resumed == {number: it for number, it in steps.items() if number >= step}


def test_a_sampler_whose_state_has_its_place_is_not_listed_from_the_top():
    loader = seedbank.Streams(1).loader(range(300), 2, slots=6, sampler=(sampler := Seeking()))
    loader.load_state_dict(json.loads(steered(Seeking())[1][18]))
    next(iter(loader))
    assert sampler.listed < 18 * 12


class Budget:
    """The epochs have 8, 12, 6 and 12 batches."""

    size = 6

    def set_epoch(self, epoch):
        self.size = [6, 4, 8, 4][epoch]

    def __len__(self):
        return 48 // self.size

    def __iter__(self):
        return iter(torch.randperm(48).view(-1, self.size).tolist())


def test_hugging_face_trains_on_all_of_epochs_that_differ_in_length(tmp_path):
    def job(name, resume=None, **more):
        more |= {"max_steps": -1, "num_train_epochs": 4, "save_steps": 1, "ours": {}}
        trainer = make(tmp_path / name, gradient_accumulation_steps=5, **more)
        loader = torch.utils.data.DataLoader(rows(), batch_sampler=Budget())
        trainer.get_train_dataloader = lambda: loader
        trainer.train(resume and str(tmp_path / f"a/checkpoint-{resume}"))
        return digest(trainer.model.parameters()), trainer.state.global_step, trainer.state.epoch

    expected = agreed(1, lambda: job("a"))
    assert expected[1:] == (2 + 3 + 2 + 3, 4)
    slots = [it for step in range(10) for it in seedbank.slots(tmp_path / "a", step)]
    assert sorted(it for slot in slots for it in slot.samples) == sorted([*range(48)] * 4)
    assert agreed(3, lambda: {job(f"{it}", it) for it in (2, 4, 5, 7, 8)}) == {expected}


def test_lightning_trains_and_validates_on_all_of_epochs_that_differ_in_length(tmp_path):
    class Counting(Model):
        def on_validation_epoch_end(self):
            self.validated.append(self.global_step)

    def job(name, resume=None):
        samples = [(torch.full([8], it / 48), torch.eye(3)[it % 3]) for it in range(48)]
        options = {"data": lambda: torch.utils.data.DataLoader(samples, batch_sampler=Budget())}
        options |= {"accumulate_grad_batches": 5, "max_epochs": 4, "num_sanity_val_steps": 0}
        Counting.validated, checkpoint = [], resume and tmp_path / f"a/step={resume}.ckpt"
        saves = {"every_n_train_steps": 1}
        model = fit(
            tmp_path / name, checkpoint, model=Counting, validates=True, saves=saves, **options
        )
        return digest(model.parameters()), model.validated

    weights, validated = agreed(1, lambda: job("a"))
    assert validated == [2, 5, 7, 10]
    assert agreed(3, lambda: {job(f"{it}", it)[0] for it in (2, 4, 5, 7, 8)}) == {weights}


PIPELINE = None


def flip(image):
    return PIPELINE(image=image)["image"]


class Flipped:
    def __init__(self):
        global PIPELINE
        steps = [albumentations.HorizontalFlip(p=0.1), albumentations.VerticalFlip(p=0.5)]
        PIPELINE, self.transform = albumentations.Compose(steps), flip

    def __len__(self):
        return 200

    def __getitem__(self, index):
        return self.transform(np.arange(4, dtype=np.float32).reshape(2, 2, 1))[0, 0, 0].item()


def test_an_unseeded_pipeline_needs_no_reseed():
    def corners(members, workers):
        options = {"make": lambda: {"dataset": Flipped()}, "collate_fn": list}
        return everything(members, num_workers=workers, **options)

    alone = corners(1, 0)
    assert corners(1, 0) == corners(3, 2) == alone
    counts = np.bincount([int(it) for batch in alone.values() for it in batch])
    assert counts / 400 == pytest.approx([0.45, 0.05, 0.45, 0.05], abs=0.07) and counts.min() > 5


def test_a_collators_generator_that_is_made_on_first_use_is_found():
    def masks(members, workers):
        def make():
            collator = transformers.DataCollatorForLanguageModeling(TOKENIZER, seed=3)
            return {"dataset": [{"input_ids": [*range(3, 43)]}] * 20, "collate_fn": collator}

        batches = everything(members, make=make, num_workers=workers).values()
        return [it["labels"].tolist() for it in batches]

    assert masks(1, 0) == masks(3, 2) and len(set(map(str, masks(1, 0)))) == 20


def test_a_generator_that_each_epoch_makes_anew_is_keyed_in_each():
    class Remade:
        def set_epoch(self, epoch):
            self.generator = np.random.default_rng(epoch)

        def __len__(self):
            return 20

        def __getitem__(self, index):
            return self.generator.random()

    options = {"make": lambda: {"dataset": Remade()}, "collate_fn": list}
    assert everything(1, **options) == everything(3, num_workers=2, **options)


def test_steering_between_epochs_outlasts_a_resume_from_the_end_of_one():
    def second_epoch(state=None):
        loader = seedbank.Streams(1).loader(range(300), 2, slots=6, sampler=(sampler := SavedMix()))
        loader.load_state_dict(state) if state else list(loader)
        state, sampler.start = loader.state_dict(), 100
        return [it.batches[0].tolist() for it in loader], state

    steps, state = second_epoch()
    assert second_epoch(state)[0] == steps and min(map(min, steps)) >= 100


def test_steering_in_a_state_that_cannot_be_stored_is_refused_on_the_resume():
    class Odd(SavedMix):
        def state_dict(self):
            return {"start": self.start, "odd": range(3)}

    states = steered(Odd())[1]
    assert len(steered(Odd(), json.loads(states[2]))[0]) == 38
    with pytest.raises(seedbank.InexactError, match="other samples near step 9"):
        steered(Odd(), json.loads(states[9]))
