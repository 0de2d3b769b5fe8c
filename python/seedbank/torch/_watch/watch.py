"""The records from which `seedbank diff` names a cause. `docs/diff.md` lists them."""

from __future__ import annotations

import collections
import contextlib
import functools
import time
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from seedbank import _native
from seedbank._base import checked
from seedbank._base.warning import warn
from seedbank._client.connection import Connection
from seedbank._local.scope import Auditor, Ends
from seedbank._native import StepRecord, TensorsKind
from seedbank.torch._records.checksum import Checksum, is_readable
from seedbank.torch._records.contents import Contents
from seedbank.torch._records.schedule import Schedule
from seedbank.torch._records.state import State, printable, state_of
from seedbank.torch._shards import is_dtensor, is_split_opaquely
from seedbank.torch._watch.attempt import Attempt
from seedbank.torch._watch.outbox import Outbox
from seedbank.torch._watch.proof import Proof
from seedbank.torch._watch.settings import bears_on_loading
from seedbank.torch._watch.trace import Trace

_Place = tuple[str, int, int, int]
"""The stream, the slot, how often that has had such a record before, and the time."""


class Watch:
    """It waits for a device only at a checkpoint, and while a resume is verified."""

    def __init__(
        self,
        connection: Connection,
        attempt: Attempt,
        model: Any,
        membership: tuple[int, int],
        schedule: Schedule,
    ) -> None:
        self.schedule = schedule
        self.attempt = attempt
        self.loss_stream = "train"
        self.step: int | None = None
        self.slot: int | None = None
        self._connection = connection
        self._model, self._is_compiled = unwrapped(model)
        self._is_opaque = is_split_opaquely(model)
        self._member, self._members = membership
        self._outbox = Outbox()
        self._counts: collections.Counter[tuple[object, ...]] = collections.Counter()
        self._updated: Container[Any] | None = None
        """The parameters of the current update, if not all."""
        self._trace: Trace | None = None
        self._gradients: dict[Any, Checksum] | None = None
        self._owes_evidence = False
        if self._is_compiled and schedule.traced and self._member == 0:
            warn("SEEDBANK_TRACE cannot see into a compiled model; run both jobs uncompiled")

    def at(self, step: int, slot: int | None = None) -> None:
        """What follows belongs to that slot, or to none."""
        if (step, slot) == (self.step, self.slot):
            return
        self._end_trace()
        if step != self.step:
            self._send()
            self._counts.clear()
            self._gradients = None
        self.step, self.slot = step, slot
        if slot is not None and step in self.schedule.traced and not self._is_compiled:
            self._trace = Trace(self._model, self._connection, step, slot)

    @property
    def is_recording(self) -> bool:
        return self.step is not None and self.step in self.schedule

    def data(self, slot: int, contents: Contents, stream: str = "train") -> None:
        self._outbox.add(functools.partial(contents.add_to, self._place("data", stream, slot)))

    def auditor_for(self, stream: str, slot: int) -> Auditor:
        """For a slot's scope, whose draws so become part of the step's record."""
        return _SlotAuditor(self._connection, functools.partial(self._draws, stream, slot))

    def loss(self, loss: Any, scale: Any = 0) -> None:
        """`scale` turns it into the slot's own loss. By default that is the number of slots."""
        if not self.is_recording or self.slot is None:
            return
        place = self._place("loss", self.loss_stream, self.slot)
        is_number = torch.is_tensor(loss) and is_readable(loss) and loss.numel() == 1
        if is_number and loss.is_floating_point():
            tally, dtype = self._outbox.tally, checked.dtype(loss.dtype)
            value = tally.number(loss)
            factor = tally.number(scale) if torch.is_tensor(scale) else lambda: float(scale)
            self._outbox.add(lambda it: it.add_loss(place, value(), dtype, factor()))
        else:
            checksum = Checksum(loss)
            self._outbox.add(lambda it: it.add_loss_checksum(place, int(checksum)))

    def gradients(self) -> None:
        """Once they are summed, and before clipping spreads a difference over all of them."""
        if self.step is not None and self._gradients is None:
            self.at(self.step)
            self._gradients = self._note_tensors(TensorsKind.GRADIENTS, lambda it: it.grad)

    @contextlib.contextmanager
    def amending_gradients(self) -> Iterator[None]:
        """Any that the block changes count towards their records."""
        self.gradients()
        taken = self._gradients or {}
        before = [(it.grad, getattr(it.grad, "_version", 0)) for it in taken]
        yield
        for (parameter, checksum), (gradient, version) in zip(taken.items(), before):
            if parameter.grad is not gradient or getattr(gradient, "_version", 0) != version:
                checksum.amend(parameter.grad, self._outbox.tally)
        self._outbox.tally.compute()

    def weights(self) -> None:
        """Ends the step, if it has come as far as its gradients. Every rank calls it."""
        if self._gradients is None:
            return
        self._note_tensors(TensorsKind.WEIGHTS, lambda it: it)
        self._gradients = None
        self._send()
        if self.step is not None and self.is_recording:
            if self.attempt.has_evidence or self._owes_evidence:
                self.flush()
            self.attempt.settle(self.step, is_whole=self._updated is None)
            if self._owes_evidence:
                self._owes_evidence = False
                self._connection.flush_briefly()

    def flush(self) -> None:
        """Waits for the devices, and hands on the records of all steps that have ended."""
        self._outbox.deliver(waits=True)

    def state(self, optimizers: Sequence[Any]) -> State:
        """Rank 0 gets it, and every rank calls this."""
        self.flush()
        return state_of(self._model, optimizers, is_wanted=self._member == 0)

    def note_state(self, step: int, kind: TensorsKind, state: State) -> None:
        """A resume from a checkpoint needs the step after it to have a record."""
        self._owes_evidence |= kind == TensorsKind.CHECKPOINT_STATE
        if state and self.schedule.every:
            names = [(name, number, 0) for number, name in enumerate(state)]
            part = self.attempt.part(step)
            part.add_tensors(kind, names, list(state.values()), {}, time.time_ns())
            self.attempt.add_state(part)

    def begin_from(self, step: int, states: list[State], proof: Proof | None) -> None:
        """Takes the state before the first step, perhaps as it was at several moments."""
        then = {k: it for k, it in proof.settings.items() if bears_on_loading(k)} if proof else {}
        look = (proof.why_not_loaded(states), then) if proof else None
        self.attempt.check_loaded("the model and the optimizer", lambda: look)
        if not step:
            self.note_state(0, TensorsKind.START_STATE, states[-1])
        else:
            is_as_saved = proof and look and not look[0]
            state = proof.state if proof and is_as_saved else states[0]
            self.note_state(step, TensorsKind.CHECKPOINT_STATE, state)

    def close(self) -> None:
        self._end_trace()
        self.step = self.slot = None
        # After a failure the device may never answer, or raise in place of the first error.
        with contextlib.suppress(RuntimeError):
            self._outbox.deliver(waits=False)

    def _draws(self, stream: str, slot: int, ends: Ends, made_at_ns: int) -> None:
        if self.is_recording:
            place = stream, slot, 0, made_at_ns
            self._outbox.add(lambda it: it.add_draws(place, ends))

    def _note_tensors(self, kind: TensorsKind, read: Callable[[Any], Any]) -> dict[Any, Checksum]:
        checksums, names, recorded, made_at = {}, [], [], time.time_ns()
        for number, name, parameter, is_own in self._shares():
            if is_own or is_dtensor(parameter):
                checksums[parameter] = Checksum(read(parameter), self._outbox.tally)
            if is_own:
                # A step may update a parameter several times.
                names.append((printable(name), number, self._count(kind, number)))
                recorded.append(checksums[parameter])

        def add_to(part: StepRecord) -> None:
            values, amended = [*map(int, recorded)], enumerate(it.amended() for it in recorded)
            later = {place: it for place, it in amended if it not in (None, values[place])}
            part.add_tensors(kind, names, values, later, made_at)

        self._outbox.tally.compute()
        if names:
            self._outbox.add(add_to)
        return checksums

    def _shares(self) -> Iterator[tuple[int, str, Any, bool]]:
        """The ranks hold equal copies, so each records only a share."""
        trained = self._trained() if self.is_recording else []
        total, passed = sum(it.numel() for _, it in trained), 0
        for number, (name, parameter) in enumerate(trained):
            reader = (passed + parameter.numel() // 2) * self._members // (total + 1)
            if self._updated is None or parameter in self._updated:
                yield number, name, parameter, reader == self._member
            passed += parameter.numel()

    def _trained(self) -> list[tuple[str, Any]]:
        named = () if self._is_opaque else self._model.named_parameters()
        return [
            (n, it) for n, it in named if it.requires_grad and (is_readable(it) or is_dtensor(it))
        ]

    def _place(self, kind: str, stream: str, slot: int) -> _Place:
        """A slot may call the model, or backward, several times."""
        return stream, slot, self._count(kind, slot), time.time_ns()

    def _count(self, *what: object) -> int:
        self._counts[what] += 1
        return self._counts[what] - 1

    def _end_trace(self) -> None:
        if self._trace:
            self._trace.close()
            self._trace = None

    def _send(self) -> None:
        self._outbox.seal(self.attempt, self.step)
        self._outbox.deliver(waits=False)


class _SlotAuditor:
    def __init__(self, connection: Connection, note: Callable[[Ends, int], None]) -> None:
        self.check = connection.check
        self._note = note

    def record_scope(self, path: _native.Path, ends: Ends, made_at_ns: int) -> None:
        self._note(ends, made_at_ns)


def unwrapped(model: Any) -> tuple[Any, bool]:
    """Without the wrappers that would change its names, and whether any part of it is compiled."""
    is_compiled = any(hasattr(it, "_orig_mod") or it._compiled_call_impl for it in model.modules())
    while isinstance(model, DistributedDataParallel) or hasattr(model, "_orig_mod"):
        model = model.module if isinstance(model, DistributedDataParallel) else model._orig_mod
    return model, is_compiled
