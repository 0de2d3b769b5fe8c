"""The special handling that the streams of Hugging Face's `datasets` need."""

from __future__ import annotations

import contextlib
import copy
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from seedbank._local.held import Derive, reachable

_MODULE = "datasets.iterable_dataset"


def is_stream(dataset: Any) -> bool:
    return any(it.__module__ == _MODULE for it in type(dataset).__mro__)


def first_state(stream: Any) -> Any:
    """Returns the state that the user has loaded, which `state_dict` shows only after a read."""
    return stream._starting_state_dict


def has_shuffle_buffer(dataset: Any) -> bool:
    """Returns whether any stage of the stream shuffles through a buffer.

    A state leaves the buffer out, so loading it would lose samples.
    """
    return any(map(_is_buffer, _stages(dataset)))


def past_finished_shards(before: Any, after: Any, count: int) -> Any:
    """Returns the state `before`, moved on to the next file shard wherever one had just ended.

    A state at the end of a shard would have all of it read again. `after` is the state `count`
    samples later.
    """
    if not (isinstance(before, dict) and isinstance(after, dict)):
        return before
    is_next = "shard_idx" in before and after.get("shard_idx") == before["shard_idx"] + 1
    if is_next and after.get("shard_example_idx") == count:
        return before | {"shard_idx": after["shard_idx"], "shard_example_idx": 0}
    return {name: past_finished_shards(it, after.get(name), count) for name, it in before.items()}


def seed_shuffles(dataset: Any, derive: Derive) -> None:
    """Seeds the shuffles that were given no seed, and redoes their shuffle of the file shards."""
    for number, stage in reversed(list(enumerate(_stages(dataset)))):
        seeds = getattr(getattr(stage, "generator", None), "bit_generator", None)
        entropy = getattr(getattr(seeds, "seed_seq", None), "entropy", None)
        # NumPy takes 128 bits from the system where it is given no seed.
        if isinstance(entropy, int) and entropy >= 2**64:
            stage.generator = np.random.default_rng(derive(f"shuffle/{number}").seed)
            with contextlib.suppress(sys.modules[_MODULE].DataSourcesShufflingDisallowed):
                if _is_buffer(stage):
                    sources = stage.ex_iterable.shuffle_data_sources(stage.generator)
                    _sort_shards(sources)
                    stage.ex_iterable = sources.shuffle_data_sources(copy.deepcopy(stage.generator))


def _sort_shards(stage: Any) -> str:
    """Sorts a stage's file shards, and returns text that identifies the stage in any process."""
    if hasattr(stage, "kwargs"):
        lists = {name: it for name, it in stage.kwargs.items() if isinstance(it, list)}
        size = max(map(len, lists.values()), default=0)
        lists = {name: it for name, it in lists.items() if len(it) == size}
        names = [[_name_of(it[place]) for it in lists.values()] for place in range(size)]
        order = sorted(range(size), key=names.__getitem__)
        stage.kwargs = stage.kwargs | {name: [it[n] for n in order] for name, it in lists.items()}
        return repr(sorted(names))
    inner = getattr(stage, "ex_iterables", None) or [stage.ex_iterable]
    names_by_id = {id(it): _sort_shards(it) for it in inner}
    if type(stage).__name__.startswith("VerticallyConcatenated"):
        inner.sort(key=lambda it: names_by_id[id(it)])
    return repr([names_by_id[id(it)] for it in inner])


def _name_of(shard: Any) -> str:
    return str(getattr(shard, "_fingerprint", shard))


def _stages(dataset: Any) -> Iterator[Any]:
    """Yields the stages of a stream, and also those of a stream that another dataset holds."""
    for stream in filter(is_stream, reachable([dataset]) if _MODULE in sys.modules else ()):
        waiting = [getattr(stream, "_ex_iterable", None)]
        while waiting:
            if stage := waiting.pop():
                yield stage
                waiting += getattr(stage, "ex_iterables", [getattr(stage, "ex_iterable", None)])


def _is_buffer(stage: Any) -> bool:
    return type(stage).__name__.startswith("BufferShuffled")
