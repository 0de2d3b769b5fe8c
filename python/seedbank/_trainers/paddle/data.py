"""The batches of a Paddle `DataLoader`, in an order and with draws that follow from the seed."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import paddle
from paddle.io.dataloader.collate import default_collate_fn

from seedbank import _native
from seedbank._base.shared import SharedNumber
from seedbank._local import libraries
from seedbank._local.dataset import unkeyed
from seedbank._local.held import HeldGenerators
from seedbank._local.scope import Scope
from seedbank._streams import Streams
from seedbank.errors import InvalidArgumentError

_WORKERS_OPTIONS = ["places", "num_workers", "use_buffer_reader", "prefetch_factor"]
_WORKERS_OPTIONS += ["use_shared_memory", "timeout", "worker_init_fn"]


class Batch(NamedTuple):
    position: int
    """It is the place of its first sample in the epoch."""
    indices: Sequence[int]


class Data:
    """Takes a loader's dataset, sampler, collator and workers, and never iterates over the loader."""

    def __init__(self, loader: Any, streams: Streams, name: str, reseed: list[Any]) -> None:
        if not isinstance(loader, paddle.io.DataLoader):
            raise InvalidArgumentError(
                f"ExactFit needs the {name} data as a Dataset or a DataLoader, not a "
                f"{type(loader).__name__}"
            )
        if isinstance(loader.dataset, paddle.io.IterableDataset) or loader.batch_sampler is None:
            raise InvalidArgumentError(
                f"ExactFit finds a batch by its indices, so the {name} data must be a Dataset with "
                "__getitem__, and have a batch size"
            )
        self._loader = loader
        self._streams = streams
        self._name = name
        self._dataset, theirs = unkeyed(loader.dataset)
        self._reseed = [*theirs, *reseed]
        self.steered: dict[str, dict[str, Any]] = {"dataset": {}, "sampler": {}}
        """It has the numbers and texts that callbacks have set on these two."""
        sampler = loader.batch_sampler
        self.batch_size: int | None = getattr(sampler, "batch_size", None)
        self.has_sampler = type(sampler) is not paddle.io.DistributedBatchSampler
        """Whether a sampler lists the batches. That which `fit` makes only gives its settings."""

    def describe(self) -> dict[str, Any]:
        """Returns the settings that decide which samples a batch has."""
        sampler = self._loader.batch_sampler
        return {
            "the dataset's length": len(self._dataset),
            "batch_size": self.batch_size,
            "the sampler": type(sampler).__name__,
            "shuffle": getattr(sampler, "shuffle", None),
            "drop_last": getattr(sampler, "drop_last", None),
        }

    @contextlib.contextmanager
    def noting_steering(self) -> Iterator[None]:
        """Notes what the block sets. What a dataset sets as it loads is a cache, and no state."""
        before = {name: dict(it) for name, it in self._attributes().items()}
        yield
        for owner, attributes in self._attributes().items():
            for name, it in attributes.items():
                if type(it) in (bool, int, float, str) and before[owner].get(name) is not it:
                    self.steered[owner][name] = it

    def steer(self) -> None:
        """Sets again what `steered` has."""
        for owner, attributes in self._attributes().items():
            attributes.update(self.steered[owner])

    def _attributes(self) -> dict[str, dict[str, Any]]:
        owners = {"dataset": self._dataset, "sampler": self._loader.batch_sampler}
        return {name: getattr(it, "__dict__", {}) for name, it in owners.items()}

    def count_steps(self, slots: int) -> int | None:
        """Returns the steps of an epoch, or None if the sampler has no length."""
        sampler, length = self._loader.batch_sampler, len(self._dataset)
        if not self.has_sampler:
            whole, rest = divmod(length, sampler.batch_size)
            return int(-(-(whole + (rest > 0 and not sampler.drop_last)) // slots))
        with contextlib.suppress(TypeError, NotImplementedError, AttributeError):
            return -(-len(sampler) // slots)
        return None

    def batches(self, epoch: int) -> list[Batch]:
        """Returns the batches of all ranks."""
        dataset, sampler = self._dataset, self._loader.batch_sampler
        if self._name == "train" and hasattr(dataset, "set_epoch"):
            with self._streams.scope(f"{self._name}/epoch", epoch, 0, audit=False):
                dataset.set_epoch(epoch)
        if not self.has_sampler:
            length, size = len(dataset), sampler.batch_size
            order = self._streams.order(length, self._name, epoch)
            indices = order if sampler.shuffle else range(length)
            starts = range(0, length - size + 1 if sampler.drop_last else length, size)
            return [Batch(it, indices[it : it + size]) for it in starts]
        batches, position = [], 0
        with self._streams.scope(f"{self._name}/sampler", epoch, 0, audit=False):
            getattr(sampler, "set_epoch", lambda _: None)(epoch)
            for listed in sampler:
                batches.append(Batch(position, list(listed)))
                position += len(listed)
        return batches

    @property
    def workers(self) -> int:
        return int(self._loader.num_workers)

    def load(self, epoch: int, batches: Sequence[Batch]) -> Iterator[list[Any]]:
        """Yields the tensors of each batch, as `fit` flattens them. The workers end when it does."""
        loader = self._loader
        path = f"{self._name}/data", epoch
        collate = loader.collate_fn or default_collate_fn
        keyed = _Keyed(self._dataset, collate, self._streams.root_seed, path, batches, self._reseed)
        if not (self.workers and batches):
            # Paddle would load on a thread, which shares the default generators with the model.
            for number in range(len(batches)):
                yield [paddle.to_tensor(it) for it in keyed[number]]
            return
        given = {name: getattr(loader, name) for name in _WORKERS_OPTIONS}
        yield from paddle.io.DataLoader(keyed, batch_size=None, **given)


class _Keyed(paddle.io.Dataset):  # type: ignore[misc]
    """Has one collated batch as each item, which it loads inside that batch's scope."""

    def __init__(
        self,
        dataset: Any,
        collate: Any,
        seed: int,
        path: tuple[str, int],
        batches: Sequence[Batch],
        reseed: list[Any],
    ) -> None:
        self._reseed = reseed
        self._dataset = dataset
        self._collate = collate
        self._held = HeldGenerators(self._dataset, self._collate)
        self._seed = SharedNumber(seed)
        self._path = path
        self._batches = batches

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, number: int) -> list[Any]:
        position, indices = self._batches[number]
        path, held = (*self._path, position), self._held
        derive = functools.partial(_native.Path(path).derive, self._seed.value)
        private = [libraries.reseedable(it) for it in self._reseed]
        while True:
            # A held generator is keyed once it has been seen to move, and the batch is then redone.
            awake = len(held.awake)
            scope = Scope(self._seed, path, start_cuda=False, private=private)
            with held.watching(), held.keyed(derive), scope:
                batch = self._collate([self._dataset[it] for it in indices])
            if len(held.awake) == awake:
                return list(paddle.utils.flatten(batch))
