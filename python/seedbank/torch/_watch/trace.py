"""One slot, recorded module by module.

The hooks only read. Those for the backward pass go on autograd's own nodes, since a module's
backward hook would add nodes, and so might change the order in which gradients are added.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import time
from typing import Any, NamedTuple

import torch

from seedbank import _native
from seedbank._client.connection import Connection
from seedbank._local import libraries
from seedbank.torch._hook import Hook
from seedbank.torch._records.checksum import Checksum, leaves

_OUTSIDE = "(outside the model)"
_LONGEST_NAME = 240


class _Given(NamedTuple):
    """The detail of an output's record, from which a diff tells whether the module is to blame."""

    inputs: Checksum
    weights: Checksum

    def __str__(self) -> str:
        return f"{self.inputs} {self.weights}"


class Trace:
    """Hooks every module for one slot, and sends its records when it is closed."""

    def __init__(self, model: Any, connection: Connection, step: int, slot: int) -> None:
        self._model = model
        self._connection = connection
        self._place = "train", step, slot
        self._noted: list[tuple[_native.Path, str, Checksum, int, object]] = []
        self._counts: collections.Counter[tuple[str, str]] = collections.Counter()
        self._running: list[tuple[str, _Given | None]] = [(_OUTSIDE, None)]
        """It has each module that has been entered and not left."""
        self._claimed: set[Any] = set()
        self._last_backward: tuple[str, Checksum] | None = None
        self._hooks = contextlib.ExitStack()
        # A hook would take these off their fused kernel, which rounds differently.
        layers = [it for it in model.modules() if isinstance(it, torch.nn.TransformerEncoderLayer)]
        fused = {part for it in layers if not it.training for part in it.modules()}
        for name, module in model.named_modules():
            if module not in fused and not isinstance(module, torch.jit.ScriptModule):
                self._hook(name or f"({type(module).__name__})", module)

    def close(self) -> None:
        self._hooks.close()
        for path, source, checksum, made_at, detail in self._noted:
            self._connection.record(path, source, str(checksum), made_at, str(detail))

    def _hook(self, name: str, module: Any) -> None:
        """Puts ours around the user's own hooks, which so count as part of the module."""
        before = Hook(self._before, name)
        keep = self._hooks.enter_context
        keep(module.register_forward_pre_hook(before, prepend=True, with_kwargs=True))
        # Activation recompute stops early by raising.
        keep(module.register_forward_hook(Hook(self._after), always_call=True))

    def _before(self, name: str, module: Any, *inputs: Any) -> None:
        if _can_read():
            self._credit_running(inputs)
            own = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
            self._running.append((name, _Given(Checksum(inputs), Checksum(own))))

    def _after(self, module: Any, inputs: Any, output: Any) -> None:
        if _can_read():
            self._credit_running(output)
            name, given = self._running.pop()
            self._note("trace/output", name, Checksum(output), given)

    def _credit_running(self, results: Any) -> None:
        """Whatever was drawn and computed since the last hook is the running module's own doing."""
        name = self._running[-1][0]
        self._note("trace/draws", name, Checksum(libraries.default_states()))
        nodes = [it.grad_fn for it in leaves(results) if isinstance(it, torch.Tensor)]
        while nodes:
            node = nodes.pop()
            # A parameter's own node is shared by all who use it, and has no output.
            if node is not None and node not in self._claimed and node.next_functions:
                self._claimed.add(node)
                hook = node.register_hook(functools.partial(self._after_backward, name))
                self._hooks.enter_context(hook)
                nodes += [it for it, _ in node.next_functions]

    def _after_backward(self, name: str, gradients: Any, _: Any) -> None:
        if self._last_backward and self._last_backward[0] == name:
            self._last_backward[1].add(gradients)
        else:
            self._last_backward = name, Checksum(gradients)
            self._note("trace/backward", *self._last_backward)

    def _note(self, source: str, name: str, checksum: Checksum, detail: object = "") -> None:
        if self._model.training or torch.is_grad_enabled() or source == "trace/backward":
            path = _native.Path([*self._place, _as_in_a_path(name), self._counts[source, name]])
            self._noted.append((path, source, checksum, time.time_ns(), detail))
            self._counts[source, name] += 1


def _as_in_a_path(name: str) -> str:
    """A path's texts are short, and have no control characters."""
    escaped = "".join(it if it.isprintable() else ascii(it)[1:-1] for it in name)
    return escaped.encode()[-_LONGEST_NAME:].decode(errors="ignore")


def _can_read() -> bool:
    """Under `vmap` and its kin, a tensor has no values of its own."""
    return not torch._C._are_functorch_transforms_active()
