"""Reading a user's `DataLoader` as the arguments of ours."""

import functools
from collections.abc import Callable
from typing import Any

from torch.utils import data

from seedbank.torch._data.choosing import source_for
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
_ITERATING = "__iter__", "_get_iterator"
_AS_PLAIN = {
    # It keeps its place, which ours does too.
    "torchdata.stateful_dataloader.stateful_dataloader.StatefulDataLoader",
    "torchdata.stateful_dataloader.sampler.BatchSampler",
    "torchdata.stateful_dataloader.sampler.RandomSampler",
    "torchdata.stateful_dataloader.sampler.StatefulDistributedSampler",
    # It moves each batch to the device, which the trainer does too.
    "swift.dataloader.shard.DataLoaderShard",
}
"""These yield what torch's class of their kind would. No probe could prove that of an unknown one."""


def why_not_readable(loader: Any) -> str | None:
    """Returns why seedbank cannot take this loader's place, or None if it can."""
    bases = type(loader).__mro__
    owners = (next((it for it in bases if name in vars(it)), object) for name in _ITERATING)
    if all(_is_plain(it, data.DataLoader) for it in owners):
        return None
    return (
        f"the training data is a {type(loader).__name__}, not one plain torch DataLoader; give the "
        "trainer one, and move what this adds into its dataset, sampler or collate_fn"
    )


def batch_size_of(loader: Any) -> int | None:
    """Returns the size that a loader or its batch sampler states for a full batch, if either does."""
    size = (
        getattr(loader.batch_sampler, "batch_size", None) if loader.batch_sampler is not None else 1
    )
    return size if isinstance(size, int) and size > 0 else None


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
    if _is_plain(type(batcher), data.BatchSampler):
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
    if _is_plain(type(sampler), data.DistributedSampler) and sampler.dataset is dataset:
        return bool(sampler.shuffle)
    if type(sampler) is data.SequentialSampler and len(sampler) == len(dataset):
        return False
    if _is_plain(type(sampler), data.RandomSampler) and not sampler.replacement:
        return len(sampler) == len(sampler.data_source) == len(dataset) or None
    return None


def _is_plain(kind: type, plain: type) -> bool:
    name = f"{kind.__module__}.{kind.__name__}"
    return kind is plain or (name in _AS_PLAIN and plain.__name__ in kind.__name__)


def _convert_single(convert: Callable[[Any], Any], samples: list[Any]) -> Any:
    return convert(samples[0])
