"""The generators inside this process, as bytes by name.

A state is stored under its library's name (`torch`, `torch.cuda`) for a default generator,
`LIBRARY/NAME` for a registered one or one that Paddle keeps by name, and `tracker/LIBRARY/NAME` for a
tracker's.
"""

from __future__ import annotations

import importlib.util
import platform
from collections.abc import Collection, Iterable

from seedbank._base.packages import NAMES
from seedbank._local import libraries, paddle_streams
from seedbank._local.registered import Registered
from seedbank._local.tracker import Stream, Tracker
from seedbank.errors import AlreadyExistsError

_MOST_SEARCHES = 8
"""Limits heap searches. Each can take 0.1 s, and the first few of many alike tell enough."""


class LocalStates:
    """Holds the default generators, those that were registered, and the trackers' streams."""

    def __init__(self) -> None:
        self._registered: dict[str, Registered] = {}
        self._trackers: dict[str, Tracker] = {}
        self._unsaved: set[str] = set()

    def register(self, name: str, registered: Registered) -> None:
        if name in self._registered:
            raise AlreadyExistsError(f"a generator is already registered as {name!r}")
        if len(self._registered) < _MOST_SEARCHES:
            registered.find_homes()
        self._registered[name] = registered

    def is_registered(self, generator: object) -> bool:
        return any(it.generator() is generator for it in self._registered.values())

    def tracker(self, library: str) -> Tracker:
        return self._trackers.setdefault(library, Tracker(library))

    def streams(self, expecting: Collection[str] = ()) -> dict[str, Stream]:
        """Returns every generator that a checkpoint can hold, by the name it is stored under.

        `expecting` names saved states, whose libraries and tracker streams may not be here yet.
        """
        tracked = []
        for name in expecting:
            library, _, rest = name.removeprefix("tracker/").partition("/")
            package = library.partition(".")[0]
            if package in NAMES and importlib.util.find_spec(package):
                # Importing it later would start it from a state of its own.
                libraries.of(package)
                tracker = self.tracker(package) if name.startswith("tracker/") else None
                if tracker and not tracker.stands_for_another and tracker.generator == library:
                    tracked.append((package, rest))
        saved = (it for it in libraries.defaults() if it.can_be_saved)
        defaults = {it.library: Stream(it, it.get, it.set) for it in saved}
        paddles = paddle_streams.streams(expecting, self.is_registered)
        return defaults | paddles | self.registered(with_parts=True) | self.tracked(tracked)

    def omissions(self) -> list[str]:
        """Describes the generators in use that a checkpoint cannot reach. Each is reported once."""
        found = [*filter(None, (it.staleness() for it in self._registered.values()))]
        for name in {it.library for it in libraries.defaults() if not it.can_be_saved}:
            if name not in self._unsaved and libraries.may_have_drawn(name):
                self._unsaved.add(name)
                found.append(
                    f"{name}'s generator has been used outside a scope, and no checkpoint can hold "
                    "its state; seed it and draw from it only inside scopes"
                )
        return found

    def registered(self, *, with_parts: bool = False) -> dict[str, Stream]:
        streams = {}
        for name, registered in self._registered.items():
            local, *others = registered.local().parts()
            whole = f"{local.library}{local.variant}/{name}"
            streams[whole] = Stream(local, local.get, local.set, registered.is_distinct)
            for it in others if with_parts else ():
                part = Stream(it, it.get, it.set, part_of=whole)
                streams[f"{it.library}{it.variant}/{name}"] = part
        return streams

    def tracked(self, more: Iterable[tuple[str, str]] = ()) -> dict[str, Stream]:
        """Returns the trackers' streams, and those that `more` lists by package and name."""
        added = [(package, name) for package, it in self._trackers.items() for name in it.states_]
        streams = {}
        for package, name in [*added, *more]:
            tracker = self.tracker(package)
            streams[f"tracker/{tracker.generator}/{name}"] = tracker.stream(name)
        return streams


def describe_environment() -> dict[str, str]:
    """Returns the versions and the hardware that can make the same states give other draws."""
    facts = {
        "python": platform.python_version(),
        "machine": platform.machine(),
        "libc": " ".join(platform.libc_ver()),
    }
    for library in libraries.imported():
        facts |= libraries.of(library).environment()
    return facts
