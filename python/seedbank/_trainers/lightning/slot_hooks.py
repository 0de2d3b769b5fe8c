"""Deciding which of the user's hooks belong to each slot, and which to the batch.

A hook that only counts, or keeps an average, must run once however many passes a batch hides. One
that augments the batch or masks a gradient must run in each. So a hook runs for the first pass, and
for the others too if it then drew, or touched what it is about. Until it does either it cannot tell
the slots apart, so all ranks decide alike.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from seedbank._local import libraries
from seedbank._trainers.job import Job
from seedbank._trainers.overriding import wrapped
from seedbank.torch._data.step import Pass

_ONCE = "on_before_zero_grad"
_HOOKS = "on_train_batch_start", "on_before_backward", "on_after_backward", _ONCE
_PLAIN = bool, int, float, str, bytes, type(None)


class SlotHooks:
    """Wraps the hooks during one batch."""

    def __init__(self, pl: Any, module: Any, callbacks: list[Any], job: Job) -> None:
        self._module = module
        self._job = job
        self._sum = job.sum
        owners = [*((it, pl.Callback) for it in callbacks), (module, pl.LightningModule)]
        self._hooks = [
            (owner, name)
            for owner, base in owners
            for name in _HOOKS
            if getattr(getattr(owner, name), "__func__", None) is not getattr(base, name)
        ]
        self._of_each_slot: set[int] = set()
        self._begins_step = False

    @contextlib.contextmanager
    def around_pass(self, current: Pass, *, is_hidden: bool) -> Iterator[None]:
        self._begins_step = current.is_first
        with contextlib.ExitStack() as stack:
            for number, (owner, name) in enumerate(self._hooks):
                wrapper = self._repeat if is_hidden else self._observe
                wrapper = self._run_once if name == _ONCE else wrapper
                stack.enter_context(wrapped(owner, **{name: functools.partial(wrapper, number)}))
            yield

    def _run_once(self, number: int, hook: Callable[..., Any], *arguments: Any) -> None:
        self._look(was_for_slot=True)
        hook(*arguments)
        self._look(was_for_slot=False)

    def _repeat(self, number: int, hook: Callable[..., Any], *arguments: Any) -> Any:
        return hook(*arguments) if number in self._of_each_slot else None

    def _observe(self, number: int, hook: Callable[..., Any], *arguments: Any) -> Any:
        owner, name = self._hooks[number]
        own_arguments = arguments if owner is self._module else arguments[2:]

        def subject() -> list[Any]:
            if name == "on_after_backward":
                return [it.grad for it in self._module.parameters()]
            return _leaves(own_arguments[0])

        self._look(was_for_slot=True)
        before, draws = subject(), self._draws()
        versions = _versions(before)
        with _Touched() as touched:
            result = hook(*arguments)
        is_opaque = not all(isinstance(it, (torch.Tensor, *_PLAIN)) for it in before)
        has_changed = _versions(subject()) != versions or self._draws() != draws
        is_for_slot = is_opaque or has_changed or not touched.ids.isdisjoint(map(id, before))
        is_before_forward = name == "on_train_batch_start"
        if is_for_slot:
            self._of_each_slot.add(number)
        elif self._sum and is_before_forward:
            self._sum.buffers.accept(touched.ids)
        self._look(was_for_slot=is_for_slot or (is_before_forward and self._begins_step))
        return result

    def _draws(self) -> tuple[Any, ...]:
        return libraries.default_states(), self._job.held_states()

    def _look(self, *, was_for_slot: bool) -> None:
        if self._sum and self._sum.parameters:
            self._sum.parameters.look(was_for_slot=was_for_slot)


class _Touched(TorchFunctionMode):  # type: ignore[misc]
    """Notes the tensors that go into or come out of any of torch's functions and attributes."""

    def __init__(self) -> None:
        super().__init__()
        self.ids: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self.ids.update(id(it) for it in _leaves([args, kwargs, result]) if torch.is_tensor(it))
        return result


def _leaves(value: Any) -> list[Any]:
    if dataclasses.is_dataclass(type(value)):
        value = [getattr(value, it.name, None) for it in dataclasses.fields(value)]
    elif isinstance(value, Mapping):
        value = [*value.keys(), *value.values()]
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in _leaves(item)]
    return [value]


def _versions(leaves: list[Any]) -> list[Any]:
    return [
        it if isinstance(it, _PLAIN) else (id(it), None if _is_frozen(it) else it._version)
        for it in leaves
    ]


def _is_frozen(leaf: Any) -> bool:
    return not torch.is_tensor(leaf) or bool(leaf.is_inference())
