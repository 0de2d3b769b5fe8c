"""The records from which `seedbank diff` names a cause. `docs/diff.md` lists them."""

from __future__ import annotations

import collections
import contextlib
import functools
import time
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.parallel import DistributedDataParallel

from seedbank import _native
from seedbank._base import checked
from seedbank._base.warning import warn
from seedbank._client.connection import Connection
from seedbank._local.scope import Auditor, Ends
from seedbank._native import StepRecord, TensorsKind
from seedbank.torch._data.step import Pass, Step
from seedbank.torch._records.checksum import Checksum, is_readable
from seedbank.torch._records.contents import Contents
from seedbank.torch._records.schedule import Schedule
from seedbank.torch._records.state import State, persistent_buffers, plain_name, printable, state_of
from seedbank.torch._shards import is_dtensor, is_split_opaquely
from seedbank.torch._watch.outbox import Outbox
from seedbank.torch._watch.settings import Settings
from seedbank.torch._watch.trace import Trace
from seedbank.torch._watch.verifier import Verifier
from seedbank.torch._watch.writer import HistoryWriter

_Place = tuple[str, int, int, int]
"""It has the stream, the slot, how often that has had such a record before, and the time."""


class Outside(NamedTuple):
    """What a job has beside its model."""

    parameters: Mapping[str, Any]
    """Only an optimizer has these."""
    tensors: Callable[[], Mapping[str, Any]]
    """It finds those of the other modules, such as a teacher."""


class _Share(NamedTuple):
    number: int
    name: str
    tensor: Any
    is_own: bool


class Watch:
    """Records the steps of a job.

    It waits for a device only at a checkpoint, and while a resume is verified.
    """

    def __init__(
        self,
        connection: Connection,
        writer: HistoryWriter,
        model: Any,
        membership: tuple[int, int],
        schedule: Schedule,
        *,
        loss_stream: str = "train",
        outside: Outside | None = None,
    ) -> None:
        self.schedule = schedule
        self._writer = writer
        self._loss_stream = loss_stream
        self._outside = outside
        self.step: int | None = None
        self.slot: int | None = None
        self._connection = connection
        self._model, self._is_compiled = unwrapped(model)
        self._is_opaque = is_split_opaquely(model)
        modules = () if self._is_opaque else self._model.named_modules()
        self._with_buffers = [(name, it) for name, it in modules if any(persistent_buffers(it))]
        self._member, self._members = membership
        self._outbox = Outbox()
        self._counts: collections.Counter[tuple[object, ...]] = collections.Counter()
        self._updated: Container[Any] | None = None
        """It has the parameters of the current update, unless that has all."""
        self._trace: Trace | None = None
        self._gradients: dict[Any, Checksum] | None = None
        self._saved_at: int | None = None
        self._owes_evidence = False
        """A resume from a checkpoint needs the step after it to have a record."""
        if self._is_compiled and schedule.traced and self._member == 0:
            warn("SEEDBANK_TRACE cannot see into a compiled model; run both jobs uncompiled")

    def at(self, step: int, slot: int | None = None) -> None:
        """Says that what follows belongs to that slot, or to none."""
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

    @property
    def has_evidence(self) -> bool:
        """Whether steps are still to come that an earlier start has recorded."""
        return self._writer.has_evidence

    def begin_pass(self, step: Step, current: Pass, batch: Any) -> bool:
        """Records what a pass trains on, and returns whether its draws are to be recorded."""
        self.at(step.number, None if current.is_spare else current.slot)
        is_recorded = self.is_recording and not current.is_spare
        # A step without a position is not from our loader, which would have noted the contents.
        if is_recorded and (contents := current.contents if step.position else Contents(batch)):
            self.data(current.slot, contents)
        return is_recorded

    def data(self, slot: int, contents: Contents, stream: str = "train") -> None:
        self._outbox.add(functools.partial(contents.add_to, self._place("data", stream, slot)))

    def auditor_for(self, stream: str, slot: int) -> Auditor:
        """Returns the auditor that makes the draws of a slot's scope part of the step's record."""
        return _SlotAuditor(self._connection, functools.partial(self._draws, stream, slot))

    def loss(self, loss: Any, scale: Any = 0) -> None:
        """Records a loss. `scale` turns it into the slot's own, and 0 means the number of slots."""
        if not self.is_recording or self.slot is None:
            return
        place = self._place("loss", self._loss_stream, self.slot)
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
        """Records them once they are summed, before clipping spreads a difference over all."""
        if self.step is not None and self._gradients is None:
            self.at(self.step)
            shares = self._shares()
            self._gradients = self._note_tensors(TensorsKind.GRADIENTS, shares, lambda it: it.grad)
            self._outbox.tally.compute()

    @contextlib.contextmanager
    def amending_gradients(self) -> Iterator[None]:
        """Adds to the record of any gradient that the block changes."""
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
        self._note_tensors(TensorsKind.WEIGHTS, self._shares(), lambda it: it)
        self._note_tensors(TensorsKind.BUFFERS, self._buffers(), lambda it: it)
        self._gradients = None
        self._send()
        if self.step is not None and self.is_recording:
            owes_evidence, self._owes_evidence = self._owes_evidence, False
            if self._writer.has_evidence or owes_evidence:
                self.flush()
            self._writer.settle(self.step, is_whole=self._updated is None)
            if owes_evidence:
                self._connection.flush_briefly()

    def flush(self) -> None:
        """Waits for the devices, and hands on the records of all steps that have ended."""
        self._outbox.deliver(waits=True)

    def state(self, optimizers: Sequence[Any]) -> State:
        """Returns the whole state on rank 0. Every rank calls it."""
        self.flush()
        return state_of(self._model, optimizers, is_wanted=self._member == 0)

    def begin(
        self, step: int, settings: Settings, verifier: Verifier, state: State, *, is_apart: bool
    ) -> None:
        """Begins to record at `step`, once the verifier has seen what was loaded.

        A start that `is_apart` gets a history of its own.
        """
        self._writer.begin(step, settings, verifier, is_apart=is_apart)
        if not step:
            self._note_state(0, TensorsKind.START_STATE, state, compares=False)
        elif not self._writer.has_record_before(step):
            self._note_state(step, TensorsKind.CHECKPOINT_STATE, state, compares=False)
        if step:
            self._saved_at, self._owes_evidence = step, True

    def note_checkpoint(self, step: int, state: State, *, is_together: bool = True) -> None:
        """Records the state at a save, and compares it if the ranks call this `is_together`.

        Only a step's first save counts, since the hooks before a second may change the state.
        """
        self._owes_evidence = True
        if step != self._saved_at:
            self._saved_at = step
            self._note_state(step, TensorsKind.CHECKPOINT_STATE, state, compares=is_together)

    def note_end(self, step: int, state: State, *, is_together: bool) -> None:
        """Records that the job has come to its end, and compares its last state as a save's."""
        if is_together:
            self._writer.stop_at(step)
        self._note_state(step, TensorsKind.END_STATE, state, compares=is_together)
        self._writer.end(step)

    def follow_verifier(self, step: int) -> None:
        """Begins a new history if the verifier has accepted a difference since `begin`."""
        self._writer.follow_verifier(step)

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

    def _note_state(self, step: int, kind: TensorsKind, state: State, *, compares: bool) -> None:
        if not self.schedule.every:
            return
        part = self._writer.part(step) if state else None
        if part:
            names = [(name, number, 0) for number, name in enumerate(state)]
            part.add_tensors(kind, names, list(state.values()), {}, time.time_ns())
        self._writer.add_state(step, part, compares=compares)

    def _note_tensors(
        self, kind: TensorsKind, shares: Iterable[_Share], read: Callable[[Any], Any]
    ) -> dict[Any, Checksum]:
        """The caller has the tally compute them before they can change."""
        checksums, names, recorded, made_at = {}, [], [], time.time_ns()
        for number, name, tensor, is_own in shares:
            if is_own or is_dtensor(tensor):
                checksums[tensor] = Checksum(read(tensor), self._outbox.tally)
            if is_own:
                # A step may update a parameter several times.
                names.append((printable(name), number, self._count(kind, number)))
                recorded.append(checksums[tensor])

        def add_to(part: StepRecord) -> None:
            values, amended = [*map(int, recorded)], enumerate(it.amended() for it in recorded)
            later = {place: it for place, it in amended if it not in (None, values[place])}
            part.add_tensors(kind, names, values, later, made_at)

        if names:
            self._outbox.add(add_to)
        return checksums

    def _shares(self) -> Iterator[_Share]:
        """Deals out the trained parameters. The ranks hold equal copies, so each records a few."""
        trained = self._trained() if self.is_recording else []
        total, passed = sum(it.numel() for _, it in trained), 0
        for number, (name, parameter) in enumerate(trained):
            reader = (passed + parameter.numel() // 2) * self._members // (total + 1)
            if self._updated is None or parameter in self._updated:
                yield _Share(number, name, parameter, reader == self._member)
            passed += parameter.numel()

    def _buffers(self) -> Iterator[_Share]:
        """Gives rank 0 all of them, since its buffers are the model's."""
        if not self.is_recording:
            return
        named = {
            plain_name(f"{prefix}.{name}".lstrip(".")): it
            for prefix, module in self._with_buffers
            for name, it in persistent_buffers(module)
        }
        # A teacher is too large to read in every step.
        named |= self._outside.tensors() if self._outside and self._owes_evidence else {}
        for number, (name, tensor) in enumerate(named.items()):
            yield _Share(number, name, tensor, self._member == 0)

    def _trained(self) -> list[tuple[str, Any]]:
        named = [] if self._is_opaque else [*self._model.named_parameters()]
        named += self._outside.parameters.items() if self._outside else ()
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
        self._outbox.seal(self._writer, self.step)
        self._outbox.deliver(waits=False)


class _SlotAuditor:
    def __init__(self, connection: Connection, note: Callable[[Ends, int], None]) -> None:
        self.check = connection.check
        self._note = note

    def record_scope(self, path: _native.Path, ends: Ends, made_at_ns: int) -> None:
        self._note(ends, made_at_ns)


def unwrapped(model: Any) -> tuple[Any, bool]:
    """Returns it without the wrappers that change its names, and whether any of it is compiled."""
    is_compiled = any(hasattr(it, "_orig_mod") or it._compiled_call_impl for it in model.modules())
    while isinstance(model, DistributedDataParallel) or hasattr(model, "_orig_mod"):
        model = model.module if isinstance(model, DistributedDataParallel) else model._orig_mod
    return model, is_compiled
