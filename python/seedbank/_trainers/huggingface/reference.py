"""The reference passes that TRL's DPO and KTO make before training, whose results it trains on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from seedbank._base.exactness import Exactness
from seedbank.torch import _kernels


def why_not_precomputed(trainer: Any) -> str | None:
    """Describes an older trainer of TRL's, which has this attribute and makes those passes out of our reach."""
    if getattr(trainer, "precompute_ref_log_probs", False) and trainer.args.world_size > 1:
        return (
            f"this {type(trainer).__name__} precomputes the reference in batches that depend on the "
            "ranks; set precompute_ref_log_probs=False, or use the DPO or KTO of TRL 1.9 or later"
        )
    return None


def precompute(
    trainer: Any,
    exactness: Exactness,
    stock: Callable[[Any, str, int], Any],
    dataset: Any,
    name: str,
    batch_size: int,
) -> Any:
    """Gives each row the batch that it has on one rank, and deterministic kernels.

    On several ranks Accelerate fills a short last batch with other rows, which changes its padding
    and so its rounding. As a dataset of its own, that batch is a full one.
    """
    import datasets

    switched = _kernels.with_own_switch(trainer.ref_model or trainer.model)
    with _kernels.deterministic(exactness, switched), _kernels.naming_refusals(exactness):
        if not isinstance(dataset, datasets.Dataset) or not (short := len(dataset) % batch_size):
            return stock(dataset, name, batch_size)
        rows = range(len(dataset))
        parts = [(rows[:-short], batch_size), (rows[-short:], short)]
        return datasets.concatenate_datasets(
            [stock(dataset.select(some), name, size) for some, size in parts if some]
        )
