"""Scopes: draws that follow from a path, and from nothing else."""

from __future__ import annotations

import sys
import time
from collections.abc import Mapping, Sequence
from types import TracebackType
from typing import Any, Protocol

from seedbank import _native
from seedbank._base import checked
from seedbank._base.warning import warn
from seedbank._local import libraries, swaps
from seedbank._local.libraries import Local

Ends = list[tuple[str, int]]
"""Lists each library that drew in a scope, with a checksum of where its generator got to."""


class Seed(Protocol):
    """Holds a root seed, which a restore may replace."""

    @property
    def value(self) -> int: ...


class Auditor(Protocol):
    """Is asked before a scope opens, and records what was drawn when it closes."""

    def check(self) -> None:
        """Raises if this worker must not go on."""

    def record_scope(self, path: _native.Path, ends: Ends, made_at_ns: int) -> None: ...


def derive(root_seed: int, purpose: str, *path: str | int) -> _native.Derived:
    """Returns the random bits for a path. Start `purpose` with your project's name."""
    return _native.Path(path).derive(checked.seed(root_seed), purpose)


class Scope:
    """Sets the default generators from a root seed and a path within a `with` block.

    `Streams.scope` returns one. It can be entered again, and then repeats its draws.
    """

    def __init__(
        self,
        root_seed: Seed,
        path: Sequence[str | int],
        auditor: Auditor | None = None,
        *,
        start_cuda: bool = True,
        private: Sequence[Local] = (),
    ) -> None:
        self._root_seed = root_seed
        self._path = _native.Path(path)
        self._auditor = auditor
        self._start_cuda = start_cuda
        self._private = private
        self._entries: list[tuple[swaps.States, list[str], int, int]] = []

    def __enter__(self) -> None:
        if self._auditor:
            self._auditor.check()
        seed, derive, imported = self._root_seed.value, self._path.derive, libraries.imported()
        starts = []
        for library in imported:
            for local in libraries.of(library).defaults(self._start_cuda):
                starts.append((local, local.start(derive(seed, "scope/" + local.library))))
        if self._private:
            for number, local in enumerate(self._private):
                starts.append((local, local.start(derive(seed, f"private/{number}"))))
        swaps.push(self, starts)
        self._entries.append((starts, imported, len(sys.modules), time.time_ns()))

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            # Activation recompute stops early by raising, and where it got to then means nothing.
            if self._auditor and kind is None:
                # Its draws come before whatever was recorded inside it.
                self._auditor.record_scope(self._path, self.drawn(), self._entries[-1][3])
        finally:
            _, imported, modules, _ = self._entries.pop()
            swaps.pop(self)
        if kind is None and len(sys.modules) != modules:
            now = libraries.imported()
            for late in filter(libraries.may_have_drawn, sorted({*now} - {*imported})):
                warn(
                    f"{late} was first imported inside the scope {self._path}, which did not seed "
                    "it; import it before"
                )

    def progress(self) -> dict[str, bytes]:
        """Returns the states of the generators that drew, for `go_on_from`.

        Call it only just before leaving the open scope.
        """
        moved = (it for it in self._saved() if it[1].finish(it[2]) is not None)
        return {name: local.encode(local.get()) for name, local, _ in moved}

    def go_on_from(self, progress: Mapping[str, bytes]) -> None:
        """Continues the draws of an earlier block. Call it just after entering the scope."""
        for name, local, _ in self._saved():
            if name in progress:
                local.set(local.decode(progress[name]))

    def _saved(self) -> list[tuple[str, Local, Any]]:
        starts = self._entries[-1][0]
        defaults = len(starts) - len(self._private)
        names = [it.library for it, _ in starts[:defaults]] + [*map(str, range(len(self._private)))]
        return [(name, it, start) for name, (it, start) in zip(names, starts) if it.can_be_saved]

    def drawn(self) -> Ends:
        """Returns where the open scope's generators have got to. Call it only just before leaving.

        A library that drew nothing is left out, so that importing one changes no record.
        """
        ends = [(it.library, it.finish(start)) for it, start in self._entries[-1][0]]
        return [(name, _native.hash(end)) for name, end in ends if end is not None]
