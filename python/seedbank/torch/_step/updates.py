"""The optimizer's part of a step, in a loop that does not announce it.

Its draws, as for stochastic rounding, must be alike on all ranks, or their weights drift apart. A
plain loop hands us no optimizer, so torch's hooks on all of them find those that train the model.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from seedbank._local import swaps
from seedbank.torch._data.step import Step
from seedbank.torch._step.stepper import deterministic_in

_live: weakref.WeakValueDictionary[int, Updates] = weakref.WeakValueDictionary()


class Updates:
    """Puts the updates of one model into their steps' scopes."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._step: Step | None = None
        self._depth = 0
        """A subclass's `step` calls its base's, and a wrapper's calls that of what it wraps."""
        self._scope = contextlib.ExitStack()
        weakref.finalize(self, self._scope.close).atexit = False
        _listen()
        _live[id(self)] = self

    def follow(self, step: Step) -> None:
        """Takes the next step. torch calls no hook after an update that raised, so that ends here."""
        self._scope.close()
        self._step, self._depth = step, 0

    def are_made_by(self, optimizer: Any) -> bool:
        held = {it for group in optimizer.param_groups for it in group["params"]}
        return any(it in held for it in self._model.parameters())

    def enter(self) -> None:
        self._depth += 1
        if step := self._step:
            # A scope that the user has opened keys the draws already.
            scope = contextlib.nullcontext() if swaps.is_any_open() else step.scope_of_next_update()
            self._scope.enter_context(deterministic_in(scope, step.exactness))

    def leave(self) -> None:
        self._depth = max(self._depth - 1, 0)
        if not self._depth:
            self._scope.close()

    def around(self, closure: Callable[[], Any]) -> Any:
        """Calls an optimizer's closure outside the scope, since it may run the step's passes."""
        depth = self._depth
        self._scope.close()
        loss = closure()
        self._depth = depth - 1
        self.enter()
        return loss


def made_by(optimizer: Any) -> Updates | None:
    """Finds the updates of the latest `GradientSum` whose model the optimizer trains."""
    return next((it for it in reversed([*_live.values()]) if it.are_made_by(optimizer)), None)


@functools.cache
def _listen() -> None:
    register_optimizer_step_pre_hook(torch.compiler.disable(_before_update))
    register_optimizer_step_post_hook(torch.compiler.disable(_after_update))


def _before_update(optimizer: Any, arguments: Any, keywords: Any) -> Any:
    if not (updates := made_by(optimizer)):
        return None
    updates.enter()
    if callable(closure := keywords.get("closure")):
        keywords = keywords | {"closure": functools.partial(updates.around, closure)}
    elif len(arguments) == 2 and callable(arguments[1]):
        arguments = arguments[0], functools.partial(updates.around, arguments[1])
    return arguments, keywords


def _after_update(optimizer: Any, *_: Any) -> None:
    if updates := made_by(optimizer):
        updates.leave()
