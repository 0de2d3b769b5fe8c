"""`Run.watch`: finding the parts of a step in a loop that does not announce them."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing.util
import numbers
import sys
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from seedbank._base import world
from seedbank._base.exactness import Exactness
from seedbank._base.warning import warn
from seedbank._client.history import History
from seedbank._client.seat import Seat
from seedbank._local.scope import Auditor, Scope, Seed
from seedbank._native import TensorsKind
from seedbank.torch import _kernels
from seedbank.torch._hook import Hook
from seedbank.torch._records.contents import Contents
from seedbank.torch._records.schedule import Schedule
from seedbank.torch._records.state import State, printable
from seedbank.torch._shards import is_sharded
from seedbank.torch._watch import settings
from seedbank.torch._watch.attempt import Attempt
from seedbank.torch._watch.outbox import Outbox
from seedbank.torch._watch.proof import Proof
from seedbank.torch._watch.watch import Watch


class LoopWatch(Watch):
    def __init__(
        self, seat: Seat, exactness: Exactness, model: Any, optimizer: Any, every: int
    ) -> None:
        # Accelerate's wrapper has no hooks of its own.
        optimizer = getattr(optimizer, "optimizer", optimizer)
        if not isinstance(model, torch.nn.Module) or not isinstance(
            optimizer, torch.optim.Optimizer
        ):
            raise TypeError(
                f"expected a torch module and its optimizer, not {type(model).__name__} and "
                f"{type(optimizer).__name__}"
            )
        schedule, history = Schedule.of(every), History(seat.connection)
        self._new_attempt = functools.partial(
            Attempt, history, seat.membership, exactness, every=every
        )
        super().__init__(seat.connection, self._new_attempt(), model, seat.membership, schedule)
        self._checkpoints = seat.checkpoints
        # Loading a state may add to these.
        self._settings = {"optimizer": type(optimizer).__name__, **optimizer.defaults}
        self._optimizer = optimizer
        self._optimizers = weakref.WeakKeyDictionary({optimizer: None})
        """With any other that has updated the model, in order."""
        self._first_state: tuple[int, State] | None = None
        """Before the first forward pass."""
        self._loader_scopes: set[str] = set()
        self._is_in_loader_slot = self._is_at_loader_slot = self._follows_loader = False
        self._is_in_forward = self._is_in_backward = self._has_hooks = self._has_warned = False
        self._inputs: list[tuple[int | None, int, Contents]] = []
        """By step and slot. They count only once a backward pass shows that they were trained on."""
        self._first_trained: int | None = None
        self._trained_step: int | None = None
        self._awaits_update = False
        self._updating: Any = None
        self._hooks = contextlib.ExitStack()
        # On all optimizers, since a model may have several.
        self._hooks.enter_context(register_optimizer_step_pre_hook(self._before_update))
        self._hooks.enter_context(register_optimizer_step_post_hook(self._after_update))
        # `Tensor.backward` calls this, and torch has no hook that sees the loss.
        stock = torch.autograd.backward
        torch.autograd.backward = functools.wraps(stock)(functools.partial(self._backward, stock))
        self._hooks.callback(setattr, torch.autograd, "backward", stock)
        seat.checkpoints.observer = self
        # Before the last records are sent, which is at priority 0.
        at_exit = multiprocessing.util.Finalize(None, self._finish_at_exit, exitpriority=1)
        self._hooks.callback(at_exit.cancel)

    def finish(self, *, is_orderly: bool, is_together: bool = True) -> None:
        self._hooks.close()
        self._checkpoints.observer = None
        if is_orderly and self._trained_step is not None:
            self._note_skipped_update()
            self._send()
            self.flush()
            end = self._trained_step + 1
            if not is_sharded(self._model) or (is_together and world.membership()):
                self.note_state(end, TensorsKind.END_STATE, self.state([*self._optimizers]))
            self.attempt.end(end)
        elif is_orderly:
            self._send()
            self.flush()
            self.attempt.abandon()
        self.close()

    def checkpointing(self) -> dict[str, Any] | None:
        self.flush()
        if self._trained_step is None or self._awaits_update or not self.attempt.has_begun:
            return None
        step, state = self._trained_step + 1, self.state([self._optimizer])
        self.note_state(step, TensorsKind.CHECKPOINT_STATE, state)
        is_alike = self._members == 1 or world.membership() == (self._member, self._members)
        return Proof(step, state, self.attempt.settings).as_dict() if is_alike else None

    def restored(self) -> None:
        self.flush()
        self.close()
        self._outbox, self._gradients, self._first_state = Outbox(), None, None
        self._first_trained, self._trained_step, self._awaits_update = None, None, False
        self.attempt = self._new_attempt()

    def at(self, step: int, slot: int | None = None) -> None:
        if self._first_state is None and self.schedule.every:
            self._first_state = step, self.state([self._optimizer])
        super().at(step, slot)

    def gradients(self) -> None:
        self._awaits_update = False
        if self.step is not None:
            self._trained_step = self.step
            self._begin_attempt(self.step)
        super().gradients()

    def _begin_attempt(self, step: int) -> None:
        """Only an update shows at which step training begins, and all ranks get to that."""
        if self.attempt.has_begun:
            return
        # A loop that accumulates may give each of an update's batches a step of its own.
        step = min(step, self._first_trained if self._first_trained is not None else step)
        # Without a `GradientSum`, only the optimizer's hook tells of the gradients.
        ranks = {"ranks": self._members} if self._updating else {}
        described = settings.describe(self._model, self._settings | ranks)
        observed, self._checkpoints.observed = self._checkpoints.observed, None
        # Steps may count from 1.
        self.attempt.begin(step, described, is_resume=step > (observed is None))
        taken_at, state = self._first_state or (step, {})
        # Otherwise an evaluation came first, and the buffers have moved since they were loaded.
        state = state if taken_at == step else {}
        proof = Proof.of(observed) if state else None
        self.begin_from(step, [state], proof if proof and proof.step == step else None)

    def _finish_at_exit(self) -> None:
        # The process group may be gone by now.
        self.finish(is_orderly=not hasattr(sys, "last_value"), is_together=False)

    def loaded(self, loader: str, step: int, contents: Mapping[int, Contents | None]) -> None:
        self._loader_scopes.add(f"{loader}/model")
        self.at(step)
        for slot, held in contents.items():
            if held:
                self.data(slot, held, loader)

    def scope(self, seed: Seed, path: Sequence[Any], auditor: Auditor | None) -> Scope:
        """A scope's first two integers are the step and the slot, unless a loader says those."""
        integers = [int(it) for it in path if isinstance(it, numbers.Integral)]
        is_loaders = bool(integers) and path[0] in self._loader_scopes
        is_slot = is_loaders or (integers and not (self._follows_loader or self._is_in_loader_slot))
        if not is_slot or self._is_in_forward or self._is_in_backward:
            return Scope(seed, path, auditor)
        step, slot = [*integers, self._member][:2]
        watching = self._in_loader_slot if is_loaders else self._in_own_slot
        if auditor and is_loaders and len(path) == 3:
            auditor = self.auditor_for(path[0], slot)
        return _SlotScope(seed, path, auditor, functools.partial(watching, step, slot))

    @contextlib.contextmanager
    def _in_loader_slot(self, step: int, slot: int) -> Iterator[None]:
        self.at(step, slot)
        self._is_in_loader_slot = self._is_at_loader_slot = True
        try:
            yield
        finally:
            self._is_in_loader_slot = False

    @contextlib.contextmanager
    def _in_own_slot(self, step: int, slot: int) -> Iterator[None]:
        self.at(step, slot)
        self._is_at_loader_slot = False
        self._inputs = [it for it in self._inputs if it[0] == step]
        if self._has_hooks or self._is_compiled or not self.is_recording:
            yield
            return
        # Hooks that stayed would be exported with the model.
        with (
            self._model.register_forward_pre_hook(Hook(self._before_forward), with_kwargs=True),
            self._model.register_forward_hook(Hook(self._after_forward), always_call=True),
        ):
            self._has_hooks = True
            try:
                yield
            finally:
                self._has_hooks = False

    def _before_forward(self, module: Any, *inputs: Any) -> None:
        """Without our loader, the data are the model's inputs."""
        self._is_in_forward = True
        if torch.is_grad_enabled() and not self._is_in_backward and self.slot is not None:
            self._inputs.append((self.step, self.slot, Contents(inputs)))

    def _after_forward(self, *_: Any) -> None:
        self._is_in_forward = False

    def _backward(
        self, stock: Callable[..., Any], tensors: Any, *more: Any, **keywords: Any
    ) -> Any:
        # Reentrant activation recompute calls it again from inside.
        was_in_backward, self._is_in_backward = self._is_in_backward, True
        try:
            if not was_in_backward:
                self._begin_backward()
                self.loss(tensors)
            return stock(tensors, *more, **keywords)
        finally:
            self._is_in_backward = was_in_backward

    def _begin_backward(self) -> None:
        if not self.attempt.has_begun and self._first_trained is None:
            self._first_trained = self.step
            # A `GradientSum` sets those only for its passes.
            self._settings |= _kernels.describe()
        if self.step != self._trained_step:
            self._note_skipped_update()
        self._trained_step, self._awaits_update = self.step, True
        self._follows_loader |= self._is_at_loader_slot
        inputs, self._inputs = self._inputs, []
        for step, slot, contents in inputs:
            if step == self.step:
                self.data(slot, contents)

    def _note_skipped_update(self) -> None:
        """As a gradient scaler skips it. One record is enough to differ from a run that did not."""
        step, is_skipped, self._awaits_update = self._trained_step, self._awaits_update, False
        if is_skipped and step is not None and step in self.schedule and self._member == 0:
            trained, kind, now = self._trained(), TensorsKind.SKIPPED_UPDATE, time.time_ns()
            last = [(printable(name), len(trained) - 1, 0) for name, _ in trained[-1:]]
            if last:
                self._outbox.post(
                    self.attempt, step, lambda it: it.add_tensors(kind, last, [], {}, now)
                )
                self._outbox.deliver(waits=False)

    def _before_update(self, optimizer: Any, arguments: Any, keywords: Any) -> None:
        # One that is called by another, as in ZeRO, has only this rank's share.
        if self._updating not in (None, optimizer):
            return
        held = {it for group in optimizer.param_groups for it in group["params"]}
        held &= set(self._model.parameters())
        if held or optimizer is self._optimizer:
            self._updating, self._updated = optimizer, held or None
            self._optimizers[optimizer] = None
            has_closure = any(map(callable, [*arguments, *keywords.values()]))
            if not has_closure:
                self._read_gradients()

    def _after_update(self, optimizer: Any, *_: Any) -> None:
        if optimizer is self._updating:
            try:
                self._read_gradients()
                self.weights()
            finally:
                self._updating = self._updated = None

    def _read_gradients(self) -> None:
        if self._awaits_update and self._trained_step is not None:
            # A scope for evaluation or logging may have come since.
            self.at(self._trained_step)
        if self.step is None and not self._has_warned:
            self._has_warned = True
            warn(
                "run.watch cannot tell which step this is, so it records nothing; use run.loader, "
                'or put each batch in a scope such as run.scope("train", step, slot)'
            )
        self.gradients()


class _SlotScope(Scope):
    def __init__(
        self,
        seed: Seed,
        path: Sequence[Any],
        auditor: Auditor | None,
        watching: Callable[[], contextlib.AbstractContextManager[None]],
    ) -> None:
        super().__init__(seed, path, auditor)
        self._watching = watching
        self._watches: list[contextlib.AbstractContextManager[None]] = []

    def __enter__(self) -> None:
        super().__enter__()
        self._watches.append(self._watching())
        self._watches[-1].__enter__()

    def __exit__(self, *exception: object) -> None:
        self._watches.pop().__exit__(None, None, None)
        super().__exit__(*exception)  # type: ignore[arg-type]
