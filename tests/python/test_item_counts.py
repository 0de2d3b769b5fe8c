"""A subclass of Hugging Face's Trainer that counts a step's items itself."""

import pytest
import torch
from ranks import agreed, digest, refusal
from regression_job import make, rows, train

from seedbank.transformers import Trainer


def counting(across_ranks):
    """Its loss is weighted, and divided by the sum of all the step's weights."""

    class Counting(Trainer):
        def get_batch_samples(self, *arguments):
            batches, _ = super().get_batch_samples(*arguments)
            own = sum(it["labels"].abs().sum() for it in batches)
            return batches, across_ranks(self.accelerator, own)

        def compute_loss(self, model, inputs, num_items_in_batch):
            self.counted = float(num_items_in_batch)
            return model(**inputs)["loss"] * inputs["labels"].abs().sum() / num_items_in_batch

    return Counting


@pytest.mark.parametrize(
    "across_ranks",
    [lambda _, own: own, lambda accelerator, own: accelerator.gather(own).sum()],
    ids=["its own", "gathered"],
)
def test_a_subclasses_count_of_items_is_the_steps_on_any_ranks(tmp_path, across_ranks):
    def work(name):
        options = {"data": rows(14), "ours": {"global_batch_size": 14}, "max_steps": 2}
        (trainer := make(tmp_path / name, kind=counting(across_ranks), **options)).train()
        return trainer.counted, digest(trainer.model.parameters())

    found = agreed(3, lambda: work("b"))
    assert found == agreed(1, lambda: work("a"))
    assert found[0] == pytest.approx(sum(abs(float(it["labels"])) for it in rows(14)))


def test_a_count_that_is_summed_past_the_accelerator_is_refused(tmp_path):
    kind = counting(lambda _, own: torch.distributed.all_reduce(own) or own)
    assert "all_reduce at test_item_counts.py" in refusal(2, lambda: train(tmp_path, kind=kind))
