"""Scopes: draws that follow from a path, and from nothing else."""

from __future__ import annotations

import warnings
from types import TracebackType
from typing import TYPE_CHECKING

from . import _arguments, _libraries, _native, _swaps
from .errors import SeedbankWarning

if TYPE_CHECKING:
    from ._run import Run


def derive(root_seed: int, purpose: str, *path: str | int) -> _native.Derived:
    """The random bits for a path. Start `purpose` with your project's name."""
    return _native.Path(path).derive(_arguments.seed(root_seed), purpose)


def states_for(
    root_seed: int, path: _native.Path, libraries: list[str], start_cuda: bool
) -> _swaps.States:
    return [
        (local, local.derive(path.derive(root_seed, "scope/" + local.library)))
        for library in libraries
        for local in _libraries.of(library).defaults(start_cuda)
    ]


def warn_of_imports(path: _native.Path, before: list[str]) -> None:
    if (now := _libraries.imported()) != before:
        late = " and ".join(name for name in now if name not in before)
        message = f"{late} was first imported inside the scope {path}, which did not seed it"
        warnings.warn(message, SeedbankWarning, stacklevel=3)


class Scope:
    """What `Run.scope` returns, for `with`. It can be entered again, and repeats its draws."""

    def __init__(self, run: Run, path: tuple[str | int, ...], audit: bool) -> None:
        self._run = run
        self._audits = audit
        self._path = _native.Path(path)
        self._entries: list[tuple[_swaps.States, list[str]]] = []

    def __enter__(self) -> None:
        self._run._server.check()
        imported = _libraries.imported()
        starts = states_for(self._run.root_seed, self._path, imported, start_cuda=True)
        _swaps.push(self, starts)
        self._entries.append((starts, imported))

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        starts, imported = self._entries.pop()
        # Activation recompute stops early by raising, and where it got to then means nothing.
        is_audited = kind is None and self._audits
        try:
            ends = [(it.library, it.finish(start)) for it, start in starts] if is_audited else []
        finally:
            _swaps.pop(self)
        if is_audited:
            # A library that drew nothing is left out, so that importing one changes no record.
            drawn = [f"{name}={_native.digest(end)}" for name, end in ends if end is not None]
            self._run._record(self._path, "scope", " ".join(drawn) or "no draws")
        if kind is None:
            warn_of_imports(self._path, imported)
