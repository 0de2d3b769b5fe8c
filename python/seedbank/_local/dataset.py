"""Datasets whose draws depend on the epoch and the index, and not on who loads a sample."""

import operator
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any, Generic, Protocol, TypeVar

from seedbank import _native
from seedbank._base import checked
from seedbank._base.exactness import Exactness
from seedbank._base.fingerprint import fingerprint_of_object
from seedbank._base.shared import SharedNumber
from seedbank._local import libraries
from seedbank._local.repeats import Repeats
from seedbank._local.scope import Scope
from seedbank.errors import ScopeError

T_co = TypeVar("T_co", covariant=True)


class Indexed(Protocol[T_co]):
    """Describes a dataset that has a length and is read by index."""

    def __getitem__(self, index: Any, /) -> T_co: ...
    def __len__(self) -> int: ...


class Dataset(Generic[T_co]):
    """Wraps a dataset so that sample `i` is loaded in the scope `(name, epoch, i)`.

    `Streams.dataset` returns one. The public attributes of the wrapped dataset can be read through
    it.
    """

    def __init__(
        self,
        dataset: Indexed[T_co],
        name: str,
        root_seed: SharedNumber,
        exactness: Exactness,
        *,
        repeats: bool = False,
        reseed: Any = (),
    ) -> None:
        # torch's and Paddle's iterable datasets have a __getitem__, which raises.
        is_iterable = any(kind.__name__ == "IterableDataset" for kind in type(dataset).__mro__)
        if is_iterable or not hasattr(dataset, "__getitem__"):
            raise TypeError(
                "only a dataset with indices can be keyed by them; give an iterable one to "
                "Streams.loader"
            )
        _native.Path([name])
        self.dataset = dataset
        """The dataset that is wrapped."""
        self._name = name
        self._root_seed = root_seed
        self._reseed = libraries.to_reseed(reseed)
        self._repeats = None if repeats else Repeats(name, _length_or_large(dataset), exactness)
        self._epoch = SharedNumber(0)
        self._told_epoch = 0
        """The epoch that this process's copy of the wrapped dataset was last given."""
        self._reads_batches = bool(getattr(dataset, "__getitems__", None))
        self._trainer = os.getpid(), threading.get_ident()
        self._probed_in: int | None = None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "dataset":
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.dataset, name)

    @property
    def epoch(self) -> int:
        return self._epoch.value

    def set_epoch(self, epoch: int) -> None:
        """Sets the epoch that the draws follow from. Call it before iterating over the loader.

        It reaches persistent workers too, and the wrapped dataset's own `set_epoch`.
        """
        self._epoch.value = epoch = checked.integer("epoch", epoch)
        self._trainer = os.getpid(), threading.get_ident()
        self._tell_dataset(epoch)
        if self._repeats:
            self._repeats.start_epoch()

    def __len__(self) -> int:
        return len(self.dataset)

    def __iter__(self) -> Iterator[T_co]:
        """Yields every sample. Like a look at one sample, this never counts as a repeat."""
        return (self._load(index, is_watched=False) for index in range(len(self)))

    def __getitem__(self, index: int | str) -> T_co:
        return self._load(index, is_for_loader=self._trainer[0] != os.getpid() and _is_worker())

    def __getitems__(self, indices: Sequence[Any]) -> Any:
        """Loads a batch, with the wrapped dataset's batched read as long as that draws nothing."""
        if self._reads_batches and len(indices):
            with (scope := self._scope(self._key(indices[0]))):
                batch = self.dataset.__getitems__(indices)  # type: ignore[attr-defined]
                has_drawn = self._reseed or scope.drawn()
            # What is not a list has been collated, so its samples cannot be loaded one by one.
            if not (has_drawn and isinstance(batch, list)):
                if has_drawn and self._repeats and self._repeats.has_seen(self._key(indices[0])):
                    for _ in indices:
                        self._repeats.count_repeat(self.epoch)
                return batch
            self._reads_batches = False
        return [self._load(index, is_for_loader=True) for index in indices]

    def _load(self, index: Any, is_watched: bool = True, is_for_loader: bool = False) -> T_co:
        key = index if type(index) is int and index >= 0 else self._key(index)
        repeats = self._repeats if is_watched else None
        with (scope := self._scope(key)):
            sample = self.dataset[index if key is index or key == index else key]
            is_repeat = repeats and repeats.has_seen(key)
            has_drawn = bool(is_repeat and (self._reseed or scope.drawn()))
        if repeats and has_drawn:
            repeats.count_repeat(self.epoch)
        if repeats and is_for_loader and self._probed_in != os.getpid():
            self._probed_in = os.getpid()
            # Each worker has a copy of any private generator, and a new copy in each epoch.
            if _is_worker() and _differ(sample, self._load(index, is_watched=False)):
                repeats.note_private_generator()
        return sample

    def _key(self, index: Any) -> int | str:
        key = index if isinstance(index, str) else operator.index(index)
        return key + len(self) if isinstance(key, int) and key < 0 <= key + len(self) else key

    def _scope(self, key: int | str) -> Scope:
        if self._trainer[1] != threading.get_ident() and self._trainer[0] == os.getpid():
            _refuse_background_thread()
        if (epoch := self._epoch.value) != self._told_epoch:
            self._tell_dataset(epoch)
        private = [libraries.reseedable(it) for it in self._reseed] if self._reseed else ()
        # A worker must not start CUDA, nor need the server. So these scopes are not audited.
        return Scope(self._root_seed, (self._name, epoch, key), start_cuda=False, private=private)

    def _tell_dataset(self, epoch: int) -> None:
        self._told_epoch = epoch
        if tell := getattr(self.dataset, "set_epoch", None):
            tell(epoch)


def unkeyed(dataset: Any) -> tuple[Any, list[Any]]:
    """Returns the dataset that a `Dataset` wraps, and its `reseed` list.

    Any other dataset is returned as it is, with an empty list.
    """
    if isinstance(dataset, Dataset):
        return dataset.dataset, dataset._reseed  # noqa: SLF001, as this is the class's own module
    return dataset, []


def _is_worker() -> bool:
    modules = filter(None, map(sys.modules.get, ("torch.utils.data", "paddle.io")))
    return any(it.get_worker_info() is not None for it in modules)


def _differ(first: Any, second: Any) -> bool:
    return fingerprint_of_object(first) != fingerprint_of_object(second)


def _length_or_large(dataset: Any) -> int:
    try:
        return len(dataset)
    except (TypeError, NotImplementedError):
        return 2**32


def _refuse_background_thread() -> None:
    # Paddle's loader would otherwise wait for ever for a thread that has raised.
    loader = getattr(getattr(threading.current_thread(), "_target", None), "__self__", None)
    getattr(loader, "_exit_thread_unexpectedly", lambda: None)()
    raise ScopeError(
        "a sample cannot be loaded on a background thread, as Paddle's DataLoader does with "
        "num_workers=0, since it would share the default generators with the training loop; use "
        "num_workers=1 or more, or call set_epoch on the thread that loads"
    )
