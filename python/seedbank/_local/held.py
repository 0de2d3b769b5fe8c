"""The generators and epoch counters inside a dataset, a collator or a sampler.

They carry state from one read to the next, which a resume could not repeat.
"""

from __future__ import annotations

import collections
import contextlib
import dis
import functools
import itertools
import logging
import re
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from seedbank._base.packages import library_of
from seedbank._local import libraries, swaps
from seedbank._local.libraries import Local
from seedbank._native import Derived

_DEEPEST, _WIDEST, _MOST_OBJECTS = 10, 1024, 50_000
_ENDS = str, bytes, int, float, type(None), type, types.ModuleType, logging.Logger
_COUNTER = re.compile(r"_*(cur(rent)?_)?epoch(_?(count(er)?|idx|index|num(ber)?))?")

Derive = Callable[[str], Derived]
"""Returns the random bits for a purpose, at one place in the data."""


class HeldGenerators:
    """Finds the generators that some objects hold, and keys their draws by place in the data.

    A generator is keyed once it has been seen to move, and the caller then repeats that read. So it
    does not matter which process sees it first, and one that is only copied is left alone.
    """

    def __init__(self, *owners: Any) -> None:
        self.awake: set[int] = set()
        """The numbers of the generators that have been seen to move, and so are keyed."""
        self._owners = owners
        self._found: list[tuple[Any, Local]] | None = None
        self._has_looked_again = False

    def __reduce__(self) -> tuple[Any, ...]:
        return HeldGenerators, self._owners

    def look_again(self) -> None:
        """Forgets what it found. Call it after code that may replace some, like `set_epoch`."""
        self._found, self._has_looked_again = None, False

    def states(self, derive: Derive) -> swaps.States:
        """Returns each awake generator with the state that `derive` gives it."""
        found = enumerate(self._generators())
        return [(it, it.derive(derive(f"held/{n}"))) for n, (_, it) in found if n in self.awake]

    @contextlib.contextmanager
    def keyed(self, derive: Derive) -> Iterator[None]:
        """Gives the awake generators derived states within the block, and then puts theirs back."""
        swaps.push(self, self.states(derive))
        try:
            yield
        finally:
            swaps.pop(self)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Marks the generators that move within the block as awake."""
        found = self._generators()
        before = {n: _state(it) for n, (_, it) in enumerate(found) if n not in self.awake}
        yield
        self.awake |= {n for n, state in before.items() if _state(found[n][1]) != state}
        if not self._has_looked_again:
            # Some are made on first use, as by Hugging Face's collators.
            self._has_looked_again, self._found = True, None
            asleep = {id(it) for n, (it, _) in enumerate(found) if n not in self.awake}
            self.awake = {n for n, (it, _) in enumerate(self._generators()) if id(it) not in asleep}

    def describe(self) -> list[bytes]:
        """Returns where the awake generators have got to. Bookmarks store a checksum of that."""
        found = enumerate(self._generators())
        return [it.position() for n, (_, it) in found if n in self.awake]

    def _generators(self) -> list[tuple[Any, Local]]:
        if self._found is None:
            known = ((it, name) for it in reachable(self._owners) if (name := library_of(it)))
            adapted = ((it, libraries.of(name).adapt(it)) for it, name in known)
            found = [(it, local) for it, local in adapted if local and local.can_be_saved]
            # Draws follow from a generator's number, in which seed sequences have never had a part.
            self._found = sorted(found, key=lambda it: it[1].only_spawns)
        return self._found


class EpochCounters:
    """Finds attributes that count how often their owner was iterated.

    WebDataset's `detshuffle` has one, for example.
    """

    def __init__(self, *owners: Any) -> None:
        self._counters = [
            (it, name, value)
            for it in reachable(owners)
            for name, value in _attributes(it).items()
            if type(value) is int and _COUNTER.fullmatch(name) and _is_counted(type(it), name)
        ]

    def set(self, epoch: int) -> None:
        """Sets the counters to what they would be after that many epochs."""
        for owner, name, first in self._counters:
            setattr(owner, name, first + epoch)


def reachable(roots: Iterable[Any]) -> Iterator[Any]:
    """Yields the objects that `roots` lead to, nearest first and in one order in every process."""
    waiting = collections.deque((it, 0) for it in roots)
    seen: dict[int, Any] = {}
    while waiting and len(seen) < _MOST_OBJECTS:
        value, depth = waiting.popleft()
        if not issubclass(type(value), _ENDS) and id(value) not in seen:
            seen[id(value)] = value
            yield value
            if depth < _DEEPEST:
                waiting += ((it, depth + 1) for it in itertools.islice(_inside(value), _WIDEST))


def _inside(value: Any) -> Iterable[Any]:
    kind = type(value)
    if issubclass(kind, dict):
        return dict.values(value)
    if issubclass(kind, list | tuple):
        return [*_attributes(value).values(), *value[:_WIDEST]]
    if kind is functools.partial:
        return value.func, value.args, value.keywords
    if kind in (types.MethodType, types.BuiltinMethodType):
        return [value.__self__]
    if kind is types.FunctionType:
        cells = []
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):
                cells.append(cell.cell_contents)
        named = map(value.__globals__.get, value.__code__.co_names)
        return *cells, value.__defaults__, *named
    return _attributes(value).values()


def _attributes(value: Any) -> Mapping[str, Any]:
    """Returns an object's attributes without running any of its code."""
    try:
        found: Mapping[str, Any] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return {name: it for name, it in found.items() if isinstance(name, str)}


def _is_counted(kind: type, attribute: str) -> bool:
    methods = (getattr(kind, it, None) for it in ("__iter__", "run"))
    code = (dis.get_instructions(it) for it in methods if isinstance(it, types.FunctionType))
    return any((it.opname, it.argval) == ("STORE_ATTR", attribute) for c in code for it in c)


def _state(local: Local) -> Any:
    """Returns a state to compare. Encoding one of `random`'s would take ten times as long."""
    return local.get() if local.library == "random" else local.position()
