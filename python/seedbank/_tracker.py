"""Named streams for model parallelism, with the methods of Megatron's and Paddle fleet's."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from . import _libraries, _swaps
from .errors import InvalidArgumentError


class RngStatesTracker:
    """What `Run.torch_tracker` and `Run.paddle_tracker` return.

    It swaps the library's generator for the current GPU or, where there is none, for the CPU. Its
    states go into the run's checkpoints, and come back with a restore.
    """

    def __init__(self, library: str) -> None:
        self._library = library
        self.reset()

    def reset(self) -> None:
        """Forgets every state and seed."""
        self._states: dict[str, Any] = {}
        self._seeds: set[int] = set()
        self._distinct: set[str] = set()

    def is_initialized(self) -> bool:
        return bool(self._states)

    def add(self, name: str, seed: int, *, distinct: bool = False) -> None:
        """Starts a stream. With `distinct`, a checkpoint warns if two members have it alike."""
        if seed in self._seeds:
            raise InvalidArgumentError(f"seed {seed} already exists")
        if name in self._states:
            raise InvalidArgumentError(f"state {name!r} already exists")
        local = self._local()
        before = local.get()
        try:
            local.generator.manual_seed(seed)
            self._states[name] = local.get()
        finally:
            local.set(before)
        self._seeds.add(seed)
        self._distinct.update([name] if distinct else [])

    @contextlib.contextmanager
    def fork(self, name: str = "model-parallel-rng") -> Iterator[None]:
        """Draws from a stream within the block, going on from where it last stopped."""
        if name not in self._states:
            raise InvalidArgumentError(f"state {name!r} has not been added")
        local, entry = self._local(), object()
        _swaps.push(entry, [(local, self._states[name])])
        try:
            yield
        finally:
            self._states[name] = local.get()
            _swaps.pop(entry)

    def rng_state(
        self, name: str = "model_parallel_rng"
    ) -> contextlib.AbstractContextManager[None]:
        """Paddle's name for `fork`."""
        return self.fork(name)

    def get_states(self) -> dict[str, Any]:
        """The library's own states by name. For Paddle each is in a list, as in its tracker."""
        is_listed = self._library == "paddle"
        return {name: [state] if is_listed else state for name, state in self._states.items()}

    def set_states(self, states: Mapping[str, Any]) -> None:
        """Replaces every state."""

        def own(state: Any) -> Any:
            if not isinstance(state, list):
                return state
            return state[0] if len(state) == 1 else state[self._local().gpu]

        self._states = {name: own(state) for name, state in states.items()}

    get_states_tracker = get_states
    set_states_tracker = set_states

    def _install(self) -> "RngStatesTracker":
        """The library's layers draw from its one tracker, and its recompute rewinds only that."""
        replaced = _libraries.of(self._library).install_tracker(self)
        if replaced is not None and not isinstance(replaced, RngStatesTracker):
            states = (
                replaced.get_states_tracker if self._library == "paddle" else replaced.get_states
            )
            self.set_states(states() | self.get_states())
        return self

    def _local(self) -> Any:
        return _libraries.of(self._library).defaults(True)[-1]
