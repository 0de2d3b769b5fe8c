"""Passes that gather a value for each sample, in an epoch that ends with a short batch."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
import trl
from datasets.distributed import split_dataset_by_node
from mixing_job import Model
from preference_job import Trainer, llama, pairs, tokenizer
from ranks import agreed, digest, on_ranks
from test_lightning import weights

import seedbank
from seedbank.torch import GradientSum


@pytest.mark.parametrize("data", ["indexed", "stream", "split"])
def test_dpo_has_one_ranks_weights(tmp_path, data):
    def work(name):
        rows = pairs(23, 2, 3)
        options = {"per_device_train_batch_size": 2, "max_steps": 3, "learning_rate": 0.02}
        options |= {"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True}
        trainer = Trainer(
            llama(),
            llama(),
            trl.DPOConfig(str(tmp_path / name), **options),
            train_dataset=rows if data == "indexed" else rows.to_iterable_dataset(6),
            processing_class=tokenizer(),
            global_batch_size=12,
            split=split_dataset_by_node if data == "split" else None,
        )
        trainer.train()
        return digest(trainer.model.parameters())

    assert agreed(3, lambda: work("b")) == agreed(1, lambda: work("a"))


def test_lightning_has_one_ranks_weights(tmp_path):
    class Gathering(Model):
        def training_step(self, batch):
            self.log("mean", self.all_gather(batch[1]).mean())
            return super().training_step(batch)

    def work(name):
        return weights(tmp_path / name, model=Gathering, max_epochs=1, global_batch_size=12)

    assert agreed(3, lambda: work("b")) == agreed(1, lambda: work("a"))


def in_a_pass(act):
    """The three ranks have the rows 0 to 2, 3 to 5, and 6 and 7."""

    def work():
        model, rows = torch.nn.Linear(1, 1), torch.arange(8.0).view(8, 1)
        [step] = seedbank.Streams(1).loader(rows, 3, slots=3, shuffle=False)
        for batch in GradientSum(model).over(step):
            found = act(batch, model)
            model(batch).sum().backward()
        return found

    return on_ranks(3, work)[0]


def into_a_list(batch, _):
    dist.all_gather(parts := [torch.empty_like(batch) for _ in range(3)], batch)
    return torch.cat(parts).flatten().tolist()


def into_a_tensor(batch, _):
    dist.all_gather_into_tensor(whole := batch.repeat(3, 1), batch, async_op=True).wait()
    return whole.flatten().tolist()


@pytest.mark.parametrize("gather", [into_a_list, into_a_tensor])
def test_a_rank_gets_as_many_rows_of_each_as_it_has_itself(gather):
    filled = [0, 1, 2, 3, 4, 5, 6, 7, 6]
    assert in_a_pass(gather) == [filled, filled, [0, 1, 3, 4, 6, 7]]


def test_our_own_gather_is_not_taken_for_a_passes_behind_a_wrapper(monkeypatch):
    """Torch 2.13 has deprecated that function, and a profiler may wrap it too."""
    stock = dist.all_gather_into_tensor
    monkeypatch.setattr(dist, "all_gather_into_tensor", lambda *it: stock(*it))
    assert in_a_pass(into_a_list)[2] == [0, 1, 3, 4, 6, 7]


def test_a_gather_of_objects_is_left_alone():
    def gather(batch, _):
        dist.all_gather_object(sizes := [None] * 3, len(batch))
        return sizes

    assert in_a_pass(gather) == [[3, 3, 2]] * 3


def with_gradient(batch, model):
    torch.cat(differentiable.all_gather(model(batch))).sum().backward()


@pytest.mark.parametrize(
    ("act", "place"),
    [
        (lambda batch, _: dist.all_reduce(batch), "all_reduce at test_short_batches.py"),
        (with_gradient, "in the backward pass"),
    ],
    ids=["a sum", "a gradient"],
)
def test_what_cannot_be_fitted_stops_all_ranks_with_the_remedy(act, place):
    for error in in_a_pass(act):
        assert isinstance(error, seedbank.InvalidArgumentError)
        assert place in str(error) and "drop its last batch" in str(error)
