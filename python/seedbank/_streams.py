"""Everything that follows from a seed alone, and so needs no server."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from seedbank._base import checked, launcher
from seedbank._base.exactness import Exactness
from seedbank._base.order import Order
from seedbank._base.shared import SharedNumber
from seedbank._base.warning import warn
from seedbank._local import repeated_shards
from seedbank._local.dataset import Dataset, Indexed, T_co
from seedbank._local.scope import Auditor, Scope, derive
from seedbank.errors import InvalidArgumentError

if TYPE_CHECKING:
    from seedbank.torch import Loader
    from seedbank.torch._watch.loop_watch import LoopWatch


def exactness_of(streams: Streams) -> Exactness:
    """Returns what the user has asked of a job that cannot be exact, for the other facades."""
    return streams._exactness  # noqa: SLF001, as this is the class's own module


class Streams:
    """Makes scopes, orders, datasets and loaders, which draw as in a run with this root seed.

    With `exact=False`, what cannot be exact gets a warning in place of an `InexactError`. The
    default is SEEDBANK_EXACT, or else True.
    """

    def __init__(self, seed: int, *, exact: bool | None = None) -> None:
        self._exactness = Exactness(exact)
        self._root_seed = SharedNumber(checked.seed(seed))
        self._auditor: Auditor | None = None
        self._watch: LoopWatch | None = None
        self._datasets: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()

    def __repr__(self) -> str:
        return f"seedbank.Streams({self.root_seed})"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_datasets": None, "_watch": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _datasets=weakref.WeakValueDictionary())

    @property
    def root_seed(self) -> int:
        """The seed that every scope's draws follow from."""
        return self._root_seed.value

    def scope(self, *path: str | int, audit: bool = True) -> Scope:
        """Within the block, the default generators follow from the root seed and `path` alone.

        That covers `random`, NumPy, torch, Paddle, OpenCV, numba and CuPy, whichever are imported.
        A path is absolute, and entering it again repeats its draws. A scope never waits on the
        network. With `audit`, a run sends the server a record of what it drew.
        """
        if repeated_shards.DISPATCHER in sys.modules:
            repeated_shards.listen(self._exactness)
        if self._watch and audit:
            return self._watch.scope(self._root_seed, path, self._auditor)
        return Scope(self._root_seed, path, self._auditor if audit else None)

    def portable_scope(self, *path: str | int) -> AbstractContextManager[None]:
        """Returns a scope whose random torch tensors are the same on any sharding, CPU or GPU.

        An element follows from the root seed, `path`, the operation's place in the block, and the
        element's index in the whole tensor. A random operation that is not covered raises
        `ScopeError`.
        """
        from seedbank.torch._portable.mode import portable

        return portable(self.scope(*path), self.root_seed, path)

    def jax_key(self, *path: str | int, impl: Any = None) -> Any:
        """Returns a JAX key, all of whose bits follow from the root seed and `path`.

        `jax.random.key(seed)` keeps only 32 bits of a seed, unless JAX is set to 64. `impl` is as
        for that function. The path's elements cannot be traced, so call this outside `jax.jit`.
        """
        import jax
        import numpy as np

        like = jax.eval_shape(lambda: jax.random.key_data(jax.random.key(0, impl=impl)))
        # The first word has a bit that is always set.
        words = np.frombuffer(derive(self.root_seed, "jax", *path).mt19937(), "<u4", like.size, 4)
        return jax.random.wrap_key_data(words.reshape(like.shape), impl=impl)

    def order(self, length: int, *path: str | int) -> Order:
        """Returns a permutation of `range(length)` that follows from the root seed and `path`."""
        return Order(self.root_seed, length, path)

    def dataset(
        self,
        dataset: Indexed[T_co],
        name: str = "dataset",
        *,
        repeats: bool = False,
        reseed: Any = (),
    ) -> Dataset[T_co]:
        """Keys each sample's draws by epoch and index. Give each dataset of a run its own name.

        It stops when samples get the same draws again, unless `repeats` says that this is meant.
        `reseed` is as for `loader`, which is the better choice for training with torch.
        """
        other = self._datasets.get(name)
        if other is not None and other.dataset is not dataset:
            warn(f"two datasets are named {name!r}, so they get the same draws; give a name=")
        keyed = self._datasets[name] = Dataset(
            dataset, name, self._root_seed, self._exactness, repeats=repeats, reseed=reseed
        )
        return keyed

    def loader(
        self,
        dataset: Any,
        batch_size: int = 1,
        *,
        slots: int,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Sequence[Any]] | None = None,
        collate_fn: Callable[[Any], Any] | None = None,
        drop_last: bool = False,
        reseed: Any = (),
        split: Callable[[Any, int, int], Any] | None = None,
        name: str = "train",
        sharded: bool = False,
        member: int | None = None,
        members: int | None = None,
        **workers: Any,
    ) -> Loader:
        """Takes the place of torch's `DataLoader`, and yields this rank's part of each step.

        A step is `slots` batches of `batch_size` samples, on any number of ranks. An indexed
        dataset is shuffled unless it has a sampler, which must list the samples of all ranks.
        `reseed` has the private generators that the dataset or the collator use, or functions that
        seed them. With `split`, slot `s` reads the shard `split(dataset, s, slots)` of an iterable
        dataset. `sharded` is for a model under FSDP2. `workers` are `DataLoader`'s other arguments,
        such as `num_workers`.
        """
        from seedbank.torch._data.choosing import source_for
        from seedbank.torch._data.layout import Layout
        from seedbank.torch._data.loader import Loader
        from seedbank.torch._data.reader import Reader

        slots = checked.integer("number of slots", slots, least=1, bits=32)
        membership = launcher.membership(member, members)
        layout = Layout(slots, *membership, is_lockstep=sharded, is_dealt_round=sharded)
        source = source_for(
            dataset,
            batch_size,
            shuffle=shuffle,
            sampler=sampler,
            batch_sampler=batch_sampler,
            collate_fn=collate_fn,
            drop_last=drop_last,
            reseed=reseed,
            name=name,
            split=split,
        )
        reader = Reader(source, self._root_seed, layout, workers, self._exactness)
        if problem := reader.why_split_by_rank():
            raise InvalidArgumentError(problem)
        return Loader(reader, self.scope, self._recorder)

    def _recorder(self) -> LoopWatch | None:
        """Returns the watch, if any. A loader asks each step, as `Run.watch` may come any time."""
        return self._watch
