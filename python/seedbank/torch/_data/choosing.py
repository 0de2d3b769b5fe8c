"""The source that a loader's arguments ask for."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from types import GeneratorType
from typing import Any

import torch

from seedbank import _native
from seedbank._base import checked
from seedbank._local import libraries
from seedbank._local.dataset import unkeyed
from seedbank.errors import InvalidArgumentError
from seedbank.torch._data.indexed import Indexed
from seedbank.torch._data.sources import Source
from seedbank.torch._data.streamed import Split, Splitter, Whole


def source_for(
    dataset: Any,
    batch_size: int,
    *,
    shuffle: bool | None,
    sampler: Iterable[Any] | None,
    batch_sampler: Iterable[Sequence[Any]] | None,
    collate_fn: Callable[[Any], Any] | None,
    drop_last: bool,
    reseed: Any,
    name: str,
    split: Splitter | None,
) -> Source:
    """Returns the source for `Streams.loader`'s arguments, or raises `InvalidArgumentError`."""
    _native.Path([f"{name}/sampler"])
    reseed = libraries.to_reseed(reseed)
    # Its keys by index would give a sample that comes twice the same draws.
    dataset, its_own = unkeyed(dataset)
    reseed += its_own
    size = checked.integer("batch size", batch_size, least=1, bits=63)
    rest = collate_fn or torch.utils.data.default_collate, drop_last, reseed
    orders = bool(shuffle) + (sampler is not None) + (batch_sampler is not None)
    if isinstance(dataset, torch.utils.data.IterableDataset) or not hasattr(dataset, "__getitem__"):
        if orders:
            raise InvalidArgumentError("an iterable dataset takes no shuffle and no sampler")
        _require_repeatable("dataset", dataset)
        if not (split is None or callable(split)):
            raise InvalidArgumentError(
                f"split is a function such as split_dataset_by_node, not {split!r:.80}"
            )
        return (
            Split(dataset, size, *rest, name, split) if split else Whole(dataset, size, *rest, name)
        )
    if split:
        raise InvalidArgumentError("split is for an iterable dataset; one with indices needs none")
    if orders > 1 or (batch_sampler is not None and (size != 1 or drop_last)):
        raise InvalidArgumentError(
            "give only one of shuffle, sampler and batch_sampler, and with the last, no batch_size "
            "and no drop_last"
        )
    chosen = sampler if batch_sampler is None else batch_sampler
    _require_repeatable("sampler", chosen)
    size_if_known = size if batch_sampler is None else None
    return Indexed(dataset, size_if_known, *rest, name, shuffle is not False, chosen)


def _require_repeatable(what: str, iterable: Any) -> None:
    if isinstance(iterable, GeneratorType):
        raise InvalidArgumentError(
            f"the {what} is a generator, which can be read only once; give an object whose "
            "__iter__ starts again"
        )
