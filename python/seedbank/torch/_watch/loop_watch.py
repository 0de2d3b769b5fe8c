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
from seedbank.torch._data.step import Pass, Step
from seedbank.torch._hook import Hook
from seedbank.torch._records.contents import Contents
from seedbank.torch._records.schedule import Schedule
from seedbank.torch._records.state import State, hyperparameters_of, printable
from seedbank.torch._shards import is_sharded
from seedbank.torch._watch import settings
from seedbank.torch._watch.fingerprints import Fingerprints
from seedbank.torch._watch.outbox import Outbox
from seedbank.torch._watch.verifier import Verifier
from seedbank.torch._watch.watch import Watch
from seedbank.torch._watch.writer import HistoryWriter


class LoopWatch(Watch):
    """Records a plain loop through hooks on torch's optimizers, on `backward` and on scopes."""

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
        self._new_writer = functools.partial(HistoryWriter, history, seat.membership, every=every)
        super().__init__(seat.connection, self._new_writer(), model, seat.membership, schedule)
        self._exactness = exactness
        self._verifier: Verifier | None = None
        self._checkpoints = seat.checkpoints
        # Loading a state may add to these.
        self._settings = {"optimizer": type(optimizer).__name__, **optimizer.defaults}
        self._optimizer = optimizer
        self._optimizers = weakref.WeakKeyDictionary({optimizer: None})
        """It also gets any other that updates the model, in order."""
        self._first_state: tuple[int, State] | None = None
        """It is taken before the first forward pass."""
        self._hyperparameters = [hyperparameters_of([optimizer])]
        """They are noted after each load too, since a loop may set its learning rate by hand."""
        self._rank_dependence: list[str] = []
        self._loader_scopes: set[str] = set()
        self._is_in_loader_slot = self._is_at_loader_slot = self._follows_loader = False
        self._is_in_forward = self._is_in_backward = self._has_hooks = self._has_warned = False
        self._inputs: list[tuple[int | None, int, Contents]] = []
        """Each has its step and slot, and counts once a backward pass shows that it is trained on."""
        self._first_trained: int | None = None
        self._trained_step: int | None = None
        self._awaits_update = False
        self._updating: Any = None
        self._hooks = contextlib.ExitStack()
        # On all optimizers, since a model may have several.
        self._hooks.enter_context(register_optimizer_step_pre_hook(self._before_update))
        self._hooks.enter_context(register_optimizer_step_post_hook(self._after_update))
        self._hooks.enter_context(optimizer.register_load_state_dict_post_hook(self._after_load))
        # `Tensor.backward` calls this, and torch has no hook that sees the loss.
        stock = torch.autograd.backward
        torch.autograd.backward = functools.wraps(stock)(functools.partial(self._backward, stock))
        self._hooks.callback(setattr, torch.autograd, "backward", stock)
        # Before the last records are sent, which is at priority 0.
        at_exit = multiprocessing.util.Finalize(None, self._finish_at_exit, exitpriority=1)
        self._hooks.callback(at_exit.cancel)

    def finish(self, *, is_orderly: bool, is_together: bool = True) -> None:
        """Removes the hooks, and records the end of a job that `is_orderly`."""
        self._hooks.close()
        if is_orderly and self._trained_step is not None:
            self._note_skipped_update()
            self._send()
            self.flush()
            is_whole = not is_sharded(self._model) or (is_together and world.membership())
            state = self.state([*self._optimizers]) if is_whole else {}
            # The ranks may close their runs at different times.
            self.note_end(self._trained_step + 1, state, is_together=False)
        elif is_orderly:
            self._send()
            self.flush()
            self._writer.abandon()
        self.close()

    def checkpointing(self) -> dict[str, Any] | None:
        """Returns the fingerprints for a checkpoint that is taken between two steps."""
        self.flush()
        if self._trained_step is None or self._awaits_update or not self._verifier:
            return None
        step, state = self._trained_step + 1, self.state([self._optimizer])
        is_group = self._members == 1 or world.membership() == (self._member, self._members)
        self.note_checkpoint(step, state, is_together=is_group)
        hyperparameters = hyperparameters_of([self._optimizer])
        return (
            self._verifier.fingerprints(step, state, hyperparameters).as_dict()
            if is_group
            else None
        )

    def restored(self) -> None:
        """Starts over, since the run has gone back to a checkpoint."""
        self.flush()
        self.close()
        self._outbox, self._gradients, self._first_state = Outbox(), None, None
        self._first_trained, self._trained_step, self._awaits_update = None, None, False
        self._writer, self._verifier, self._saved_at = self._new_writer(), None, None

    def begin_pass(self, step: Step, current: Pass, batch: Any) -> bool:
        """The loader has told of the data, and the slot's scope tells of the slot."""
        if current.is_spare:
            self.at(step.number)
        return not current.is_spare

    def note_rank_dependence(self, reason: str) -> None:
        """Passes it on to the verifier, which exists only from the first update on."""
        self._rank_dependence.append(reason)
        if self._verifier:
            self._verifier.note_rank_dependence(reason)

    def at(self, step: int, slot: int | None = None) -> None:
        if self._first_state is None and self.schedule.every:
            self._first_state = step, self.state([self._optimizer])
            self._after_load(self._optimizer)
        super().at(step, slot)

    def gradients(self) -> None:
        self._awaits_update = False
        if self.step is not None:
            self._trained_step = self.step
            self._begin_verifying(self.step)
        super().gradients()

    def _begin_verifying(self, step: int) -> None:
        """Only an update shows at which step training begins, and all ranks get to that."""
        if self._verifier:
            return
        # A loop that accumulates may give each of an update's batches a step of its own.
        step = min(step, self._first_trained if self._first_trained is not None else step)
        # Without a `GradientSum`, only the optimizer's hook tells of the gradients.
        ranks = {"ranks": self._members} if self._updating else {}
        described = settings.describe(self._model, self._settings | ranks)
        observed, self._checkpoints.observed = self._checkpoints.observed, None
        saved = Fingerprints.of(observed)
        self._verifier = verifier = Verifier(
            self._exactness,
            (self._member, self._members),
            # Steps may count from 1.
            is_resume=step > (observed is None),
            saved=saved,
            branch=saved.branch if saved else None,
        )
        verifier.begin(step, described)
        verifier.check_ranks()
        for reason in self._rank_dependence:
            verifier.note_rank_dependence(reason)
        taken_at, state = self._first_state or (step, {})
        # Otherwise an evaluation came first, and the buffers have moved since they were loaded.
        state = state if taken_at == step else {}
        is_comparable = state and saved and saved.step == step
        verifier.check_loaded([state | it for it in self._hyperparameters if is_comparable])
        self.begin(step, described, verifier, state, is_apart=False)

    def _after_load(self, optimizer: Any) -> None:
        self._hyperparameters.append(hyperparameters_of([optimizer]))

    def _finish_at_exit(self) -> None:
        # The process group may be gone by now.
        self.finish(is_orderly=not hasattr(sys, "last_value"), is_together=False)

    def loaded(self, loader: str, step: int, contents: Mapping[int, Contents | None]) -> None:
        """Records the data of a step that a loader is about to yield."""
        self._loader_scopes.add(f"{loader}/model")
        self.at(step)
        for slot, held in contents.items():
            if held:
                self.data(slot, held, loader)

    def scope(self, seed: Seed, path: Sequence[Any], auditor: Auditor | None) -> Scope:
        """Makes a scope. Its first two integers are the step and the slot, unless a loader says."""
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
        if not self._verifier and self._first_trained is None:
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
        """Records an update that was left out, as by a gradient scaler. One record shows that."""
        step, is_skipped, self._awaits_update = self._trained_step, self._awaits_update, False
        if is_skipped and step is not None and step in self.schedule and self._member == 0:
            trained, kind, now = self._trained(), TensorsKind.SKIPPED_UPDATE, time.time_ns()
            last = [(printable(name), len(trained) - 1, 0) for name, _ in trained[-1:]]
            if last:
                self._outbox.post(
                    self._writer, step, lambda it: it.add_tensors(kind, last, [], {}, now)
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
