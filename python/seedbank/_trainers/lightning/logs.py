"""What a step logs, as one rank would have logged it for all the batches."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from seedbank._trainers.overriding import overridden, wrapped
from seedbank.torch._data.step import Pass
from seedbank.torch._sum.ranks import Ranks

_MEANS = "mean", "avg", torch.mean


class Logs:
    """The ranks hold their values back, and then each logs those of all, in the slots' order."""

    def __init__(self, pl: Any, trainer: Any, results: Any, hook: str) -> None:
        """`results` is the loop's collection, into which the module's `hook` logs."""
        self._trainer = trainer
        self._results = results
        self._hook = hook
        self._log: Callable[..., None] = self._results.log
        self._size_of = importlib.import_module(f"{pl.__name__}.utilities.data").extract_batch_size
        self._current: Pass | None = None
        self._held: list[tuple[int, str, Any, dict[str, Any]]] = []

    def hooked(self) -> contextlib.AbstractContextManager[None]:
        """Lasts for the whole fit, since a compiled step would compile anew for each new function."""
        return wrapped(self._results, log=torch.compiler.disable(self._hold))

    @contextlib.contextmanager
    def holding(self, current: Pass) -> Iterator[None]:
        with overridden(self, _current=current):
            yield

    @property
    def held(self) -> list[tuple[str, Any]]:
        """It has the name and the value of each that this rank holds back."""
        return [(name, value) for _, name, value, _ in self._held]

    def release(self, ranks: Ranks) -> None:
        """Logs what all the ranks have held back. Every rank calls it."""
        held, self._held = self._held, []
        everyones = [entry for entries in ranks.gather(held) for entry in entries]
        for _, name, sent, options in sorted(everyones, key=lambda it: it[0]):
            value = sent.to(self._trainer.strategy.root_device)
            # Lightning warns of an epoch's value that is not synchronized, as this one has been.
            self._log(self._hook, name, value, **options, sync_dist=True, sync_dist_fn=_as_it_is)

    def _hold(
        self, log: Callable[..., None], hook: str, name: str, value: Any, **options: Any
    ) -> None:
        is_plain = torch.is_tensor(value) and not options["enable_graph"]
        if not (self._current and hook == self._hook and is_plain):
            log(hook, name, value, **options)
        elif not self._current.is_spare:
            is_weighted = options["on_epoch"] and options["reduce_fx"] in _MEANS
            if options["batch_size"] is None:
                options["batch_size"] = self._size_of(self._results.batch) if is_weighted else 1
            kept = {key: it for key, it in options.items() if not key.startswith("sync_dist")}
            self._held.append((self._current.slot, name, value.detach(), kept))


def _as_it_is(value: Any, **_: Any) -> Any:
    return value
