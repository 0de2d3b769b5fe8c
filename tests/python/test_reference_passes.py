"""The reference log-probabilities that TRL computes in its trainers' constructors."""

import random

import datasets
import pytest
import torch
import trl
from preference_job import llama, tokenizer
from ranks import agreed, digest, refusal
from regression_job import train
from test_exec import under_exec

from seedbank.transformers import Trainer, TrainerMixin


def write_rows(folder, count):
    """The first row is by far the longest, and Accelerate would fill a short batch with it."""
    draw = random.Random(1)
    texts = [
        [" ".join(map(str, draw.choices(range(48), k=draw.randint(1, 25)))) + " " for _ in range(3)]
        for _ in range(count)
    ]
    texts[0][1:] = ["1 2 3 " * 40] * 2
    rows = [dict(zip(["prompt", "chosen", "rejected"], it)) for it in texts]
    datasets.Dataset.from_list(rows).save_to_disk(folder)


def make(folder, kind, *mixins, **ours):
    """Returns the trainer, and whether its reference passes have had deterministic kernels."""
    options = {"per_device_train_batch_size": 2, "max_steps": 4, "learning_rate": 0.02}
    options |= {"precompute_ref_log_probs": True, "precompute_ref_batch_size": 7}
    options |= {"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True}
    reference, strict = llama(), set()
    reference.register_forward_hook(
        lambda *_: strict.add(torch.are_deterministic_algorithms_enabled())
    )
    trainer = type("Made", (*mixins, getattr(trl, f"{kind}Trainer")), {})(
        llama(),
        reference,
        getattr(trl, f"{kind}Config")(str(folder / "out"), **options),
        train_dataset=datasets.load_from_disk(folder / "rows"),
        processing_class=tokenizer(),
        **ours,
    )
    return trainer, strict


@pytest.mark.parametrize(("kind", "count"), [("DPO", 48), ("KTO", 48), ("DPO", 5)])
def test_three_ranks_train_on_what_the_stock_class_computes_on_one(tmp_path, kind, count):
    def columns(trainer):
        return {name: it for name, it in trainer.train_dataset.to_dict().items() if "ref_" in name}

    def trained(name, *mixins, **ours):
        trainer, strict = make(tmp_path / name, kind, *mixins, **ours)
        trainer.train()
        # KTO's loss is from a call to all ranks, and so depends on their number.
        return columns(trainer), strict, kind == "KTO" or digest(trainer.model.parameters())

    # TRL caches its results beside the rows.
    agreed(1, lambda: [write_rows(tmp_path / it / "rows", count) for it in "abc"])
    stock = agreed(1, lambda: columns(make(tmp_path / "a", kind)[0]))
    ours = agreed(2, lambda: trained("b", TrainerMixin, global_batch_size=12))
    assert stock and ours[:2] == (stock, {True})
    assert agreed(3, under_exec(lambda: trained("c"), global_batch_size=12)) == ours


def test_an_older_trl_is_refused_on_several_ranks(tmp_path):
    """In TRL 0.24, the trainers keep the setting under this name."""
    older = type("Older", (Trainer,), {"precompute_ref_log_probs": True})
    assert "TRL 1.9 or later" in refusal(3, lambda: train(tmp_path, kind=older, ours={}))
