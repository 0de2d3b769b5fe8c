"""What a job's state needs around each pass."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from seedbank._trainers.state.generators import HeldGenerators
from seedbank._trainers.state.job_state import JobState
from seedbank._trainers.state.values import as_generator
from seedbank._trainers.state.walk import Place
from seedbank.torch._data.step import Pass, Step


class AroundPasses:
    """Keys the job's generators in each pass, and learns from the first two what a pass changes."""

    def __init__(
        self, state: JobState, generators: HeldGenerators, breach: Callable[[str], None] | None
    ) -> None:
        """`breach` is for a generator that is made too late, and is None where that does no harm."""
        self._state = state
        self._generators = generators
        self._breach = breach
        self._count = 0
        self._made: dict[Place, Any] = {}
        """It has the generators that the first pass has made."""

    @contextlib.contextmanager
    def __call__(self, step: Step, current: Pass) -> Iterator[None]:
        generators, self._count = self._generators, self._count + 1
        if current.is_first:
            self._state.note_step()
        if current.is_first and step.position and not step.position.step_in_epoch:
            # A hook at the start of the epoch may have made some.
            generators.look(self._state.walk())
            generators.key_all()
        with contextlib.ExitStack() as stack:
            if self._count == 2:
                stack.enter_context(self._state.noting_a_pass())
            stack.enter_context(generators.keyed(f"{step.loader}/model", step.number, current.slot))
            before = {place: _seed_and_state(it) for place, it in self._made.items()}
            yield
            self._check_made(before)
        if self._count == 1:
            self._made = {it: generators.at(it) for it in generators.look(self._state.walk())}

    def _check_made(self, before: dict[Place, tuple[Any, bytes]]) -> None:
        """One that a pass makes or seeds anew each time follows from whatever it is seeded with."""
        made, self._made = self._made, {}
        for place, generator in made.items():
            (seed, state), (seed_now, state_now) = before[place], _seed_and_state(generator)
            runs_on = self._generators.at(place) is generator and seed == seed_now
            if runs_on and state != state_now and self._breach:
                self._breach(
                    f"the generator {place} is made in each rank's first pass, so the weights would "
                    "depend on the number of ranks; make it before training starts"
                )


def _seed_and_state(generator: Any) -> tuple[Any, bytes]:
    local = as_generator(generator)
    assert local
    return getattr(generator, "initial_seed", lambda: None)(), local.encode(local.get())
