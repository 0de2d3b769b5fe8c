"""The records from which `seedbank diff` names a cause. `docs/diff.md` lists them."""

from __future__ import annotations

import collections
import contextlib
import functools
import json
import time
from collections.abc import Container, Iterator, Mapping
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from seedbank import _native
from seedbank._base.fingerprint import fingerprint
from seedbank._base.warning import warn
from seedbank._local.scope import Auditor
from seedbank.torch._records.checksum import Checksum, is_readable
from seedbank.torch._records.contents import Contents
from seedbank.torch._records.schedule import Schedule
from seedbank.torch._shards import is_sharded
from seedbank.torch._watch import environment
from seedbank.torch._watch.trace import Trace

_Path = tuple[str | int, ...]
_LONGEST_NAME = 240


class Watch:
    """Its records wait until the step ends, so that a GPU is waited for only then."""

    def __init__(
        self,
        auditor: Auditor,
        model: Any,
        membership: tuple[int, int],
        schedule: Schedule,
        settings: Mapping[str, object],
    ) -> None:
        self.schedule = schedule
        self.loss_stream = "train"
        self.step: int | None = None
        self.slot: int | None = None
        self._auditor = auditor
        self._model, self._is_compiled = _unwrapped(model)
        self._is_sharded = is_sharded(model)
        self._member, self._members = membership
        self._settings: Mapping[str, object] | None = settings
        self._pending: list[tuple[_Path, str, Any, object, int]] = []
        self._counts: collections.Counter[tuple[str, int]] = collections.Counter()
        self._updated: Container[Any] | None = None
        """The parameters of the current update, if not all."""
        self._trace: Trace | None = None
        self._gradients: dict[Any, Checksum] | None = None
        if self._is_compiled and schedule.traced and self._member == 0:
            warn("SEEDBANK_TRACE cannot see into a compiled model; run both jobs uncompiled")

    def at(self, step: int, slot: int | None = None) -> None:
        """What follows belongs to that slot, or to none."""
        if (step, slot) == (self.step, self.slot):
            return
        if self._trace:
            self._trace.close()
            self._trace = None
            self._send()
        if step != self.step:
            self._send()
            self._counts.clear()
            self._gradients = None
        self.step, self.slot = step, slot
        if slot is not None and step in self.schedule.traced and not self._is_compiled:
            self._trace = Trace(self._model, functools.partial(self._note_traced, step, slot))

    @property
    def is_recording(self) -> bool:
        return self.step is not None and self.step in self.schedule

    def data(self, slot: int, contents: Contents, stream: str = "train") -> None:
        self._note("watch/data", self._numbered(stream, slot, "data"), contents.checksum, contents)

    def loss(self, loss: Any) -> None:
        if self.is_recording and self.slot is not None:
            is_number = torch.is_tensor(loss) and is_readable(loss) and loss.numel() == 1
            value = loss.detach().clone() if is_number else Checksum(loss)
            self._note("watch/loss", self._numbered(self.loss_stream, self.slot, "loss"), value)

    def gradients(self) -> None:
        """Once they are summed, and before clipping spreads a difference over all of them."""
        if self.step is None or self._gradients is not None:
            return
        self.at(self.step)
        self._note_environment()
        self._gradients = {}
        for path, parameter in self._own_parameters():
            self._gradients[parameter] = Checksum(parameter.grad)
            self._note_parameter("watch/gradient", path, self._gradients[parameter])

    @contextlib.contextmanager
    def amending_gradients(self) -> Iterator[None]:
        """Any that the block changes count towards their records."""
        self.gradients()
        taken = self._gradients or {}
        before = [(it.grad, getattr(it.grad, "_version", 0)) for it in taken]
        yield
        for (parameter, checksum), (gradient, version) in zip(taken.items(), before):
            if parameter.grad is not gradient or getattr(gradient, "_version", 0) != version:
                checksum.amend(parameter.grad)

    def weights(self) -> None:
        """Ends the step, if it has come as far as its gradients."""
        if self._gradients is not None:
            for path, parameter in self._own_parameters():
                self._note_parameter("watch/weight", path, Checksum(parameter))
            self._gradients = None
            self._send()

    def close(self) -> None:
        if self._trace:
            self._trace.close()
        self._trace = self.step = self.slot = None

    def _own_parameters(self) -> Iterator[tuple[_Path, Any]]:
        """The ranks hold equal copies, so each reads only a share."""
        if self.step is None or not self.is_recording:
            return
        trained = [(name, it) for name, it in self._parameters() if it.requires_grad]
        total, passed = sum(it.numel() for _, it in trained), 0
        for number, (name, parameter) in enumerate(trained):
            reader = (passed + parameter.numel() // 2) * self._members // (total + 1)
            if reader == self._member and (self._updated is None or parameter in self._updated):
                yield ("train", self.step, number, shortened(name)), parameter
            passed += parameter.numel()

    def _parameters(self) -> list[tuple[str, Any]]:
        named = () if self._is_sharded else self._model.named_parameters()
        return [(name, it) for name, it in named if is_readable(it)]

    def _note_environment(self) -> None:
        settings, self._settings = self._settings, None
        if settings is None or self._member or self.step is None:
            return
        facts = environment.describe(self._model) | {"ranks": str(self._members)}
        facts["steps between records"] = str(self.schedule.every)
        facts |= {name: str(value) for name, value in settings.items()}
        if parameters := self._parameters():
            facts[f"weights before step {self.step}"] = str(Checksum([it for _, it in parameters]))
        self._note("watch/environment", ("train", self.step), "not compared", json.dumps(facts))

    def _numbered(self, stream: str, slot: int, kind: str) -> _Path:
        """A slot may call the model, or backward, several times."""
        assert self.step is not None
        count = self._counts[kind, slot]
        self._counts[kind, slot] += 1
        return stream, self.step, slot, *[count] * (count > 0)

    def _note_parameter(self, source: str, path: _Path, value: Checksum | str) -> None:
        """A step may update it several times."""
        count = self._counts[source, int(path[2])]
        self._counts[source, int(path[2])] += 1
        self._note(source, (*path, *[count] * (count > 0)), value)

    def _note_traced(
        self,
        step: int,
        slot: int,
        source: str,
        end: tuple[str, int],
        value: Checksum,
        detail: object,
    ) -> None:
        self._note(source, ("train", step, slot, shortened(end[0]), end[1]), value, detail)

    def _note(self, source: str, path: _Path, value: Any, detail: object = "") -> None:
        self._pending.append((path, source, value, detail, time.time_ns()))

    def _send(self) -> None:
        pending, self._pending = self._pending, []
        for path, source, value, detail, made_at in pending:
            shown = fingerprint(value) if torch.is_tensor(value) else str(value)
            self._auditor.record(_native.Path(path), source, shown, made_at, str(detail))


def _unwrapped(model: Any) -> tuple[Any, bool]:
    """Without the wrappers that would change its names, and whether any part of it is compiled."""
    is_compiled = any(hasattr(it, "_orig_mod") or it._compiled_call_impl for it in model.modules())
    while isinstance(model, DistributedDataParallel) or hasattr(model, "_orig_mod"):
        model = model.module if isinstance(model, DistributedDataParallel) else model._orig_mod
    return model, is_compiled


def shortened(name: str) -> str:
    return name.encode()[-_LONGEST_NAME:].decode(errors="ignore")
