"""Reading a user's `DataLoader` as the arguments of ours."""

import functools
from collections.abc import Callable
from typing import Any

from torch.utils import data

from seedbank.torch._data.choosing import is_split_by_rank, source_for
from seedbank.torch._data.sources import Source

_WORKER_OPTIONS = (
    "num_workers",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
)


def why_not_readable(loader: Any) -> str | None:
    """Returns why seedbank cannot take this loader's place, or None if it can."""
    methods = "__iter__", "_get_iterator"
    if any(getattr(type(loader), it, None) is not getattr(data.DataLoader, it) for it in methods):
        return f"the training data is a {type(loader).__name__}, not one plain torch DataLoader"
    for sampler in _ordering(loader).values():
        if is_split_by_rank(sampler):
            return f"the {type(sampler).__name__} splits the samples among the ranks itself"
    return None


def is_unshuffled(loader: Any) -> bool:
    """Returns whether it has the sampler that a `DataLoader` gets when nobody asks for one."""
    owner = loader if loader.batch_sampler is None else loader.batch_sampler
    return type(getattr(owner, "sampler", None)) is data.SequentialSampler


def source_of(loader: Any, reseed: Any, split: Any) -> Source:
    """Returns a source with the loader's dataset, order and collator."""
    is_unbatched = loader.batch_sampler is None
    collate = (
        functools.partial(_convert_single, loader.collate_fn) if is_unbatched else loader.collate_fn
    )
    return source_for(
        loader.dataset,
        **_ordering(loader),
        collate_fn=collate,
        reseed=reseed,
        name="train",
        split=split,
    )


def plain_collator(loader: Any) -> Any:
    """Returns the user's collator, which Hugging Face's trainer may have wrapped in its own."""
    collator = loader.collate_fn
    is_wrapped = type(collator).__name__ == "RemoveColumnsCollator"
    return collator.data_collator if is_wrapped else collator


def worker_options(loader: Any) -> dict[str, Any]:
    return {name: getattr(loader, name) for name in _WORKER_OPTIONS}


def _ordering(loader: Any) -> dict[str, Any]:
    found: dict[str, Any] = dict.fromkeys(["shuffle", "sampler", "batch_sampler"])
    found |= {"batch_size": 1, "drop_last": False}
    sampler, batcher = loader.sampler, loader.batch_sampler
    if type(batcher) is data.BatchSampler:
        sampler = batcher.sampler
        found |= {"batch_size": batcher.batch_size, "drop_last": batcher.drop_last}
    elif batcher is not None:
        return found | {"batch_sampler": batcher}
    if isinstance(loader.dataset, data.IterableDataset):
        return found
    shuffle = _plain_shuffle(sampler, loader.dataset)
    return found | ({"sampler": sampler} if shuffle is None else {"shuffle": shuffle})


def _plain_shuffle(sampler: Any, dataset: Any) -> bool | None:
    """Returns whether a sampler that visits each sample once shuffles, and None for any other."""
    if type(sampler) is data.DistributedSampler and sampler.dataset is dataset:
        return bool(sampler.shuffle)
    if type(sampler) is data.SequentialSampler and len(sampler) == len(dataset):
        return False
    if type(sampler) is data.RandomSampler and not sampler.replacement:
        return len(sampler) == len(sampler.data_source) == len(dataset) or None
    return None


def _convert_single(convert: Callable[[Any], Any], samples: list[Any]) -> Any:
    return convert(samples[0])
