"""The one place where a step is put together, for plain loops and for both trainers."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import torch

from seedbank._base.exactness import Exactness
from seedbank.torch import _kernels
from seedbank.torch._data.step import Pass, Step
from seedbank.torch._step import calls, uneven
from seedbank.torch._step.collectives import Collectives
from seedbank.torch._sum import ddp
from seedbank.torch._sum.fixed_sum import FixedSum
from seedbank.torch._watch.watch import unwrapped

Context = contextlib.AbstractContextManager[Any]


class PassRecorder(Protocol):
    """What a `Stepper` tells the job's watch."""

    def begin_pass(self, step: Step, current: Pass, batch: Any) -> bool: ...
    def at(self, step: int, slot: int | None = None) -> None: ...
    def gradients(self) -> None: ...


# A pass has these layers, from the outside in. Each is left before the one around it.
# 1. It is isolated: it starts from the step's buffers, and its changes to them are taken back.
# 2. The generators that the job holds are keyed by the step and the slot.
# 3. Its gradients are taken for the sum, and its calls to all ranks are watched.
# 4. It draws in the slot's scope, and uses deterministic kernels.
class Stepper:
    """Runs the passes and the update of each step. At most one of its scopes is open at a time."""

    def __init__(
        self,
        model: Any,
        fixed_sum: FixedSum | None,
        *,
        note_rank_dependence: Callable[[str], None],
        keying: Callable[[Step, Pass], Context] = lambda *_: contextlib.nullcontext(),
    ) -> None:
        """Without a `fixed_sum`, the gradients and the buffers are left to the trainer."""
        self._model = model
        self._sum = fixed_sum
        self._note_rank_dependence = note_rank_dependence
        self._keying = keying
        self._switched = [] if model is None else _kernels.with_own_switch(model)
        self._collectives = self._in_evaluation = None
        if fixed_sum and fixed_sum.ranks.count > 1:
            can_follow = not unwrapped(model)[1]
            self._collectives = Collectives(model, can_follow=can_follow)
            self._in_evaluation = Collectives(model, can_follow=can_follow)
        self._noted: set[str] = set()
        self._scope = contextlib.ExitStack()

    @property
    def calls_to_all_ranks(self) -> dict[str, bool]:
        """It says of each call that the passes have made whether its result can be followed."""
        found = self._collectives
        return {it: found.can_follow(it) for it in sorted(found.calls)} if found else {}

    @contextlib.contextmanager
    def run_pass(
        self, step: Step, current: Pass, batch: Any, recorder: PassRecorder | None
    ) -> Iterator[None]:
        """Goes around a forward and backward pass."""
        with self.open_pass(step, current), self.summing(step, current):
            self.enter_model(step, current, batch, recorder)
            yield

    @contextlib.contextmanager
    def open_pass(self, step: Step, current: Pass) -> Iterator[None]:
        """Gives the outer layers of `run_pass` to a trainer whose hooks split a pass into stages."""
        isolating = self._sum.isolating(step, current) if self._sum else contextlib.nullcontext()
        with isolating, self._keying(step, current), self._leaving():
            yield

    def enter_model(
        self, step: Step, current: Pass, batch: Any, recorder: PassRecorder | None
    ) -> None:
        """Records the batch of an open pass, and enters the slot's scope."""
        self.leave()
        is_recorded = (
            recorder.begin_pass(step, current, batch) if recorder else not current.is_spare
        )
        scope = step.scope(current.slot, audit=is_recorded)
        self.enter(deterministic_in(scope, step.exactness, self._switched))

    @contextlib.contextmanager
    def summing(self, step: Step, current: Pass, *, has_backward: bool = True) -> Iterator[None]:
        """Takes the gradients of an open pass. After a step's last, every rank has their sum."""
        with contextlib.ExitStack() as stack:
            if self._sum and has_backward:
                stack.enter_context(self._sum.summing(step, current))
            elif self._sum:
                # An update may yet follow, and no checkpoint holds the last step's gradients.
                for it in self._model.parameters() if current.is_last else ():
                    it.grad = torch.zeros_like(it) if it.requires_grad else None
                stack.enter_context(ddp.set_aside(ddp.wrappers_in(self._model)))
            if self._collectives:
                stack.enter_context(self._collectives.watching())
            if step.is_uneven:
                stack.enter_context(calls.handled_by(uneven.fit))
            with self._leaving():
                yield
        for call in sorted(self._collectives.decisive - self._noted) if self._collectives else ():
            self._noted.add(call)
            self._note_rank_dependence(f"training uses the result of {call}, a call to all ranks")

    @contextlib.contextmanager
    def evaluating(self, *, is_spare: bool) -> Iterator[Callable[[Any], str | None]]:
        """Goes around a forward pass, and gives a function that names the call behind a value."""
        found = self._in_evaluation
        with (
            self._sum.uncounted() if self._sum and is_spare else contextlib.nullcontext(),
            found.watching() if found else contextlib.nullcontext(),
        ):
            yield lambda value: found.call_behind([value]) if found else None

    def end_passes(self, step: Step, recorder: PassRecorder | None) -> None:
        """Records the gradients, after this rank's last pass of the step."""
        if recorder:
            recorder.at(step.number)
            recorder.gradients()

    def enter_update(self, step: Step) -> None:
        """Enters the optimizer's scope. It is alike on all ranks, or their weights would drift."""
        self.enter(deterministic_in(step.scope_of("optimizer"), step.exactness))

    def enter(self, scope: Context) -> None:
        """Leaves the open scope for another, since a trainer's hooks cannot hold a `with`."""
        self.leave()
        self._scope.enter_context(scope)

    def leave(self, error: BaseException | None = None) -> None:
        """Leaves the open scope, if there is one. After an `error` its draws are not recorded."""
        self._scope.__exit__(type(error) if error else None, error, None)

    def clip(self, parameters: Iterable[Any], max_norm: float) -> Any:
        """Clips the summed gradients, alike to the bit on any sharding, and returns their norm."""
        assert self._sum
        return self._sum.clip(parameters, max_norm)

    @contextlib.contextmanager
    def _leaving(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.leave(error)
            raise
        self.leave()


@contextlib.contextmanager
def deterministic_in(
    scope: Context, exactness: Exactness, switched: Sequence[Any] = ()
) -> Iterator[None]:
    """Runs a block in a scope, with deterministic kernels."""
    with _kernels.deterministic(exactness, switched), scope:
        yield
