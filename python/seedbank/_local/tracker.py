"""Named streams for model parallelism, with the methods of Megatron's and Paddle fleet's."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from seedbank._local import libraries, swaps
from seedbank._local.libraries import Local
from seedbank.errors import InvalidArgumentError

_METHODS = {
    "torch": ["reset", "is_initialized", "add", "fork", "get_states", "set_states"],
    "paddle": ["reset", "add", "rng_state", "get_states_tracker", "set_states_tracker"],
}


@dataclasses.dataclass
class Stream:
    """Gives a checkpoint the means to get and set one generator's state."""

    local: Local
    get: Callable[[], Any]
    set: Callable[[Any], None]
    is_distinct: bool = False
    part_of: str | None = None
    """It names the stream that this one belongs to, if the user knows only that one."""


class RngStatesTracker:
    """Holds named streams. `Run.torch_tracker` and `Run.paddle_tracker` return one.

    It swaps the library's generator for the current GPU or, where there is none, for the CPU. Its
    states go into the run's checkpoints, and come back with a restore.
    """

    # Megatron's CUDA graphs ask for these.
    use_cudagraphable_rng = False
    is_inference_rng_tracker = False

    def __init__(self, library: str) -> None:
        self._library = library
        self._states: dict[str, Any] = {}
        self._seeds: set[int] = set()
        self._distinct: set[str] = set()
        self._forks: dict[str, list[object]] = {}
        self._is_installed = False
        self._special: Any = None
        """Megatron's own tracker, if CUDA graphs or Transformer Engine need it. Calls go to it."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_forks": {}, "_is_installed": False, "_special": None}

    @property
    def states_(self) -> dict[str, Any]:
        """The streams by name, which Megatron and PaddleNLP look into."""
        return self._special.states_ if self._special else self._states

    @states_.setter
    def states_(self, states: Mapping[str, Any]) -> None:
        self.set_states(states)

    @property
    def seeds_(self) -> set[int]:
        return self._special.seeds_ if self._special else self._seeds

    def reset(self) -> None:
        """Forgets every state and seed."""
        self._distinct.clear()
        if self._special:
            self._special.reset()
        # In place, since a tracker that we have replaced shares them.
        self._states.clear()
        self._seeds.clear()

    def is_initialized(self) -> bool:
        return bool(self.states_)

    def add(self, name: str, seed: int, *, distinct: bool = False) -> None:
        """Starts a stream. With `distinct`, a checkpoint warns if two members have it alike."""
        if seed in self.seeds_:
            raise InvalidArgumentError(f"seed {seed} already exists")
        if name in self.states_:
            raise InvalidArgumentError(f"state {name!r} already exists")
        if self._special:
            self._special.add(name, seed)
        else:
            self._states[name] = self._local().seeded(seed)
            self._seeds.add(seed)
        self._distinct.update([name] if distinct else [])

    @contextlib.contextmanager
    def fork(self, name: str = "model-parallel-rng") -> Iterator[None]:
        """Draws from a stream within the block, going on from where it last stopped or now is."""
        if self._special:
            with self._special.fork(name):
                yield
            return
        if name not in self._states:
            raise InvalidArgumentError(f"state {name!r} has not been added")
        local, entry, outer = self._local(), object(), self._forks.setdefault(name, [])
        swaps.push(entry, [(local, self._current(name))])
        outer.append(entry)
        try:
            yield
        finally:
            outer.remove(entry)
            self._states[name] = end = local.get()
            swaps.pop(entry)
            if outer:
                swaps.exchange(outer[-1], local, end)

    def rng_state(
        self, name: str = "model_parallel_rng"
    ) -> contextlib.AbstractContextManager[None]:
        """Does the same as `fork`, under Paddle's name for it."""
        return self.fork(name)

    def get_states(self) -> dict[str, Any]:
        """Returns the library's states by name. For Paddle each is in a list, as in its tracker."""
        if self._special:
            return dict(self._special.get_states())
        states = {name: self._current(name) for name in self._states}
        return {name: [it] for name, it in states.items()} if self._library == "paddle" else states

    def set_states(self, states: Mapping[str, Any]) -> None:
        """Replaces every state."""
        if self._special:
            self._special.set_states(states)
            return
        own = {name: self._own(name, it) for name, it in states.items()}
        self._states.clear()
        self._states.update(own)

    get_states_tracker = get_states

    def set_states_tracker(self, states: Mapping[str, Any]) -> None:
        """Replaces the states that are named, as fleet's tracker does, also inside their blocks.

        It raises `InvalidArgumentError` for a stream that has not been added, and changes nothing.
        """
        if unknown := [name for name in states if name not in self._states]:
            raise InvalidArgumentError(
                f"state {unknown[0]!r} has not been added; the streams are {list(self._states)}"
            )
        for name, state in {name: self._own(name, it) for name, it in states.items()}.items():
            self._states[name] = state
            if forks := self._forks.get(name):
                swaps.exchange(forks[-1], self._local(), state)

    def _own(self, name: str, given: Any) -> Any:
        """Returns this device's state, of which Paddle lists one for each device."""
        if self._library != "paddle":
            return given
        return libraries.of("paddle").own_state(given, f"state {name!r}")

    def _current(self, name: str) -> Any:
        forks = self._forks.get(name)
        return swaps.exchange(forks[-1], self._local()) if forks else self._states[name]

    def _local(self) -> Any:
        """Returns the current device's default generator, or the CPU's if there is no device."""
        return libraries.of(self._library).defaults(True)[:2][-1]


class Tracker(RngStatesTracker):
    """Adds the methods that a library's module and a run's checkpoints need, and users do not."""

    @property
    def stands_for_another(self) -> bool:
        return self._special is not None

    @property
    def generator(self) -> str:
        """The name of the default generator that it swaps."""
        return str(self._local().library)

    def install(self) -> RngStatesTracker:
        """Makes this the library's one tracker, and returns it.

        The library's layers draw from that tracker, and its recompute rewinds no other.
        """
        libraries.of(self._library).install_tracker(self)
        return self

    def take_over(self, theirs: Any, is_special: bool = False) -> None:
        """Takes the streams of `theirs`, the library's present tracker or None, and its calls.

        A tracker that `is_special` stays in place, and this one forwards to it instead.
        """
        was_installed, self._is_installed = self._is_installed, True
        if theirs is None or theirs is self._special or isinstance(theirs, RngStatesTracker):
            return
        self._special = None
        if was_installed:
            # The library has thrown ours away, in order to start again.
            self.reset()
        if is_special:
            self._special = theirs
            return
        get_states = theirs.get_states_tracker if self._library == "paddle" else theirs.get_states
        self.set_states(get_states() | self.get_states())
        self._seeds.update(theirs.seeds_)
        # Transformer Engine's layers keep the tracker that they were first given.
        theirs.states_, theirs.seeds_ = self._states, self._seeds
        for method in _METHODS[self._library]:
            setattr(theirs, method, getattr(self, method))

    def stream(self, name: str) -> Stream:
        """Returns one named stream in the form that a checkpoint reads and writes."""
        states, is_distinct = self.states_, name in self._distinct
        if hasattr(states.get(name), "set_state"):
            # A CUDA graph holds on to this very generator.
            return Stream(
                self._local(), states[name].get_state, states[name].set_state, is_distinct
            )
        get, put = functools.partial(states.get, name), functools.partial(states.__setitem__, name)
        return Stream(self._local(), get, put, is_distinct)
